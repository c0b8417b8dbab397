"""Operators whose entries or features are at hand, and whose answers are therefore exact."""

import functools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.operators.base import Operator
from nnrmt.numerics.spectra import eigenvalues

_CHUNK = 2**22  # entries of a factor that are held in float64 at a time


class DenseOperator(Operator):
    """A stored float32 or float64 matrix."""

    cheap_columns = True

    def __init__(self, matrix: Tensor, *, symmetric: bool = True) -> None:
        rows, columns = matrix.shape
        super().__init__((rows, columns), matrix.dtype, matrix.device, symmetric=symmetric)
        self.matrix = matrix

    def _multiply(self, block: Tensor) -> Tensor:
        return self.matrix @ block

    def _diagonal(self) -> Tensor:
        return self.matrix.diagonal()

    def columns(self, indices: Tensor) -> Tensor:
        return self.matrix[:, indices]

    def _eigenvalues(self) -> np.ndarray:
        return eigenvalues(self.matrix)

    def _norm(self) -> float:
        return float(as_float64(self.matrix).norm())

    def centred(self) -> Operator:
        matrix = as_float64(self.matrix)
        matrix = matrix - matrix.mean(0)
        return DenseOperator(matrix.sub_(matrix.mean(1, keepdim=True)))


class FactorOperator(Operator):
    """K = F Fᵀ for features F of shape (n, width), or F Gᵀ with the `others` G.

    If the width is at most n, all is found exactly from the width × width matrix FᵀF.
    """

    cheap_columns = True

    def __init__(self, factor: Tensor, others: Tensor | None = None) -> None:
        self.factor, self._others = factor, factor if others is None else others
        shape = len(factor), len(self._others)
        super().__init__(shape, factor.dtype, factor.device, symmetric=others is None)
        self.narrow = factor.shape[1] <= len(factor)
        self._chunk_rows = max(_CHUNK // factor.shape[1], 1)

    def _multiply(self, block: Tensor) -> Tensor:
        return self.factor @ (self._others.T @ block)

    def _diagonal(self) -> Tensor:
        return torch.linalg.vector_norm(self.factor, dim=1).square()

    def columns(self, indices: Tensor) -> Tensor:
        return self.factor @ self._others[indices].T

    def _eigenvalues(self) -> np.ndarray | None:
        if not self.narrow:
            return super()._eigenvalues()
        zeros = np.zeros(len(self.factor) - len(self.gram))
        return np.sort(np.r_[zeros, eigenvalues(self.gram)])

    def _top(self, k: int) -> tuple[Tensor, Tensor]:
        if not self.narrow:
            return super()._top(k)
        values, vectors = torch.linalg.eigh(self.gram)
        leading = vectors.flip(1)[:, :k]
        images = torch.cat([chunk @ leading for chunk in self._chunks(self.factor)])
        beyond = k - images.shape[1]
        # QR normalises the images, and completes them with vectors of the eigenvalue 0.
        pad = torch.nn.functional.pad
        return pad(values.flip(0)[:k], (0, beyond)), torch.linalg.qr(pad(images, (0, beyond))).Q

    def _norm(self) -> float:
        return float(self.gram.norm()) if self.narrow else super()._norm()

    def centred(self) -> Operator:
        return FactorOperator(self.factor - self.factor.mean(0))

    def float64_product(self, block: Tensor) -> Tensor:
        """K @ block, with all the sums in float64."""
        others = self._chunks(self._others)
        parts = as_float64(block, self.device).split(self._chunk_rows)
        weights = functools.reduce(Tensor.add_, map(lambda g, part: g.T @ part, others, parts))
        return torch.cat([chunk @ weights for chunk in self._chunks(self.factor)]).to(block.device)

    def float64_matrix(self) -> Tensor:
        """K itself, with all the sums in float64."""
        step = max(_CHUNK // sum(self.shape), 1)
        pairs = zip(self.factor.split(step, 1), self._others.split(step, 1), strict=True)
        return functools.reduce(Tensor.add_, (as_float64(f) @ as_float64(g).T for f, g in pairs))

    @functools.cached_property
    def gram(self) -> Tensor:
        """FᵀF, in float64."""
        squares = (chunk.T @ chunk for chunk in self._chunks(self.factor))
        return functools.reduce(Tensor.add_, squares)

    def _chunks(self, features: Tensor) -> Iterator[Tensor]:
        return map(as_float64, features.split(self._chunk_rows))
