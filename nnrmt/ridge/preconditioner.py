"""A low-rank preconditioner, by randomly pivoted Cholesky (Chen, Epperly, Tropp, Webber, 2022)."""

import torch
from torch import Tensor

from nnrmt.numerics.float64 import as_float64, float64_device
from nnrmt.numerics.operators import WORKSPACE, FactorOperator, Operator
from nnrmt.numerics.seeds import generator

_BLOCK = 64  # pivots that are drawn at a time
_RANK, _RANK_IF_CHEAP = 64, 2048


class Preconditioner:
    """(F Fᵀ + μI)⁻¹, where F Fᵀ ≈ K, and μ is the ridge plus the mean eigenvalue that F misses."""

    def __init__(self, kernel: Operator, ridge: float) -> None:
        self._factor, missed = _pivoted_cholesky(kernel)
        self._values, self._vectors = torch.linalg.eigh(FactorOperator(self._factor).gram)
        rounding = torch.finfo(kernel.torch_dtype).eps * float(self._values[-1])
        self._shift = max(ridge + missed, rounding) or 1.0

    def __call__(self, block: Tensor) -> Tensor:
        inner = self._vectors.T @ (self._factor.T @ block.to(self._factor.dtype)).double()
        inner = self._vectors @ (inner / (self._values[:, None] + self._shift))
        return (block - self._factor @ inner.to(self._factor.dtype)) / self._shift


def _pivoted_cholesky(kernel: Operator) -> tuple[Tensor, float]:
    """F, and the mean of the diagonal of K − F Fᵀ."""
    n, dtype, device = kernel.shape[0], kernel.torch_dtype, float64_device(kernel.device)
    most = _RANK_IF_CHEAP if kernel.cheap_columns else _RANK
    most = max(min(most, n // 4, WORKSPACE // (n * dtype.itemsize)), 1)
    rows = torch.zeros(most, n, dtype=dtype, device=device)  # of Fᵀ
    missed, source = as_float64(kernel.diagonal()), generator(0, "pivots")
    floor, rank = 4 * _BLOCK * torch.finfo(dtype).eps * float(missed.max()), 0
    for drawn in range(0, most, _BLOCK):
        if missed.max() <= floor:
            break
        chances = missed.clamp_min(0).cpu()
        pivots = chances.multinomial(min(_BLOCK, most - drawn), True, generator=source).unique()
        columns = kernel.columns(pivots.to(kernel.device)).to(device)
        fresh = columns.T - rows[:rank, pivots].T @ rows[:rank]
        values, vectors = torch.linalg.eigh(fresh[:, pivots].double())
        fresh = (vectors / values.sqrt())[:, values > floor].T.to(dtype) @ fresh
        rows[rank : rank + len(fresh)] = fresh
        missed, rank = missed - fresh.square().sum(0), rank + len(fresh)
    return rows[: max(rank, 1)].T, max(float(missed.mean()), 0)
