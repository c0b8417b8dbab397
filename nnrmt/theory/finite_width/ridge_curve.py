"""Ridge regression along a ladder: in closed form where that is as accurate, and checked."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.bounds import (
    require_calm,
    require_gaussian,
    require_shared,
    require_sure,
)
from nnrmt.theory.finite_width.budget import Budget
from nnrmt.theory.finite_width.closed_form import ClosedForm
from nnrmt.theory.finite_width.curves import Curve, nearest
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.regression import Solution
from nnrmt.theory.ridge import Forecast, Solved

_SWEEPS = 17
_AS_ACCURATE, _ACCURATE_ENOUGH = 0.033, 0.05  # bounds on the closed form's `defect`


class RidgeCurve(Curve[tuple[Forecast, float]]):
    """The forecast for the labels y, and the effective dimension. What is refused is NaN."""

    quantity = "ridge errors"

    def __init__(
        self, kernel_at: Callable[[int], Kernel], budget: Budget, y: Tensor, ridge: float
    ) -> None:
        super().__init__(kernel_at, budget)
        self._y, self._ridge = y, ridge
        self._closed: ClosedForm | None = None
        self._states: dict[int, Tensor] = {}

    def _answer(self, kernel: Kernel, width: int) -> tuple[Forecast, float]:
        solved = self._solved(kernel, width)
        found, dimension, amplification, resolvent, sensitivity, guesswork = solved
        size = float(self._y.square().mean()) + 1e-300
        train, variance = float(found.train_errors.mean()), found.variance
        self._heights[width] = np.log([train + 1e-12 * size, variance + size / 10]) * [0.25, 1]

        scatter, nan = kernel.scatter(resolvent), torch.tensor(math.nan, device="cpu")
        missed = kernel.missed_loss(resolvent) if kernel.unevenness else 0.0
        displacement = kernel.displacement(resolvent)
        require_gaussian(displacement, 0.2)
        # The CK's noise is what the equations are about, but the NTK's is only partly in them.
        if kernel.unevenness:
            saturation = max(kernel.saturation(resolvent), 1)
            require_calm(scatter, 0.16 if saturation > 1 else 0.4)
            require_shared(missed / saturation, 0.6)
            require_sure(guesswork, 0.2)
        else:
            require_calm(scatter, 0.8)
        forecast = Forecast(nan * found.train_errors, *found[1:3], nan * found.covariance)
        with self._refusing("train_error", width):
            require_calm(scatter * sensitivity, 0.05 if kernel.unevenness else 0.075)
            require_shared(missed * sensitivity, 0.12)
            require_sure(guesswork * sensitivity, 0.15)
            require_gaussian(displacement * sensitivity, 0.02)
            if self._ridge:  # without one, the training error at the peak is simply 0
                _require_typical(amplification, dimension)
            forecast = forecast._replace(train_errors=found.train_errors)
        with self._refusing("test_error", width):
            _require_typical(amplification, dimension)
            forecast = forecast._replace(covariance=found.covariance)
        return forecast, dimension

    def _solved(self, kernel: Kernel, width: int) -> Solved:
        if kernel.depth == 1:
            if self._closed is None or not self._closed.kernel.has_limit_of(kernel):
                self._closed = ClosedForm(kernel, self._y, self._ridge)
            solved, defect = self._closed.solved(kernel)
            if defect < (_AS_ACCURATE if self._budget.is_thorough else _ACCURATE_ENOUGH):
                return solved
        self._budget.spend(kernel, _SWEEPS)
        solution = Solution(kernel, self._ridge, nearest(self._states, width))
        self._states[width] = solution.state
        return solution.solved(self._y)


def _require_typical(amplification: float, dimension: float) -> None:
    cause = "at the very peak and with so small a ridge, rare draws decide the mean"
    evidence = f"the noise is amplified {amplification:.2g} times"
    require(amplification < 2 + dimension / 3, cause, evidence)
