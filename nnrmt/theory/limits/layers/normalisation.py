"""Means over the features, and the layer, RMS, group and batch norms that are made of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.calls import Hidden, TorchCall, composite, features_along, primitive
from nnrmt.theory.limits.graph import (
    Constant,
    Marginals,
    Node,
    NoRule,
    SecondMoments,
    Step,
    ancestry,
)
from nnrmt.theory.limits.layers.inputs import hidden
from nnrmt.theory.limits.layers.pooling import pool, side_by_side

_LEAST_GROUP = 4
Axes = int | list[int] | None


class Statistic(Node):
    """A mean over infinitely many features: one number for each sample and position.

    It is the function `value` of the marginals of earlier nodes. Its gradient reaches the features
    of a tensor along one direction among infinitely many, so T = 0. That is why a layer norm acts
    on T as a fixed scale does.
    """

    def __init__(self, value: Callable[[Marginals], Tensor], *earlier: Node) -> None:
        super().__init__()
        self._value, self._earlier = value, earlier
        self.positions, self.is_shared = earlier[0].positions, True

    @classmethod
    def mean_of(cls, node: Node) -> "Statistic":
        statistic = cls(lambda known: known.mean(node), node)
        statistic.centre, statistic.is_centred = node.centre, node.is_centred
        return statistic

    @classmethod
    def mean_square_of(cls, node: Node) -> "Statistic":
        statistic = cls(lambda known: known.squares[node], node)
        statistic.measures = (node,)
        return statistic

    def needs(self) -> tuple[Node, ...]:
        return self._earlier

    def mean(self, known: Marginals) -> Tensor:
        return self._value(known)

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        return SecondMoments(torch.mul(*tile.sides(known.mean(self))))


@primitive("mean sum")
def mean(
    call: TorchCall,
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    *args: Any,
    axis: int | Sequence[int] | None = None,
    **kwargs: Any,
) -> Hidden:
    """Reads a mean or a sum: over features, as in a norm, or over positions, which is pooling."""
    dim = axis if dim is None else dim
    axes = [dim] if isinstance(dim, int) else list(dim or range(input.ndim))
    h, count = hidden(call, input, -1), input.numel() // call.result.numel()
    width, is_aligned = features_along(h.labels, axes)
    if 1 < width < _LEAST_GROUP and not is_aligned:
        raise NoRule(
            f"combines features in groups of {width}, whose means stay random at any width. Add "
            "branches with +, and give a norm larger groups."
        )
    if width > 1:
        return _over_features(call, h, axes, width, count if call.name == "sum" else 1)
    weight = 1 / count if call.name == "mean" else 1
    return pool(call, h, axes, torch.full((1, count), weight, dtype=torch.float64, device="cpu"))


def _over_features(call: TorchCall, h: Hidden, axes: list[int], width: int, factor: int) -> Hidden:
    """A mean over features, which is a number in the limit. A mean square is the diagonal of C."""
    roots = [root for part in h.parts if (root := _root(part.step))]
    is_square = len(roots) == len(h.parts)
    if factor > 1 and not is_square:
        raise NoRule("sums over features. Write a read-out as a linear layer, or as `h @ a`.")
    node, sites = side_by_side(Hidden(tuple(roots), h.labels) if is_square else h, axes)
    statistic = (Statistic.mean_square_of if is_square else Statistic.mean_of)(node)
    call.trace.widths[statistic] = width
    call.trace.places[statistic] = call.place
    if is_square:
        call.note(statistic, "norm", f"over {math.prod(h.labels.shape[a] for a in axes)} entries")
    total = Statistic(lambda known: factor * known.mean(statistic), statistic)
    return Hidden((total if factor > 1 else statistic,), sites.reshape(call.result.shape))


def _root(step: Step | None) -> Node | None:
    """The node that a step squares, if it does."""
    if step is None or not step.args:
        return None
    first, rest = step.args[0], step.args[1:]
    forms = [("square", ()), ("pow", (2,)), ("pow", (Constant(2),)), ("mul", (first,))]
    return first if (step.name, rest) in forms else None


@composite("layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    centred = input - input.mean(_last(normalized_shape), keepdim=True)
    return affine(rms_norm(centred, normalized_shape, None, eps), weight, bias)


@composite("rms_norm")
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    squares = input.square().mean(_last(normalized_shape), keepdim=True)
    return affine(input * (squares + eps).rsqrt(), weight, None)


@composite("group_norm")
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = input.reshape(len(input), num_groups, -1)
    return channelwise(layer_norm(groups, [-1], eps=eps).reshape(input.shape), weight, bias)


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
    """Batch norm in eval mode. With the statistics of the batch, the whole model is refused."""
    if running_mean.diff().any() or running_var.diff().any():
        raise NoRule(
            "has running statistics that were fitted to its weights, by a pass in training mode. "
            "Call reset_running_stats() on it, and model.eval() before any pass."
        )
    standard = (input - running_mean[0].item()) * (running_var[0].item() + eps) ** -0.5
    return channelwise(standard, weight, bias)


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


def affine(h: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    h = h if gain is None else h * gain
    return h if bias is None else h + bias


def channelwise(h: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1,) + (1,) * (h.ndim - 2)
    return affine(h, *(None if t is None else t.view(shape) for t in (gain, bias)))


def require_features(h: Hidden) -> None:
    """Refuses a mean over features by itself. It may scale or shift them, but has no kernel."""
    shared = ancestry(part for part in h.parts if part.is_shared)
    if any(isinstance(node, Statistic) for node in shared):
        raise NoRule("gives a mean over features, where a layer of weights should combine them.")
