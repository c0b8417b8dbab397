"""Running a user's module on samples, without changing it.

inputs          the model and the samples, checked, and the dtype and device of the work
function        the model as a pure function: on copies from `state`, and watched by `guard`
checkpoints     what `guard` does about activation checkpoints
parameters      the parameters that `parameters=` names
selection       the tensor that `select=` picks from what the model returns
rowwise         the proof, from the functions that it calls, that a model keeps its samples apart
independence    the test of the same, where there is no proof
capture         the features of one layer; `readout` finds the default one
"""
