"""The smallest eigenvalue of a two-layer network's NTK, at a finite width."""

import math
from collections.abc import Sequence

import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit
from torch import Tensor

from nnrmt.numerics.roots import bisect

_REACH = 0.15  # in log t: how far from its own t an eigendecomposition is used


def smallest_of_ntk(phi: Tensor, psi: Tensor, widths: Sequence[int]) -> dict[int, float]:
    """The left edge of K + Ψ at each width, which is the largest z(t) over t in (0, 1).

    With (a_k, u_k) the eigenpairs of tΦ + Ψ, z(t) < min a_k solves
    Σ u_kᵀΦu_k/(a_k − z) = width·(1/t − 1).
    """
    pencil, edges = _Pencil(phi, psi, 1.0), {}
    for width in sorted(widths, reverse=True):  # the best t falls with the width
        t, edge = pencil.best(width)
        for _ in range(8):
            if abs(math.log(t / pencil.t)) < _REACH:
                break
            pencil = _Pencil(phi, psi, t)
            t, edge = pencil.best(width)
        edges[width] = max(edge, 0.0)
    return edges


class _Pencil:
    """The eigenvalues of tΦ + Ψ, to first order around one t."""

    def __init__(self, phi: Tensor, psi: Tensor, t: float) -> None:
        values, vectors = torch.linalg.eigh(t * phi + psi)
        self.t, self._values = t, values.numpy()
        self._slopes = ((phi @ vectors) * vectors).sum(0).clamp_min(0).numpy()

    def best(self, width: int) -> tuple[float, float]:
        """The t with the largest z(t), and that z."""
        found = minimize_scalar(lambda s: -self._z(float(expit(s)), width), bounds=(-14, 24))
        return float(expit(found.x)), -float(found.fun)

    def _z(self, t: float, width: int) -> float:
        values = self._values + (t - self.t) * self._slopes
        goal, least = width * (1 - t) / t, values.min()
        lowest = least - self._slopes.sum() / goal
        return float(bisect(lambda z: (self._slopes / (values - z)).sum() < goal, lowest, least))
