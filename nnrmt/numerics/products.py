"""Matrix products A Bᵀ at each precision and on each back end, and Gram matrices built of them.

A Gram matrix costs half of a general product, since only one triangle is computed.
"""

import functools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.tensors import float64_device
from nnrmt.numerics.torch_internals import onednn_linear

PRECISIONS = ("float64", "float32", "half")  # from the most accurate to the least
BACKENDS = ("auto", "torch", "onednn")

_BLOCKS_BETWEEN_FLUSHES = 16


class Operand(NamedTuple):
    """A matrix ready to be multiplied, which stands for values / scale."""

    values: Tensor
    scale: Tensor | None = None

    def rows(self, which: slice) -> "Operand":
        return Operand(self.values[which], self.scale)


class Products:
    """Products in plain torch, in float64 or float32."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def operand(self, matrix: Tensor) -> Operand:
        return Operand(matrix.to(self.dtype).contiguous())

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        return a.values @ b.values.T

    def multiply_tanh(self, a: Operand, b: Operand) -> Tensor:
        """tanh(A Bᵀ), which a back end may compute in one pass."""
        return self.multiply(a, b).tanh_()

    def accumulate(self, out: Tensor, a: Operand, b: Operand) -> None:
        # addmm_ may add the terms to `out` one by one, and the rounding then grows with the width.
        out += self.multiply(a, b)


class OneDnnProducts(Products):
    """float32 products by oneDNN, which outruns MKL on AMD processors: twice, with AVX-512."""

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        return onednn_linear(a.values, b.values, "none")

    def multiply_tanh(self, a: Operand, b: Operand) -> Tensor:
        return onednn_linear(a.values, b.values, "tanh")


class HalfProducts(Products):
    """Operands rounded to float16, with sums in float32: tensor cores on CUDA, emulated elsewhere.

    Each operand is first scaled so that its largest entry lands at a fresh random point between
    2¹⁴ and 2¹⁵. Nothing can then overflow, and a value that recurs (the data, or the constant
    half of a centred ReLU) is rounded differently each time, so its error averages out.
    """

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self._dither = random.Random(0)

    def operand(self, matrix: Tensor) -> Operand:
        # The scale stays on the device: reading it would make the host wait at every block.
        largest = torch.linalg.vector_norm(matrix, math.inf).float().clamp_min(1e-12)
        scale = 2 ** self._dither.uniform(14, 15) / largest
        rounded = torch.empty(matrix.shape, dtype=torch.float16, device=matrix.device)
        return Operand(torch.mul(matrix, scale, out=rounded), scale)

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        product, scale = self._scaled_product(a, b)
        return product.div_(scale)

    def accumulate(self, out: Tensor, a: Operand, b: Operand) -> None:
        out.addcdiv_(*self._scaled_product(a, b))

    @staticmethod
    def _scaled_product(a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
        assert a.scale is not None and b.scale is not None
        if has_tensor_cores(a.values.device):
            return torch.mm(a.values, b.values.T, out_dtype=torch.float32), a.scale * b.scale
        return a.values.float() @ b.values.float().T, a.scale * b.scale


def has_tensor_cores(device: torch.device) -> bool:
    """Whether half is fast here. Under allow_fp16_accumulation torch refuses its float32 sums."""
    return device.type == "cuda" and not torch.backends.cuda.matmul.allow_fp16_accumulation


def products_for(precision: str, device: torch.device, backend: str = "torch") -> Products:
    if one_of("precision", precision, PRECISIONS) == "half":
        return HalfProducts()
    if precision == "float32" and device.type == "cpu" and resolve_backend(backend) == "onednn":
        return OneDnnProducts(torch.float32)
    return Products(getattr(torch, precision))


def resolve_backend(backend: str) -> str:
    """The CPU back end for float32: "torch" or "onednn"."""
    if one_of("backend", backend, BACKENDS) == "auto":
        return "onednn" if _favours_onednn() and "onednn" in available_backends() else "torch"
    if backend != "torch" and backend not in available_backends():
        raise InputError("backend=onednn is missing from this build of torch: use backend=auto.")
    return backend


@functools.cache
def available_backends() -> tuple[str, ...]:
    ones = Operand(torch.ones(2, 2, dtype=torch.float32, device="cpu"))
    try:
        OneDnnProducts(torch.float32).multiply_tanh(ones, ones)
    except (AttributeError, RuntimeError):
        return ("torch",)
    return "torch", "onednn"


@functools.cache
def _favours_onednn() -> bool:
    """Whether torch multiplies by MKL on an AMD processor, whose vectors MKL uses only in part.

    The choice is never timed, so that a result's rounding does not depend on the machine's load.
    """
    is_amd = "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
    has_avx = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_amd and has_avx and torch.backends.mkl.is_available()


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
    height = 2 * leaf_size(matrix.device)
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
    for rows, columns in lower_tiles(0, len(out), leaf_size(out.device)):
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
        self._tiles = [*lower_tiles(0, n, leaf_size(device)), (slice(n, rows), slice(0, n))]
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

    def mean(self, count: int, ranks: Ranks | None = None) -> Tensor:
        """The sum of all the `ranks` over `count`, as a new float64 tensor of shape (rows, n)."""
        self._flush()
        mean = (ranks or Ranks()).sum_(self._total / count)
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
    breadth = max(leaf_size(device), 128 * math.ceil(n / 2048))
    for left in range(0, n, breadth):
        yield slice(left, None), slice(left, min(left + breadth, n))


def leaf_size(device: torch.device) -> int:
    """The side of a diagonal tile. Small ones waste less, but a GPU needs large ones to be busy."""
    return 128 if device.type == "cpu" else 1024
