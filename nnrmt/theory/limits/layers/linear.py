"""Layers of random weights: matrix products, convolutions and embeddings.

Every fan-in keeps its real value, which is the standard parametrisation of Sohl-Dickstein et al.
(2020). A bias is split off, and is read as a sum.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nnrmt.numerics.samples import tensors_in
from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.calls import (
    PADDING,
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
from nnrmt.theory.limits.graph import Marginals, Node, NoRule, SecondMoments
from nnrmt.theory.limits.initialisation import EntryLaw, weight_law
from nnrmt.theory.limits.layers.arithmetic import scaled, tangent
from nnrmt.theory.limits.layers.inputs import Preprocessing, Tokens, entries_of, hidden
from nnrmt.theory.limits.layers.normalisation import affine, channelwise, require_features
from nnrmt.theory.limits.layers.pooling import side_by_side

# On data, these can be layers of weights even if those are frozen.
WEIGHTED = "linear addmm matmul linalg_matmul mm mv einsum conv1d conv2d conv3d embedding"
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
        self.sources, self.is_shared = frozenset([self.serial]), False
        self.centre, self.is_centred = 0.0, True

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        ((c, t, parallel),) = inputs
        return SecondMoments(scaled(c, self.gain), tangent(t, self.gain, c, self.rate), parallel)


@primitive("matmul")
def matmul(call: TorchCall, input: Tensor, other: Tensor) -> Hidden:
    """Reads a matrix product, whose weight may be on either side."""
    is_on_left = isinstance(call.value(input), Static)
    weight, h = (input, other) if is_on_left else (other, input)
    call.static(weight)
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
    call.static(weight)
    if groups > 1 or input.ndim != weight.ndim:
        raise NoRule("is a grouped convolution, or has no batch axis. Use groups=1 on a batch.")
    node, sites, width = _inputs(call, input, 1)
    windows = _windows(sites, weight.shape[2:], stride, padding, dilation)
    node, sites = side_by_side(Hidden((node,), windows), range(2 - weight.ndim, 0))
    layer = _layer(call, call.name, node, weight, weight_law(weight), weight[0].numel(), width)
    return Hidden((layer,), with_features(sites, len(weight), 1))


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
    layer = _layer(call, "embedding", leaf, weight, weight_law(drawn.T), len(weight), 0)
    return Hidden((layer,), with_features(sites, weight.shape[1]))


@composite("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return affine(input @ weight.t(), None, bias)


@composite("addmm")
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return (mat1 @ mat2) * alpha + input * beta


@composite("mm mv linalg_matmul")
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return input @ mat2


@composite("einsum")
def einsum(equation: str, *operands: Any) -> Tensor:
    """Writes an einsum of two tensors as a matrix product, if their common axes are all summed."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if len(terms) != 3 or len(tensors := [*tensors_in(operands)]) != 2:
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
def biased_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if bias is None:
        return NotImplemented
    convolve = getattr(functional, f"conv{weight.ndim - 2}d")
    return channelwise(convolve(input, weight, None, *args, **kwargs), None, bias)


def _inputs(call: TorchCall, input: Tensor, axis: int) -> tuple[Node, Tensor, int]:
    """What the weights meet along an axis: a node, its sites, and how many features it has."""
    h = hidden(call, input, axis)
    require_features(h)
    call.trace.latest_input = h
    node, sites = side_by_side(h, [axis])
    width, is_aligned = features_along(h.labels, [axis])
    if not is_aligned:
        raise NoRule(
            "applies one weight to different features, as mixing along the positions does. Apply "
            "weights along the features, and flatten or pool the positions."
        )
    return node, sites, width


def _layer(
    call: TorchCall, kind: str, node: Node, weight: Tensor, law: EntryLaw, fan_in: int, width: int
) -> Weights:
    """Makes the node of a layer of weights on this input, and enters it in the trace."""
    static = call.static(weight)
    if static.rate and not static.is_whole:
        raise NoRule(
            f"uses a slice or a repetition of {static.name!r}. Give each layer its own parameter."
        )
    variance, kurtosis = call.trace.pooling.moments(static.name, law)
    layer = Weights(node, fan_in * variance, fan_in * static.rate, width, kurtosis)
    call.trace.laws[layer], call.trace.widths[layer] = law, width
    call.trace.fan_ins[layer] = fan_in
    call.trace.uses[layer].append(Use(call.place, static, weight))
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
