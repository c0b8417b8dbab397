"""E f(u_i)f(v_j) for jointly Gaussian u and v, for all pairs and any piecewise smooth f.

A function that is affine on each half-line has a closed form. Any other takes Mehler's series,
with as many terms as a bound on its tail demands, and the few pairs that are too nearly parallel
for the series take a two-dimensional quadrature.
"""

from torch import Tensor

from nnrmt.numerics.gram import mirror_
from nnrmt.numerics.piecewise import Piecewise
from nnrmt.theory.pairs.closed_form import HalfLines
from nnrmt.theory.pairs.direct import DirectQuadrature
from nnrmt.theory.pairs.geometry import PairMeans, Pairs
from nnrmt.theory.pairs.series import MehlerSeries

__all__ = ["PairMeans", "Pairs", "pair_means"]

_SERIES_LENGTHS = (16, 64, 256, 1024, 4096, 8192)


def pair_means(f: Piecewise, pairs: Pairs, tolerance: float) -> PairMeans:
    """Each entry errs by at most `tolerance`, or f's own error, relative to the diagonal."""
    if half_lines := HalfLines.fit(f):
        means = half_lines.pair_means(pairs)
    else:
        means = _by_series(f, pairs, max(tolerance, f.error))
    if pairs.symmetric:
        mirror_(means.matrix)
    # Exact equality matters at depth, where a kink turns an error δ in a cosine into √δ.
    rows, columns = pairs.identical()
    means.matrix[rows, columns] = means.left[rows]
    return means


def _by_series(f: Piecewise, pairs: Pairs, tolerance: float) -> PairMeans:
    closeness: Tensor = pairs.cosines.abs()
    closeness[pairs.identical()] = 0
    if pairs.symmetric:
        closeness.tril_()
    closest, direct = float(closeness.max()), DirectQuadrature(f, pairs)
    for length in _SERIES_LENGTHS:
        series = MehlerSeries(f, pairs, length, tolerance)
        if closest <= series.reach or direct.costs_less(
            int((closeness > series.reach).sum()), length
        ):
            break
    means = series.sum(closeness, closest)
    if closest > series.reach:
        rows, columns = (closeness > series.reach).nonzero(as_tuple=True)
        means.matrix[rows, columns] = direct.means(rows, columns)
    return means
