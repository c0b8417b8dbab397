"""The infinite-width kernels of a network, from a graph of its layers.

limit            `limit_kernels`, and `Limit`, a graph with the samples at its leaves
graph            the nodes, and what the rule of a node must give
layers           a file for each family of layers, with its rule and its reader
schedule         the pairs of positions that each node must hold
evaluation       the kernels of a graph and their gradients, tile by tile
fusion           the rules compiled, for long work
first_layer      the first layer's expectations, over the real law of its weights
propagation      a graph network whose samples are the nodes of one graph, stage by stage
tracing          from a module to its graph; `calls` has what the readers of layers see
chains           from a row of dense layers to its graph, and the reverse
initialisation   tests that the parameters are fresh and independent draws
validity         tests of the whole graph
"""

from nnrmt.theory.limits.chains import cubature_size, layer_expectations
from nnrmt.theory.limits.limit import Limit, limit_kernels

__all__ = ["Limit", "cubature_size", "layer_expectations", "limit_kernels"]
