"""The choice of a method for one function on one family of Gaussian variables."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.theory.pairs.closed_form import HalfLines
from nnrmt.theory.pairs.direct import DirectQuadrature
from nnrmt.theory.pairs.geometry import Pairs
from nnrmt.theory.pairs.series import MehlerSeries

_LONGEST_SERIES = 8192


class Integrals(Protocol):
    def means(self, scales: Tensor) -> Tensor:
        """E f(sξ) for each scale s."""

    def pair_means(self, pairs: Pairs) -> Tensor:
        """E f(u)f(v) for each pair. Of a symmetric tile, only the lower triangle counts."""


def integrals_of(
    piecewise: Callable[[float], Piecewise], scales: Tensor, tolerance: float
) -> Integrals:
    """The means of f and of its products, for variables with this (positions, samples) table of
    standard deviations. `piecewise(s)` is f, analysed for scales up to s.

    Each product errs by at most `tolerance`, or f's own error, relative to the diagonal.
    """
    largest = float(scales.max())
    half_lines = HalfLines.fit(piecewise(min(largest, 1.0)), largest)
    return half_lines or Numerical(piecewise(largest), scales, tolerance)


class Numerical:
    """The series, which grows longer once that costs less than the quadratures that it spares."""

    def __init__(self, f: Piecewise, scales: Tensor, tolerance: float) -> None:
        self._f, self._scales, self._tolerance = f, scales, max(tolerance, f.error)
        self._series = MehlerSeries(f, scales, 16, self._tolerance)
        self._direct, self._done_directly = DirectQuadrature(f, float(scales.max())), 0
        self._squares = self._series.expansion.at(scales, slice(-1, None))[0]

    def means(self, scales: Tensor) -> Tensor:
        return self._series.expansion.at(scales, slice(1))[0]

    def pair_means(self, pairs: Pairs) -> Tensor:
        closeness = pairs.cosines.abs()
        closeness[pairs.identical] = 0
        if pairs.tile.rows == pairs.tile.columns:
            closeness.tril_()
        closest = float(closeness.max())
        self._lengthen(closeness, closest)
        means = self._series.sum(pairs, closeness, closest)
        if closest > self._series.reach:
            index = (closeness > self._series.reach).nonzero(as_tuple=True)
            geometry = *pairs.scales_at(index), pairs.cosines[index], pairs.sines[index]
            means[index] = self._direct.means(*(part.cpu() for part in geometry)).to(means)
            self._done_directly += len(index[0])
        # Exact equality matters at depth, where a kink turns an error δ in a cosine into √δ.
        squares = pairs.tile.sides(self._squares)[0]
        means[pairs.identical] = squares.expand_as(means)[pairs.identical]
        return means

    def _lengthen(self, closeness: Tensor, closest: float) -> None:
        while closest > self._series.reach and self._series.length < _LONGEST_SERIES:
            beyond = int((closeness > self._series.reach).sum())
            if self._direct.costs_less(self._done_directly + beyond, self._series.length):
                return
            length = min(4 * self._series.length, _LONGEST_SERIES)
            self._series = MehlerSeries(self._f, self._scales, length, self._tolerance)
