"""E f(u)f(v) for tiles of jointly Gaussian pairs (u, v), and any piecewise smooth f.

A function that is affine on each half-line has a closed form. Any other takes Mehler's series,
with as many terms as a bound on its tail demands, and the few pairs that are too nearly parallel
for the series take a two-dimensional quadrature. Price's theorem gives the gradients of all three.
"""

from nnrmt.theory.gaussian.integrals import HalfLines, integrals_of, pair_means
from nnrmt.theory.gaussian.pairs import Pairs, PairTile, Parallel, row_products
from nnrmt.theory.gaussian.price import Integrals, standard_deviations

__all__ = [
    "HalfLines",
    "Integrals",
    "PairTile",
    "Pairs",
    "Parallel",
    "integrals_of",
    "pair_means",
    "row_products",
    "standard_deviations",
]
