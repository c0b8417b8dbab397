"""The left edge of K + F in closed form, for a sample covariance K of mean Φ and a fixed F.

With (a_k, u_k) the eigenpairs of tΦ + F, let z(t) < min a_k solve
Σ u_kᵀΦu_k/(a_k − z) = width·(1/t − 1). The edge is the largest z(t) over t in (0, 1).
"""

import math

import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit
from torch import Tensor

from nnrmt.numerics.roots import bisect

_REACH = 0.15  # in log t: how far from its own t an eigendecomposition is used


class Pencil:
    """It keeps the eigenvalues to first order around one t, which nearby widths share."""

    def __init__(self, phi: Tensor, fixed: Tensor) -> None:
        self._phi, self._fixed = phi, fixed
        self._expand(1.0)

    def edge(self, width: int) -> tuple[float, Tensor]:
        """The edge, and the mean resolvent there."""
        t = self._best(width)
        for _ in range(8):
            if abs(math.log(t / self._t)) < _REACH:
                break
            self._expand(t)
            t = self._best(width)
        edge = self._z(t, width)
        gaps = torch.from_numpy(self._values + (t - self._t) * self._slopes - edge)
        return edge, (self._vectors / gaps.clamp_min(1e-12 * abs(edge))) @ self._vectors.T

    def _expand(self, t: float) -> None:
        values, self._vectors = torch.linalg.eigh(t * self._phi + self._fixed)
        self._t, self._values = t, values.numpy()
        self._slopes = ((self._phi @ self._vectors) * self._vectors).sum(0).clamp_min(0).numpy()

    def _best(self, width: int) -> float:
        found = minimize_scalar(lambda s: -self._z(float(expit(s)), width), bounds=(-14, 24))
        return float(expit(found.x))

    def _z(self, t: float, width: int) -> float:
        values = self._values + (t - self._t) * self._slopes
        goal, least = width * (1 - t) / t, values.min()
        lowest = least - self._slopes.sum() / goal
        return float(bisect(lambda z: (self._slopes / (values - z)).sum() < goal, lowest, least))
