"""The errors of ridge regression: in the limit, and at a finite width on the data at hand."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nnrmt.activations import ActivationLike, as_activation
from nnrmt.numerics.checks import non_negative, positive
from nnrmt.numerics.roots import bisect
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import as_array
from nnrmt.theory.approximations import hermite_polynomial
from nnrmt.theory.kernels import ExpectedKernels
from nnrmt.theory.laws import MarchenkoPastur


class Errors(NamedTuple):
    train: float
    test: float


def ridge_limit(
    activation: ActivationLike,
    n_over_dim: float,
    ridge: float,
    *,
    signal: float = 1.0,
    noise: float = 0.0,
    kernel: str = "ck",
    spectrum: ArrayLike | None = None,
) -> Errors:
    """The errors of [WZ] Theorem 2.17, for y = Xβ + ε on isotropic rows of norm 1.

    Args:
        signal, noise: the standard deviations of the entries of β and of ε.
        kernel: "ck", "ntk", or "psi" for the first layer's part of the NTK.
        spectrum: the eigenvalues of XXᵀ; by default their limit, the Marchenko–Pastur law.
    """
    c, ridge = positive("n_over_dim", n_over_dim), non_negative("ridge", ridge)
    signal, noise = non_negative("signal", signal), non_negative("noise", noise)
    if spectrum is None:
        x, weights = MarchenkoPastur(c).quadrature()
    else:
        x = as_array(spectrum, float)
        weights = np.full(len(x), 1 / len(x))
        x = np.where(x > rounding_floor(x.max(), len(x)), x, 0)
    c1, c0 = hermite_polynomial(as_activation(activation), kernel).linearised()
    if c1 == c0 == 0:
        return Errors(math.nan, math.nan)
    ridge = max(ridge, 1e-200)  # where the kernel vanishes, λ = 0 means the limit from above
    d = c1 * x + c0 + ridge
    train = weights @ ((signal**2 * x + noise**2) * (ridge / d) ** 2)
    bias = 1 - c + c * weights @ ((c0 + ridge) / d) ** 2
    variance = c * weights @ (c1**2 * x / d / d)
    return Errors(float(train), float(signal**2 * bias + noise**2 * variance))


class Forecast(NamedTuple):
    """What ridge regression does over the draws of the weights, for k columns of labels.

    At test point j its output has the mean `mean[j]` and the covariance `spread[j] * covariance`.
    """

    train_errors: Tensor  # (k,)
    mean: Tensor  # (n_test, k)
    spread: Tensor  # (n_test,)
    covariance: Tensor  # (k, k)

    def columns(self, which: slice) -> "Forecast":
        train, mean, spread, covariance = self
        return Forecast(train[which], mean[:, which], spread, covariance[which, which])

    def errors(self, target: Tensor) -> Errors:
        variance = self.spread.mean() * self.covariance.diagonal().mean()
        test = (self.mean - target).square().mean() + variance
        return Errors(float(self.train_errors.mean()), float(test))

    def outputs(self, standard: Tensor) -> Tensor:
        """Gaussian outputs with these moments, from standard ones of shape (draws, n_test, k)."""
        if not self.covariance.isfinite().all():
            return standard  # the noise drowns the mean
        values, vectors = torch.linalg.eigh(self.covariance)
        noise = (standard * values.clamp_min(0).sqrt()) @ vectors.T
        return self.mean + self.spread.sqrt()[:, None] * noise


class FiniteWidthRidge:
    """The deterministic equivalent of ridge regression on K + R, where only K is random.

    For the CK, R = λI. For the NTK, R = Ψ + λI, as the first layer's part has dim times more
    features than K. Then (K + R)⁻¹ acts as κQ, where Q = (Φ + κR)⁻¹ and κ = 1 + κ Tr ΦQ/width.
    Everything is done in a basis that makes both Φ and R diagonal.
    """

    def __init__(self, square: ExpectedKernels, cross: ExpectedKernels) -> None:
        self._square, self._cross = square, cross
        total = square.phi if square.psi is None else square.phi + square.psi
        self._values, self._vectors = torch.linalg.eigh(total)

    def forecasts(self, y: Tensor, ridge: float, widths: list[int]) -> dict[int, Forecast]:
        """The forecast at each width, for labels of shape (n, k)."""
        solvable = self._values + ridge > rounding_floor(float(self._values[-1]), len(y))
        values, basis = self._values[solvable].clamp_min(0), self._vectors[:, solvable]
        unfitted = (self._vectors[:, ~solvable].T @ y).square().sum(0)
        if self._cross.psi is None:  # λ is folded into κ, which keeps λ = 0 finite
            phi, rest, least, damping = values, torch.ones_like(values), ridge, 1.0
            k_psi: Tensor | float = 0.0
        else:
            basis = basis / (values + ridge).sqrt()
            phi, rotation = torch.linalg.eigh(basis.T @ self._square.phi @ basis)
            phi, basis = phi.clamp(0, 1), basis @ rotation
            rest, least, damping, k_psi = 1 - phi, 1.0, ridge, basis.T @ self._cross.psi
        labels, k_phi, lengths = basis.T @ y, basis.T @ self._cross.phi, basis.square().sum(0)

        def forecast(width: int) -> Forecast:
            kappa = _effective_ridge(phi.numpy(), rest.numpy(), least, width)
            q = 1 / (phi + kappa * rest)
            solved, gains = q[:, None] * labels, q[:, None] * (k_phi + kappa * k_psi)
            spread = self._cross.phi_diagonal + ((phi[:, None] * gains - 2 * k_phi) * gains).sum(0)
            freedom = width - float((phi * q).square().sum())
            # With no ridge and as many neurons as samples, the mean test error is infinite.
            covariance = solved.T @ (phi[:, None] * solved) / (freedom if freedom > 1e-6 else 0)
            residuals = (basis @ solved).square().sum(0)
            if freedom > 1e-6:
                residuals += covariance.diagonal() * (phi * q**2 * lengths).sum()
            gain = damping * kappa if kappa > 1e-60 else 0.0
            train = (gain**2 * residuals + unfitted) / len(y)
            return Forecast(train, gains.T @ labels, spread.clamp_min(1e-300), covariance)

        return {width: forecast(width) for width in widths}


def _effective_ridge(phi: np.ndarray, rest: np.ndarray, least: float, width: int) -> float:
    """The κ > 0 with κ = least + (κ/width) Σ φ/(φ + κ·rest), or nearly 0 if there is none."""

    def is_above(log_kappa: np.ndarray) -> np.ndarray:
        kappa = np.exp(log_kappa)
        return least / kappa + (phi / (phi + kappa * rest)).sum() / width < 1

    return float(np.exp(bisect(is_above, 80.0, -160.0)))
