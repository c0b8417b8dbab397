"""The test error of ridge regression against the number of training rows, for any kernel.

This is Malzahn and Opper's cavity method for resampling. A row that trains with probability p
acts as one that always trains, under a larger ridge κ_i of its own.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError, AccuracyWarning, InputError
from nnrmt.numerics.checks import non_negative, whole
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.spectra import require_gram, resolution_of, rounding_floor
from nnrmt.numerics.tensors import Rows, as_rows, require_memory
from nnrmt.ridge.solver import Layout
from nnrmt.ridge.targets import Targets

_MOST_STEPS = 100
_TOLERANCE = 1e-4  # of the last relative change in κ
_MOST_UNREST = 0.13  # above it, simulations begin to miss the prediction by 20%

DOUBT = (
    "the error depends too much on which few rows are drawn, as it does with duplicate rows, "
    "with very few rows, or on a sharp peak"
)


def learning_curve(
    kernel: Rows, y: Any, sizes: Sequence[int], ridge: float = 1e-3, *, task: str = "auto"
) -> Tensor:
    """Predicts the test error of ridge regression at each training size, without fitting any.

    It is the mean squared error, on the other rows, of a fit to `size` rows drawn at random from
    the N. With p = size/N and R = (K + diag κ)⁻¹, the κ_i solve κ_i = λ + (1 − p)/R_ii, and

        error = (p/N) 1ᵀ(diag(R)² − (1 − p) R ⊙ R)⁻¹ (Ry)².

    This is Malzahn and Opper's cavity method. It is a heuristic, which takes the variance that the
    drawn rows leave in each other row as the same in every draw. An `AccuracyWarning` names the
    sizes at which that fails. Each size costs a few inversions of an N × N matrix.

    Args:
        kernel: the Gram matrix K of all the rows, of shape (N, N).
        y: numbers of shape (N,) or (N, k), or classes, as for `KernelRegression`.
        sizes: numbers of training rows, each below N.
        ridge: λ, which is not multiplied by the size. At 0 the fit is that of minimum norm.
        task: "classification" or "regression", if `y` should not be judged by its type.

    Returns:
        A float64 tensor with one error for each size, in their order.

    Examples:
        >>> import torch, nnrmt
        >>> x = torch.randn(300, 40, generator=torch.Generator().manual_seed(0))
        >>> errors = nnrmt.learning_curve(x @ x.T, x.sum(1), sizes=[8, 20, 100])
        >>> (errors / x.sum(1).square().mean()).round(decimals=1).tolist()  # 1 − size/40
        [0.8, 0.5, 0.0]
    """
    kernel = as_rows(kernel, "kernel")
    resampling = Resampling(kernel)
    labels = Targets(y, Layout(len(kernel)), task).values
    wanted = checked_sizes("sizes", sizes, len(kernel))
    curve = resampling.curve(labels, wanted, non_negative("ridge", ridge))
    if doubtful := [size for size, point in curve.items() if not point.holds]:
        message = f"the learning curve may be over 20% off at sizes={doubtful}: {DOUBT}."
        warnings.warn(message, AccuracyWarning, stacklevel=2)
    return torch.stack([curve[size].errors.mean() for size in wanted])


def checked_sizes(key: str, sizes: Any, n: int) -> list[int]:
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    given = [whole(key, size) for size in (sizes if isinstance(sizes, Iterable) else [sizes])]
    if not given or max(given) >= n:
        raise InputError(
            f"{key}={given} is not allowed: give sizes from 1 to {n - 1}, so that some of the "
            f"{n} rows are left to test on."
        )
    return given


class Point(NamedTuple):
    """The test error of each column of labels, and whether the method's assumption holds."""

    errors: Tensor
    holds: bool


class Resampling:
    """Ridge regression on random subsets of the rows of a Gram matrix.

    Its eigenvalues below `resolution`, or below the rounding of its dtype, count as 0.
    """

    def __init__(self, kernel: Tensor, resolution: float = 0.0) -> None:
        n = len(kernel)
        if kernel.shape != (n, n) or (kernel - kernel.T).norm() > 1e-3 * kernel.norm():
            raise InputError(
                f"kernel, of shape {tuple(kernel.shape)}, is not symmetric: "
                "pass the kernel of all the rows with themselves."
            )
        require_memory(64 * n * n, f"a kernel of {n} rows", kernel.device)
        values, vectors = torch.linalg.eigh(as_float64(kernel))
        spectrum = values.cpu().numpy()
        resolution = max(resolution, resolution_of(spectrum, kernel.dtype))
        require_gram(spectrum[0], spectrum[-1], resolution)
        values[values <= max(resolution, -2 * spectrum[0])] = 0
        self._scale = float(spectrum[-1]) or 1.0
        self._kernel = (vectors * (values / self._scale)) @ vectors.T

    def curve(self, y: Tensor, sizes: Iterable[int], ridge: float) -> dict[int, Point]:
        """The point at each size, for labels of shape (N, k)."""
        n, y, points = len(y), as_float64(y, self._kernel.device), {}
        ridge = max(ridge / self._scale, 4 * rounding_floor(1.0, n))  # 0 is the limit from above
        ascending = sorted(set(sizes))
        kappa = (ridge + self._kernel.diagonal()) * n / ascending[0]
        for size in ascending:
            cavity = self._solved(kappa, size / n, ridge)
            kappa, points[size] = cavity.kappa, cavity.point(y)
        return points

    def _solved(self, kappa: Tensor, share: float, ridge: float) -> "_Cavity":
        """The equations are convex, so from a κ that is too large Newton's steps only descend."""
        for _ in range(_MOST_STEPS):
            cavity = _Cavity(self._kernel, kappa, share)
            step = cavity.newton_step(ridge)
            # R has lost the digits by which κ is below the kernel's norm.
            if (step / kappa).abs().max() < max(_TOLERANCE, 1e-15 / float(kappa.min())):
                return cavity
            kappa = (kappa - step).clamp_min(ridge)
        raise AccuracyError(
            f"the learning curve's equations did not converge at size {share * len(kappa):.0f}: "
            "give a larger ridge."
        )


class _Cavity:
    """The equations, linearised at one κ."""

    def __init__(self, kernel: Tensor, kappa: Tensor, share: float) -> None:
        self.kappa, self._share = kappa, share
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(kernel + kappa.diag()))
        self._diagonal = self._inverse.diagonal()
        # The Jacobian is I − (1 − p)(R_ij/R_ii)², which is similar to this symmetric matrix.
        jacobian = self._correlations().mul_(share - 1)
        jacobian.diagonal().add_(1)
        self._factors = torch.linalg.lu_factor(jacobian)

    def newton_step(self, ridge: float) -> Tensor:
        excess = self._diagonal * (self.kappa - ridge) - (1 - self._share)
        return self._solve(excess[:, None])[:, 0] / self._diagonal

    def point(self, y: Tensor) -> Point:
        p, diagonal = self._share, self._diagonal[:, None]
        errors = p * self._solve((self._inverse @ y).square() / diagonal) / diagonal
        weights = errors.mean(1) / errors.mean(1).sum().clamp_min(1e-300)
        return Point(errors.mean(0), float(weights @ self._unrest()) < _MOST_UNREST)

    def _unrest(self) -> Tensor:
        """The relative variance, over the draws, of the variance that is left in each row."""
        p, diagonal = self._share, self._diagonal
        rho = self._correlations().fill_diagonal_(0).clamp_max_(1 - 1e-12)
        by_neighbours = (rho / (1 - rho) / (p + (1 - p) * rho)).square().sum(1) * (1 - p) / p
        amplification = p * self._solve(diagonal[:, None])[:, 0] / diagonal  # large on a peak
        return (by_neighbours + (amplification - 1).abs() / (2 * p * len(rho))).clamp_max(3)

    def _correlations(self) -> Tensor:
        """R_ij²/(R_ii R_jj)."""
        return self._inverse.square().div_(self._diagonal).div_(self._diagonal[:, None])

    def _solve(self, block: Tensor) -> Tensor:
        return torch.linalg.lu_solve(*self._factors, block)
