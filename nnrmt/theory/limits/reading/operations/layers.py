"""Layers and operators, written with simpler calls. The reader runs this code in their place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.theory.limits.reading.operations.registry import composite
from nnrmt.theory.limits.reading.values import Refusal, tensors_in

Axes = int | list[int] | None


@composite("add")
def add(input: Any, other: Any, alpha: float = 1) -> Tensor:
    return NotImplemented if alpha == 1 else input + other * alpha


@composite("sub subtract")
def sub(input: Any, other: Any, alpha: float = 1) -> Tensor:
    return input + other * -alpha


@composite("rsub")
def rsub(input: Any, other: Any, alpha: float = 1) -> Tensor:
    return input * -alpha + other


@composite("neg negative")
def neg(input: Tensor) -> Tensor:
    return input * -1


@composite("div divide true_divide")
def div(input: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        return NotImplemented
    return input * (other.reciprocal() if isinstance(other, Tensor) else 1 / other)


@composite("rdiv")
def rdiv(input: Tensor, other: Any) -> Tensor:
    return input.reciprocal() * other


@composite("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _affine(input @ weight.t(), None, bias)


@composite("addmm")
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return (mat1 @ mat2) * alpha + input * beta


@composite("mm mv")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return input @ mat2


@composite("einsum")
def einsum(equation: str, *operands: Any) -> Tensor:
    """Of two tensors whose common axes are all summed over, which is a matrix product."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or len(tensors := tensors_in(operands)) != 2:
        return NotImplemented
    hidden = max(
        t.ndim - len(term.replace("...", "")) for t, term in zip(tensors, terms[:2], strict=True)
    )
    left, right, out = (term.replace("...", "0123456789"[:hidden]) for term in terms)
    summed = [axis for axis in left if axis in right]
    kept = [[axis for axis in term if axis not in summed] for term in (left, right)]
    if sorted(out) != sorted(kept[0] + kept[1]) or len(set(summed)) < len(summed):
        return NotImplemented
    a = tensors[0].permute([left.index(axis) for axis in kept[0] + summed])
    b = tensors[1].permute([right.index(axis) for axis in summed + kept[1]])
    rows, columns = a.shape[: len(kept[0])], b.shape[len(summed) :]
    product = (a.reshape(rows.numel(), -1) @ b.reshape(-1, columns.numel())).view(rows + columns)
    return product.permute([(kept[0] + kept[1]).index(axis) for axis in out])


@composite("conv1d conv2d conv3d")
def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if bias is None:
        return NotImplemented
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    return _channelwise(convolve(input, weight, None, *args, **kwargs), None, bias)


@composite("hstack")
def hstack(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors, min(tensors[0].ndim - 1, 1))


@composite("prelu")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    return torch.where(input > 0, input, _channelwise(input, weight, None))


@composite("layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    centred = input - input.mean(_last(normalized_shape), keepdim=True)
    return _affine(rms_norm(centred, normalized_shape, None, eps), weight, bias)


@composite("rms_norm")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    squares = input.square().mean(_last(normalized_shape), keepdim=True)
    return _affine(input * (squares + eps).rsqrt(), weight, None)


@composite("group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = input.reshape(len(input), num_groups, -1)
    return _channelwise(layer_norm(groups, [-1], eps=eps).reshape(input.shape), weight, bias)


@composite("batch_norm")
def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    **options: Any,
) -> Tensor:
    """In eval mode. With the statistics of the batch, the model is refused as a whole."""
    if running_mean.diff().any() or running_var.diff().any():
        raise Refusal(
            "has running statistics that were fitted to its weights, by a pass in training mode. "
            "Call reset_running_stats() on it, and model.eval() before any pass."
        )
    standard = (input - running_mean[0].item()) * (running_var[0].item() + eps) ** -0.5
    return _channelwise(standard, weight, bias)


@composite("var")
def var(
    input: Tensor,
    dim: Axes = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Tensor:
    squares = (input - input.mean(dim, keepdim=True)).square().mean(dim, keepdim=keepdim)
    count = input.numel() // squares.numel()
    return squares * (count / (count - (unbiased if correction is None else correction)))


@composite("std")
def std(*args: Any, **kwargs: Any) -> Tensor:
    return var(*args, **kwargs).sqrt()


@composite("norm linalg_norm linalg_vector_norm")
def norm(
    input: Tensor, p: Any = 2, dim: Axes = None, keepdim: bool = False, ord: Any = 2, **options: Any
) -> Tensor:
    if {p, ord} - {None, 2, "fro"} or not isinstance(dim, int):
        return NotImplemented
    return input.square().sum(dim, keepdim=keepdim).sqrt()


@composite("normalize")
def normalize(
    input: Tensor, p: float = 2, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def _last(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


def _affine(h: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    h = h if gain is None else h * gain
    return h if bias is None else h + bias


def _channelwise(h: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1,) + (1,) * (h.ndim - 2)
    return _affine(h, *(None if t is None else t.view(shape) for t in (gain, bias)))
