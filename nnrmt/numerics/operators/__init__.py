"""Kernels that are known by their products, and what can be learned from products alone."""

from nnrmt.numerics.operators.base import Operator
from nnrmt.numerics.operators.distance import distance
from nnrmt.numerics.operators.explicit import DenseOperator, FactorOperator
from nnrmt.numerics.operators.spectrum import Spectrum
from nnrmt.numerics.operators.symmetric import SMALL, WORKSPACE

__all__ = [
    "SMALL",
    "WORKSPACE",
    "DenseOperator",
    "FactorOperator",
    "Operator",
    "Spectrum",
    "distance",
]
