"""The Marchenko–Pastur law, and its deformation MP(γ) ⊠ ν by a population with the spectrum ν."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nnrmt.errors import InputError
from nnrmt.numerics.checks import finite, positive
from nnrmt.numerics.roots import bisect
from nnrmt.numerics.tensors import as_array, warn_of_detaching
from nnrmt.theory.laws.deformed import DeformedLaw, StableIntervals, stable_intervals
from nnrmt.theory.laws.law import Interval, Law
from nnrmt.theory.laws.population import Atoms, Population, Transforms


class DeformedMarchenkoPastur(DeformedLaw):
    """The spectral law of a kernel K, for the spectrum ν of its mean Φ and the ratio γ = n/width.

    It solves z = s·e with e = 1 + γ ∫ x dν/(s − x), the equation of Marchenko and Pastur (1967).
    Louart, Liao and Couillet (2018) prove it for a CK. `population` is a list of eigenvalues, or
    another law.

    Examples:
        With fewer neurons than rows, the least eigenvalue is 0 and not the density's edge.

        >>> import nnrmt
        >>> law = nnrmt.DeformedMarchenkoPastur([1.0], ratio=4)
        >>> law.atoms, law.extremes()[0], round(law.support()[0], 6)
        ([(0.0, 0.75)], 0.0, 1.0)
    """

    def __init__(self, population: Law | ArrayLike, ratio: float) -> None:
        super().__init__(population, positive("ratio", ratio))
        self._listed = np.empty(0) if isinstance(population, Law) else as_array(population, float)

    @cached_property
    def atoms(self) -> Atoms:
        mass = max(1 - 1 / self.ratio, dict(self._nu.atoms).get(0.0, 0.0))
        return [(0.0, mass)] if mass > 0 else []

    @property
    def threshold(self) -> float:
        """The additive spike α above which an eigenvalue leaves the bulk.

        It is 1/∫ dν/(s* − x), where s* is the point that z(s) maps to the right edge.
        """
        return float(-1 / self._nu.at(self._right_edge).m.real[0])

    def outlier(self, spike: float) -> float | None:
        """Where an additive rank-one spike α puts its eigenvalue, or None if it stays in the bulk.

        The outlier is z(s) at the s > s* with α ∫ dν/(s − x) = 1. This is the D-transform rule
        that Benigni and Péché use, for K + αvvᵀ with a v that is independent of K. For a large
        eigenvalue of the population, as in a spiked covariance model, use `spike`.
        """
        if finite("spike", spike) <= self.threshold:
            return None
        far = self._nu.far_parameter(np.array([4 * (spike + self._nu.bound)])) + self._nu.bound
        w = bisect(lambda w: -spike * self._nu.at(w).m.real > 1, self._right_edge, far)
        return float(self._image(w).z.real[0])

    def spike(self, t: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """The sample eigenvalue of a population's eigenvalue t, and their vectors' squared overlap.

        Where z grows at t they are z(t) and t·z′(t)/z(t) (Baik, Ben Arous and Péché, 2005; Paul,
        2007). Elsewhere the eigenvalue sticks to an edge of the bulk, and the overlap is 0. The law
        is that of the bulk, so a t that the population lists once is left out of it.

        Examples:
            >>> import nnrmt
            >>> eigenvalue, overlap = nnrmt.MarchenkoPastur(0.25).spike([1.2, 3])
            >>> eigenvalue.round(3).tolist(), overlap.round(3).tolist()
            ([2.25, 3.375], [0.0, 0.833])
        """
        warn_of_detaching("the eigenvalue", t=t)
        given = as_array(t, float)
        if not (np.isfinite(given) & (given > 0)).all():
            raise InputError("t holds a population's eigenvalues: give finite numbers above 0.")
        found = self._spikes(given.ravel())
        for index, value in enumerate(given.ravel()):
            others = self._listed[~np.isclose(self._listed, value, rtol=1e-7, atol=0)]
            if len(others) == self._listed.size - 1 and others.any():
                bulk = DeformedMarchenkoPastur(others, self.ratio * len(others) / (len(others) + 1))
                found[:, index] = bulk._spikes(np.array([value]))[:, 0]
        eigenvalue, overlap = found.reshape(2, *given.shape)
        return eigenvalue, overlap

    @np.errstate(all="ignore")  # ν is evaluated at its own atoms, for their places alone
    def _spikes(self, t: np.ndarray) -> np.ndarray:
        """The eigenvalues and the overlaps of spikes that are no part of the population."""
        free = self._nu.free_intervals()
        ends = self._stable(free).ends
        bounds = self._nu.at(ends.ravel()).z.real.reshape(-1, 2)
        # The first stable interval that reaches t, or else the one in the same gap of ν below it.
        index = np.searchsorted(bounds[:-1, 1], t)
        gap_ends = free[np.searchsorted(free[:, 1], ends[:-1, 1]), 1]
        index -= t < np.r_[0, self._nu.at(gap_ends).z.real][index]
        w = bisect(lambda w: self._nu.at(w).z.real < t, *ends[index].T)
        s = self._nu.at(w)
        (z, dz, _), e, _ = self._deformed(s)
        is_outlier = (bounds[index, 0] < t) & ((t < bounds[index, 1]) | (index == len(ends) - 1))
        return np.stack([z.real, np.where(is_outlier, (dz / s.dz / e).real, 0.0)])

    def _factor(self, s: Transforms) -> tuple[np.ndarray, np.ndarray]:
        return 1 + self.ratio * s.g, self.ratio * s.dg

    def _excess_phase(self, e: np.ndarray) -> np.ndarray:
        return (e.imag - np.angle(e)) / self.ratio  # h(e) = (e − 1 − log e)/γ

    def _is_physical(self, s: Transforms, z: np.ndarray, dz: np.ndarray) -> np.ndarray:
        # z and s lie on one side of the axis; on the axis itself, z grows with s.
        return np.where(s.z.imag == 0, (dz / s.dz).real > 0, z.imag * s.z.imag > 0)

    def _far_point(self, z: np.ndarray) -> np.ndarray:
        return z - self.ratio * self._nu.mean

    def _gaps_from(self, intervals: np.ndarray) -> np.ndarray:
        return self._gaps_of(self._stable(intervals))

    @np.errstate(all="ignore")  # dz/ds is 0/0 at the hard edge of a population
    def _gaps_of(self, stable: StableIntervals) -> np.ndarray:
        return self._snapped(self._image(stable.ends.ravel()).z.real.reshape(-1, 2), stable.cut)

    def _stable(self, intervals: np.ndarray) -> StableIntervals:
        def instability(w: np.ndarray) -> np.ndarray:  # γ ∫ x² dν/(s − x)², which is 1 − dz/ds
            s = self._nu.at(w)
            return -self.ratio * (s.g + s.z * s.dg / s.dz).real

        return stable_intervals(instability, intervals, self._nu.bound)

    @cached_property
    def _right_edge(self) -> np.ndarray:
        """The parameter w of the point s* that z(s) maps to the right edge."""
        return self._stable(self._nu.free_intervals()[-1:]).ends[-1, :1]

    def _as_population(self) -> Population:
        return _MarchenkoPasturPopulation(self)


class MarchenkoPastur(DeformedMarchenkoPastur):
    """The spectrum of XXᵀ for X of shape (n, dim) with entries of variance 1/dim, at n/dim.

    Examples:
        >>> import nnrmt
        >>> nnrmt.MarchenkoPastur(0.25).support()
        (0.25, 2.25)
    """

    _GRADES = 14  # its density is exact however near to an edge

    def __init__(self, ratio: float) -> None:
        super().__init__([1.0], ratio)

    def _pdf(self, t: np.ndarray) -> np.ndarray:
        left, right = self.support()
        t = t.clip(left, right)
        root = np.sqrt((right - t) * (t - left))
        return root / (2 * math.pi * self.ratio * np.where(t > 0, t, 1))

    def support(self) -> Interval:
        root = math.sqrt(self.ratio)
        return ((1 - self.ratio) / (1 + root)) ** 2, (1 + root) ** 2

    def pieces(self) -> list[Interval]:
        return [self.support()]


@dataclass(frozen=True)
class _MarchenkoPasturPopulation:
    """A deformed Marchenko–Pastur law as the population of another."""

    law: DeformedMarchenkoPastur

    @property
    def atoms(self) -> Atoms:
        return self.law.atoms

    @property
    def mean(self) -> float:
        return self.law._nu.mean

    @property
    def bound(self) -> float:
        return self.law.support()[1]

    @property
    def finest_scale(self) -> float:
        return self.mean

    def at(self, w: np.ndarray) -> Transforms:
        return self.law._point(w)

    def phase(self, w: np.ndarray) -> np.ndarray:
        return self.law._phase(w)

    def far_parameter(self, z: np.ndarray) -> np.ndarray:
        return self.law._nu.far_parameter(self.law._far_point(z))

    def free_intervals(self) -> np.ndarray:
        return self._free_intervals

    @cached_property
    def _free_intervals(self) -> np.ndarray:
        stable = self.law._stable(self.law._nu.free_intervals())
        z, ends = self.law._gaps_of(stable), stable.ends
        ends[0, 0], ends[-1, 1] = -math.inf, math.inf
        # An atom at 0 that comes from γ > 1 lies inside a gap, and splits it.
        (around,) = np.nonzero((z[:, 0] < 0) & (z[:, 1] > 0))
        if not self.atoms or not around.size:
            return ends
        low, high = ends[around[0]]
        low = max(low, high - 4 * self.bound - 4 * abs(high))
        zero = bisect(lambda w: self.law._image(w).z.real < 0, [low], [high])
        return np.sort(np.r_[ends.ravel(), zero, zero]).reshape(-1, 2)
