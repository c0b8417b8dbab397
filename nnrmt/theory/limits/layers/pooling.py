"""Linear maps of the positions: average pooling, and the patches of a convolution or a flatten.

They act on C and T alike, so the nodes only say which old pairs of positions make up a new one, and
the schedule forms the sums (Novak et al., 2019; Arora et al., 2019).
"""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

from nnrmt.numerics.capacity import require_memory
from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.calls import (
    FEATURE,
    MIXES_SAMPLES,
    PADDING,
    PART,
    POSITION,
    SAMPLE,
    Hidden,
    TorchCall,
    distinct_rows,
    in_rows,
    primitive,
)
from nnrmt.theory.limits.graph import Marginals, Node, NoRule, SecondMoments, total
from nnrmt.theory.limits.layers.inputs import hidden

_MOST_UNROLLED = 27  # taps


class Gather(Node):
    """Each new position s draws on the old positions `index[s]`, with the `weights[s]`.

    Both have shape (positions, taps), and lie on the CPU. Zero padding has the weight 0.
    """

    nanoseconds = 3.0

    def __init__(self, h: Node, index: Tensor, weights: Tensor) -> None:
        super().__init__(h)
        self.index, self.weights, self.positions = index, weights, len(index)
        self.is_centred, sums = h.is_centred, weights.sum(1)
        if h.centre == 0 or (h.centre and torch.allclose(sums, sums[0], rtol=1e-12, atol=0)):
            self.centre = h.centre * float(sums[0])

    @property
    def terms(self) -> int:
        """How many old pairs of positions make up a new one."""
        raise NotImplementedError

    def old_pairs(self, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For K new pairs, the old pairs and their weights, each of shape (K, terms)."""
        raise NotImplementedError

    def mix(self, table: Tensor, power: int = 1) -> Tensor:
        """The weighted sums of the rows of a (positions, samples) table."""
        return RowSums(self.index, self.weights**power, len(table), table.device)(table)

    def mean(self, known: Marginals) -> Tensor:
        return self.mix(known.mean(self.inputs[0]))

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        return inputs[0]


class Patches(Gather):
    """Several positions side by side as features, as a convolution or a flatten has them.

    C′(s, s′) = Σ_t weight_t·C(index[s, t], index[s′, t]), so equal positions stay equal.
    """

    @property
    def terms(self) -> int:
        return self.index.shape[1]

    def old_pairs(self, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.index[p], self.index[q], torch.minimum(self.weights[p], self.weights[q])


class Pooling(Gather):
    """A weighted sum over positions, feature by feature: C′ = A C Aᵀ, from unequal positions."""

    @property
    def terms(self) -> int:
        return self.index.shape[1] ** 2

    def old_pairs(self, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, right = torch.broadcast_tensors(self.index[p, :, None], self.index[q, None])
        weights = self.weights[p, :, None] * self.weights[q, None]
        return left.flatten(1), right.flatten(1), weights.flatten(1)


class Concatenation(Node):
    """Tensors side by side as features. The `Patches` below have weighted each by its share."""

    def __init__(self, *parts: Node) -> None:
        super().__init__(*parts)
        self.is_centred = all(part.is_centred for part in parts)
        self.centre = 0.0 if all(part.centre == 0 for part in parts) else None

    def mean(self, known: Marginals) -> Tensor:
        return torch.stack([known.mean(part) for part in self.inputs]).sum(0)

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        c = sum((part.c for part in inputs[1:]), start=inputs[0].c)
        return SecondMoments(c, total(*(part.t for part in inputs)))


class RowSums:
    """Weighted sums of `count` rows: the i-th is Σ_t weights[i, t]·tensor[rows[i, t]].

    On a CPU they are one product with a sparse matrix, which leaves out the weights of 0.
    """

    def __init__(self, rows: Tensor, weights: Tensor, count: int, device: torch.device) -> None:
        self._matrix = _Sparse(rows, weights, count) if device.type == "cpu" else None
        self._rows, self._weights = rows.to(device), weights.to(device)

    def __call__(self, tensor: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._tap_by_tap(tensor)
        flat = tensor.flatten(1).contiguous()
        if self._matrix is not None:
            sums = _SparseProduct.apply(flat, self._matrix)
        else:
            sums = functional.embedding_bag(
                self._rows, flat, mode="sum", per_sample_weights=self._weights
            )
        return sums.view(-1, *tensor.shape[1:])

    def _tap_by_tap(self, tensor: Tensor) -> Tensor:
        """The sums in a form that a compiler can join to the steps that follow."""
        rows, weights, size = self._rows, self._weights, tensor[0].numel()
        # Strides make the compiler store the tensor. It would otherwise compute it for each tap.
        flat = tensor.contiguous().as_strided((len(tensor), size), (size, 1))
        if len(flat) <= 8 * rows.shape[1]:
            sums = flat.new_zeros(len(rows), len(flat)).scatter_add_(1, rows, weights) @ flat
        elif rows.shape[1] > _MOST_UNROLLED:
            sums = weights[:, None] @ flat[rows]
        else:
            taps = [flat[rows[:, tap]] * weights[:, tap, None] for tap in range(rows.shape[1])]
            sums = sum(taps[1:], start=taps[0])
        return sums.view(-1, *tensor.shape[1:])


class _Sparse:
    """The matrix of `RowSums` in torch's compressed rows, and its transpose once that is needed."""

    def __init__(self, rows: Tensor, weights: Tensor, count: int) -> None:
        starts = np.arange(len(rows) + 1) * rows.shape[1]
        entries = weights.flatten().numpy(), rows.flatten().numpy(), starts
        self._entries = sparse.csr_array(entries, (len(rows), count), copy=True)
        self._entries.eliminate_zeros()
        self._entries.sum_duplicates()
        self.matrix = self._in_torch(self._entries)

    @cached_property
    def transpose(self) -> Tensor:
        return self._in_torch(self._entries.T.tocsr())

    @staticmethod
    def _in_torch(matrix: sparse.csr_array) -> Tensor:
        index = torch.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else torch.int64
        starts, columns = (torch.from_numpy(v).to(index) for v in (matrix.indptr, matrix.indices))
        with warnings.catch_warnings(action="ignore"):  # torch still calls this layout a beta
            values, shape = torch.from_numpy(matrix.data), matrix.shape
            return torch.sparse_csr_tensor(starts, columns, values, shape, device="cpu")


class _SparseProduct(torch.autograd.Function):
    """Torch's own product would clear the result first, and sort the entries for each gradient."""

    @staticmethod
    def forward(ctx: Any, flat: Tensor, sums: _Sparse) -> Tensor:
        ctx.sums, out = sums, flat.new_empty(sums.matrix.shape[0], flat.shape[1])
        return torch.addmm(out, sums.matrix, flat, beta=0, out=out)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return ctx.sums.transpose @ cotangent.contiguous(), None


@primitive(
    """avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d
    interpolate"""
)
def resample(call: TorchCall, input: Tensor, *args: Any, **kwargs: Any) -> Hidden:
    """Reads average pooling or upsampling. Its matrix is what it makes of the unit images."""
    count = input.ndim - 2 if call.name == "interpolate" else int(call.name[-2])
    shape = input.shape[-count:]
    require_memory(24 * shape.numel() ** 2, f"Pooling over {shape.numel()} positions")
    units = torch.eye(shape.numel(), dtype=torch.float64, device="cpu").view(-1, 1, *shape)
    matrix = call.function(units, *args, **kwargs).flatten(1).T
    return pool(call, hidden(call, input, 1), range(-count, 0), matrix)


def pool(call: TorchCall, h: Hidden, axes: Sequence[int], matrix: Tensor) -> Hidden:
    found = pooled(h, axes, matrix)
    call.note(found.parts[0], call.name, f"{matrix.shape[1]} positions to {len(matrix)}")
    return Hidden(found.parts, found.labels.reshape(call.result.shape))


def pooled(h: Hidden, axes: Sequence[int], matrix: Tensor) -> Hidden:
    """Applies `matrix`, (new, old), to the positions along the axes. The new ones come last."""
    rows, shape = in_rows(h.labels, axes)
    features = SAMPLE.cleared(POSITION.cleared(rows))
    named = features.amax(1, keepdim=True)
    if not ((features == named) | (rows == PADDING)).all():
        raise NoRule("pools over features. Pool over positions only, and mix features by weights.")
    groups, sites = _new_sites(PART.cleared(FEATURE.cleared(rows)))
    window = matrix.abs().topk(int(matrix.count_nonzero(1).max()), dim=1).indices
    taps = groups[:, window].flatten(0, 1)
    weights = matrix.gather(1, window).repeat(len(groups), 1) * (taps != PADDING)
    index = POSITION.of(taps.clamp_min(0))
    parts = tuple(Pooling(part, index % part.positions, weights) for part in h.parts)
    positions = POSITION.of(sites)[:, None] * len(matrix) + torch.arange(len(matrix), device="cpu")
    labels = POSITION.cleared(sites)[:, None] | POSITION.put(positions) | named
    return Hidden(parts, labels.view(*shape, -1))


def side_by_side(h: Hidden, axes: Sequence[int]) -> tuple[Node, Tensor]:
    """The entries along the axes as the features of one node, and its site at each other index."""
    rows, shape = in_rows(h.labels, axes)
    columns, places = distinct_rows(FEATURE.cleared(rows).T)
    taps, parts = columns.T, PART.of(columns.amax(1).clamp_min(0))
    if not ((PART.of(taps) == parts) | (taps == PADDING)).all():
        raise NoRule(
            "joins different tensors along their positions, so that one weight meets both. "
            "Concatenate along the features only."
        )
    if len(columns) == 1:
        return h.parts[int(parts)], PART.cleared(taps).reshape(shape)
    taps, sites = _new_sites(taps)
    shares = (taps != PADDING) * places.bincount().double() / len(places)
    index = POSITION.of(taps.clamp_min(0))
    nodes = [
        Patches(h.parts[part], index[:, parts == part], shares[:, parts == part])
        for part in parts.unique().tolist()
    ]
    return nodes[0] if len(nodes) == 1 else Concatenation(*nodes), sites.reshape(shape)


def flattened(h: Hidden, samples: int) -> tuple[Node, int]:
    """All of a sample's entries as the features of a node with one position, and their number."""
    labels = h.labels.flatten()
    owners = SAMPLE.of(labels)
    if not owners.bincount(minlength=samples).eq(len(labels) / samples).all():
        raise NoRule("has no entries of its own for each sample. Keep the batch as it is.")
    rows = labels[owners.argsort(stable=True)].view(samples, -1)
    if not SAMPLE.cleared(rows).eq(SAMPLE.cleared(rows[0])).all():
        raise NoRule("treats the samples differently by their place in the batch.")
    node, sites = side_by_side(Hidden(h.parts, rows), [1])
    return at_positions(node, POSITION.of(sites[:1])), math.prod(rows.shape[1:])


def at_positions(node: Node, positions: Tensor) -> Node:
    """The node with these of its positions, in this order."""
    if positions.equal(torch.arange(node.positions, device="cpu")):
        return node
    return Patches(node, positions[:, None], positions.new_ones(len(positions), 1).double())


def _new_sites(taps: Tensor) -> tuple[Tensor, Tensor]:
    """A new position for each distinct row of sites: those rows, and the new site of every row."""
    samples = torch.where(taps == PADDING, -1, SAMPLE.of(taps))
    owners = samples.amax(1)
    if not ((samples == owners[:, None]) | (samples < 0)).all():
        raise NoRule(MIXES_SAMPLES)
    distinct, positions = distinct_rows(SAMPLE.cleared(taps))
    return distinct, torch.where(owners < 0, PADDING, SAMPLE.put(owners) | POSITION.put(positions))
