"""Exact solvers, from one factorisation in float64.

Centring gives the constant vectors the eigenvalue 0, which a small ridge would magnify. So they
are lifted to the eigenvalue `lift`. That changes no solution, as the labels are centred too.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import require_memory
from nnrmt.ridge.eigenbasis import CLEAR, Eigenbasis, Rounding
from nnrmt.ridge.solver import Layout, Solver


class Cholesky(Solver):
    """K + λI = L Lᵀ for one ridge, 20 times cheaper than the eigenbasis."""

    def __init__(
        self, layout: Layout, means: Tensor, factor: Tensor, ridge: float, lift: float
    ) -> None:
        super().__init__(layout, means)
        self._factor, self._ridge, self._lift = factor, ridge, lift

    def solve(self, y: Tensor, ridge: float) -> Tensor:
        return torch.cholesky_solve(y, self._factor)

    def loo_residuals(self, y: Tensor, ridge: float) -> Tensor:
        n, outputs, _ = self.layout
        inverse = torch.cholesky_inverse(self._factor).reshape(n, outputs, n, outputs)
        blocks = inverse.diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        blocks = blocks - self.layout.lifted_share(self._lift + ridge, blocks)
        residuals = self.layout.by_sample(self.solve(y, ridge))
        return torch.linalg.solve_ex(blocks, residuals).result.flatten(0, 1)

    def flow(self, y: Tensor, ridge: float, time: float) -> Tensor:
        return self._eigenbasis.flow(y, ridge, time)

    def best_ridge(self, y: Tensor) -> float:
        return self._eigenbasis.best_ridge(y)

    @functools.cached_property
    def _eigenbasis(self) -> Eigenbasis:
        values, vectors = torch.linalg.eigh(self._factor @ self._factor.T)
        basis = values - self._ridge, vectors
        rounding = Rounding(resolution=self._ridge / CLEAR)
        return Eigenbasis(self.layout, self.means, basis, rounding, self._lift)


def dense_solver(
    kernel: Tensor, layout: Layout, ridges: Sequence[float], resolution: float = 0.0
) -> Solver:
    """The cheapest solver for these ridges; with none, for any ridge."""
    dtype, kernel = kernel.dtype, as_float64(kernel)
    rounding, lift = _rounding(kernel, dtype, resolution), float(kernel.norm())
    means = layout.mean(kernel)
    if layout.intercept:
        constants, lift = layout.constants(kernel), lift or 1.0
        kernel = layout.centre(layout.centre(kernel).T).addmm_(constants, constants.T, alpha=lift)
    noise = max(rounding.resolution, rounding.worst, rounding_floor(lift, len(kernel)))
    if len(ridges) == 1 and ridges[0] > CLEAR * noise:
        shifted = kernel.clone()
        shifted.diagonal().add_(ridges[0])
        factor, failed = torch.linalg.cholesky_ex(shifted)
        if not failed:
            return Cholesky(layout, means, factor, ridges[0], lift)
    return Eigenbasis(layout, means, torch.linalg.eigh(kernel), rounding, lift)


def factor_solver(factor: Tensor, layout: Layout) -> Eigenbasis:
    """For K = F Fᵀ with a narrow F."""
    require_memory(32 * factor.numel(), f"a factor of shape {tuple(factor.shape)}", factor.device)
    factor = as_float64(factor)
    means, lift = layout.mean(factor) @ factor.T, float(factor.norm()) ** 2 or 1.0
    if layout.intercept:
        factor = torch.cat([layout.centre(factor), lift**0.5 * layout.constants(factor)], 1)
    vectors, singular, _ = torch.linalg.svd(factor, full_matrices=False)
    return Eigenbasis(layout, means, (singular**2, vectors), Rounding(), lift)


def _rounding(kernel: Tensor, dtype: torch.dtype, resolution: float) -> Rounding:
    eps, entry = torch.finfo(dtype).eps, float(kernel.diagonal().abs().max())
    if (kernel - kernel.T).abs_().max() > max(1e-4, 4 * eps) * entry:
        raise InputError("kernel is not symmetric: pass the kernel of the training rows alone.")
    # Independent errors of a fifth of eps in each entry have the norm 0.4 eps ‖row‖. The sums
    # that made the entries add a few eps of an entry.
    worst = eps * (float(kernel.norm(dim=1).max()) + 4 * entry)
    return Rounding(dtype, max(resolution, rounding_floor(4 * entry, len(kernel))), worst)
