"""Large float32 products on the CPU back end that is fast on this machine."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.numerics.products import products_for, resolve_backend

_WORTH_A_BACKEND = 2**24  # multiply-adds in one product


def inner(a: Tensor, b: Tensor) -> Tensor:
    """a bᵀ, on the fastest back end if that takes no copy."""
    if not _is_worth_it(a, b):
        return a @ b.T
    products = products_for("float32", a.device, "auto")
    return products.multiply(products.operand(a), products.operand(b))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. With a constant weight, its products both ways may take that back end."""
    is_plain = input.ndim == weight.ndim == 2 and not weight.requires_grad
    if not (is_plain and _is_worth_it(input, weight) and resolve_backend("auto") != "torch"):
        return F.linear(input, weight, bias)
    output = _ConstantWeight.apply(input, weight)
    return output if bias is None else output.add_(bias)


def _is_worth_it(a: Tensor, b: Tensor) -> bool:
    is_large = a.is_cpu and a.numel() * len(b) >= _WORTH_A_BACKEND
    return is_large and all(m.dtype == torch.float32 and m.is_contiguous() for m in (a, b))


class _ConstantWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor) -> Tensor:
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(weight.T.contiguous())
        return inner(input, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (transposed,) = ctx.saved_tensors
        # A model that differentiates inside its own forward pass needs the graph of this too.
        return gradient @ transposed.T if torch.is_grad_enabled() else inner(
            gradient, transposed
        ), None
