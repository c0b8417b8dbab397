"""Kernels that are known by their products, and what can be learned from products alone."""

from nnrmt.numerics.operators.lanczos import SMALL, WORKSPACE
from nnrmt.numerics.operators.operator import DenseOperator, FactorOperator, Operator, distance
from nnrmt.numerics.operators.spectrum import Spectrum

__all__ = [
    "SMALL",
    "WORKSPACE",
    "DenseOperator",
    "FactorOperator",
    "Operator",
    "Spectrum",
    "distance",
]
