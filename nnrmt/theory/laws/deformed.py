"""The solver that the deformed Marchenko–Pastur law and the deformed semicircle share.

Both have the Stieltjes transform m(z) = ∫ dν(x)/(x·e − z) for a scalar e(z), so both are read off
the population ν at the point s = z/e. A law supplies e as a function of s, and the rest is here:

- Off the real axis, `invert` solves z = s·e(s) by Newton's method, continued from far above.
- The distribution function is the imaginary part of the logarithmic potential, which is
  ∫ log(x·e − z) dν + h(e) with h known. So the density is never integrated.
- The edges and gaps follow from the rule of Silverstein and Choi (1995): a real z is off the
  support exactly if it is the image of a real s at which the fixed point is stable.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnrmt.errors import AccuracyError, InputError
from nnrmt.numerics.roots import bisect
from nnrmt.numerics.tensors import warn_of_detaching
from nnrmt.theory.laws.law import Interval, Law, mass_up_to
from nnrmt.theory.laws.population import DiscretePopulation, Population, Transforms

_NEAR_END = np.r_[0, np.geomspace(1e-13, 0.02, 24)]
_FINE = np.r_[_NEAR_END, np.linspace(0.04, 0.96, 47), 1 - _NEAR_END[::-1]]
_COARSE = np.array([0, 0.02, 0.25, 0.5, 0.75, 0.98, 1])


class ChartImage(NamedTuple):
    """The point z(w), its derivative dz/dw, and whether w is on the physical branch."""

    z: np.ndarray
    dz: np.ndarray
    physical: np.ndarray


class DeformedLaw(Law):
    """A law that is determined by a population ν and a ratio γ, through the scalar e(z)."""

    def __init__(self, population: Law | ArrayLike, ratio: float) -> None:
        warn_of_detaching("the law", population=population)
        self.ratio = ratio
        if not isinstance(population, Law):
            self._nu: Population = DiscretePopulation.of(population)
        elif (least := population.extremes()[0]) < -1e-14 * population.extremes()[1]:
            raise InputError(f"population reaches down to {least:.3g}: give a law on [0, ∞).")
        else:
            self._nu = population._as_population()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ratio={self.ratio:g})"

    @abstractmethod
    def _factor(self, s: Transforms) -> tuple[np.ndarray, np.ndarray]:
        """The factor e of z = s·e and its derivative de/dw, at the population's point s."""

    @abstractmethod
    def _excess_phase(self, e: np.ndarray) -> np.ndarray:
        """Im h(e), the term of the logarithmic potential that is not the population's."""

    @abstractmethod
    def _is_physical(self, s: Transforms, z: np.ndarray, dz: np.ndarray) -> np.ndarray:
        """Whether s solves for z on the branch that gives a Stieltjes transform."""

    @abstractmethod
    def _far_point(self, z: np.ndarray) -> np.ndarray:
        """A first guess at s(z), for z far from the support."""

    @abstractmethod
    def _gaps_from(self, intervals: np.ndarray) -> np.ndarray:
        """The intervals off this law's support that arise from the given free intervals of ν."""

    def support(self) -> Interval:
        return self._support

    def pieces(self) -> list[Interval]:
        return list(self._pieces)

    def _stieltjes(self, z: np.ndarray) -> np.ndarray:
        points = z.ravel()
        usable = np.isfinite(points)
        t, height = points.real[usable], points.imag[usable]
        m = np.where(np.isnan(points), np.nan, 0j)
        if usable.any():
            upper = self._transform(t + 1j * np.where(height == 0, self._height(t), abs(height)))
            m[usable] = np.where(height < 0, upper.conj(), upper)
        return m.reshape(z.shape)

    def _pdf(self, t: np.ndarray) -> np.ndarray:
        return self._on_support(t, self._density, beyond=0)

    def _cdf(self, t: np.ndarray) -> np.ndarray:
        continuous = self._on_support(t, self._continuous_cdf, beyond=self._continuous_mass)
        return np.clip(continuous + mass_up_to(t, self.atoms), 0, 1)

    def _on_support(
        self, t: np.ndarray, function: Callable[[np.ndarray], np.ndarray], beyond: float
    ) -> np.ndarray:
        left, right = self.support()
        values = np.where(np.isnan(t), np.nan, np.where(t >= right, beyond, 0.0))
        if (inside := (left < t) & (t < right)).any():
            values[inside] = function(self._just_above(t[inside]))
        return values

    def _height(self, t: np.ndarray) -> np.ndarray:
        return 1e-12 * (self._nu.finest_scale + np.abs(t))

    def _just_above(self, t: np.ndarray) -> np.ndarray:
        """Points that stand for t + i0, and keep clear of the rounding in the atoms' places."""
        for x, _ in self.atoms:
            t = step_off(t, x, 1e-8 * abs(x))
        return t + 1j * self._height(t)

    def _deformed(self, s: Transforms) -> tuple[ChartImage, np.ndarray, np.ndarray]:
        """The point z = s·e to which the population's point s maps, with e and de/dw."""
        e, de = self._factor(s)
        z, dz = s.z * e, s.dz * e + s.z * de
        return ChartImage(z, dz, s.physical & self._is_physical(s, z, dz)), e, de

    def _image(self, w: np.ndarray) -> ChartImage:
        return self._deformed(self._nu.at(w))[0]

    def _point(self, w: np.ndarray) -> Transforms:
        """This law's transforms at z(w). Its g at z equals the population's g at s."""
        s = self._nu.at(w)
        (z, dz, physical), e, de = self._deformed(s)
        return Transforms(z, s.m / e, s.g, dz, (s.dm - s.m * de / e) / e, s.dg, physical)

    def _solve(self, z: np.ndarray) -> np.ndarray:
        height = 8 * self._nu.bound * (2 + self.ratio)
        return invert(self._image, z, lambda z: self._nu.far_parameter(self._far_point(z)), height)

    def _transform(self, z: np.ndarray) -> np.ndarray:
        return self._point(self._solve(z)).m

    def _phase(self, w: np.ndarray) -> np.ndarray:
        e = self._factor(self._nu.at(w))[0]
        return self._nu.phase(w) + np.angle(e) + self._excess_phase(e)

    def _density(self, z: np.ndarray) -> np.ndarray:
        s = self._nu.at(self._solve(z))
        (z, dz, _), e, de = self._deformed(s)
        m = s.m / e - sum(mass / (x - z) for x, mass in self.atoms)
        # In a gap e is real on the axis, so that its slope accounts for all of Im e above it.
        in_gap = np.abs(e.imag) < 2 * z.imag * np.abs(de / dz)
        return np.where(in_gap, 0, m.imag.clip(0) / math.pi)

    def _continuous_cdf(self, z: np.ndarray) -> np.ndarray:
        w = self._solve(z)
        z = self._image(w).z  # with the same rounding as the phase, so that the atoms cancel
        of_atoms = sum(mass * np.angle(x - z) for x, mass in self.atoms)
        return (of_atoms - self._phase(w)) / math.pi

    @property
    def _continuous_mass(self) -> float:
        return 1 - sum(mass for _, mass in self.atoms)

    def _snapped(self, gaps: np.ndarray, cut: np.ndarray) -> np.ndarray:
        """The gaps, with the ends that stand for an atom or a hard edge made exact."""
        marks = np.array([0.0, *(x for x, _ in self.atoms)])
        nearest = marks[np.abs(gaps[..., None] - marks).argmin(axis=-1)]
        near = np.abs(gaps - nearest) <= 1e-6 * (np.abs(nearest) + self._nu.finest_scale)
        return np.where(
            (cut & near) | (np.abs(gaps) < 1e-20 * self._nu.finest_scale), nearest, gaps
        )

    def _pieces_from(self, intervals: np.ndarray) -> list[Interval]:
        return between(self._gaps_from(intervals))

    @cached_property
    def _pieces(self) -> list[Interval]:
        self.support()
        return self._pieces_from(self._nu.free_intervals())

    @cached_property
    def _support(self) -> Interval:
        """The outer edges, after a check that all the continuous mass lies between them."""
        free = self._nu.free_intervals()
        # They come from the outer intervals, or from the one after an atom at 0.
        pieces = self._pieces_from(free[sorted({0, 1, len(free) - 1})])
        if pieces and any(0 != x == pieces[0][0] for x, _ in self.atoms):
            pieces = self._pieces_from(free)
        mass = 0.0
        if pieces:
            left, right = pieces[0][0], pieces[-1][1]
            edges = np.array([left, right])
            outside = edges + 1e-6 * (np.abs(edges) + self._nu.finest_scale) * np.array([-1, 1])
            mass = float(np.ptp(self._continuous_cdf(self._just_above(outside))))
        if not pieces or not abs(mass - self._continuous_mass) < 1e-6:
            raise AccuracyError(
                f"the density of {self} has mass {mass:.6f} where {self._continuous_mass:.6f} is "
                "due: the ratio, or the range of the population, is too extreme to resolve."
            )
        return left, right


def step_off(t: np.ndarray, x: float, clearance: float) -> np.ndarray:
    """Move the points t that are within `clearance` of x out to that distance."""
    return np.where(np.abs(t - x) < clearance, x + np.copysign(clearance, t - x), t)


Chart = Callable[[np.ndarray], ChartImage]
Start = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")  # a Newton step may overflow; such a point is simply tried again
def invert(chart: Chart, z: np.ndarray, start: Start, height: float) -> np.ndarray:
    """Solve chart(w).z = z for w, where Im z > 0. `start` guesses w at `height` and above.

    The physical solution is unique, so one that passes the chart's test is right however it was
    found. Most points therefore start from their neighbours, and only the rest walk down.
    """
    w, solved = np.empty_like(z), np.zeros(len(z), dtype=bool)
    if len(z) > 48:
        few = np.argsort(z.real)[::6]
        guess = np.interp(z.real, z.real[few], invert(chart, z[few], start, height))
        w, solved = _newton(chart, z, guess, steps=10, accuracy=1e-14)
    if not solved.all():
        w[~solved] = _walk(chart, z[~solved], start, height)
    return w


def _walk(chart: Chart, z: np.ndarray, start: Start, height: float) -> np.ndarray:
    """Follow the solution down to z from far above it, in steps that shrink where one fails."""
    heights = np.maximum(height, 2 * np.abs(z))
    top, stride = z.real + 1j * heights, np.full(len(z), 0.2)
    w = _newton(chart, top, start(top), steps=20, accuracy=1e-3)[0]
    for _ in range(400):
        (active,) = np.nonzero(heights > z.imag)
        if not active.size:
            # Rounding may keep the last digits out of reach, but the others are worth keeping.
            polished = _newton(chart, z, w, steps=8, accuracy=1e-14)[0]
            return np.where(_newton(chart, z, polished, steps=1, accuracy=1e-2)[1], polished, w)
        lower = np.maximum(heights[active] * stride[active], z.imag[active])
        moved, arrived = _newton(chart, z.real[active] + 1j * lower, w[active], 6, accuracy=1e-2)
        w[active[arrived]], heights[active[arrived]] = moved[arrived], lower[arrived]
        stride[active] = np.maximum(stride[active] ** np.where(arrived, 1.6, 0.4), 1e-4)
    raise AccuracyError(
        f"the law's equation could not be solved near {z[heights > z.imag][0].real:.6g}: "
        "its population may span too many orders of magnitude."
    )


def _newton(
    chart: Chart, z: np.ndarray, w: np.ndarray, steps: int, accuracy: float
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method, until z is met to `accuracy` times its height, or to within rounding."""
    w, solved, active = w.copy(), np.zeros(len(z), dtype=bool), np.arange(len(z))
    for _ in range(steps):
        image, goal = chart(w[active]), z[active]
        miss = image.z - goal
        rounding = 8e-15 * (np.abs(goal) + np.abs(w[active] * image.dz))
        met = (np.abs(miss) <= accuracy * goal.imag + rounding) & (image.z.imag > 0)
        solved[active] = met & image.physical
        w[active[~met]] -= (miss / image.dz)[~met]
        active = active[~met]
        if not active.size:
            break
    return w, solved


class StableIntervals(NamedTuple):
    """The intervals of w on which the fixed point is stable. Their images are off the support.

    Attributes:
        ends: The intervals, in order, of shape (count, 2).
        cut: Which of the ends are only the end of a gap of the population, with the fixed point
            still stable. Such an end maps to an atom, 0 or infinity, and any other to an edge.
    """

    ends: np.ndarray
    cut: np.ndarray


@np.errstate(all="ignore")
def stable_intervals(
    instability: Callable[[np.ndarray], np.ndarray], intervals: np.ndarray, scale: float
) -> StableIntervals:
    """Find the parts of the given intervals of w on which `instability` is below 1.

    This is the general way to an edge: a grid brackets each crossing, and bisection finds it.
    `scale` is the usual size of w.
    """

    def measure(w: np.ndarray) -> np.ndarray:
        return np.nan_to_num(instability(w.ravel()), nan=np.inf).reshape(w.shape)

    if len(intervals) > 64:  # Most spaces between a population's eigenvalues are far from stable.
        least = measure(_spread(intervals, _COARSE, scale)).min(axis=1)
        promising = (least < max(3, np.sort(least)[32])) | np.isinf(intervals).any(axis=1)
        intervals = intervals[promising]

    # A gap that has only just opened is narrow, so look again around the most stable point.
    w = _spread(intervals, _FINE, scale)
    values = measure(w)
    best = values.argmin(axis=1).clip(2, len(_FINE) - 3)
    closer = _spread(intervals, np.linspace(_FINE[best - 1], _FINE[best + 1], 32, axis=1), scale)
    w, values = np.hstack([w, closer]), np.hstack([values, measure(closer)])
    order = w.argsort(axis=1)

    stable = np.pad(np.take_along_axis(values, order, axis=1) < 1, ((0, 0), (1, 1)))
    w = np.pad(np.take_along_axis(w, order, axis=1), ((0, 0), (1, 1)), mode="edge")
    row, column = np.nonzero(stable[:, 1:] != stable[:, :-1])
    opens = ~stable[row, column]
    inside, outside = w[row, column + opens], w[row, column + ~opens]
    ends = bisect(lambda points: measure(points) < 1, inside, outside)
    return StableIntervals(ends.reshape(-1, 2), np.isin(column, [0, w.shape[1] - 2]).reshape(-1, 2))


def _spread(intervals: np.ndarray, shares: np.ndarray, scale: float) -> np.ndarray:
    """Points at the given shares of the way along each interval, which may be a half-line."""
    low, high = intervals[:, :1], intervals[:, 1:]
    w = np.where(np.isinf(low), high - scale * (1 / shares - 1), low + (high - low) * shares)
    w = np.where(np.isinf(high), low + scale * shares / (1 - shares), w)
    # Closer than this to an end, which is a pole or an edge, there is only rounding.
    ends = intervals.clip(-1e14 * scale, 1e14 * scale)
    margin = np.minimum(1e-9 * np.abs(ends) + 1e-30 * scale, 1e-3 * np.diff(ends))
    return w.clip(ends[:, :1] + margin[:, :1], ends[:, 1:] - margin[:, 1:])


def between(gaps: np.ndarray) -> list[Interval]:
    """The pieces of a support, which are the intervals left between its gaps."""
    gaps = np.sort(gaps, axis=1)
    gaps = gaps[gaps[:, 0].argsort()]
    left, right = np.maximum.accumulate(gaps[:-1, 1]), gaps[1:, 0]
    return list(zip(left[left < right].tolist(), right[left < right].tolist(), strict=True))
