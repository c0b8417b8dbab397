"""`KernelRegression`: prediction from a kernel, with its leave-one-out error and its variance."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import flag, non_negative, one_of, positive, several, whole
from nnrmt.numerics.float64 import as_float64
from nnrmt.ridge.eigenbasis import Eigenbasis
from nnrmt.ridge.kernels import (
    Kernel,
    cross_matrix,
    cross_product,
    prior_variances,
    solver_for,
    training_kernel,
)
from nnrmt.ridge.solver import Layout
from nnrmt.ridge.targets import Targets


class KernelRegression:
    """Fits labels by kernel ridge regression: f(x) = k(x, X)(K + λI)⁻¹y.

    The ridge λ is not multiplied by n. The results are in float64, whatever the kernel's dtype.
    Directions in which K + λI is lost in rounding are dropped, as in `ridge_path`.

    Args:
        kernel: K, of shape (n, n); or (n, n, k, k), as from `outputs="full"`; or an operator.
        y: numbers of shape (n,) or (n, k), or one column of integers, booleans or text, which
            are classes. Two classes are fitted as −1 and +1, and more as one-hot rows.
        ridge: λ; or "loo", for the one with the least leave-one-out error; or a list, for the
            best of those.
        intercept: whether to fit a constant too, which the ridge does not shrink.
        task: "classification" or "regression", if `y` should not be judged by its type.
        tolerance: the relative residual at which conjugate gradients stop, for an operator. By
            default 1e-10 in float64 and 1e-4 in float32.
        max_iterations: of conjugate gradients. An `AccuracyWarning` says if they fell short.

    Attributes:
        ridge: λ, as given or as chosen.
        coefficients: α, in the shape of the fitted numbers, so that f(x) = k(x, X) α + intercept.
            For the operator of a narrow CK, its part in K's null space, which no prediction
            feels, is left out.
        intercept: one for each column, and 0 unless asked for.
        classes: the sorted classes, or None.
        train_error: the mean squared residual.

    Examples:
        >>> import torch, nnrmt
        >>> x = torch.tensor([[-2.0], [-1.0], [1.0], [2.0]])
        >>> fit = nnrmt.KernelRegression(x @ x.T, ["left", "left", "right", "right"], ridge=1.0)
        >>> fit.predict(torch.tensor([[-3.0], [0.5]]) @ x.T).tolist()
        ['left', 'right']
    """

    def __init__(
        self,
        kernel: Kernel,
        y: Any,
        ridge: float | str | Sequence[float] = 1e-3,
        *,
        intercept: bool = False,
        task: str = "auto",
        tolerance: float | None = None,
        max_iterations: int = 1000,
    ) -> None:
        kernel, outputs = training_kernel(kernel)
        self._layout = Layout(kernel.shape[0] // outputs, outputs, flag("intercept", intercept))
        self._targets = Targets(y, self._layout, task)
        ridges = _candidates(ridge)
        tolerance = None if tolerance is None else positive("tolerance", tolerance)
        iterations = whole("max_iterations", max_iterations)
        self._solver = solver_for(kernel, self._layout, ridges, tolerance, iterations)

        labels = as_float64(self._targets.values, kernel.device)
        self._y, self._y_mean = self._layout.centre(labels), self._layout.mean(labels)
        self.ridge = self._choose(ridges)
        if isinstance(self._solver, Eigenbasis):
            self._solver.warn_of_losses(self.ridge)
        coefficients, residuals = self._solver.fit(self._y, self.ridge)
        self._alpha = self._layout.centre(coefficients)
        self.coefficients = self._targets.shaped(self._alpha)
        self.intercept = self._targets.shaped(self._offset(self._alpha))[0]
        self.classes = self._targets.classes
        self.train_error = float(residuals.square().mean())

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", classes={len(self.classes)}"
        return f"KernelRegression(n={self._layout.n}, ridge={self.ridge:.3g}{classes})"

    def predict(self, cross: Kernel, time: float = math.inf) -> Tensor | np.ndarray:
        """The prediction for each test row: numbers as a tensor, or classes as `y` gave them.

        Args:
            cross: the kernel between the test rows and the training rows: (n_test, n), or
                (n_test, n, k, k), or an operator.
            time: t, to stop gradient flow early. From f = 0, on half the *sum* of the squared
                errors, it gives α = (K + λI)⁻¹(I − exp(−t(K + λI)))y (Jacot, Gabriel and
                Hongler, 2018). An intercept is kept at its best value all along.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.eye(2), [1.0, 2.0], ridge=0)
            >>> fit.predict(torch.eye(2), time=1).round(decimals=3).tolist()  # (1 − 1/e) y
            [0.632, 1.264]
        """
        return self._targets.decoded(self._outputs(cross, time))

    def scores(self, cross: Kernel, time: float = math.inf) -> Tensor:
        """The fitted function at each test row, before `predict` picks a class from it.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.eye(2), ["no", "yes"], ridge=3)
            >>> fit.scores(torch.eye(2)).tolist()
            [-0.25, 0.25]
        """
        return self._targets.shaped(self._outputs(cross, time))

    def variance(self, cross: Kernel, prior: Kernel) -> Tensor:
        """The Gaussian-process variance k(x, x) − k(x, X)(K + λI)⁻¹k(X, x) of each test row.

        It is that of the noiseless function, if λ is the variance of the labels' noise. An
        intercept has a flat prior (Rasmussen and Williams, 2006, §2.2 and §2.7).

        Args:
            cross: as for `predict`.
            prior: the kernel of the test rows with themselves, or its diagonal.

        Returns:
            A tensor of shape (n_test,), or (n_test, k) for a kernel with k outputs.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.eye(2), [1.0, 2.0], ridge=3)
            >>> fit.variance([[1.0, 0.0], [0.0, 0.0]], [1.0, 1.0]).tolist()
            [0.75, 1.0]
        """
        layout, means = self._layout, self._solver.means
        columns = cross_matrix(cross, layout, self._y.device).T
        samples = columns.shape[1] // layout.outputs
        variances = as_float64(prior_variances(prior, columns.shape[1], layout), self._y.device)
        if layout.intercept:  # the variance of f(x) less the mean of the labels
            covariances = layout.mean(columns).unflatten(1, (samples, -1)).diagonal(dim1=0, dim2=2)
            of_mean = layout.mean(means.T).diagonal() + self.ridge / layout.n
            variances = variances + (of_mean - 2 * covariances).flatten()
            columns = layout.centre(columns - means.T.repeat(1, samples))
        variances = variances - (columns * self._solver.solve(columns, self.ridge)).sum(0)
        return variances.reshape(samples, layout.outputs).squeeze(1)

    @functools.cached_property
    def loo_residuals(self) -> Tensor:
        """Each label less its prediction by the fit to all the other samples, exactly.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.ones(2, 2), [1.0, 3.0], ridge=1)
            >>> fit.loo_residuals.round(decimals=3).tolist()
            [-0.5, 2.5]
        """
        return self._targets.shaped(self._solver.loo_residuals(self._y, self.ridge))

    @property
    def loo_error(self) -> float:
        """The exact leave-one-out error: the mean square of `loo_residuals`.

        Examples:
            >>> import torch, nnrmt
            >>> round(nnrmt.KernelRegression(torch.ones(2, 2), [1.0, 3.0], ridge=1).loo_error, 3)
            3.25
        """
        return float(self.loo_residuals.square().mean())

    @property
    def loo_accuracy(self) -> float:
        """The share of the samples whose class the fit to all the others predicts.

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.KernelRegression(torch.ones(4, 4), [0, 1, 1, 1], ridge=1).loo_accuracy
            0.75
        """
        if self.classes is None:
            raise InputError("loo_accuracy needs classes: pass task='classification'.")
        labels, picked = self._targets.values, self._targets.picked
        guesses = self._targets.shaped(labels) - self.loo_residuals.cpu()
        return float(np.mean(picked(guesses) == picked(labels)))

    def _choose(self, ridges: Sequence[float]) -> float:
        if len(ridges) > 1:
            return min(ridges, key=functools.partial(self._solver.loo_error, self._y))
        return ridges[0] if ridges else self._solver.best_ridge(self._y)

    def _outputs(self, cross: Kernel, time: float) -> Tensor:
        alpha = self._alpha
        if time != math.inf:
            flow = self._solver.flow(self._y, self.ridge, non_negative("time", time))
            alpha = self._layout.centre(flow)
        outputs = cross_product(cross, self._layout, alpha)
        return self._layout.by_sample(outputs) + self._offset(alpha)

    def _offset(self, alpha: Tensor) -> Tensor:
        return self._y_mean - self._solver.means @ alpha


def _candidates(ridge: float | str | Sequence[float]) -> Sequence[float]:
    """The ridges to choose from. There are none for "loo", which may choose any."""
    if isinstance(ridge, str):
        one_of("ridge", ridge, ["loo"])
        return ()
    return several("ridge", ridge, non_negative)
