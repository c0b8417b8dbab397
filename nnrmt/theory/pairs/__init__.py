"""E f(u)f(v) for tiles of jointly Gaussian pairs (u, v), and any piecewise smooth f.

A function that is affine on each half-line has a closed form. Any other takes Mehler's series,
with as many terms as a bound on its tail demands, and the few pairs that are too nearly parallel
for the series take a two-dimensional quadrature.
"""

from nnrmt.theory.pairs.geometry import Pairs, Parallel, Tile, row_products
from nnrmt.theory.pairs.integrals import Integrals, integrals_of
from nnrmt.theory.pairs.matrix import pair_means

__all__ = ["Integrals", "Pairs", "Parallel", "Tile", "integrals_of", "pair_means", "row_products"]
