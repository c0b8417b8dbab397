"""Matrix products A Bᵀ at each precision, on the back end that is fast on this machine."""

import functools
import math
import random
import time
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of

PRECISIONS = ("float64", "float32", "half")  # from the most accurate to the least
BACKENDS = ("auto", "torch", "onednn")

# oneDNN must win by this factor, so that the choice and the rounding are steady when it is level.
_LEAD = 1.35


class Operand(NamedTuple):
    """A matrix ready to be multiplied. It stands for values / scale."""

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
    """float32 products by oneDNN, which on AMD processors is twice as fast as torch's MKL."""

    def multiply(self, a: Operand, b: Operand) -> Tensor:
        return self._linear(a, b, "none")

    def multiply_tanh(self, a: Operand, b: Operand) -> Tensor:
        return self._linear(a, b, "tanh")

    @staticmethod
    def _linear(a: Operand, b: Operand, then: str) -> Tensor:
        # Unlike F.linear on to_mkldnn() tensors, this copies neither operand nor the result.
        return torch.ops.mkldnn._linear_pointwise(a.values, b.values, None, then, [], "")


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
        return "onednn" if "onednn" in available_backends() and _speedup() > _LEAD else "torch"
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
def _speedup() -> float:
    """oneDNN's rate over plain torch's, as timed here and now."""
    # Large enough to outlast a time slice of the scheduler, in case the cores are shared.
    matrix = Operand(torch.ones(1024, 1024, dtype=torch.float32, device="cpu"))

    def seconds(products: Products) -> float:
        start = time.perf_counter()
        products.multiply(matrix, matrix)
        return time.perf_counter() - start

    plain, onednn = Products(torch.float32), OneDnnProducts(torch.float32)
    with torch.autocast("cpu", enabled=False):
        rounds = [(seconds(plain), seconds(onednn)) for _ in range(6)]
    return min(first for first, _ in rounds) / min(second for _, second in rounds)
