"""E f(u)f(v) by the arc-cosine formulas, by Mehler's series or by quadrature, as f allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.quadrature import (
    Piecewise,
    density,
    gaussian_means,
    gaussian_rule,
    hermite,
    legendre_rule,
)
from nnrmt.theory.gaussian.mehler import Expansion, MehlerSeries
from nnrmt.theory.gaussian.pairs import Pairs, PairTile
from nnrmt.theory.gaussian.price import Integrals, Slopes

_TILE = 2**16  # entries, which stay in the cache through all the terms of a series
_MEAN_ABS = math.sqrt(2 / math.pi)  # E|ξ|
_POINTS_PER_OCTAVE = 64
_LONGEST_SERIES = 8192
_MOST_BREAKS = 16
# The conditional mean rounds each kink over a few standard deviations, and panels end here.
_AROUND_A_KINK = torch.tensor([-7.0, -2.5, 2.5, 7.0], dtype=torch.float64, device="cpu")
_POLYLINE_SPEEDUP = 20
_SLOPE_TOLERANCE = 1e-10  # the derivative of a series errs by this times the number of its terms
_TINY = 1e-50
_LEAST_SINE = 1e-5  # at which the quadrature takes the slopes of a parallel pair


def integrals_of(
    piecewise: Callable[[float], Piecewise], scales: Tensor, tolerance: float
) -> Integrals:
    """The means of f and of its products, for variables with this (positions, samples) table of
    standard deviations. `piecewise(s)` is f, analysed for scales up to s.

    Each product errs by at most `tolerance`, or f's own error, relative to the diagonal.
    """
    scales = scales.detach()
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
class HalfLines(Integrals):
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

    def suited_to(self, scales: Tensor) -> "HalfLines":
        """The same function, less a value of its own at 0 if no scale is 0 to meet that."""
        return replace(self, at_zero=self.constant) if scales.all() else self

    def _means(self, scales: Tensor) -> Tensor:
        return torch.where(scales > 0, self.constant + self.fold * _MEAN_ABS * scales, self.at_zero)

    def _slopes(self, scales: Tensor) -> Tensor:
        return torch.full_like(scales, self.fold * _MEAN_ABS)

    def _pair_means(self, pairs: Pairs) -> Tensor:
        """The even and the odd parts of f are uncorrelated, so their expectations add up."""
        if not (self.fold or self.slope):
            total = self._arcsine_law(pairs, self.constant, self.step)
        else:
            total = self._arcsine_law(pairs, self.slope, self.fold).mul_(pairs.covariances)
            if self.fold:
                total.addcdiv_(pairs.products, pairs.cosecants, value=(self.fold * _MEAN_ABS) ** 2)
            if self.step:
                s, t = pairs.sides
                total.add_(pairs.arcsines, alpha=(self.step * _MEAN_ABS) ** 2)
                total.addcmul_(s + t, pairs.cosines, value=self.step * self.slope * _MEAN_ABS)
            if self.constant:
                total.add_(torch.add(*pairs.sides), alpha=self.constant * self.fold * _MEAN_ABS)
                total.add_(self.constant**2)
        if self.at_zero != self.constant:
            s, t = pairs.sides
            total = torch.where((s > 0) & (t > 0), total, self._means(s) * self._means(t))
        return total

    def _pair_slopes(self, pairs: Pairs) -> Slopes:
        (s, t), ramp = pairs.sides, self.fold * _MEAN_ABS
        by_c = self._arcsine_law(pairs, self.slope, self.fold)
        by_s, by_t = (
            torch.addcdiv(ramp * self._level(other), other, pairs.cosecants, value=ramp**2)
            for other in (t, s)
        )
        if self.step:  # these terms depend on c only through the cosine ρ = c/st
            cross = self.step * self.slope * _MEAN_ABS
            turns = pairs.cosecants * (self.step * _MEAN_ABS) ** 2
            if cross:
                turns.add_(s + t, alpha=cross)
                by_s.add_(pairs.cosines, alpha=cross)
                by_t.add_(pairs.cosines, alpha=cross)
            is_fixed = (s == 0) | (t == 0) | (pairs.cosines.abs() == 1)
            by_c += turns.div_(pairs.products).masked_fill_(is_fixed, 0)
            by_s.addcmul_(turns.mul_(pairs.cosines), t, value=-1)
            by_t.addcmul_(turns, s, value=-1)
        return Slopes(by_c, by_s, by_t)

    def _level(self, scales: Tensor) -> Tensor:
        return torch.full_like(scales, self.constant).masked_fill_(scales == 0, self.at_zero)

    @staticmethod
    def _arcsine_law(pairs: Pairs, constant: float, step: float) -> Tensor:
        """E g(u)g(v) for g = constant + step·sign, in a new tensor."""
        if not step:
            return torch.full_like(pairs.cosines, constant**2)
        level = pairs.cosines.new_full((), constant**2)
        return torch.add(level, pairs.arcsines, alpha=(step * _MEAN_ABS) ** 2)


class SeriesOrQuadrature(Integrals):
    """Mehler's series, with a quadrature for the pairs that are too nearly parallel for it.

    The series grows longer once that costs less than the quadratures that it spares.
    """

    def __init__(self, f: Piecewise, scales: Tensor, tolerance: float) -> None:
        self._f, self._scales, self._tolerance = f, scales, max(tolerance, f.error)
        self._series = MehlerSeries(f, scales, 16, self._tolerance)
        self._direct, self._done_directly = DirectQuadrature(f, float(scales.max())), 0
        self._squares = self._series.expansion.at(scales, slice(-1, None))[0]

    def _means(self, scales: Tensor) -> Tensor:
        return self._series.expansion.at(scales, slice(1))[0]

    def _pair_means(self, pairs: Pairs) -> Tensor:
        closeness, closest, beyond = self._sort_out(pairs)
        means = self._series.sum(pairs, closeness, closest)
        if beyond:
            means[beyond] = self._direct.means(*pairs.geometry_at(beyond)).to(means)
        # Exact equality matters at depth, where a kink turns an error δ in a cosine into √δ.
        squares = pairs.tile.sides(self._squares)[0]
        means[pairs.identical] = squares.expand_as(means)[pairs.identical]
        return means

    def _slopes(self, scales: Tensor) -> Tensor:
        return _slope_of_the_mean(self._finer._series.expansion, scales.clamp_min(self._least))

    def _pair_slopes(self, pairs: Pairs) -> Slopes:
        finer, is_random = self._finer, pairs.sides[0].minimum(pairs.sides[1]) > 0
        pairs = pairs.rescaled(finer._scales)
        (s, t), (closeness, closest, beyond) = pairs.sides, finer._sort_out(pairs)
        by_c, by_s, by_t = (
            finer._series.sum(pairs, closeness, closest, derivatives).div_(unit)
            for derivatives, unit in [((1, 1), pairs.products), ((2, 0), s), ((0, 2), t)]
        )
        if beyond:
            found = finer._direct.slopes(*pairs.geometry_at(beyond)).to(by_c)
            by_c[beyond], by_s[beyond], by_t[beyond] = found.unbind(1)
        if len((same := pairs.identical)[0]):
            half = _slope_of_the_mean(finer._square, pairs.scales_at(same)[0]) / 2
            by_s[same], by_t[same] = half, half
            by_c[same] = 0
        return Slopes(by_c.where(is_random, 0) if self._jumps_at_zero else by_c, by_s, by_t)

    @cached_property
    def _near_zero(self) -> list[float]:
        z = torch.tensor([-_TINY, 0, _TINY], dtype=torch.float64, device="cpu")
        return self._f.function(z).tolist()

    @property
    def _jumps_at_zero(self) -> bool:
        return abs(self._near_zero[2] - self._near_zero[0]) > _TINY**0.5

    @property
    def _least(self) -> float:
        """The least scale at which slopes are taken. Below it, rounding hides how f varies."""
        return (
            _TINY if self._jumps_at_zero or self._near_zero.count(self._near_zero[1]) == 1 else 1e-6
        )

    @cached_property
    def _finer(self) -> "SeriesOrQuadrature":
        """The same method, with the scales and the tolerance that the slopes need."""
        scales = self._scales.clamp_min(self._least)
        return SeriesOrQuadrature(self._f, scales, min(self._tolerance, _SLOPE_TOLERANCE))

    @cached_property
    def _square(self) -> Expansion:
        """The first coefficients of f², whose mean is that of an identical pair."""
        f = self._f
        return Expansion(replace(f, function=lambda z: f.function(z).square()), self._scales, 3)

    def _sort_out(self, pairs: Pairs) -> tuple[Tensor, float, tuple[Tensor, ...]]:
        """|ρ| of the pairs that count, its maximum, and the pairs beyond the series' reach."""
        closeness, tile = pairs.cosines.abs(), pairs.tile
        closeness[pairs.identical] = 0
        if tile.columns and tile.rows.stop == tile.columns.stop:
            closeness.tril_(closeness.shape[2] - closeness.shape[1])
        closest = float(closeness.max())
        while closest > self._series.reach:
            beyond = (closeness > self._series.reach).nonzero(as_tuple=True)
            count, length = self._done_directly + len(beyond[0]), self._series.length
            if length == _LONGEST_SERIES or self._direct.costs_less(count, length):
                self._done_directly = count
                return closeness, closest, beyond
            length = min(4 * length, _LONGEST_SERIES)
            self._series = MehlerSeries(self._f, self._scales, length, self._tolerance)
        return closeness, closest, ()


def _slope_of_the_mean(expansion: Expansion, scales: Tensor) -> Tensor:
    return expansion.at(scales, slice(2, 3))[0] * math.sqrt(2) / scales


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

    def gaussian_means(self, mean: Tensor, std: Tensor, degree: int) -> Tensor:
        """E f(mean + std·ξ)·He(ξ) for Hermite's polynomial of degree 0, 1 or 2, and std > 0."""
        offsets = mean[:, None] - self.breaks
        scores = offsets / std[:, None]
        beyond, at = torch.special.ndtr(scores), density(scores)
        if degree == 2:
            return std * (at @ self.bends) - (scores * at) @ self.jumps
        if degree == 1:
            return std * (self.slope + beyond @ self.bends) + at @ self.jumps
        ramps = offsets * beyond + std[:, None] * at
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
        return self._moments(s, t * cosines, t * sines, [(0, 0)])[0]

    def slopes(self, s: Tensor, t: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        """The three `Slopes` of each pair, (pairs, 3), by differentiating the Gaussian density."""
        is_parallel = cosines.abs() == 1
        sines = sines.masked_fill(is_parallel, _LEAST_SINE)
        cosines = torch.where(is_parallel, cosines * math.sqrt(1 - _LEAST_SINE**2), cosines)
        outer, mixed, inner = self._moments(s, t * cosines, t * sines, [(2, 0), (1, 1), (0, 2)])
        shear = mixed * cosines / sines
        by_cosine = (mixed / sines - inner * cosines / sines**2).masked_fill(is_parallel, 0)
        turn = by_cosine * cosines
        return torch.stack(
            [by_cosine / (s * t), (outer - shear - turn) / s, (inner + shear - turn) / t], dim=1
        )

    def _moments(
        self, s: Tensor, slope: Tensor, blur: Tensor, degrees: list[tuple[int, int]]
    ) -> Tensor:
        """E f(su) f(slope·u + blur·ξ) He_i(u) He_j(ξ), for each (i, j) and each of the pairs."""
        moments, step = s.new_empty(len(degrees), len(s)), max(1024 // (len(self._f.breaks) + 2), 1)
        with progress_bar(len(s), "nearly parallel rows", "pairs") as bar:
            for batch in torch.arange(len(s), device="cpu").split(step):
                columns = s[batch, None], slope[batch, None], blur[batch, None]
                moments[:, batch] = self._integrate(*columns, degrees=degrees)
                bar.update(len(batch))
        return moments

    def _integrate(
        self, s: Tensor, slope: Tensor, blur: Tensor, degrees: list[tuple[int, int]]
    ) -> Tensor:
        f = self._f
        flanks = f.breaks[:, None] + blur[:, :, None] * _AROUND_A_KINK
        flanks = flanks.masked_fill((f.spans > 4 * blur)[:, :, None], torch.nan).flatten(1)
        cuts = torch.cat([f.breaks / s, f.breaks / slope, flanks / slope], dim=1)
        owner, u, weights = gaussian_rule(cuts, f.radius)
        mean, std = (slope[owner] * u).flatten(), blur[owner].expand_as(u).flatten()
        weights = weights * f.function(s[owner] * u)
        parts = [
            (weights * hermite(u, i) * self._given_u(mean, std, j).view_as(u)).sum(1)
            for i, j in degrees
        ]
        return s.new_zeros(len(degrees), len(s)).index_add_(1, owner, torch.stack(parts))

    def _given_u(self, mean: Tensor, std: Tensor, degree: int) -> Tensor:
        if self._polyline is None:
            return gaussian_means(self._f, mean, std, degree)
        means = self._polyline.gaussian_means(mean, std, degree)
        return torch.where(std > 0, means, self._f.function(mean))
