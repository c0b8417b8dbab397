"""Layers of random weights: matrix products and embeddings.

Every fan-in keeps its real value, which is the standard parametrisation of Sohl-Dickstein et al.
(2020). A bias is split off, and is read as a sum.
"""

from typing import Any

import torch
from torch import Tensor

from nnrmt.numerics.samples import tensors_in
from nnrmt.theory.limits.calls import (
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
from nnrmt.theory.limits.layers.inputs import Preprocessing, Tokens, entries_of, hidden
from nnrmt.theory.limits.layers.mixing import (
    as_sparse,
    lies_along_positions,
    mix,
    mix_by_sample,
    rows_of_a_graph,
    transposed,
)
from nnrmt.theory.limits.layers.normalisation import affine, require_features
from nnrmt.theory.limits.layers.pooling import side_by_side

# On data, these can be layers of weights even if those are frozen.
WEIGHTED = """linear addmm matmul linalg_matmul mm mv bmm sparse_mm spmm einsum embedding
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"""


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
    node, sites, width = inputs_along(call, hidden(call, h, axis), axis)
    law = weight_law(matrix, h.to_dense().movedim(axis, -1).reshape(-1, h.shape[axis]))
    layer = layer_of(call, "linear", node, use_of(call, weight), law, h.shape[axis], width)
    return Hidden((layer,), with_features(sites, len(matrix), axis).reshape(call.result.shape))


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
    layer = layer_of(
        call, "embedding", leaf, use_of(call, weight), weight_law(drawn.T), len(weight), 0
    )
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
        if is_on_left and (rows := rows_of_a_graph(call, h, value)):
            return rows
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


def inputs_along(call: TorchCall, h: Hidden, axis: int) -> tuple[Node, Tensor, int]:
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


def use_of(call: TorchCall, weight: Tensor) -> Use:
    """The use of a parameter, or of a slice of one, as weights."""
    static = call.static(weight)
    is_part = static.rate and not static.is_whole
    if is_part and len(static.entries.indices().unique()) < weight.numel():
        raise NoRule(f"repeats entries of {static.name!r}. Give each neuron its own weights.")
    return Use(call.place, static, weight)


def layer_of(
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
