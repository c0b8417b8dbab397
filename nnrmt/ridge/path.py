"""`ridge_path`: the fits at many ridges, from one factorisation."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative, several
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.tensors import Rows, as_real, as_rows
from nnrmt.ridge.direct import dense_solver
from nnrmt.ridge.eigenbasis import Eigenbasis
from nnrmt.ridge.solver import Layout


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
    kernel: Rows, y: Rows, ridges: Sequence[float], *, resolution: float = 0.0
) -> list[RidgeFit]:
    """Fit kernel ridge regression at each distinct ridge λ, from one factorisation of K.

    The coefficients are (K + λI)⁻¹y, in float64. Directions in which K + λI is singular, to
    within the rounding of K's dtype, are dropped, which gives the minimum-norm answer. An
    `AccuracyWarning` says so, unless they are plainly the null space of a float64 kernel.

    Args:
        kernel: K, of shape (n, n).
        y: numbers of shape (n,) or (n, k).
        ridges: the values of λ, which is not multiplied by n.
        resolution: the size of K's error, if that is more than its dtype's rounding. With it,
            directions are dropped without a warning.

    Examples:
        >>> import torch, nnrmt
        >>> fits = nnrmt.ridge_path(torch.eye(2), [2.0, 2.0], [0, 1])
        >>> [fit.train_error for fit in fits]
        [0.0, 1.0]
    """
    kernel, ridges = as_rows(kernel, "kernel"), several("ridges", ridges, non_negative)
    y, n = as_float64(as_real(y, "y"), kernel.device), len(kernel)
    if kernel.shape != (n, n) or y.ndim not in (1, 2) or len(y) != n:
        raise InputError(
            f"kernel has shape {tuple(kernel.shape)} and y has shape {tuple(y.shape)}: "
            "pass an (n, n) kernel with n labels."
        )
    solver = dense_solver(kernel, Layout(n), ridges, non_negative("resolution", resolution))
    if isinstance(solver, Eigenbasis) and not resolution:
        solver.warn_of_losses(min(ridges))
    fits = {ridge: solver.fit(y.reshape(n, -1), ridge) for ridge in ridges}
    return [RidgeFit(ridge, *(part.reshape(y.shape) for part in fits[ridge])) for ridge in ridges]
