"""The infinite-width kernels of a module.

interface    `limit_kernels`
limit        a model that has been read; `chains` recognises a row of dense layers in it
pooling      its parameters' moments over several draws
reading      from the torch functions that the model calls to a graph
graph        its nodes; `rules` has a class for each kind, with its formulas
plan         the pairs of positions that each node must hold
sweep        the kernels of a graph, tile by tile
"""

from nnrmt.theory.limits.chains import layer_expectations
from nnrmt.theory.limits.interface import limit_kernels
from nnrmt.theory.limits.limit import Limit, chain_of

__all__ = ["Limit", "chain_of", "layer_expectations", "limit_kernels"]
