"""Kernel ridge regression: `KernelRegression` at one ridge, and `ridge_path` at many."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import AccuracyError, InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import flag, non_negative, one_of, positive, several, whole
from nnrmt.numerics.tensors import Rows, as_float64, as_rows, warn_of_detaching
from nnrmt.ridge.direct import dense_solver
from nnrmt.ridge.kernels import (
    Kernel,
    cross_matrix,
    cross_product,
    prior_matrix,
    prior_variances,
    solver_for,
    training_kernel,
)
from nnrmt.ridge.rounding import EPS64, IN_FLOAT64, entry_error, working_eps
from nnrmt.ridge.solver import SampleBlocks, Solver
from nnrmt.ridge.targets import Targets

_THROUGH_COEFFICIENTS = "cross @ fit.coefficients + fit.intercept keeps it."


class KernelRegression:
    """Fits labels by kernel ridge regression: f(x) = k(x, X)(K + λI)⁻¹y.

    The ridge λ is not multiplied by n. The results are in float64, whatever the kernel's dtype.
    A result that the rounding of the kernel decides raises an `AccuracyError` when you ask for it.

    Args:
        kernel: K, of shape (n, n); or (n, n, k, k), as from `outputs="full"`; or an operator.
        y: numbers of shape (n,) or (n, k), or one column of classes: text, booleans, or
            integers that look like class ids. Two are fitted as −1 and +1, more as one-hot rows.
        ridge: λ; or "loo", for the one with the least leave-one-out error; or a list, for the
            best of those.
        intercept: whether to fit a constant too, which the ridge does not shrink.
        task: "classification" or "regression", to say what `y` holds. You are asked for it where
            that is in doubt, as for counts, ratings, or class ids that are stored as floats.
        tolerance: the relative residual at which conjugate gradients stop, for an operator. By
            default 1e-10 in float64 and 1e-4 in float32.
        max_iterations: of conjugate gradients. If they fall short, an `AccuracyError` is raised.

    Attributes:
        ridge: λ, as given or as chosen.
        classes: the sorted classes, or None.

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
        warn_of_detaching("the fit", kernel=kernel, y=y)
        kernel, outputs = training_kernel(kernel)
        self._layout = SampleBlocks(
            kernel.shape[0] // outputs, outputs, flag("intercept", intercept)
        )
        self._targets = Targets(y, self._layout, task)
        ridges = _candidates(ridge)
        tolerance = None if tolerance is None else positive("tolerance", tolerance)
        iterations = whole("max_iterations", max_iterations)
        self._solver = solver_for(kernel, self._layout, ridges, tolerance, iterations)

        labels = as_float64(self._targets.values, kernel.device)
        self._y, self._y_mean = self._layout.centre(labels), self._layout.mean(labels)
        self._mean_diagonal = float(as_float64(kernel.diagonal()).mean())
        self.ridge = ridges[0] if len(ridges) == 1 else self._solver.best_ridge(self._y, ridges)
        self.classes = self._targets.classes
        self._unchecked_fit = self._solver.fit(self._y, self.ridge)

    def __repr__(self) -> str:
        classes = "" if self.classes is None else f", classes={len(self.classes)}"
        return f"KernelRegression(n={self._layout.n}, ridge={self.ridge:.3g}{classes})"

    @property
    def coefficients(self) -> Tensor:
        """α, in the shape of the fitted numbers, so that f(x) = k(x, X) α + intercept.

        Its part in K's null space, which no prediction feels, is left out under a ridge that is
        near the rounding, and for the operator of a narrow CK.

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.KernelRegression(torch.eye(2), [1.0, 2.0], ridge=3).coefficients.tolist()
            [0.25, 0.5]
        """
        return self._targets.shaped(self._alpha())

    @property
    def intercept(self) -> Tensor:
        """The fitted constant of each column, which is 0 unless it was asked for.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.eye(2), [1.0, 2.0], intercept=True)
            >>> round(float(fit.intercept), 3)
            1.5
        """
        return self._targets.shaped(self._offset(self._alpha()))[0]

    @property
    def train_error(self) -> float:
        """The mean square of the residuals on the training rows.

        Examples:
            >>> import torch, nnrmt
            >>> nnrmt.KernelRegression(torch.eye(2), [4.0, 4.0], ridge=3).train_error
            9.0
        """
        self._solver.require_resolved(self._y, self.ridge)
        return float(self._unchecked_fit[1].square().mean())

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
        intercept has a flat prior (Rasmussen and Williams, 2006, §2.2 and §2.7). The result is
        never negative. If rounding may have moved it by a tenth, an `AccuracyError` is raised.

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
        warn_of_detaching("the variance", cross=cross, prior=prior)
        matrix, eps = cross_matrix(cross, self._layout, self._y.device)
        priors = prior_variances(prior, len(matrix), self._layout)
        variances, *_ = self._posterior(matrix, eps, priors)
        return variances.reshape(-1, self._layout.outputs).squeeze(1)

    def covariance(self, cross: Kernel, prior: Kernel) -> Tensor:
        """The Gaussian-process covariance k(x, x′) − k(x, X)(K + λI)⁻¹k(X, x′) of the test rows.

        Its diagonal is `variance`, and it is refused where that is.

        Args:
            cross: as for `predict`.
            prior: the kernel of the test rows with themselves.

        Returns:
            A tensor of shape (n_test, n_test), or (n_test, n_test, k, k) with k outputs.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.ones(1, 1), [1.0], ridge=3)
            >>> fit.covariance([[1.0], [1.0]], [[2.0, 1.0], [1.0, 2.0]]).tolist()
            [[1.75, 0.75], [0.75, 1.75]]
        """
        warn_of_detaching("the covariance", cross=cross, prior=prior)
        matrix, eps = cross_matrix(cross, self._layout, self._y.device)
        rows, outputs = len(matrix), self._layout.outputs
        require_memory(32 * rows**2, f"the covariance of {rows} test rows", matrix.device)
        priors = prior_matrix(prior, rows, self._layout)
        variances, columns, weights, shift = self._posterior(matrix, eps, priors.diagonal())
        found = as_float64(priors, matrix.device) - columns.T @ weights
        found += shift.repeat(rows // outputs, 1)
        found = ((found + found.T) / 2).diagonal_scatter(variances)
        found *= (variances > 0) & (variances > 0)[:, None]
        blocks = found.view(-1, outputs, rows // outputs, outputs).transpose(1, 2)
        return found if outputs == 1 else blocks

    @functools.cached_property
    def log_marginal_likelihood(self) -> float:
        """log p(y) for the Gaussian process with this kernel and with noise of variance λ.

        It is −½ yᵀ(K + λI)⁻¹y − ½ log det (K + λI) − (n/2) log 2π, summed over the columns of y.
        An intercept has a flat prior (Rasmussen and Williams, 2006, equations 2.30 and 2.45).

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.ones(1, 1), [0.0], ridge=0)
            >>> round(fit.log_marginal_likelihood, 4)  # the standard normal density at 0
            -0.9189
        """
        (rows, columns), (n, outputs, intercept) = self._y.shape, self._layout
        log_determinant, square = self._solver.log_determinant(self._y, self.ridge)
        constant = rows * math.log(math.tau) + intercept * outputs * math.log(n / math.tau)
        return -(square + columns * (log_determinant + constant)) / 2

    @functools.cached_property
    def loo_residuals(self) -> Tensor:
        """Each label less its prediction by the fit to all the other samples, exactly.

        Examples:
            >>> import torch, nnrmt
            >>> fit = nnrmt.KernelRegression(torch.ones(2, 2), [1.0, 3.0], ridge=1)
            >>> fit.loo_residuals.round(decimals=3).tolist()
            [-0.5, 2.5]
        """
        self._solver.require_resolved(self._y, self.ridge)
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

    def _alpha(self, time: float = math.inf) -> Tensor:
        self._solver.require_resolved(self._y, self.ridge, time)
        if time == math.inf:
            return self._layout.centre(self._unchecked_fit[0])
        return self._layout.centre(self._solver.flow(self._y, self.ridge, time))

    def _outputs(self, cross: Kernel, time: float) -> Tensor:
        warn_of_detaching("the prediction", _THROUGH_COEFFICIENTS, cross=cross)
        alpha = self._alpha(time if time == math.inf else non_negative("time", time))
        outputs, eps = cross_product(cross, self._layout, alpha)
        # The fit has allowed for a cross kernel that is as precise as the training kernel.
        error = entry_error(eps) * self._mean_diagonal * float(alpha.norm())
        size = float((self._y + self._y_mean.mean(0)).norm()) / math.sqrt(len(alpha))
        if eps > self._solver.rounding.eps and error > 0.02 * size:
            raise AccuracyError(
                f"rounding decides the predictions at ridge={self.ridge:g}: cross is less precise "
                f"than the training kernel, and moves them by {error / size:.0%} of the labels. "
                f"Give a larger ridge, or {IN_FLOAT64}."
            )
        return self._layout.by_sample(outputs) + self._offset(alpha)

    def _offset(self, alpha: Tensor) -> Tensor:
        return self._y_mean - self._solver.means @ alpha

    def _posterior(self, cross: Tensor, eps: float, given: Tensor) -> tuple[Tensor, ...]:
        """The checked variances, from the `given` prior ones, and the parts of the covariance.

        Those are the columns k of the cross kernel, the weights (K + λI)⁻¹k, and the shift that an
        intercept makes, of shape (outputs, test rows): the prior is then that of f(x) less the
        mean of the labels.
        """
        self._solver.require_resolved(None, self.ridge)
        layout, means = self._layout, self._solver.means
        samples, priors = len(cross) // layout.outputs, as_float64(given, cross.device)
        of_mean = layout.mean(means.T)
        of_mean.diagonal().add_(layout.intercept * self.ridge / layout.n)
        shift = of_mean.repeat(1, samples) - 2 * layout.mean(cross.T)
        columns = layout.centre(cross.T - means.T.repeat(1, samples))
        explained, weights = self._solver.explained(columns, self.ridge)
        own = shift.unflatten(1, (samples, -1)).diagonal(dim1=0, dim2=2).flatten()
        variances = priors + own - explained
        errors = self._variance_errors(priors, weights, eps, working_eps(given))
        # Without a ridge the variance is 0 at the training rows, and so is all that is near 0.
        is_zero = (variances.abs() <= 10 * errors) & (self.ridge == 0)
        if not (is_sound := is_zero | (variances >= 10 * errors)).all():
            raise self._variance_refusal(variances[~is_sound], errors[~is_sound], priors[~is_sound])
        return variances.masked_fill(is_zero, 0), columns, weights, shift

    def _variance_errors(
        self, priors: Tensor, weights: Tensor, cross_eps: float, prior_eps: float
    ) -> Tensor:
        """The standard error of each variance, k(x, x) − kᵀw with w = (K + λI)⁻¹k.

        To first order it moves by δk(x, x) − 2wᵀδk + wᵀ(δK)w. The errors δk − (δK)w also enter
        squared, with the weight Tr (K + λI)⁻¹.
        """
        entry, spread = self._solver.rounding.entry, weights.square().sum(0)
        of_cross = entry_error(cross_eps) ** 2 * priors.abs() * self._mean_diagonal
        of_prior = (entry_error(prior_eps) * priors).square()
        first = (of_prior + 4 * of_cross * spread + 2 * (entry * spread).square()).sqrt()
        second = (of_cross + entry**2 * spread) * self._solver.inverse_trace(self.ridge)
        return first + second + 8 * EPS64 * priors.abs()

    def _variance_refusal(self, variances: Tensor, errors: Tensor, priors: Tensor) -> Exception:
        if (variances < -torch.maximum(100 * errors, 1e-3 * priors)).any():
            return InputError(
                f"a variance comes out as {float(variances.min()):.3g}, so the three kernels are "
                "not blocks of one Gram matrix: compute kernel, cross and prior in the same way."
            )
        worst = (variances / errors).argmin()
        return AccuracyError(
            f"rounding decides the variance of {len(variances)} test rows at ridge={self.ridge:g}: "
            f"one is {float(variances[worst]):.1e} ± {float(errors[worst]):.0e}. Give a larger "
            f"ridge, or {IN_FLOAT64}, cross and prior included."
        )


class RidgeFit(NamedTuple):
    """One point of a path. The predictor at x is k(x, X) @ coefficients."""

    ridge: float
    coefficients: Tensor
    residuals: Tensor

    @property
    def train_error(self) -> float:
        """The mean square of the residuals."""
        return float(self.residuals.square().mean())


def ridge_path(
    kernel: Rows, y: Any, ridges: Sequence[float], *, task: str = "auto", resolution: float = 0.0
) -> list[RidgeFit]:
    """Fit kernel ridge regression at each distinct ridge λ, from one factorisation of K.

    The coefficients are (K + λI)⁻¹y, in float64. Their part in K's null space, which no prediction
    feels, is left out under a ridge that is near the rounding. At the ridge 0 that gives the
    minimum-norm answer. If the rounding of K decides any fit, an `AccuracyError` is raised.

    Args:
        kernel: K, of shape (n, n).
        y: numbers of shape (n,) or (n, k), or classes, as for `KernelRegression`.
        ridges: the values of λ, which is not multiplied by n.
        task: "classification" or "regression", to say what `y` holds.
        resolution: a cut-off of your own. Directions in which K + λI is below it are dropped, so
            the labels are not fitted in them.

    Examples:
        >>> import torch, nnrmt
        >>> fits = nnrmt.ridge_path(torch.eye(2), [2.0, 2.0], [0, 1])
        >>> [fit.train_error for fit in fits]
        [0.0, 1.0]
    """
    warn_of_detaching("the fit", kernel=kernel, y=y)
    kernel, ridges = as_rows(kernel, "kernel"), several("ridges", ridges, non_negative)
    if kernel.shape != (n := len(kernel), n):
        raise InputError(f"kernel has shape {tuple(kernel.shape)}: pass an (n, n) kernel.")
    targets = Targets(y, SampleBlocks(n), task)
    cutoff = non_negative("resolution", resolution)
    solver = dense_solver(kernel, SampleBlocks(n), ridges, cutoff=cutoff)
    y = as_float64(targets.values, kernel.device)
    fits = (_fit(solver, y, ridge) for ridge in ridges)
    return [RidgeFit(ridge, *map(targets.shaped, parts)) for ridge, *parts in fits]


def fits_by_ridge(
    kernel: Tensor, y: Tensor, ridges: Sequence[float], eps: float = EPS64, error: float = 0.0
) -> dict[float, RidgeFit | AccuracyError]:
    """`ridge_path` for a study, which goes on: a ridge that rounding decides gets its refusal.

    `y` holds numbers, of shape (n, k). `eps` is the machine epsilon of the products that made the
    kernel, and `error` the spectral norm of the kernel's error, where that has been measured.
    """
    solver = dense_solver(kernel, SampleBlocks(len(kernel)), ridges, eps=eps, error=error)
    y = as_float64(y, kernel.device)
    fits: dict[float, RidgeFit | AccuracyError] = {}
    for ridge in ridges:
        try:
            fits[ridge] = _fit(solver, y, ridge)
        except AccuracyError as refusal:
            fits[ridge] = refusal.with_traceback(None)  # whose frames would hold the eigenvectors
    return fits


def _fit(solver: Solver, y: Tensor, ridge: float) -> RidgeFit:
    solver.require_resolved(y, ridge)
    return RidgeFit(ridge, *solver.fit(y, ridge))


def _candidates(ridge: float | str | Sequence[float]) -> Sequence[float]:
    """The ridges to choose from. There are none for "loo", which may choose any."""
    if isinstance(ridge, str):
        one_of("ridge", ridge, ["loo"])
        return ()
    return several("ridge", ridge, non_negative)
