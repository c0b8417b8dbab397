"""Gradient descent on a network whose NTK stays as it was at initialisation."""

import numpy as np
import torch
from torch import Tensor


class LinearisedDescent:
    """Descent on half the mean square of N residuals r, so that r_t = (I − ηH/N)^t r_0."""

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
        """The same for random batches, whose curvature exceeds the whole set's by a row's share."""
        if batch_size is None:
            return self.critical_rate
        return float(2 / (self._curvatures[-1] + self._steepest_row / batch_size))

    def losses(self, rate: float, steps: int) -> np.ndarray:
        """The mean square of r_t, for t from 0 to `steps`."""
        decay = (1 - rate * self._curvatures) ** 2
        return np.array([self._shares @ decay**step for step in range(steps + 1)])
