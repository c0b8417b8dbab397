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
        elif (least := population.extremes()[0]) < 0:
            raise InputError(f"population reaches down to {least:.3g}: give a law on [0, ∞).")
        else:
            self._nu = population._as_population()
        self._scale = self._nu.mean * (1 + math.sqrt(ratio))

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

    def stieltjes(self, z: ArrayLike) -> np.ndarray:
        points = np.array(z, dtype=complex).ravel()
        usable = np.isfinite(points)
        t, height = points.real[usable], points.imag[usable]
        m = np.where(np.isnan(points), np.nan, 0j)
        if usable.any():
            upper = self._transform(t + 1j * np.where(height == 0, self._height(t), abs(height)))
            m[usable] = np.where(height < 0, upper.conj(), upper)
        return m.reshape(np.shape(z))[()]

    def pdf(self, t: ArrayLike) -> np.ndarray:
        def density(z: np.ndarray) -> np.ndarray:
            m = self._transform(z) - sum(mass / (x - z) for x, mass in self.atoms)
            # In a gap, all that is left is of the order of the height above the axis.
            return np.where(m.imag * self._scale > 1e-9, m.imag / math.pi, 0)

        return self._on_support(t, density, beyond=0)[()]

    def cdf(self, t: ArrayLike) -> np.ndarray:
        continuous = self._on_support(t, self._continuous_cdf, beyond=self._continuous_mass)
        return np.clip(continuous + mass_up_to(np.asarray(t, dtype=float), self.atoms), 0, 1)

    def _on_support(
        self, t: ArrayLike, function: Callable[[np.ndarray], np.ndarray], beyond: float
    ) -> np.ndarray:
        t, (left, right) = np.asarray(t, dtype=float), self.support()
        values = np.where(np.isnan(t), np.nan, np.where(t >= right, beyond, 0.0))
        if (inside := (left < t) & (t < right)).any():
            values[inside] = function(self._just_above(t[inside]))
        return values

    def _height(self, t: np.ndarray) -> np.ndarray:
        return 1e-12 * (self._scale + np.abs(t))

    def _just_above(self, t: np.ndarray) -> np.ndarray:
        """Points that stand for t + i0, and keep clear of the poles of the atoms."""
        clearance = 1e-8 * self._scale
        for x, _ in self.atoms:
            t = np.where(np.abs(t - x) < clearance, x + np.copysign(clearance, t - x), t)
        return t + 1j * self._height(t)

    def _image(self, w: np.ndarray) -> Image:
        s = self._nu.at(w)
        e, de = self._factor(s)
        z, dz = s.z * e, s.dz * e + s.z * de
        return Image(z, dz, s.physical & self._is_physical(s, z, dz))

    def _solve(self, z: np.ndarray) -> np.ndarray:
        height = 8 * self._nu.bound * (2 + self.ratio)
        return invert(self._image, z, lambda z: self._nu.far_parameter(self._far_point(z)), height)

    def _transform(self, z: np.ndarray) -> np.ndarray:
        s = self._nu.at(self._solve(z))
        return s.m / self._factor(s)[0]

    def _phase(self, w: np.ndarray) -> np.ndarray:
        e = self._factor(self._nu.at(w))[0]
        return self._nu.phase(w) + np.angle(e) + self._excess_phase(e)

    def _continuous_cdf(self, z: np.ndarray) -> np.ndarray:
        of_atoms = sum(mass * np.angle(x - z) for x, mass in self.atoms)
        return (of_atoms - self._phase(self._solve(z))) / math.pi

    @property
    def _continuous_mass(self) -> float:
        return 1 - sum(mass for _, mass in self.atoms)

    @cached_property
    def _pieces(self) -> list[Interval]:
        return between(self._gaps_from(self._nu.free_intervals()), self._scale)

    @cached_property
    def _support(self) -> Interval:
        """The outer edges, checked: between them must lie all the mass that the atoms leave."""
        outer = self._nu.free_intervals()[[0, -1]]
        pieces = self._pieces if self.atoms else between(self._gaps_from(outer), self._scale)
        mass = 0.0
        if pieces:
            left, right = pieces[0][0], pieces[-1][1]
            margin = 1e-6 * (right - left) * np.array([-1, 1])
            mass = np.ptp(self._continuous_cdf(self._just_above(margin + [left, right])))
        if not pieces or not abs(mass - self._continuous_mass) < 1e-6:
            raise AccuracyError(
                f"the density of {self} has mass {mass:.6f} where {self._continuous_mass:.6f} is "
                "due: the ratio, or the range of the population, is too extreme to resolve."
            )
        return left, right
