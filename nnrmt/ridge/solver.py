"""What a regression asks of its kernel, and how the samples and the intercept lie in its rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.ridge.rounding import Rounding


class SampleBlocks(NamedTuple):
    """The n · outputs rows of a kernel, as n samples with `outputs` coupled outputs each."""

    n: int
    outputs: int = 1
    intercept: bool = False

    def by_sample(self, block: Tensor) -> Tensor:
        """Reshape (samples · outputs, columns) to (samples, outputs, columns)."""
        return block.unflatten(0, (-1, self.outputs))

    def mean(self, block: Tensor) -> Tensor:
        """The mean over the samples, of shape (outputs, columns), or 0 without an intercept."""
        return self.by_sample(block).mean(0) * self.intercept

    def centre(self, block: Tensor) -> Tensor:
        return (self.by_sample(block) - self.mean(block)).flatten(0, 1)

    def constants(self, like: Tensor) -> Tensor:
        """The orthonormal columns that are constant over the samples, one for each output."""
        identity = torch.eye(self.outputs, dtype=like.dtype, device=like.device)
        return identity.repeat(self.n, 1) / self.n**0.5

    def lifted_share(self, eigenvalue: float, like: Tensor) -> Tensor:
        """The part of a diagonal block of (K + λI)⁻¹ that comes from the constant columns."""
        identity = torch.eye(self.outputs, dtype=like.dtype, device=like.device)
        return identity * (1 / (self.n * eigenvalue) if self.intercept else 0)

    def lifted_log(self, eigenvalue: float) -> float:
        """The part of log det (K + λI) that comes from the constant columns."""
        return self.outputs * math.log(eigenvalue) if self.intercept else 0.0


class Solver(ABC):
    """Solves linear systems in K + λI. Every `y` is a float64 block of columns.

    With an intercept, K and y are centred. `means` then holds what centring took from the
    kernel: K's mean over its first sample, of shape (outputs, rows).
    """

    def __init__(self, layout: SampleBlocks, means: Tensor, rounding: Rounding) -> None:
        self.layout, self.means, self.rounding = layout, means, rounding

    @abstractmethod
    def solve(self, y: Tensor, ridge: float) -> Tensor:
        """The coefficients (K + λI)⁻¹y."""

    def fit(self, y: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        """The coefficients, and the residuals that they leave."""
        coefficients = self.solve(y, ridge)
        return coefficients, ridge * coefficients

    def explained(self, columns: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        """kᵀ(K + λI)⁻¹k for each column k, and the weights (K + λI)⁻¹k."""
        weights = self.solve(columns, ridge)
        return (columns * weights).sum(0), weights

    def inverse_trace(self, ridge: float) -> float:
        """Tr (K + λI)⁻¹, or a bound on it."""
        return self.layout.n * self.layout.outputs / ridge

    def require_resolved(self, y: Tensor | None, ridge: float, time: float = math.inf) -> None:
        """Refuse if rounding decides the fit to `y`, or without labels the inverse itself.

        A solver that is only ever used far above the rounding has nothing to check.
        """
        return

    @abstractmethod
    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        """Each sample's residual under the fit to all the others.

        The formula is (A y)_i / A_ii with A = (K + λI)⁻¹ (Rifkin and Lippert, 2007). With coupled
        outputs, A_ii is a block.
        """

    @abstractmethod
    def log_determinant(self, y: Tensor, ridge: float) -> tuple[float, float]:
        """log det (K + λI) and yᵀ(K + λI)⁻¹y, over every direction that an intercept leaves."""

    @abstractmethod
    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        """The coefficients (K + λI)⁻¹(I − exp(−t(K + λI)))y of gradient flow."""

    @abstractmethod
    def best_ridge(self, y: Tensor, ridges: Sequence[float]) -> float:
        """The one of `ridges` with the least leave-one-out error; if there are none, of all."""
