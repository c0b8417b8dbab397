"""Large float32 products on the CPU back end that the caller chooses, or that is fastest."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.numerics.products import Operand, products_for, resolve_backend

_WORTH_A_BACKEND = 2**22  # multiply-adds in one product


def inner(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """a bᵀ. oneDNN reads `b` as it lies, by rows or by columns, but `a` only by rows."""
    if not _takes_onednn(a, b, backend):
        return a @ b.T
    return products_for("float32", a.device, "onednn").multiply(Operand(a), Operand(b))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str) -> Tensor:
    """`F.linear`. With a constant weight, its products both ways may take the back end."""
    is_plain = input.ndim > 1 and weight.ndim == 2 and not weight.requires_grad
    if not (is_plain and _takes_onednn(input, weight, backend)):
        return F.linear(input, weight, bias)
    output = _ConstantWeight.apply(input, weight, backend)
    return output if bias is None else output.add_(bias)


def _takes_onednn(a: Tensor, b: Tensor, backend: str) -> bool:
    is_large = a.is_cpu and a.numel() * len(b) >= _WORTH_A_BACKEND
    is_dense = a.is_contiguous() and (b.is_contiguous() or b.T.is_contiguous())
    is_float32 = a.dtype == b.dtype == torch.float32
    return is_large and is_dense and is_float32 and resolve_backend(backend) == "onednn"


class _ConstantWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.backend = backend
        return inner(input, weight, backend).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return inner(gradient, weight.T, ctx.backend), None, None
