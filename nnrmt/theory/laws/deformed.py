"""What the two deformed laws share.

Both have m(z) = ∫ dν(x)/(x·e − z) for a scalar e(z), so both are read off the population ν at the
point s = z/e. Their logarithmic potential is ∫ log(x·e − z) dν + h(e) with h known, which gives
the distribution function in closed form, with no integration of the density.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nnrmt.errors import AccuracyError, InputError
from nnrmt.theory.laws.continuation import Image, invert
from nnrmt.theory.laws.edges import between
from nnrmt.theory.laws.law import Interval, Law, mass_up_to
from nnrmt.theory.laws.population import Eigenvalues, Point, Population


class DeformedLaw(Law):
    def __init__(self, population: Law | ArrayLike, ratio: float) -> None:
        self.ratio = ratio
        if not isinstance(population, Law):
            self._nu: Population = Eigenvalues.of(population)
        elif (least := population.extremes()[0]) < -1e-14 * population.extremes()[1]:
            raise InputError(f"population reaches down to {least:.3g}: give a law on [0, ∞).")
        else:
            self._nu = population._as_population()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(ratio={self.ratio:g})"

    @abstractmethod
    def _factor(self, s: Point) -> tuple[np.ndarray, np.ndarray]:
        """e and de/dw, at the point s of the population."""

    @abstractmethod
    def _excess_phase(self, e: np.ndarray) -> np.ndarray:
        """Im h(e)."""

    @abstractmethod
    def _is_physical(self, s: Point, z: np.ndarray, dz: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _far_point(self, z: np.ndarray) -> np.ndarray:
        """Roughly s(z), far from the support."""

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
        return 1e-12 * (self._nu.grain + np.abs(t))

    def _just_above(self, t: np.ndarray) -> np.ndarray:
        """Points that stand for t + i0, and keep clear of the rounding in the atoms' places."""
        for x, _ in self.atoms:
            t = step_off(t, x, 1e-8 * abs(x))
        return t + 1j * self._height(t)

    def _deformed(self, s: Point) -> tuple[Image, np.ndarray, np.ndarray]:
        """The image of the population's point s, with e and de/dw."""
        e, de = self._factor(s)
        z, dz = s.z * e, s.dz * e + s.z * de
        return Image(z, dz, s.physical & self._is_physical(s, z, dz)), e, de

    def _image(self, w: np.ndarray) -> Image:
        return self._deformed(self._nu.at(w))[0]

    def _point(self, w: np.ndarray) -> Point:
        """This law's own transforms, at z(w). Its g is the population's."""
        s = self._nu.at(w)
        (z, dz, physical), e, de = self._deformed(s)
        return Point(z, s.m / e, s.g, dz, (s.dm - s.m * de / e) / e, s.dg, physical)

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
        near = np.abs(gaps - nearest) <= 1e-6 * (np.abs(nearest) + self._nu.grain)
        return np.where((cut & near) | (np.abs(gaps) < 1e-20 * self._nu.grain), nearest, gaps)

    def _pieces_from(self, intervals: np.ndarray) -> list[Interval]:
        return between(self._gaps_from(intervals))

    @cached_property
    def _pieces(self) -> list[Interval]:
        self.support()
        return self._pieces_from(self._nu.free_intervals())

    @cached_property
    def _support(self) -> Interval:
        """The outer edges, checked: between them must lie all the mass that the atoms leave."""
        free = self._nu.free_intervals()
        # They come from the outer intervals, or from the one after an atom at 0.
        pieces = self._pieces_from(free[sorted({0, 1, len(free) - 1})])
        if pieces and any(0 != x == pieces[0][0] for x, _ in self.atoms):
            pieces = self._pieces_from(free)
        mass = 0.0
        if pieces:
            left, right = pieces[0][0], pieces[-1][1]
            edges = np.array([left, right])
            outside = edges + 1e-6 * (np.abs(edges) + self._nu.grain) * np.array([-1, 1])
            mass = float(np.ptp(self._continuous_cdf(self._just_above(outside))))
        if not pieces or not abs(mass - self._continuous_mass) < 1e-6:
            raise AccuracyError(
                f"the density of {self} has mass {mass:.6f} where {self._continuous_mass:.6f} is "
                "due: the ratio, or the range of the population, is too extreme to resolve."
            )
        return left, right


def step_off(t: np.ndarray, x: float, clearance: float) -> np.ndarray:
    return np.where(np.abs(t - x) < clearance, x + np.copysign(clearance, t - x), t)
