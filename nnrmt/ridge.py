"""Kernel ridge regression along a path of ridges. The ridge λ is not multiplied by n."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative, several
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import Rows, as_real, as_rows


class RidgeFit(NamedTuple):
    """One point of a path. The predictor at x is k(x, X) @ coefficients."""

    ridge: float
    coefficients: Tensor
    residuals: Tensor

    @property
    def train_error(self) -> float:
        return float(self.residuals.square().mean())


def ridge_path(
    kernel: Rows, y: Rows, ridges: Sequence[float], *, resolution: float = 0.0
) -> list[RidgeFit]:
    """(K + λI)⁻¹y for each distinct ridge λ, in float64, from one factorisation of K.

    K is (n, n), and y is (n,) or (n, k). Directions in which K + λI is singular, to within rounding
    in K's dtype or the larger `resolution`, are left out, which gives the minimum-norm answer.
    """
    kernel, ridges = as_rows(kernel, "kernel"), several("ridges", ridges, non_negative)
    y = as_real(y, "y").to(kernel.device, torch.float64)
    n, eps = len(kernel), torch.finfo(kernel.dtype).eps
    if kernel.shape != (n, n) or y.ndim not in (1, 2) or len(y) != n:
        raise InputError(
            f"kernel has shape {tuple(kernel.shape)} and y has shape {tuple(y.shape)}: "
            "pass an (n, n) kernel with n labels."
        )
    kernel, columns = kernel.double(), y.reshape(n, -1)
    largest_entry = float(kernel.diagonal().abs().max())
    if (kernel - kernel.T).abs_().max() > max(1e-4, 4 * eps) * largest_entry:
        raise InputError("kernel is not symmetric: pass the kernel of the training rows alone.")
    # Rounding the entries scatters the eigenvalues on the scale of an entry, not of the norm.
    noise = max(non_negative("resolution", resolution), rounding_floor(4 * largest_entry, n, eps))

    # One ridge that is well clear of rounding needs only a Cholesky factor, 20 times cheaper.
    clear = 1e3 * max(noise, rounding_floor(float(kernel.norm()), n))
    if len(ridges) == 1 and ridges[0] > clear:
        shifted = kernel.clone()
        shifted.diagonal().add_(ridges[0])
        factor, failed = torch.linalg.cholesky_ex(shifted)
        if not failed:
            coefficients = torch.cholesky_solve(columns, factor).reshape(y.shape)
            return [RidgeFit(ridges[0], coefficients, ridges[0] * coefficients)]

    values, vectors = torch.linalg.eigh(kernel)
    floor = max(noise, rounding_floor(float(values[-1]), n))
    if values[0] < -max(100 * floor, 1e-4 * float(values[-1])):
        raise InputError(f"kernel has the eigenvalue {values[0]:.3g}: pass a Gram matrix.")
    floor = max(floor, -2 * float(values[0]))  # a negative one shows how far the zeros scatter
    projected = vectors.T @ columns

    def filtered(gains: Tensor) -> Tensor:
        return (vectors @ (gains[:, None] * projected)).reshape(y.shape)

    fits = []
    for ridge in ridges:
        solvable = values + ridge > floor
        inverse = torch.where(solvable, 1 / (values + ridge), 0)
        unfitted = torch.where(solvable, ridge * inverse, 1)
        fits.append(RidgeFit(ridge, filtered(inverse), filtered(unfitted)))
    return fits
