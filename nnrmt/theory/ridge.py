"""The errors of ridge regression: in the limit, and at a finite width on the data at hand."""

from typing import NamedTuple

import torch
from torch import Tensor


class Errors(NamedTuple):
    train: float
    test: float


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
