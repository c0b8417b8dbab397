"""The torch functions whose per-sample gradients follow from their inputs and output gradients.

A rule takes the arguments of its function, under torch's names for them, and describes the call as
a `LayerCall`, or declines with None. A layer acts on R rows, each of which should belong to one
sample, and its output is read as (R, O, S): O channels, with one bias each, at S positions.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Sizes = int | Sequence[int]


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer, whose input is `rows`, with the R rows first.

    By `kind`, the output is weight · transform(rows), weight[rows] or weight ⊙ transform(rows).
    """

    kind: Literal["product", "lookup", "scale"]
    weight: Tensor | None
    bias: Tensor | None
    rows: Tensor
    channels: int
    transform: Callable[[Tensor], Tensor] | None = None  # for a product, (R, ...) -> (R, S, I)
    groups: int = 1
    transposed: bool = False  # the weight is stored (I, O)
    padding_idx: int | None = None


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> LayerCall | None:
    channels = len(weight) if weight.ndim == 2 else 1
    if weight.ndim > 2 or (bias is not None and bias.shape != (channels,)):
        return None
    return LayerCall("product", weight, bias, _rows(input, input.shape[-1:]), channels)


def _matmul(input: Tensor, other: Tensor) -> LayerCall | None:
    if other.ndim > 2:
        return None
    channels = other.shape[1] if other.ndim == 2 else 1
    rows = _rows(input, input.shape[-1:])
    return LayerCall("product", other, None, rows, channels, transposed=other.ndim == 2)


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **scales: Any) -> LayerCall | None:
    if scales or input.shape != mat2.shape[1:]:
        return None
    return LayerCall(
        "product", mat2, input, _rows(mat1, mat1.shape[1:]), len(input), transposed=True
    )


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> LayerCall:
    window = weight.shape[2:]
    strides, dilations = _per_axis(stride, len(window)), _per_axis(dilation, len(window))
    spans = [step * (size - 1) + 1 for step, size in zip(dilations, window, strict=True)]
    if isinstance(padding, str):
        margins = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        margins = [(margin, margin) for margin in _per_axis(padding, len(window))]

    def patches(rows: Tensor) -> Tensor:
        rows = F.pad(rows, [side for margin in reversed(margins) for side in margin])
        for axis, (span, step, gap) in enumerate(zip(spans, strides, dilations, strict=True)):
            rows = rows.unfold(2 + axis, span, step)[..., ::gap]
        # Positions are copied last, since they run along memory for longer than a window does.
        order = 0, 1, *range(-len(window), 0), *range(2, 2 + len(window))
        return rows.permute(order).reshape(len(rows), groups * weight[0].numel(), -1).mT

    rows = _rows(input, input.shape[-1 - len(window) :])
    return LayerCall("product", weight, bias, rows, len(weight), patches, groups)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, **_: Any
) -> LayerCall:
    padding = None if padding_idx is None else padding_idx % len(weight)
    rows = _rows(input, ()).long()
    return LayerCall(
        "lookup", weight, None, rows, weight.shape[1], transposed=True, padding_idx=padding
    )


def _norm(
    func: Callable[..., Tensor],
    input: Tensor,
    *args: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> LayerCall:
    """Any norm whose weight scales axis 1. Torch hands over its affine part by keyword."""

    def normalise(rows: Tensor) -> Tensor:
        return func(rows, *args, **options)

    return LayerCall(
        "scale", weight, bias, _rows(input, input.shape[1:]), input.shape[1], normalise
    )


def _trailing_norm(
    func: Callable[..., Tensor], input: Tensor, shape: Sequence[int], **options: Any
) -> LayerCall:
    layer = _norm(func, input.reshape(-1, *shape), shape, **options)
    return replace(layer, channels=math.prod(shape))


def _rows(input: Tensor, shape: Sequence[int]) -> Tensor:
    return input.detach().reshape(-1, *shape)


def _per_axis(sizes: Sizes, axes: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * (axes // len(listed))


RULES: dict[Any, Callable[..., LayerCall | None]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.addmm: _addmm,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], _matmul),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _convolution),
    **{func: partial(_norm, func) for func in (F.batch_norm, F.group_norm, F.instance_norm)},
    **{func: partial(_trailing_norm, func) for func in (F.layer_norm, F.rms_norm)},
}
_SIGNATURES = {func: inspect.signature(rule) for func, rule in RULES.items()}


def input_of(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The input of a call of one of `RULES`, or None if the rule has no name for some argument.

    Torch also takes NumPy's names, such as `x2`, and `out`. Such a call gets plain Jacobians.
    """
    try:
        named = _SIGNATURES[func].bind(*args, **kwargs).arguments
    except TypeError:
        return None
    return named["mat1" if func is torch.addmm else "input"]
