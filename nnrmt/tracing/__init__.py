"""Running a user's module on samples, without changing it.

inputs            the model, the samples and the chosen parameters, checked
state             lending the model copies of its tensors, and giving it back as it was
switches          torch's global switches while a model is measured, such as TF32
function          the model as a pure function of its samples and parameters
guard             what a forward pass may not do: draw random numbers, or hide its parameters
rowwise           the proof, from the functions that it calls, that a model keeps its samples apart
independence      the test that it does, where there is no proof
capture           the features of some layers, by default the input of the readout
blocks            the layers in running order, and the main ones
axes              which axis of a hidden tensor holds its features
padding           the masks among the inputs, and the sequences without their padding
"""
