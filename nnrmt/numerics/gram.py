"""Gram matrices at half the cost of a general product: only one triangle is computed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnrmt.numerics.products import Operand, Products

_BLOCKS_BETWEEN_FLUSHES = 16


def lower_tiles(start: int, stop: int, leaf: int) -> Iterator[tuple[slice, slice]]:
    """Rectangles, as large as can be, that cover a lower triangle. Diagonal ones are ≤ `leaf`."""
    if stop - start <= leaf:
        yield slice(start, stop), slice(start, stop)
        return
    middle = start + ((stop - start) // 2 + 8) // 16 * 16  # aligned for the vector units
    yield from lower_tiles(start, middle, leaf)
    yield slice(middle, stop), slice(start, middle)
    yield from lower_tiles(middle, stop, leaf)


def mirror_(matrix: Tensor) -> Tensor:
    """Copy the lower triangle over the upper one."""
    for rows, columns in lower_tiles(0, len(matrix), _leaf(matrix.device)):
        tile = matrix[rows, columns]
        matrix[columns, rows] = tile.tril() + tile.tril(-1).T if rows == columns else tile.T
    return matrix


def gram(features: Tensor, others: Tensor | None = None) -> Tensor:
    """features · othersᵀ, or the exactly symmetric features · featuresᵀ."""
    if others is not None:
        return features @ others.T
    out = features.new_empty(len(features), len(features))
    for rows, columns in lower_tiles(0, len(out), _leaf(out.device)):
        out[rows, columns].addmm_(features[rows], features[columns].T, beta=0)
    return mirror_(out)


class GramSum:
    """The running sum of F F[:n]ᵀ over blocks of columns F, each of shape (rows, any).

    A few blocks at a time are summed in the working precision and then moved to a float64
    total, so the error does not grow with the number of blocks.
    """

    def __init__(self, rows: int, n: int, device: torch.device) -> None:
        self._total = torch.zeros(rows, n, dtype=torch.float64, device=device)
        self._recent = torch.zeros(rows, n, dtype=torch.float32, device=device)
        self._pending = 0
        self._tiles = list(lower_tiles(0, n, _leaf(device)))
        if rows > n:
            self._tiles.append((slice(n, rows), slice(0, n)))

    def add(self, block: Operand, products: Products) -> None:
        out = self._total if products.dtype == torch.float64 else self._recent
        for rows, columns in self._tiles:
            products.accumulate(out[rows, columns], block.rows(rows), block.rows(columns))
        self._pending += out is self._recent
        if self._pending == _BLOCKS_BETWEEN_FLUSHES:
            self._flush()

    def mean(self, count: int) -> Tensor:
        """The sum over `count`, as a new float64 tensor of shape (rows, n)."""
        self._flush()
        mean = self._total / count
        mirror_(mean[: mean.shape[1]])
        return mean

    def _flush(self) -> None:
        if self._pending:
            self._total += self._recent
            self._recent.zero_()
            self._pending = 0


def _leaf(device: torch.device) -> int:
    # Smaller tiles waste less above the diagonal; a GPU needs large ones to stay busy.
    return 144 if device.type == "cpu" else 1024
