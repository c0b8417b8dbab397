"""Matrices that mix positions, as those of a graph network do (Du et al., 2019).

A matrix A maps C to A C A′ᵀ, T to A T A′ᵀ and μ to Aμ, and keeps a Gaussian tensor Gaussian. If
each sample is a graph, its nodes are the positions, and A is fixed or comes with the sample. If the
samples are the nodes of one graph, A mixes those, and `propagation` works through the graph.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.calls import (
    FEATURE,
    MIXES_SAMPLES,
    POSITION,
    SAMPLE,
    Arrangement,
    Data,
    Expression,
    Hidden,
    TorchCall,
    composite,
    in_rows,
    require_no_padding,
)
from nnrmt.theory.limits.graph import Constant, Marginals, Node, NoRule, SecondMoments
from nnrmt.theory.limits.layers.inputs import Preprocessing, Vectors, entries_of
from nnrmt.theory.limits.layers.pooling import at_positions

Given = tuple[tuple[float, Node], ...]


class Mixing(Node):
    """The positions of `source`, mixed by the fixed `matrix` plus multiples of the `given` ones.

    Each of those is a leaf, whose positions are its rows and whose features are its columns.
    """

    needs_all_pairs = True

    def __init__(self, source: Node, matrix: sparse.csr_array, given: Given = ()) -> None:
        super().__init__(source)
        self.source, self.matrix, self.given = source, matrix, given
        self.positions, self.is_centred, sums = matrix.shape[0], source.is_centred, matrix.sum(1)
        self.nanoseconds = 2 + matrix.shape[1] ** 2 / self.positions / 5
        if source.centre == 0 or (source.centre and not given and np.ptp(sums) < 1e-6 * sums[0]):
            self.centre = source.centre * float(sums[0])

    def needs(self) -> tuple[Node, ...]:
        return self.source, *(leaf for _, leaf in self.given)

    def mix(self, table: Tensor, known: Marginals, rows: slice) -> Tensor:
        """The matrix of each of these samples times its part of a (positions, samples, …) table."""
        if self not in known.prepared:
            known.prepared[self] = torch.from_numpy(self.matrix.toarray()).to(table.device)
        matrix = known.prepared[self]
        if not self.given:
            return torch.tensordot(matrix, table, 1)
        matrices = sum((c * known.data[leaf][:, rows] for c, leaf in self.given), matrix[:, None])
        return torch.einsum("sap,pa...->sa...", matrices, table)

    def mean(self, known: Marginals) -> Tensor:
        return self.mix(known.mean(self.source), known, slice(None))

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        def on_both_sides(pairs: Tensor) -> Tensor:
            table = pairs.unflatten(0, (self.source.positions, -1))  # (p, q, a, b)
            half = self.mix(table.transpose(1, 2), known, tile.rows)  # (s, a, q, b)
            if tile.columns is None:
                whole = self.mix(half.transpose(0, 2), known, tile.rows)  # (s′, a, s, 1)
                return whole[tile.q, :, tile.p]
            whole = self.mix(half.permute(2, 3, 0, 1), known, tile.columns)  # (s′, b, s, a)
            return whole[tile.q, :, tile.p].mT.contiguous()

        ((c, t, _),) = inputs
        return SecondMoments(on_both_sides(c), None if t is None else on_both_sides(t))


class Propagation(Mixing):
    """The nodes of one graph, which are the samples of `source`, mixed by a fixed `matrix`.

    A pair of rows needs all the pairs of nodes, so this is a leaf whose data `propagation` computes
    beforehand. For each of the matrix's rows they hold its number, μ, its rows of C and of T, and
    last its design, if it is a first layer's and has `kurtoses`. A `lookup` holds only the rows
    that x names, at as many positions as a sample has indices.
    """

    needs_all_pairs = False

    def __init__(self, source: Node, matrix: sparse.csr_array, lookup: int = 0) -> None:
        super().__init__(source, matrix)
        self.inputs, self.positions, self.lookup, self.nanoseconds = (), lookup or 1, lookup, 4.0
        self.kurtoses: tuple[float, ...] = ()

    def mean(self, known: Marginals) -> Tensor:
        return known.data[self][:, :, 1]

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        data = known.data[self]
        samples = torch.arange(data.shape[1], device=data.device)[tile.rows, None]
        columns = 2 + tile.sides(data[:, :, 0])[1].long()
        rows = tile.p[:, None, None], samples
        t = data[*rows, columns + self.matrix.shape[0]] if self.trains else None
        return SecondMoments(data[*rows, columns], t)


def lies_along_positions(h: Hidden, axis: int) -> bool:
    """Whether the entries along the axis are one feature, at several positions or nodes."""
    features = SAMPLE.cleared(POSITION.cleared(h.labels))
    return bool((features == features.narrow(axis, 0, 1)).all())


def mix(call: TorchCall, h: Hidden, axis: int, matrix: sparse.sparray) -> Hidden:
    """Applies a fixed matrix, (new, old), to the positions or the nodes along an axis."""
    require_no_padding(h)
    rows, shape = in_rows(h.labels, [axis])
    samples, positions, count = SAMPLE.of(rows), POSITION.of(rows), matrix.shape[0]
    new, kept = torch.arange(count, device="cpu"), POSITION.cleared(rows[:, :1])
    parts: list[Node]
    if samples.eq(samples[:, :1]).all():
        lines, places = positions.unique(dim=0, return_inverse=True)
        parts = [
            _composed(Mixing, part, sparse.vstack([matrix @ _picks(line, part) for line in lines]))
            for part in h.parts
        ]
        labels = kept | POSITION.put(places[:, None] * count + new)
    else:
        nodes = _nodes(call, h, samples)
        parts = [_composed(Propagation, part, matrix @ _picks(nodes)) for part in h.parts]
        labels = SAMPLE.cleared(kept) | SAMPLE.put(call.trace.first_node + new)
    call.note(parts[0], "mixing", f"{matrix.shape[1]} to {count}, by a fixed matrix")
    return Hidden(tuple(parts), labels.view(*shape, count).movedim(-1, axis))


def mix_by_sample(call: TorchCall, h: Hidden, axis: int, matrices: Data) -> Hidden:
    """Applies each sample's own matrix, from (samples, new, old), to the positions of h."""
    require_no_padding(h)
    entries, sites = entries_of(call.trace, matrices, [-1])
    leaf = Vectors(len(entries), entries.shape[1], is_sample=False)
    call.trace.preprocessing[leaf] = Preprocessing(matrices.origin, entries)
    old = h.labels.movedim(axis, -1)
    line = POSITION.of(old).flatten()[: old.shape[-1]]
    sites = sites.unsqueeze(-2)
    if not (SAMPLE.of(sites[..., :1]) == SAMPLE.of(old)).all():
        raise NoRule(MIXES_SAMPLES)
    if not POSITION.of(old).eq(line).all():
        raise call.unknown()
    nothing = sparse.csr_array(tuple(entries.shape))
    parts = [Mixing(at_positions(part, line), nothing, ((1.0, leaf),)) for part in h.parts]
    call.note(parts[0], "mixing", f"{len(line)} to {len(entries)}, by each sample's matrix")
    labels = SAMPLE.cleared(POSITION.cleared(old[..., :1])) | sites
    return Hidden(tuple(parts), labels.movedim(-1, axis))


def sum_of_mixings(a: Node, b: Node) -> Node | None:
    """The sum of two mixings of one tensor as one mixing, as h + A h is. Otherwise None."""
    lead = next((node for node, _ in map(_unscaled, (a, b)) if isinstance(node, Mixing)), None)
    if lead is None or (isinstance(lead, Propagation) and lead.lookup):
        return None
    (source, first, given), (other, second, more) = (
        _unmixed(type(lead), node, lead.matrix.shape[0]) for node in (a, b)
    )
    if source is not other or first.shape[0] != second.shape[0]:
        return None
    columns = max(first.shape[1], second.shape[1])
    matrix = _widened(first, columns) + _widened(second, columns)
    return Mixing(source, matrix, given + more) if given + more else type(lead)(source, matrix)


def held_features(call: TorchCall, features: Tensor, axis: int) -> Hidden:
    """The features that a model holds for the nodes of its graph, which lie along the axis."""
    values = features.detach().to_dense().movedim(axis, -1).clone()
    leaf = Vectors(1, values.shape[1], is_sample=False)
    call.trace.preprocessing[leaf] = lambda tensors, batch: values[None]
    nodes = SAMPLE.put(call.trace.first_node + torch.arange(len(values), device="cpu"))
    labels = nodes[:, None] | FEATURE.put(torch.arange(leaf.features, device="cpu"))
    return Hidden((leaf,), labels.movedim(-1, axis))


def look_up(call: TorchCall, h: Hidden, indices: Data) -> Hidden:
    """The rows of a graph's nodes that the samples name."""
    require_no_padding(h)
    nodes = _nodes(call, h, SAMPLE.of(in_rows(h.labels, [0])[0]))
    features = SAMPLE.cleared(h.labels)
    if call.trace.is_whole or not features.eq(features[0]).all():
        raise call.unknown()
    entries, sites = entries_of(call.trace, indices, [])
    parts = []
    for part in h.parts:
        picked = _composed(Propagation, part, _picks(nodes))
        parts.append(Propagation(picked.source, picked.matrix, lookup=len(entries)))
        call.trace.preprocessing[parts[-1]] = Preprocessing(indices.origin, entries)
    call.note(parts[0], "nodes", f"of a graph of {len(nodes)}")
    return Hidden(tuple(parts), sites.view(sites.shape + (1,) * (h.labels.ndim - 1)) | features[0])


def rows_of_a_graph(call: TorchCall, h: Hidden, rows: Data) -> Hidden | None:
    """A[nodes] @ h as (A @ h)[nodes], if these rows are those of a fixed matrix A."""
    match rows.expression:
        case Expression(
            function=Tensor.__getitem__, arguments=((Tensor() as a, Expression() as i), _)
        ):
            if a.ndim == h.labels.ndim == len(rows.entries.shape) == 2:
                nodes = Data(i, i, Arrangement(torch.Size(rows.entries.shape[:1])))
                return look_up(call, mix(call, h, 0, as_sparse(a)), nodes)
    return None


def as_sparse(matrix: Tensor) -> sparse.csr_array:
    """A matrix of any layout, as `mix` takes it."""
    entries = matrix.detach().cpu().double().to_sparse_coo().coalesce()
    return sparse.csr_array((entries.values().numpy(), entries.indices().numpy()), matrix.shape)


def transposed(data: Data) -> Data:
    """Data whose last two axes are swapped, to be read as a matrix."""
    return replace(data, entries=data.entries.moved(lambda indices: indices.mT))


@composite("sparse_mm spmm")
def sparse_mm(input: Tensor, mat2: Tensor) -> Tensor:
    return input @ mat2


@composite("index_add")
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """Writes the sum of the messages along a graph's edges as a product with a sparse matrix."""
    if not 0 <= index.min() <= index.max() < input.shape[dim]:
        return NotImplemented
    places = torch.stack([index.long(), torch.arange(len(index), device=index.device)])
    shape, ones = (input.shape[dim], len(index)), source.new_ones(len(index))
    with warnings.catch_warnings(action="ignore"):  # torch asks whether to check the indices again
        matrix = torch.sparse_coo_tensor(places, ones, shape, device=ones.device)
    messages = source.movedim(dim, 0)
    sums = (matrix @ messages.reshape(len(index), -1)).view(-1, *messages.shape[1:])
    return input + sums.movedim(0, dim) * alpha


@composite("scatter_add")
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor, **options: Any) -> Tensor:
    """A `scatter_add` whose index is a vector, expanded over the other axes, is an `index_add`."""
    others = (a for a in range(index.ndim) if a != dim % index.ndim and index.shape[a] > 1)
    if index.shape != src.shape or any(index.stride(axis) for axis in others):
        return NotImplemented
    return input.index_add(dim, index.movedim(dim, -1)[(0,) * (index.ndim - 1)], src)


def _nodes(call: TorchCall, h: Hidden, samples: Tensor) -> Tensor:
    """The nodes of a graph that each row of these samples runs through."""
    nodes = samples[0] - call.trace.first_node
    if nodes.min() < 0 or not samples.eq(samples[0]).all():
        raise NoRule(MIXES_SAMPLES)
    if any(part.positions > 1 for part in h.parts):
        raise NoRule(
            "mixes the nodes of a graph that have positions of their own. Pool or flatten those "
            "positions first, or make the graph one sample whose positions are its nodes."
        )
    return nodes


def _picks(index: Tensor, node: Node | None = None) -> sparse.csr_array:
    """The matrix that picks these positions of a node, or these nodes of a graph."""
    count = node.positions if node else int(index.max()) + 1
    return sparse.eye_array(count, format="csr")[index.numpy() % count]


def _widened(matrix: sparse.csr_array, columns: int) -> sparse.csr_array:
    """The matrix with columns of 0 for the last nodes of a graph, which it does not draw on."""
    return matrix @ sparse.eye_array(matrix.shape[1], columns, format="csr")


def _unscaled(node: Node) -> tuple[Node, float]:
    """The node of which this one is a fixed multiple, and the factor."""
    match node.step and (node.step.name, node.step.args):
        case ("mul", (Node() as inner, Constant(value, rate=0))):
            inner, factor = _unscaled(inner)
            return inner, value * factor
        case ("add", (Node() as inner, Constant(0, rate=0))):
            return _unscaled(inner)
    return node, 1.0


def _unmixed(kind: type, node: Node, size: int) -> tuple[Node, sparse.csr_array, Given]:
    """A node of `size` rows as a mixing of this kind: its source, and its matrices."""
    node, factor = _unscaled(node)
    if not isinstance(node, Mixing) or type(node) is not kind:
        return node, factor * sparse.eye_array(size, format="csr"), ()
    return node.source, factor * node.matrix, tuple((factor * c, leaf) for c, leaf in node.given)


def _composed(kind: type[Mixing], h: Node, matrix: sparse.csr_array) -> Mixing:
    """A mixing of h, or of its source if h is one too. A graph's edges then need no kernel."""
    source, inner, given = _unmixed(kind, h, matrix.shape[1])
    if given:
        return kind(h, sparse.csr_array(matrix))
    return kind(source, sparse.csr_array(_widened(matrix, inner.shape[0]) @ inner))
