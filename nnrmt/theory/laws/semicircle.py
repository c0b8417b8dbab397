"""The deformed semicircle of Wang and Zhu (2024), Theorems 2.1 and 4.1, also at a finite width."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from nnrmt.numerics.checks import non_negative
from nnrmt.theory.laws.deformed import DeformedLaw, stable_intervals, step_off
from nnrmt.theory.laws.law import Interval, Law
from nnrmt.theory.laws.population import Atoms, Population, Transforms


class DeformedSemicircle(DeformedLaw):
    """The law of a centred kernel √(width/n)(K − Φ), for the spectrum ν of Φ and γ = n/width.

    It solves β = ∫ x dν/(x·e − z) with e = −β/(1 + √γ β). At γ = 0 it is the semicircle ⊠ ν
    of Wang and Zhu (2024). `population` is a list of eigenvalues, or another law.

    At s = z/e and with g = ∫ x dν/(s − x), these reduce to 1/e² + √γ/e = 1/g.

    Examples:
        >>> import nnrmt
        >>> [round(edge, 6) for edge in nnrmt.DeformedSemicircle([1.0]).support()]
        [-2.0, 2.0]
    """

    def __init__(self, population: Law | ArrayLike, ratio: float = 0.0) -> None:
        super().__init__(population, non_negative("ratio", ratio))
        self._root = math.sqrt(self.ratio)

    @cached_property
    def atoms(self) -> Atoms:
        """The point masses: at 0 where Φ vanishes, and at −x/√γ where K does on Φ's eigenspace."""
        atoms = [(0.0, mass) for x, mass in self._nu.atoms if x == 0]
        atoms += [
            (-x / self._root, mass - 1 / self.ratio)
            for x, mass in self._nu.atoms
            if x > 0 and mass * self.ratio > 1 + 1e-12
        ]
        return sorted(atoms)

    def _pdf(self, t: np.ndarray) -> np.ndarray:
        # An atom at 0 lies inside the bulk, where its pole would drown the density.
        clearance = 1e-8 * self._nu.finest_scale if 0 in dict(self.atoms) else 0
        return super()._pdf(step_off(t, 0, clearance))

    def _factor(self, s: Transforms) -> tuple[np.ndarray, np.ndarray]:
        root = 1j * np.sqrt(-self.ratio - 4 / s.g)  # the one of the two that has Im e < 0
        e = self._solution(s.g, root)
        return e, e**2 * s.dg / (s.g**2 * root)

    def _solution(self, g: np.ndarray, root: np.ndarray) -> np.ndarray:
        """The factor e = 2/(root − √γ), in whichever form avoids cancellation."""
        return np.where(root.real > 0, g * (root + self._root) / 2, 2 / (root - self._root))

    def _excess_phase(self, e: np.ndarray) -> np.ndarray:
        if self.ratio < 1e-12:  # h(e) = (√γ e − log(1 + √γ e))/γ, which tends to e²/2
            return (e**2 / 2 - self._root * e**3 / 3).imag
        return (self._root * e.imag - np.angle(1 + self._root * e)) / self.ratio

    def _is_physical(self, s: Transforms, z: np.ndarray, dz: np.ndarray) -> np.ndarray:
        return z.imag > 0

    def _far_point(self, z: np.ndarray) -> np.ndarray:
        return z * (z / self._nu.mean - self._root)

    @np.errstate(all="ignore")
    def _gaps_from(self, intervals: np.ndarray) -> np.ndarray:
        def solution(sign: int, s: Transforms) -> np.ndarray:
            return self._solution(s.g.real, sign * np.sqrt(self.ratio + 4 / s.g.real))

        def instability(sign: int, w: np.ndarray) -> np.ndarray:  # ∫ x² dν/(s − x)², over β²
            s = self._nu.at(w)
            return -(s.g + s.z * s.dg / s.dz).real * (solution(sign, s) / s.g.real) ** 2

        gaps = []
        for sign in (-1, 1):
            w, cut = stable_intervals(partial(instability, sign), intervals, self._nu.bound)
            s = self._nu.at(w.ravel())
            gaps.append(self._snapped((s.z.real * solution(sign, s)).reshape(-1, 2), cut))
        return np.concatenate(gaps)

    def _pieces_from(self, intervals: np.ndarray) -> list[Interval]:
        # Where a gap passes from one root to the other, rounding leaves a speck between them.
        pieces = super()._pieces_from(intervals)
        return [(left, right) for left, right in pieces if right - left > 1e-6 * abs(left)]

    def _as_population(self) -> Population:
        return _SemicirclePopulation(self)


@dataclass(frozen=True)
class _SemicirclePopulation:
    """A deformed semicircle, to be shifted into the population of another law.

    Its own parameter is two-valued on the real line, so here w is z, and each point takes a solve.
    """

    law: DeformedSemicircle
    mean: float = 0.0

    @property
    def atoms(self) -> Atoms:
        return self.law.atoms

    @property
    def bound(self) -> float:
        return self.law.support()[1]

    @property
    def finest_scale(self) -> float:
        return self.bound

    def at(self, w: np.ndarray) -> Transforms:
        z = self._above_axis(w)
        point = self.law._point(self.law._solve(z))
        dm, dg = point.dm / point.dz, point.dg / point.dz
        descent = 1j * (np.abs(w.imag) - z.imag)
        m, g, dm, dg = (
            np.where(w.imag < 0, value.conj(), np.where(w.imag == 0, value.real, value))
            for value in (point.m + descent * dm, point.g + descent * dg, dm, dg)
        )
        return Transforms(w + 0j, m, g, np.ones_like(m), dm, dg, np.isfinite(w))

    def phase(self, w: np.ndarray) -> np.ndarray:
        return np.copysign(1, w.imag) * self.law._phase(self.law._solve(self._above_axis(w)))

    def far_parameter(self, z: np.ndarray) -> np.ndarray:
        return z

    def free_intervals(self) -> np.ndarray:
        pieces = self.law.pieces()
        apart = [(x, x) for x, _ in self.atoms if not any(a <= x <= b for a, b in pieces)]
        return np.r_[-math.inf, np.ravel(sorted(pieces + apart)), math.inf].reshape(-1, 2)

    def _above_axis(self, w: np.ndarray) -> np.ndarray:
        w = np.where(np.isfinite(w), w, 1j * self.bound)
        return w.real + 1j * np.maximum(np.abs(w.imag), self.law._height(w.real))
