"""Means and sums: over positions, which is pooling, and over features, as in a norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnrmt.numerics.tensors import require_memory
from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.reading.book import Call
from nnrmt.theory.limits.reading.formula import Constant, Step
from nnrmt.theory.limits.reading.layout import features_along, pooled, side_by_side
from nnrmt.theory.limits.reading.operations.registry import primitive
from nnrmt.theory.limits.reading.values import Hidden, Refusal
from nnrmt.theory.limits.rules import Scale, Statistic

_LEAST_GROUP = 4


@primitive("mean sum")
def mean(
    call: Call,
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *args: Any,
    axis: int | Sequence[int] | None = None,
    **kwargs: Any,
) -> Hidden:
    dim = axis if dim is None else dim
    axes = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    h, count = call.book.as_hidden(call.traced(input), -1), input.numel() // call.result.numel()
    width, is_aligned = features_along(h.labels, axes)
    if 1 < width < _LEAST_GROUP and not is_aligned:
        raise Refusal(
            f"combines features in groups of {width}, whose means stay random at any width. Add "
            "branches with +, and give a norm larger groups."
        )
    if width > 1:
        return _over_features(call, h, axes, width, count if call.name == "sum" else 1)
    weight = 1 / count if call.name == "mean" else 1
    return _pool(call, h, axes, torch.full((1, count), weight, dtype=torch.float64, device="cpu"))


@primitive(
    """avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    interpolate"""
)
def resample(call: Call, input: Tensor, *args: Any, **kwargs: Any) -> Hidden:
    """These are linear in each channel, so their matrix is what they make of the unit images."""
    count = input.ndim - 2 if call.name == "interpolate" else int(call.name[-2])
    shape = input.shape[-count:]
    require_memory(24 * shape.numel() ** 2, f"Pooling over {shape.numel()} positions")
    units = torch.eye(shape.numel(), dtype=torch.float64, device="cpu").view(-1, 1, *shape)
    matrix = call.function(units, *args, **kwargs).flatten(1).T
    return _pool(call, call.book.as_hidden(call.traced(input), 1), range(-count, 0), matrix)


@primitive(
    """max_pool1d max_pool2d max_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    amax amin"""
)
def maximum(call: Call, *args: Any, **kwargs: Any) -> Hidden:
    raise Refusal(
        f"calls {call.name}, and max pooling has no rule for its kernel. Use average pooling or a "
        "strided convolution."
    )


def _pool(call: Call, h: Hidden, axes: Sequence[int], matrix: Tensor) -> Hidden:
    found = pooled(h, axes, matrix)
    call.note(found.parts[0], call.name, f"{matrix.shape[1]} positions to {len(matrix)}")
    return Hidden(found.parts, found.labels.reshape(call.result.shape))


def _over_features(call: Call, h: Hidden, axes: list[int], width: int, factor: int) -> Hidden:
    """A mean over features is a number in the limit. That of a square needs no Gaussian tensor."""
    roots = [root for part in h.parts if (root := _root(call.book.steps.get(part)))]
    is_square = len(roots) == len(h.parts)
    if factor > 1 and not is_square:
        raise Refusal("sums over features. Write a read-out as a linear layer, or as `h @ a`.")
    node, sites = side_by_side(Hidden(tuple(roots), h.labels) if is_square else h, axes)
    statistic = (Statistic.mean_square_of if is_square else Statistic.mean_of)(node)
    call.book.widths[statistic] = width
    call.book.places[statistic] = call.place
    if is_square:
        call.note(statistic, "norm", f"over {math.prod(h.labels.shape[a] for a in axes)} entries")
    result = Scale(statistic, factor) if factor > 1 else statistic
    return Hidden((result,), sites.reshape(call.result.shape))


def _root(step: Step | None) -> Node | None:
    """The node that a step squares, if it does."""
    if step is None or not step.args:
        return None
    first, rest = step.args[0], step.args[1:]
    forms = [("square", ()), ("pow", (2,)), ("pow", (Constant(2),)), ("mul", (first,))]
    return first if (step.name, rest) in forms else None
