"""Reading a model: from the torch functions that it calls to a graph of rules.

network      one pass on a few samples, and the two tensors whose kernels are wanted
reader       follows the calls of that pass, and knows what each tensor is, in `values`
operations   one function for each kind of call, which adds nodes to the graph
layout       which sample, position and feature each entry of a hidden tensor holds
formula      entrywise calls in a row, joined into one activation
laws         the variance of a drawn tensor, and the evidence that it is no fresh draw
feeds        whatever the model does to x before it meets a weight, redone on all the samples
book         what was noted on the way, for the account and for `checks` of the whole graph
"""
