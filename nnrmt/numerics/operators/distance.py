"""How far one kernel is from another."""

import math

from torch import Tensor

from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.operators.base import Operator
from nnrmt.numerics.operators.explicit import DenseOperator, FactorOperator


def distance(first: Operator, second: Operator) -> float:
    """‖K₁ − K₂‖_F for symmetric kernels, exact wherever `frobenius_norm` is."""
    if isinstance(first, DenseOperator) and isinstance(second, DenseOperator):
        return float((as_float64(first.matrix) - as_float64(second.matrix)).norm())
    if (
        isinstance(first, FactorOperator)
        and isinstance(second, FactorOperator)
        and first.narrow
        and first.factor.shape == second.factor.shape
    ):
        return _between_factors(as_float64(first.factor), as_float64(second.factor))
    return _Difference(first, second).frobenius_norm()


def _between_factors(f: Tensor, g: Tensor) -> float:
    # F Fᵀ − G Gᵀ = (S Dᵀ + D Sᵀ)/2, and in this form a small distance is not lost in rounding.
    s, d = f + g, f - g
    mixed = s.T @ d
    return math.sqrt(max(float(((s.T @ s) * (d.T @ d) + mixed * mixed.T).sum()) / 2, 0))


class _Difference(Operator):
    def __init__(self, first: Operator, second: Operator) -> None:
        super().__init__(first.shape, first.torch_dtype, first.device, symmetric=True)
        self._first, self._second = first, second

    def _multiply(self, block: Tensor) -> Tensor:
        return self._first @ block - self._second @ block

    def _diagonal(self) -> Tensor:
        return self._first.diagonal() - self._second.diagonal()
