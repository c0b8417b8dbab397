"""Layers of random weights: matrix products, convolutions and embeddings.

Every fan-in keeps its real value, which is the standard parametrisation of Sohl-Dickstein et al.
(2020). A bias is split off, and is read as a sum.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.numerics.samples import tensors_in
from nnrmt.theory.limits.calls import (
    FEATURE,
    PADDING,
    PART,
    POSITION,
    Data,
    Hidden,
    Static,
    TorchCall,
    Use,
    composite,
    features_along,
    primitive,
    with_features,
)
from nnrmt.theory.limits.graph import Affine, Node, NoRule
from nnrmt.theory.limits.initialisation import EntryLaw, looks_drawn, weight_law
from nnrmt.theory.limits.layers.inputs import Preprocessing, Tokens, as_hidden, entries_of, hidden
from nnrmt.theory.limits.layers.mixing import (
    as_sparse,
    lies_along_positions,
    mix,
    mix_by_sample,
    transposed,
)
from nnrmt.theory.limits.layers.normalisation import affine, channelwise, require_features
from nnrmt.theory.limits.layers.pooling import Patches, side_by_side

# On data, these can be layers of weights even if those are frozen.
WEIGHTED = """linear addmm matmul linalg_matmul mm mv bmm sparse_mm spmm einsum embedding
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"""
_WIDE_GROUP = 16  # features, whose weighted sum counts as Gaussian however many groups there are
Sizes = int | Sequence[int]


class Weights(Node):
    """A linear layer with centred weights: C′ = gain·C and T′ = gain·T + rate·C.

    For `nn.Linear` with fan-in F and variance v, gain = F·v and rate = F. A `Chain` also reads how
    many different `features` the layer takes, and the `kurtosis` of its weights.
    """

    def __init__(
        self, h: Node, gain: float, rate: float, features: int = 0, kurtosis: float = 3.0
    ) -> None:
        super().__init__(h)
        self.features, self.kurtosis = features, kurtosis
        self.gain, self.rate, self.trains = gain, rate, h.trains or rate > 0
        self.sources, self.borrowed, self.is_shared = frozenset([self.serial]), {}, False
        self.centre, self.is_centred = 0.0, True

    def affine(self) -> Affine:
        return Affine(self.gain, self.rate)


@primitive("matmul")
def matmul(call: TorchCall, input: Tensor, other: Tensor) -> Hidden:
    """Reads a product with weights, or with a matrix that mixes positions, on either side."""
    ranks = [[Static, Data, Hidden].index(type(call.value(tensor))) for tensor in (input, other)]
    is_on_left = ranks[0] < ranks[1]
    weight, h = (input, other) if is_on_left else (other, input)
    axis = -min(h.ndim, 2) if is_on_left else -1
    if mixed := _mixed(call, weight, h, axis, is_on_left):
        return Hidden(mixed.parts, mixed.labels.reshape(call.result.shape))
    call.static(weight)
    if weight.ndim > 2 or weight.layout is not torch.strided:
        raise call.unknown()
    matrix = torch.atleast_2d(weight if is_on_left else weight.t())
    node, sites, width = _inputs(call, hidden(call, h, axis), axis)
    law = weight_law(matrix, h.to_dense().movedim(axis, -1).reshape(-1, h.shape[axis]))
    layer = _layer(call, "linear", node, _use(call, weight), law, h.shape[axis], width)
    return Hidden((layer,), with_features(sites, len(matrix), axis).reshape(call.result.shape))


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


@primitive("embedding")
def embedding(
    call: TorchCall, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
) -> Hidden:
    """Reads an embedding, as a linear layer on one-hot vectors. The padding index's vector is 0."""
    tokens, drawn = call.value(input), weight
    if not isinstance(tokens, Data):
        raise call.unknown()
    if padding_idx is not None:
        padding_idx %= len(weight)
        if weight[padding_idx].any():
            raise NoRule("has a row at its padding_idx that is not 0. Set it to 0, as torch does.")
        drawn = torch.cat([weight[:padding_idx], weight[padding_idx + 1 :]])
    entries, sites = entries_of(call.trace, tokens, [])
    leaf = Tokens(len(entries), len(weight))
    call.trace.preprocessing[leaf] = Preprocessing(tokens.origin, entries, len(weight), padding_idx)
    layer = _layer(call, "embedding", leaf, _use(call, weight), weight_law(drawn.T), len(weight), 0)
    return Hidden((layer,), with_features(sites, weight.shape[1]))


@composite("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return affine(input @ weight.t(), None, bias)


@composite("addmm")
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return (mat1 @ mat2) * alpha + input * beta


@composite("mm mv bmm linalg_matmul")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return input @ mat2


@composite("einsum")
def einsum(equation: str, *operands: Any) -> Tensor:
    """Writes an einsum of two tensors as a matrix product, or as a batch of them."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or len(tensors := [*tensors_in(operands)]) != 2:
        return NotImplemented
    hidden = max(
        t.ndim - len(term.replace("...", "")) for t, term in zip(tensors, terms[:2], strict=True)
    )
    left, right, out = (term.replace("...", "0123456789"[:hidden]) for term in terms)
    batch = [axis for axis in left if axis in right and axis in out]
    summed = [axis for axis in left if axis in right and axis not in out]
    kept = [[axis for axis in term if axis not in batch + summed] for term in (left, right)]
    order = batch + kept[0] + kept[1]
    if sorted(out) != sorted(order) or len(set(summed)) < len(summed):
        return NotImplemented
    a = tensors[0].permute([left.index(axis) for axis in batch + kept[0] + summed])
    b = tensors[1].permute([right.index(axis) for axis in batch + summed + kept[1]])
    lead, columns = a.shape[: len(batch)], b.shape[len(batch + summed) :]
    rows = a.shape[len(batch) : len(batch + kept[0])]
    product = a.reshape(*lead, rows.numel(), -1) @ b.reshape(*lead, -1, columns.numel())
    return product.view(lead + rows + columns).permute([order.index(axis) for axis in out])


@composite("conv1d conv2d conv3d")
def biased_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if bias is None:
        return NotImplemented
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    return channelwise(convolve(input, weight, None, *args, **kwargs), None, bias)


@composite("conv_transpose1d conv_transpose2d conv_transpose3d")
def biased_transposed_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if bias is None:
        return NotImplemented
    convolve = getattr(functional, f"conv_transpose{weight.ndim - 2}d")
    return channelwise(convolve(input, weight, None, *args, **kwargs), None, bias)


def _mixed(
    call: TorchCall, matrix: Tensor, input: Tensor, axis: int, is_on_left: bool
) -> Hidden | None:
    """The product with a matrix that is no layer of weights, but mixes the positions on an axis.

    A parameter is such a matrix only if it is frozen and has no negative entry, as no draw has.
    """
    h, value = call.value(input), call.value(matrix)
    if not isinstance(h, Hidden) or isinstance(value, Hidden) or not lies_along_positions(h, axis):
        return None
    if isinstance(value, Data) and not (call.trace.is_whole and matrix.ndim == 2):
        return mix_by_sample(call, h, axis, value if is_on_left else transposed(value))
    if isinstance(value, Static) and value.name and (value.rate or (matrix.to_dense() < 0).any()):
        return None
    if features_along(h.labels, [axis])[1] and looks_drawn(matrix):
        return None  # the frozen weights of a layer on one feature
    if matrix.ndim > 2:
        first = matrix.flatten(0, -3)[0]
        if matrix.ndim > input.ndim or not matrix.eq(first).all():
            raise call.unknown()
        matrix = first
    matrix = matrix[None] if matrix.ndim == 1 else matrix if is_on_left else matrix.t()
    return mix(call, h, axis, as_sparse(matrix))


def _convolved(
    call: TorchCall, input: Tensor, weight: Tensor, groups: int, windows: Callable[[Tensor], Tensor]
) -> Hidden:
    """A linear layer on the `windows` of each group of channels.

    Groups of hidden features are alike, and share one node. Groups of data each have their own.
    """
    if input.ndim != weight.ndim:
        raise NoRule("convolves a tensor that has no batch axis. Pass a batch.")
    use, law, whole = _use(call, weight), weight_law(weight), hidden(call, input, 1)
    size, pieces = input.shape[1] // groups, _groups(call, input, whole, groups)
    layers, labels = [], []
    for number, piece in enumerate(pieces):
        node, sites, width = _inputs(call, piece, 1)
        node, sites = side_by_side(Hidden((node,), windows(sites)), range(2 - weight.ndim, 0))
        if sites.min() == PADDING:  # some outputs meet no input, and are their bias alone
            index = torch.arange(node.positions + 1, device="cpu")[:, None]
            blank = POSITION.cleared(sites.amax(tuple(range(1, sites.ndim)), keepdim=True))
            sites = sites.where(sites != PADDING, blank | POSITION.put(index[-1]))
            node = Patches(node, index % node.positions, (index < node.positions).double())
        layer = _layer(call, call.name, node, use, law, size * weight.shape[2:].numel(), width)
        call.trace.fan_ins[layer] = weight[0].numel()  # as PyTorch counts it, for its default law
        if node.is_random and width < min(groups, _WIDE_GROUP):
            # So short a sum has the same C and T, but is not Gaussian, nor free of its inputs.
            is_aligned = len(pieces) == 1 and width == 1 and call.result.shape[1] == groups
            is_aligned = is_aligned and FEATURE.of(whole.labels).movedim(1, -1).amin(
                tuple(range(input.ndim - 1))
            ).equal(torch.arange(groups, device="cpu"))
            layer.centre, layer.sources = None, layer.sources | node.sources
            layer.borrowed = node.borrowed if is_aligned else dict.fromkeys(node.sources)
            call.trace.widths[layer] = width * groups
        layers.append(layer)
        part = PART.put(torch.tensor(number, device="cpu"))
        labels.append(with_features(sites, call.result.shape[1] // len(pieces), 1) | part)
    call.trace.latest_input = whole
    return Hidden(tuple(layers), torch.cat(labels, 1))


def _groups(call: TorchCall, input: Tensor, whole: Hidden, groups: int) -> list[Hidden]:
    """The input's groups of channels, or only the first if they are all alike."""
    if groups == 1:
        return [whole]
    if isinstance(data := call.traced(input), Data):
        moves = [partial(_chunk, groups, number) for number in range(groups)]
        return [
            as_hidden(call.trace, replace(data, entries=data.entries.moved(m)), 1) for m in moves
        ]
    if any("data" in part.sources for part in whole.parts):
        raise NoRule(
            "takes groups of the features of a tensor that still holds those of x, which differ "
            "from each other. Apply it to x itself, or after a layer of weights."
        )
    pieces = whole.labels.chunk(groups, 1)
    sites = FEATURE.cleared(torch.stack(pieces))
    return [
        Hidden(whole.parts, labels) for labels in pieces[: 1 if sites.eq(sites[0]).all() else None]
    ]


def _chunk(count: int, number: int, indices: Tensor) -> Tensor:
    return indices.chunk(count, 1)[number]


def _inputs(call: TorchCall, h: Hidden, axis: int) -> tuple[Node, Tensor, int]:
    """What the weights meet along an axis: a node, its sites, and how many features it has."""
    require_features(h)
    call.trace.latest_input = h
    node, sites = side_by_side(h, [axis])
    width, is_aligned = features_along(h.labels, [axis])
    if not is_aligned:
        raise NoRule(
            "applies one weight to different features, as mixing along the positions does. Apply "
            "weights along the features, and make a fixed matrix of positions a buffer."
        )
    return node, sites, width


def _use(call: TorchCall, weight: Tensor) -> Use:
    """The use of a parameter, or of a slice of one, as weights."""
    static = call.static(weight)
    if (
        static.rate
        and not static.is_whole
        and len(static.entries.indices().unique()) < weight.numel()
    ):
        raise NoRule(f"repeats entries of {static.name!r}. Give each neuron its own weights.")
    return Use(call.place, static, weight)


def _layer(
    call: TorchCall, kind: str, node: Node, use: Use, law: EntryLaw, fan_in: int, width: int
) -> Weights:
    """Makes the node of a layer of weights on this input, and enters it in the trace."""
    static, weight = use.static, use.tensor
    variance, kurtosis = call.trace.pooling.moments(static.name, law)
    layer = Weights(node, fan_in * variance, fan_in * static.rate, width, kurtosis)
    call.trace.laws[layer], call.trace.widths[layer] = law, width
    call.trace.fan_ins[layer] = fan_in
    call.trace.uses[layer].append(use)
    numbers = f"fan-in {fan_in}, fan-out {weight.numel() // fan_in}, variance {variance:.4g}"
    call.note(layer, kind, numbers + ", frozen" * (not static.rate), static.name)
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
