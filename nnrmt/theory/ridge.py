"""The errors of ridge regression: in the limit, and at a finite width on the data at hand."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nnrmt.activations import ActivationLike, as_activation
from nnrmt.numerics.checks import non_negative, positive
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import as_array
from nnrmt.theory.approximations import hermite_polynomial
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
    """The training and test errors of a very wide network's kernel regression on a linear target.

    They are the limits of Wang and Zhu's Theorem 2.17, for y = Xβ + ε on isotropic rows of norm 1,
    as n and dim grow in proportion.

    Args:
        activation: σ. A name or a function is centred and rescaled, as `Activation` does.
        n_over_dim: the ratio of the samples to their dimension.
        ridge: λ, which is not multiplied by n.
        signal: the standard deviation of the entries of β.
        noise: that of the entries of ε.
        kernel: "ck", "ntk", or "psi" for the first layer's part of the NTK.
        spectrum: the eigenvalues of XXᵀ; by default their limit, the Marchenko–Pastur law.

    Examples:
        >>> import nnrmt
        >>> train, test = nnrmt.ridge_limit("linear", n_over_dim=0.5, ridge=0)
        >>> round(train, 6), round(test, 6)  # half of β lies outside the span of the rows
        (0.0, 0.5)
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
    The training errors, or the covariance, are NaN where they failed a check.
    """

    train_errors: Tensor  # (k,)
    mean: Tensor  # (n_test, k)
    spread: Tensor  # (n_test,)
    covariance: Tensor  # (k, k)

    def columns(self, which: slice) -> "Forecast":
        train, mean, spread, covariance = self
        return Forecast(train[which], mean[:, which], spread, covariance[which, which])

    @property
    def variance(self) -> float:
        """That of one output, on average."""
        return float(self.spread.mean() * self.covariance.diagonal().mean())

    def errors(self, target: Tensor) -> Errors:
        test = (self.mean - target).square().mean() + self.variance
        return Errors(float(self.train_errors.mean()), float(test))

    def outputs(self, standard: Tensor) -> Tensor:
        """Gaussian outputs with these moments, from standard ones of shape (draws, n_test, k)."""
        values, vectors = torch.linalg.eigh(self.covariance)
        noise = (standard * values.clamp_min(0).sqrt()) @ vectors.T
        return self.mean + self.spread.sqrt()[:, None] * noise


class Solved(NamedTuple):
    """A forecast, with what its checks need.

    dimension: Tr K(K + λ)⁻¹.
    amplification: the factor by which feedback multiplies the noise. It peaks with the test error.
    resolvent: the mean of (K + λ)⁻¹, or for the CK a multiple of it.
    sensitivity: the slope of log residuals in log λ: 1 if K fits the labels, 0 if it cannot.
    guesswork: the share of a deep NTK that the equations only estimate.
    """

    forecast: Forecast
    dimension: float
    amplification: float
    resolvent: Tensor
    sensitivity: float
    guesswork: float = 0.0


def sensitivity_of(residuals: Tensor, slopes: Tensor, unfitted: Tensor) -> float:
    """That of `Solved`, from the mean residuals, their slopes in log λ, and K's null space's."""
    size = residuals.square().sum() + unfitted.square().sum() + 1e-300
    return abs(float((residuals * slopes).sum() / size))
