"""The errors and the accuracy of a regression, as measured or as forecast, trial by trial."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from nnrmt.data.labels import accuracy
from nnrmt.numerics.seeds import gaussian
from nnrmt.ridge import ridge_path
from nnrmt.studies.study import Setup
from nnrmt.theory.ridge import Forecast

Scores = dict[str, float]  # by quantity
_OUTPUTS_DRAWN = 10**6  # for a forecast of the accuracy


class Scorer:
    """Holds the labels of all the trials side by side, so that one solve serves them all."""

    def __init__(self, setup: Setup) -> None:
        task, self.trials = setup.task, range(max(setup.trials, 1))
        self._distinct = len(self.trials) if task.teacher else 1
        train, test = zip(*(task.labels(setup.seed, t) for t in range(self._distinct)), strict=True)
        self.y, self._targets = torch.cat(train, dim=1), test
        self._setup, self._columns = setup, train[0].shape[1]
        self._noise: Tensor | None = None

    def regress(
        self, square: Tensor, cross: Tensor, trials: Sequence[int], resolution: float = 0.0
    ) -> dict[float, list[Scores]]:
        """The scores of a kernel, by ridge, in each of these trials."""
        y = torch.cat([self.labels(trial) for trial in trials], dim=1)
        scores = {}
        for fit in ridge_path(square, y, self._setup.ridges, resolution=resolution):
            outputs = cross.T @ fit.coefficients
            pieces = (part.cpu().split(self._columns, dim=1) for part in (fit.residuals, outputs))
            scores[fit.ridge] = [self.score(*case) for case in zip(trials, *pieces, strict=True)]
        return scores

    def expect(self, forecast: Forecast) -> list[Scores]:
        """The scores that a forecast for `y` gives, in every trial."""
        found = []
        for trial, target in enumerate(self._targets):
            own = forecast.columns(self._of(trial))
            found.append(dict(zip(("train_error", "test_error"), own.errors(target), strict=True)))
            if self._setup.task.is_classification and not math.isnan(own.variance):
                if self._noise is None:
                    draws = min(_OUTPUTS_DRAWN // target.numel() + 1, 1000)
                    self._noise = gaussian((draws, *target.shape), 0, "accuracy")
                found[-1]["test_accuracy"] = accuracy(own.outputs(self._noise), target)
        return found * (len(self.trials) // self._distinct)

    def labels(self, trial: int) -> Tensor:
        return self.y[:, self._of(trial)]

    def score(self, trial: int, residuals: Tensor, outputs: Tensor) -> Scores:
        target = self._targets[trial % self._distinct]
        scores = {
            "train_error": float(residuals.square().mean()),
            "test_error": float((outputs - target).square().mean()),
        }
        if self._setup.task.is_classification:
            scores["test_accuracy"] = accuracy(outputs, target)
        return scores

    def _of(self, trial: int) -> slice:
        start = trial % self._distinct * self._columns
        return slice(start, start + self._columns)
