"""The deformed semicircle of [WZ] Theorems 2.1 and 4.1, and its form at a finite width."""

import math
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from nnrmt.numerics.checks import non_negative
from nnrmt.theory.laws.deformed import DeformedLaw
from nnrmt.theory.laws.edges import stable_intervals
from nnrmt.theory.laws.law import Law
from nnrmt.theory.laws.population import Atoms, Point


class DeformedSemicircle(DeformedLaw):
    """The law of √(width/n)(K − Φ), for the population spec Φ and the ratio γ = n/width.

    It solves β = ∫ x dν/(x·e − z) with e = −β/(1 + √γ β). At γ = 0 it is the semicircle ⊠ ν.
    `population` is a list of eigenvalues, or another law.

    At s = z/e and with g = ∫ x dν/(s − x), these reduce to 1/e² + √γ/e = 1/g.
    """

    def __init__(self, population: Law | ArrayLike, ratio: float = 0.0) -> None:
        super().__init__(population, non_negative("ratio", ratio))
        self._root = math.sqrt(self.ratio)

    @cached_property
    def atoms(self) -> Atoms:
        """0 where Φ vanishes, and −x/√γ where K vanishes on an eigenspace of Φ."""
        atoms = [(0.0, mass) for x, mass in self._nu.atoms if x == 0]
        crowded = [(x, mass) for x, mass in self._nu.atoms if x > 0 and mass * self.ratio > 1]
        return sorted(atoms + [(-x / self._root, mass - 1 / self.ratio) for x, mass in crowded])

    def _factor(self, s: Point) -> tuple[np.ndarray, np.ndarray]:
        root = 1j * np.sqrt(-self.ratio - 4 / s.g)  # the one of the two that has Im e < 0
        e = self._solution(s.g, root)
        return e, e**2 * s.dg / (s.g**2 * root)

    def _solution(self, g: np.ndarray, root: np.ndarray) -> np.ndarray:
        """e = 2/(root − √γ), in whichever form does not cancel."""
        return np.where(root.real > 0, g * (root + self._root) / 2, 2 / (root - self._root))

    def _excess_phase(self, e: np.ndarray) -> np.ndarray:
        if self.ratio < 1e-12:  # h(e) = (√γ e − log(1 + √γ e))/γ, which tends to e²/2
            return (e**2 / 2 - self._root * e**3 / 3).imag
        return (self._root * e.imag - np.angle(1 + self._root * e)) / self.ratio

    def _is_physical(self, s: Point, z: np.ndarray, dz: np.ndarray) -> np.ndarray:
        return z.imag > 0

    def _far_point(self, z: np.ndarray) -> np.ndarray:
        return z * (z / self._nu.mean - self._root)

    @np.errstate(all="ignore")
    def _gaps_from(self, intervals: np.ndarray) -> np.ndarray:
        def solution(sign: int, s: Point) -> np.ndarray:
            return self._solution(s.g.real, sign * np.sqrt(self.ratio + 4 / s.g.real))

        def instability(sign: int, w: np.ndarray) -> np.ndarray:  # ∫ x² dν/(s − x)², over β²
            s = self._nu.at(w)
            return -(s.g + s.z * s.dg / s.dz).real * (solution(sign, s) / s.g.real) ** 2

        gaps = []
        for sign in (-1, 1):
            w = stable_intervals(partial(instability, sign), intervals, self._nu.bound)
            s = self._nu.at(w.ravel())
            gaps.append((s.z.real * solution(sign, s)).reshape(-1, 2))
        return np.concatenate(gaps)
