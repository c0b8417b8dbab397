"""The nonlinear Hanson–Wright inequality, [WZ] Corollary 3.5, for y = σ(Xw) and Gaussian w."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnrmt.activations import Activation, calculus_of
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.spectra import eigenvalues


@dataclass(frozen=True)
class TailBound:
    """P(|yᵀAy − Tr AΦ| ≥ t) ≤ 2 exp(−min(t²/(4·scale²), t/step)/C), if Ey = 0.

    With L = λ_σ²‖G‖, `scale` is L‖A‖_F and `step` is L‖A‖. If Ey ≠ 0 the 4 is 8, and the bound
    gains the term 2 exp(−t²/offset), where `offset` is 32·L‖A‖²‖Ey‖².
    """

    scale: float
    step: float
    offset: float

    @classmethod
    def of(cls, activation: Activation, x: Tensor, matrix: Tensor) -> "TailBound":
        norms = x.norm(dim=1)
        means = hermite_coefficients(
            calculus_of(activation).piecewise(float(norms.max())), norms, 1
        )[0]
        drift = float(torch.where(means.abs() > 1e-10, means, 0).square().sum())
        stretch = activation.lipschitz**2 * eigenvalues(x @ x.T)[-1]
        norm = np.abs(eigenvalues(matrix)).max()
        return cls(stretch * float(matrix.norm()), stretch * norm, 32 * stretch * norm**2 * drift)

    def smallest_constant(self, deviations: np.ndarray) -> float:
        """The least C for which the bound holds, at every t, for this sample's own law."""
        if not 0 < self.scale < math.inf:
            return math.nan
        t = np.sort(np.abs(deviations))[::-1]
        tail = np.arange(1, len(t) + 1) / len(t)
        if self.offset:
            tail = tail - 2 * np.exp(-(t**2) / self.offset)
        exponent = np.minimum(t**2 / ((8 if self.offset else 4) * self.scale**2), t / self.step)
        return float((exponent[tail > 0] / np.log(2 / tail[tail > 0])).max(initial=0))
