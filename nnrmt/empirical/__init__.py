"""What a network does. Nothing here imports the theory, so their agreement is evidence.

ntk, ck     the dense kernels of any `nn.Module`, which `nnrmt.tracing` runs
operators   the same kernels, known by their products
batch_norm  the same kernels under the statistics of a batch
gradients   per-sample gradients: from the tape where that is shown to hold, or else by Jacobians
tape        records the calls for which `rules` has a formula, and reads their output gradients
factors     a gradient as a sum of outer products, and the products of such gradients
two_layer   the kernels of a two-layer network as running sums over its neurons
features    the pooled features of many layers, from one pass and without padding
measures    the numbers that sum up a kernel
shares      each layer's share of the NTK's trace
cka         how alike two kernels are
weights     the spectra of the weight matrices
monitor     all of these, followed through training
"""
