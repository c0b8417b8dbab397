"""Gradient descent on a network whose NTK stays as it was at the start (Jacot et al., 2018)."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.theory.answers import require


class LinearisedLoss:
    """Half the mean square of N residuals r, which a step of rate η maps to (I − ηH/N) r."""

    def __init__(self, ntk: Tensor, residuals: Tensor) -> None:
        values, vectors = torch.linalg.eigh(ntk.double())
        self._curvatures = values.cpu().numpy() / len(values)
        self._steepest_row = float(ntk.diagonal().max())
        self._shares = (vectors.T @ residuals.double()).square().cpu().numpy() / len(values)

    @property
    def critical_rate(self) -> float:
        """The learning rate η above which the residuals grow."""
        return float(2 / self._curvatures[-1])

    def stable_rate(self, batch_size: int | None) -> float:
        """The critical rate of random batches, which curve more by one row's share of a batch."""
        if batch_size is None:
            return self.critical_rate
        return float(2 / (self._curvatures[-1] + self._steepest_row / batch_size))

    def losses(self, rate: float, steps: int) -> np.ndarray:
        """The mean square of the residuals after each number of steps, from 0 to `steps`."""
        decay = (1 - rate * self._curvatures) ** 2
        return np.array([self._shares @ decay**step for step in range(steps + 1)])


@dataclass(frozen=True, eq=False)
class Descent:
    """A course of training, as the theory is told of it. Networks of any width may share one.

    The optimiser is PyTorch's of that name. With a richness γ, the outputs are
    (f − f₀)/(γ√width), and its gradient g is γ²·width times that of the objective. SGD is then
    v ← momentum·v + g + weight_decay·θ and θ ← θ − rate·v, and Adam steps at γ times `rate`.

    Attributes:
        labels: Those of the training rows, (n, k), in float64 on the CPU. The network has k
            outputs. Two classes are one column of ±1, and more are one-hot.
        test_labels: Those of the test rows.
        measured: The steps at which all but the loss is asked for. The last ends the training.
        rate: η.
        richness: γ, or None if the network is trained as it is.
        loss: "squared_error", whose objective is half the mean over all entries, or
            "cross_entropy", whose objective is the mean over the rows.
        optimizer: "sgd" or "adam".
        momentum: For Adam it is β₁.
        rates: The factor on `rate` of each parameter, by name, where it is not 1.
        batches: Starts the endless sequence of each step's rows. None stands for all the rows.
        ranks: How many of the top eigenvalues are asked for.
    """

    labels: Tensor
    test_labels: Tensor
    measured: tuple[int, ...]
    rate: float
    richness: float | None = None
    loss: str = "squared_error"
    optimizer: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    rates: Mapping[str, float] = field(default_factory=dict)
    batches: Callable[[], Iterator[Tensor]] | None = None
    ranks: int = 5
    start: LinearisedLoss | None = None

    @property
    def steps(self) -> int:
        return self.measured[-1]

    def gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The derivative of a batch's objective with respect to its outputs, (rows, k)."""
        if self.loss == "squared_error":
            return (outputs - labels) / labels.numel()
        if labels.shape[1] == 1:
            return -labels * torch.sigmoid(-labels * outputs) / len(labels)
        return (outputs.softmax(1) - labels) / len(labels)

    def error(self, outputs: Tensor, labels: Tensor) -> float:
        """The mean squared error or the mean cross-entropy, as a table reports it."""
        if self.loss == "squared_error":
            return float((outputs - labels).square().mean())
        if labels.shape[1] == 1:
            return float(functional.softplus(-labels * outputs).mean())
        return float(-(labels * outputs.log_softmax(1)).sum(1).mean())

    def lazy_losses(self) -> np.ndarray:
        """The mean squared error at each step, if the NTK does not move."""
        cause = "the theory is for full-batch gradient descent alone"
        require(self.start is not None and self.batches is None, cause)
        assert self.start is not None
        return self.start.losses(self.rate, self.steps)
