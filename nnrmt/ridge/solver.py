"""What a regression asks of its kernel."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """How n samples with `outputs` coupled outputs each lie in n · outputs rows."""

    n: int
    outputs: int = 1
    intercept: bool = False

    def by_sample(self, block: Tensor) -> Tensor:
        """(samples · outputs, columns) as (samples, outputs, columns)."""
        return block.unflatten(0, (-1, self.outputs))

    def mean(self, block: Tensor) -> Tensor:
        """What the intercept takes of each output and column, of shape (outputs, columns)."""
        return self.by_sample(block).mean(0) * self.intercept

    def centre(self, block: Tensor) -> Tensor:
        return (self.by_sample(block) - self.mean(block)).flatten(0, 1)

    def constants(self, like: Tensor) -> Tensor:
        """The orthonormal columns that are constant over the samples, one for each output."""
        identity = torch.eye(self.outputs, dtype=like.dtype, device=like.device)
        return identity.repeat(self.n, 1) / self.n**0.5

    def lifted_share(self, eigenvalue: float, like: Tensor) -> Tensor:
        """What the intercept's constants add to a diagonal block of (K + λI)⁻¹."""
        identity = torch.eye(self.outputs, dtype=like.dtype, device=like.device)
        return identity * (1 / (self.n * eigenvalue) if self.intercept else 0)


class Solver(ABC):
    """Solves with K + λI. Every `y` is a float64 block of columns.

    With an intercept, K and y are centred. `means` then holds what centring took from the
    kernel: K's mean over its first sample, of shape (outputs, rows).
    """

    def __init__(self, layout: Layout, means: Tensor) -> None:
        self.layout, self.means = layout, means

    @abstractmethod
    def solve(self, y: Tensor, ridge: float) -> Tensor:
        """The coefficients (K + λI)⁻¹y."""

    def fit(self, y: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
        """The coefficients, and the residuals that they leave."""
        coefficients = self.solve(y, ridge)
        return coefficients, ridge * coefficients

    @abstractmethod
    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        """Each sample's residual under the fit to all the others.

        It is (A y)_i / A_ii with A = (K + λI)⁻¹ (Rifkin and Lippert, 2007). With coupled outputs,
        A_ii is a block.
        """

    @abstractmethod
    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        """The coefficients (K + λI)⁻¹(I − exp(−t(K + λI)))y."""

    @abstractmethod
    def best_ridge(self, y: Tensor) -> float:
        """The ridge with the least leave-one-out error."""

    def loo_error(self, y: Tensor, ridge: float) -> float:
        return float(self.loo_residuals(y, ridge).square().mean())
