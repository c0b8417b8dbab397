"""Convolutions, grouped and transposed ones too, as layers of weights on patches.

A bias is split off, and is read as a sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.theory.limits.calls import (
    FEATURE,
    PADDING,
    PART,
    POSITION,
    Data,
    Hidden,
    TorchCall,
    composite,
    in_rows,
    primitive,
    with_features,
)
from nnrmt.theory.limits.graph import Node, NoRule
from nnrmt.theory.limits.initialisation import weight_law
from nnrmt.theory.limits.layers.inputs import as_hidden, hidden
from nnrmt.theory.limits.layers.linear import inputs_along, layer_of, use_of
from nnrmt.theory.limits.layers.normalisation import channelwise
from nnrmt.theory.limits.layers.pooling import Patches, side_by_side

_WIDE_GROUP = 16  # features, whose weighted sum counts as Gaussian however many groups there are
Sizes = int | Sequence[int]


@primitive("conv1d conv2d conv3d")
def convolution(
    call: TorchCall,
    input: Tensor,
    weight: Tensor,
    bias: None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Hidden:
    """Reads a convolution without a bias, as a linear layer on the patches under its kernel."""
    kernel = weight.shape[2:]
    return _convolved(
        call, input, weight, groups, lambda s: _windows(s, kernel, stride, padding, dilation)
    )


@primitive("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    call: TorchCall,
    input: Tensor,
    weight: Tensor,
    bias: None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Hidden:
    """Reads a transposed convolution, as a convolution of its input spread out among zeros."""
    kernel = weight.shape[2:]

    def windows(sites: Tensor) -> Tensor:
        steps, margins, gaps = (_each(sizes, len(kernel)) for sizes in (stride, padding, dilation))
        for axis, (size, taps) in enumerate(zip(call.result.shape[2:], kernel, strict=True)):
            places, tap = (torch.arange(count, device="cpu") for count in (size, taps))
            offsets = places[:, None] + margins[axis] - gaps[axis] * tap
            index, length = offsets // steps[axis], sites.shape[1 + axis]
            is_met = (offsets % steps[axis] == 0) & (index >= 0) & (index < length)
            padded = functional.pad(sites.movedim(1 + axis, -1), (0, 1), value=PADDING)
            sites = padded[..., index.where(is_met, length)].movedim(-2, 1 + axis)
        return sites

    return _convolved(call, input, weight, groups, windows)


def _with_bias(
    name: str, input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if bias is None:
        return NotImplemented
    convolve = getattr(functional, f"{name}{weight.ndim - 2}d")
    return channelwise(convolve(input, weight, None, *args, **kwargs), None, bias)


composite("conv1d conv2d conv3d")(partial(_with_bias, "conv"))
composite("conv_transpose1d conv_transpose2d conv_transpose3d")(
    partial(_with_bias, "conv_transpose")
)


def _convolved(
    call: TorchCall, input: Tensor, weight: Tensor, groups: int, windows: Callable[[Tensor], Tensor]
) -> Hidden:
    """A layer of weights on the `windows` of each group of channels.

    A narrow group, such as a depthwise convolution's, has the same C and T as a wide one. But its
    outputs are not Gaussian, and each still depends on its own few inputs.
    """
    if input.ndim != weight.ndim:
        raise NoRule("convolves a tensor that has no batch axis. Pass a batch.")
    use, law, whole = use_of(call, weight), weight_law(weight), hidden(call, input, 1)
    pieces, outputs = _groups(call, input, whole, groups), call.result.shape[1]
    fan_in, layers, labels = input.shape[1] // groups * weight.shape[2:].numel(), [], []
    for number, piece in enumerate(pieces):
        node, sites, width = inputs_along(call, piece, 1)
        node, sites = _patches(node, windows(sites), weight.ndim - 2)
        layers.append(layer := layer_of(call, call.name, node, use, law, fan_in, width))
        call.trace.fan_ins[layer] = weight[0].numel()  # as PyTorch counts it, for its default law
        if node.is_random and width < min(groups, _WIDE_GROUP):
            features = FEATURE.of(in_rows(whole.labels, [1])[0].amax(0))
            is_aligned = width == len(pieces) == 1 and features.tolist() == list(range(outputs))
            layer.centre, layer.sources = None, layer.sources | node.sources
            layer.borrowed = node.borrowed if is_aligned else dict.fromkeys(node.sources)
            call.trace.widths[layer] = width * groups
        part = PART.put(torch.tensor(number, device="cpu"))
        labels.append(with_features(sites, outputs // len(pieces), 1) | part)
    call.trace.latest_input = whole
    return Hidden(tuple(layers), torch.cat(labels, 1))


def _patches(h: Node, windows: Tensor, axes: int) -> tuple[Node, Tensor]:
    """The node of these windows, and its sites. Those that hold only padding share a position."""
    node, sites = side_by_side(Hidden((h,), windows), range(-axes, 0))
    if sites.min() != PADDING:
        return node, sites
    index = torch.arange(node.positions + 1, device="cpu")[:, None]
    samples = POSITION.cleared(sites.amax(tuple(range(1, sites.ndim)), keepdim=True))
    sites = sites.where(sites != PADDING, samples | POSITION.put(index[-1]))
    return Patches(node, index % node.positions, (index < node.positions).double()), sites


def _groups(call: TorchCall, input: Tensor, whole: Hidden, groups: int) -> list[Hidden]:
    """The input's groups of channels, or only the first if all are alike, as hidden ones are."""

    def group(number: int, entries: Tensor) -> Tensor:
        return entries.chunk(groups, 1)[number]

    if groups == 1:
        return [whole]
    if isinstance(data := call.traced(input), Data):
        parts = (data.entries.moved(partial(group, number)) for number in range(groups))
        return [as_hidden(call.trace, replace(data, entries=part), 1) for part in parts]
    if any("data" in part.sources for part in whole.parts):
        raise NoRule(
            "takes groups of the features of a tensor that still holds those of x, which differ "
            "from each other. Apply it to x itself, or after a layer of weights."
        )
    sites = FEATURE.cleared(whole.labels).unflatten(1, (groups, -1))
    count = 1 if sites.eq(sites[:, :1]).all() else groups
    return [Hidden(whole.parts, group(number, whole.labels)) for number in range(count)]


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
