"""Gradient descent on a network whose NTK stays as it was at the start (Jacot et al., 2018)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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


class Descent(NamedTuple):
    """How one network is trained.

    Attributes:
        batch_size: None stands for all the rows.
        start: The loss of the network's linearisation at step 0, if the optimiser is SGD.
    """

    steps: int
    rate: float
    batch_size: int | None
    start: LinearisedLoss | None

    def lazy_losses(self) -> np.ndarray:
        """The mean squared error at each step, if the NTK does not move."""
        cause = "the theory is for full-batch gradient descent alone"
        require(self.start is not None and self.batch_size is None, cause)
        assert self.start is not None
        return self.start.losses(self.rate, self.steps)
