"""Gram matrices at half the cost of a general product: only one triangle is computed."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from nnrmt.numerics.float64 import float64_device
from nnrmt.numerics.products import Operand, Products

_BLOCKS_BETWEEN_FLUSHES = 16


def lower_tiles(start: int, stop: int, leaf: int, panel: int = 64) -> Iterator[tuple[slice, slice]]:
    """Rectangles, as large as can be, that cover a lower triangle. Diagonal ones are ≤ `leaf`.

    Cuts fall on whole panels of a GEMM kernel, of `panel` ≤ `leaf` rows.
    """
    if stop - start <= leaf:
        yield slice(start, stop), slice(start, stop)
        return
    middle = start + ((stop - start) // 2 + panel // 2) // panel * panel
    yield from lower_tiles(start, middle, leaf, panel)
    yield slice(middle, stop), slice(start, middle)
    yield from lower_tiles(middle, stop, leaf, panel)


def mirror_(matrix: Tensor) -> Tensor:
    """Copy the lower triangle over the upper one, in strips that stay in cache."""
    height = 2 * _leaf(matrix.device)
    for top in range(0, len(matrix), height):
        strip = slice(top, top + height)
        square = matrix[strip, strip]
        square.copy_(square.tril() + square.tril(-1).T)
        matrix[:top, strip] = matrix[strip, :top].T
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
    total, so the error does not grow with the number of blocks. That total, and any block in
    float64, is on the `float64_device`.
    """

    def __init__(self, rows: int, n: int, device: torch.device) -> None:
        self._total = torch.zeros(rows, n, dtype=torch.float64, device=float64_device(device))
        self._tiles = [*lower_tiles(0, n, _leaf(device)), (slice(n, rows), slice(0, n))]
        # In float32 the products are so fast that their number counts, and so does the layout
        # of what they are added to. Hence a few strips, each with a contiguous sum.
        self._recent = [
            (strip, torch.zeros(self._total[strip].shape, dtype=torch.float32, device=device))
            for strip in _lower_strips(n, device)
        ]
        self._pending = 0

    def add(self, block: Operand, products: Products) -> None:
        wide = products.dtype == torch.float64
        sums = [(tile, self._total[tile]) for tile in self._tiles] if wide else self._recent
        for (rows, columns), out in sums:
            products.accumulate(out, block.rows(rows), block.rows(columns))
        self._pending += not wide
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
            for strip, recent in self._recent:
                self._total[strip].add_(recent.to(self._total.device))
                recent.zero_()
            self._pending = 0


def _lower_strips(n: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    """At most 16 strips of columns, each from the diagonal down to the last row."""
    breadth = max(_leaf(device), 128 * math.ceil(n / 2048))
    for left in range(0, n, breadth):
        yield slice(left, None), slice(left, min(left + breadth, n))


def _leaf(device: torch.device) -> int:
    # Smaller tiles waste less above the diagonal; a GPU needs large ones to stay busy.
    return 128 if device.type == "cpu" else 1024
