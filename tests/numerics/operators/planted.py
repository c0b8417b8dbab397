"""Kernels whose eigenvalues are chosen, and an operator that has nothing but products."""

import functools

import torch

from nnrmt.numerics.operators import Operator
from tests.numerics.operators.contract import draw

N = 600  # enough for the iterations to run


class MatrixFree(Operator):
    def __init__(self, matrix, symmetric=True):
        super().__init__(tuple(matrix.shape), matrix.dtype, matrix.device, symmetric=symmetric)
        self._matrix, self.products = matrix, 0

    def _multiply(self, block):
        self.products += block.shape[1]
        return self._matrix @ block

    def _diagonal(self):
        return self._matrix.diagonal()


@functools.cache
def _basis(n):
    return torch.linalg.qr(draw(n, n)).Q


def planted(values):
    matrix = (_basis(len(values)) * values) @ _basis(len(values)).T
    return (matrix + matrix.T) / 2


def ranks(n=N):
    return torch.arange(1.0, n + 1, dtype=torch.float64)
