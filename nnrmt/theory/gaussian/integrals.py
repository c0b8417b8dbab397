"""E f(u)f(v) by the arc-cosine formulas, by Mehler's series or by quadrature, as f allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.quadrature import (
    Piecewise,
    density,
    gaussian_means,
    gaussian_rule,
    legendre_rule,
)
from nnrmt.theory.gaussian.mehler import MehlerSeries
from nnrmt.theory.gaussian.pairs import Pairs, PairTile

_TILE = 2**16  # entries, which stay in the cache through all the terms of a series
_MEAN_ABS = math.sqrt(2 / math.pi)  # E|ξ|
_POINTS_PER_OCTAVE = 64
_LONGEST_SERIES = 8192
_MOST_BREAKS = 16
# The conditional mean rounds each kink over a few standard deviations, and panels end here.
_AROUND_A_KINK = torch.tensor([-7.0, -2.5, 2.5, 7.0], dtype=torch.float64, device="cpu")
_POLYLINE_SPEEDUP = 20


class Integrals(Protocol):
    """The Gaussian expectations of one function f, by one of the methods below."""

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
    return half_lines or SeriesOrQuadrature(piecewise(largest), scales, tolerance)


def pair_means(
    piecewise: Callable[[float], Piecewise],
    covariances: Tensor,
    variances: Tensor,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    """E f(u_i)f(u_j) for the first n of N variables against all, (n, N), and E f(u_j)², (N,)."""
    scales, (n, count) = variances.sqrt()[None], covariances.shape
    integrals = integrals_of(piecewise, scales, tolerance)
    position, height = torch.zeros(1, dtype=torch.long, device=scales.device), -(-_TILE // count)

    def means(block: Tensor, rows: slice, columns: slice | None) -> Tensor:
        tile = PairTile(position, position, rows, columns)
        return integrals.pair_means(Pairs(block[None], scales, tile))[0]

    strips = [slice(top, min(top + height, n)) for top in range(0, n, height)]
    matrix = torch.cat([means(covariances[rows], rows, slice(None)) for rows in strips])
    return matrix, means(variances[:, None], slice(None), None)[:, 0]


@dataclass(frozen=True)
class HalfLines:
    """A function that is affine on each half-line, as ReLU, its relatives and their slopes are.

    It is f(z) = constant + step·sign(z) + slope·z + fold·|z|, with f(0) = `at_zero`. Its
    expectations are the arc-cosine kernels of Cho and Saul (2009).
    """

    constant: float
    step: float
    slope: float
    fold: float
    at_zero: float

    @classmethod
    def fit(cls, f: Piecewise, scale: float) -> "HalfLines | None":
        """f in this form, if it has it as far as a Gaussian of this scale reaches.

        The breaks of f need be known only near 0: a polynomial of degree 15 that is affine at 16
        points is affine, and farther out the points are as dense as a search for breaks has them.
        """
        reach = f.radius * scale or 1.0
        if f.breaks[f.breaks.abs() < reach].count_nonzero():
            return None
        octaves = math.ceil(math.log2(max(reach / 8, 2)))
        count = octaves * _POINTS_PER_OCTAVE
        side = reach * torch.logspace(-octaves, 0, count, base=2, dtype=torch.float64, device="cpu")
        z = torch.stack([-side, side])
        values = f.function(z)
        left, right = f.function(z.new_tensor([-1e-200, 1e-200])).tolist()
        constants = values.new_tensor([[left], [right]])
        slopes = (values[:, -1:] - constants) / z[:, -1:]
        size = values.abs().amax(0) + constants.abs().max()
        if not ((constants + slopes * z - values).abs() <= 1e-14 * size).all():
            return None
        down, up = slopes.flatten().tolist()
        levels = z.new_tensor([right + left, right - left]) / 2
        constant, step = torch.where(levels.abs() > 1e-15 * size[0], levels, 0).tolist()
        at_zero = float(f.function(z.new_zeros(1)))
        return cls(constant, step, (up + down) / 2, (up - down) / 2, at_zero)

    def means(self, scales: Tensor) -> Tensor:
        """E f(sξ) for each scale s."""
        return torch.where(scales > 0, self.constant + self.fold * _MEAN_ABS * scales, self.at_zero)

    def pair_means(self, pairs: Pairs) -> Tensor:
        """E f(u)f(v) for each pair. The even and the odd parts of f are uncorrelated."""
        s, t = pairs.left, pairs.right
        if self.fold:
            folded = torch.addcmul(pairs.sines, pairs.cosines, pairs.arcsines)
            total = pairs.covariances * self.slope**2
            total.addcmul_(folded, pairs.products, value=self.fold**2 * 2 / math.pi)
        elif self.slope or not self.step:
            total = pairs.covariances * self.slope**2
        else:
            return self._add_levels(pairs.arcsines * (self.step**2 * 2 / math.pi), s, t)
        if self.step:
            total.add_(pairs.arcsines, alpha=self.step**2 * 2 / math.pi)
            total.addcmul_(s + t, pairs.cosines, value=self.step * self.slope * _MEAN_ABS)
        return self._add_levels(total, s, t)

    def _add_levels(self, total: Tensor, s: Tensor, t: Tensor) -> Tensor:
        """Adds E f(u) E f(v), less the product of the means of fold·|z|, which `total` has."""
        ramp = self.fold * _MEAN_ABS
        if self.at_zero == self.constant or (s.all() and t.all()):
            if self.constant and ramp:
                total.add_(s, alpha=self.constant * ramp).add_(t, alpha=self.constant * ramp)
            return total.add_(self.constant**2) if self.constant else total
        return total.addcmul_(self.means(s), self.means(t)).addcmul_(s, t, value=-(ramp**2))


class SeriesOrQuadrature:
    """Mehler's series, with a quadrature for the pairs that are too nearly parallel for it.

    The series grows longer once that costs less than the quadratures that it spares.
    """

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


@dataclass(frozen=True)
class Polyline:
    """A function that is affine between its breaks b, whose Gaussian means have a closed form.

    It is f(z) = constant + slope·z + Σ_j [z > b_j] (jumps_j + bends_j·(z − b_j)).
    """

    constant: float
    slope: float
    breaks: Tensor
    jumps: Tensor
    bends: Tensor

    @classmethod
    def fit(cls, f: Piecewise, reach: float) -> "Polyline | None":
        """f in this form on ±reach, if it has it."""
        breaks = f.breaks[f.breaks.abs() < reach]
        if len(breaks) > _MOST_BREAKS or not reach:
            return None
        # Each piece is one polynomial of degree 15, so 16 points on it settle the matter.
        edges = torch.cat([breaks.new_tensor([-reach]), breaks, breaks.new_tensor([reach])])
        z = legendre_rule(edges[:-1], edges[1:])[0]
        values = f.function(z)
        slopes = (values[:, -1] - values[:, 0]) / (z[:, -1] - z[:, 0])
        constants = values[:, 0] - slopes * z[:, 0]
        misfit = constants[:, None] + slopes[:, None] * z - values
        if not misfit.abs().max() <= 1e-14 * values.abs().max():
            return None
        jumps = constants.diff() + slopes.diff() * breaks
        return cls(float(constants[0]), float(slopes[0]), breaks, jumps, slopes.diff())

    def gaussian_means(self, mean: Tensor, std: Tensor) -> Tensor:
        """E f(mean + std·ξ), entry by entry, for std > 0."""
        offsets = mean[:, None] - self.breaks
        scores = offsets / std[:, None]
        beyond = torch.special.ndtr(scores)
        ramps = offsets * beyond + std[:, None] * density(scores)
        return self.constant + self.slope * mean + beyond @ self.jumps + ramps @ self.bends


class DirectQuadrature:
    """E f(su)f(tv) by nested quadrature: over u, of f(su) times the mean of f(tv) given u.

    The inner mean is in closed form if f is a polyline, as a clamp and its derivative are.
    """

    def __init__(self, f: Piecewise, largest_scale: float) -> None:
        self._f = f
        self._polyline = Polyline.fit(f, 2 * f.radius * largest_scale)

    def costs_less(self, count: int, terms: int) -> bool:
        """Whether `count` pairs cost less here than a series of more than `terms` terms would."""
        return count <= terms * (_POLYLINE_SPEEDUP if self._polyline else 1)

    def means(self, s: Tensor, t: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        """The mean of each pair, from four vectors on the CPU."""
        slope, blur = t * cosines, t * sines
        means, step = torch.empty_like(s), max(1024 // (len(self._f.breaks) + 2), 1)
        with progress_bar(len(s), "nearly parallel rows", "pairs") as bar:
            for batch in torch.arange(len(s), device="cpu").split(step):
                means[batch] = self._integrate(
                    s[batch, None], slope[batch, None], blur[batch, None]
                )
                bar.update(len(batch))
        return means

    def _integrate(self, s: Tensor, slope: Tensor, blur: Tensor) -> Tensor:
        """E f(su) f(slope·u + blur·ξ), for each row of the three columns."""
        f = self._f
        flanks = f.breaks[:, None] + blur[:, :, None] * _AROUND_A_KINK
        flanks = flanks.masked_fill((f.spans > 4 * blur)[:, :, None], torch.nan).flatten(1)
        cuts = torch.cat([f.breaks / s, f.breaks / slope, flanks / slope], dim=1)
        owner, u, weights = gaussian_rule(cuts, f.radius)
        mean, std = (slope[owner] * u).flatten(), blur[owner].expand_as(u).flatten()
        if self._polyline:
            given_u = torch.where(
                std > 0, self._polyline.gaussian_means(mean, std), f.function(mean)
            )
        else:
            given_u = gaussian_means(f, mean, std)
        parts = (f.function(s[owner] * u) * given_u.view_as(u) * weights).sum(1)
        return s.new_zeros(len(s)).index_add_(0, owner, parts)
