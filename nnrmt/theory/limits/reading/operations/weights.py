"""Layers of random weights: matrix products, convolutions and embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.theory.limits.graph import Node, ancestry
from nnrmt.theory.limits.reading.book import Call, Use
from nnrmt.theory.limits.reading.feeds import Feed
from nnrmt.theory.limits.reading.laws import Law, weight_law
from nnrmt.theory.limits.reading.layout import PADDING, features_along, side_by_side, with_features
from nnrmt.theory.limits.reading.operations.registry import primitive
from nnrmt.theory.limits.reading.values import Data, Fixed, Hidden, Refusal
from nnrmt.theory.limits.rules import Statistic, Tokens, Weights

# On data, these can be layers of weights even if those are frozen.
WEIGHTED = "linear addmm matmul mm mv einsum conv1d conv2d conv3d embedding"
Sizes = int | Sequence[int]


@primitive("matmul")
def matmul(call: Call, input: Tensor, other: Tensor) -> Hidden:
    """The weight may be on either side."""
    is_on_left = isinstance(call.value(input), Fixed)
    weight, h = (input, other) if is_on_left else (other, input)
    call.fixed(weight)
    if weight.ndim > 2:
        raise call.unknown()
    axis = -min(h.ndim, 2) if is_on_left else -1
    matrix = torch.atleast_2d(weight if is_on_left else weight.t())
    node, sites, width = _inputs(call, h, axis)
    law = weight_law(matrix, h.movedim(axis, -1).reshape(-1, h.shape[axis]))
    layer = _layer(call, "linear", node, weight, law, h.shape[axis], width)
    return Hidden((layer,), with_features(sites, len(matrix), axis).reshape(call.result.shape))


@primitive("conv1d conv2d conv3d")
def convolution(
    call: Call,
    input: Tensor,
    weight: Tensor,
    bias: None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Hidden:
    """The layers have taken the bias out."""
    call.fixed(weight)
    if groups > 1 or input.ndim != weight.ndim:
        raise Refusal("is a grouped convolution, or has no batch axis. Use groups=1 on a batch.")
    node, sites, width = _inputs(call, input, 1)
    windows = _windows(sites, weight.shape[2:], stride, padding, dilation)
    node, sites = side_by_side(Hidden((node,), windows), range(2 - weight.ndim, 0))
    layer = _layer(call, call.name, node, weight, weight_law(weight), weight[0].numel(), width)
    return Hidden((layer,), with_features(sites, len(weight), 1))


@primitive("embedding")
def embedding(
    call: Call, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Hidden:
    """A linear layer on one-hot vectors. That of the padding index is 0."""
    tokens, drawn = call.value(input), weight
    if not isinstance(tokens, Data):
        raise call.unknown()
    if padding_idx is not None:
        padding_idx %= len(weight)
        if weight[padding_idx].any():
            raise Refusal("has a row at its padding_idx that is not 0. Set it to 0, as torch does.")
        drawn = torch.cat([weight[:padding_idx], weight[padding_idx + 1 :]])
    entries, sites = call.book.entries_of(tokens, [])
    leaf = Tokens(len(entries), len(weight))
    call.book.feeds[leaf] = Feed(tokens.origin, entries, len(weight), padding_idx)
    layer = _layer(call, "embedding", leaf, weight, weight_law(drawn.T), len(weight), 0)
    return Hidden((layer,), with_features(sites, weight.shape[1]))


def require_features(h: Hidden) -> None:
    """A mean over features may scale or shift them. By itself, it has no limiting kernel."""
    shared = ancestry(part for part in h.parts if part.is_shared)
    if any(isinstance(node, Statistic) for node in shared):
        raise Refusal("gives a mean over features, where a layer of weights should combine them.")


def _inputs(call: Call, input: Tensor, axis: int) -> tuple[Node, Tensor, int]:
    """What the weights meet along an axis: a node, its sites, and how many features it has."""
    h = call.book.as_hidden(call.traced(input), axis)
    require_features(h)
    call.book.latest_input = h
    node, sites = side_by_side(h, [axis])
    width, is_aligned = features_along(h.labels, [axis])
    if not is_aligned:
        raise Refusal(
            "applies one weight to different features, as mixing along the positions does. Apply "
            "weights along the features, and flatten or pool the positions."
        )
    return node, sites, width


def _layer(
    call: Call, kind: str, node: Node, weight: Tensor, law: Law, fan_in: int, width: int
) -> Weights:
    fixed = call.fixed(weight)
    if fixed.rate and not fixed.is_whole:
        raise Refusal(
            f"uses a slice or a repetition of {fixed.name!r}. Give each layer its own parameter."
        )
    variance = law.variance * call.book.pooling.ratio(fixed.name)
    layer = Weights(node, fan_in * variance, fan_in * fixed.rate)
    call.book.laws[layer], call.book.widths[layer] = law, width
    call.book.uses[layer].append(Use(call.place, fixed, weight))
    numbers = f"fan-in {fan_in}, fan-out {weight.numel() // fan_in}, variance {variance:.4g}"
    call.note(layer, kind, numbers + ", frozen" * (not fixed.rate), fixed.name)
    return layer


def _windows(
    sites: Tensor, kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes
) -> Tensor:
    """The sites under the kernel at each of its places: (batch, *places, *kernel)."""
    strides, gaps = _each(stride, len(kernel)), _each(dilation, len(kernel))
    spans = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
    if padding == "same":
        margins = [(span // 2, span - span // 2) for span in spans]
    else:
        margins = [(m, m) for m in _each(0 if isinstance(padding, str) else padding, len(kernel))]
    sites = functional.pad(sites, [m for pair in margins[::-1] for m in pair], value=PADDING)
    for axis, (span, step, gap) in enumerate(zip(spans, strides, gaps, strict=True), start=1):
        sites = sites.unfold(axis, span + 1, step)[..., ::gap]
    return sites


def _each(sizes: Sizes, count: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * (count // len(listed))
