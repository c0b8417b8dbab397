"""The label of a hidden entry: its part, sample, position and feature, in an integer.

A function that only moves entries is simply applied to the labels. A function that combines them
reads from the labels what it combines. So no rule needs to know the axes of a tensor. A *site* is
a label without its feature, and −1 is the label of zero padding.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.seeds import generator
from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.reading.values import Hidden, Refusal
from nnrmt.theory.limits.rules import Blend, Pool, Taps

PADDING = -1


@dataclass(frozen=True)
class Field:
    """Some bits of a label."""

    shift: int
    bits: int

    def of(self, labels: Tensor) -> Tensor:
        return (labels >> self.shift) & (2**self.bits - 1)

    def put(self, values: Tensor) -> Tensor:
        return values << self.shift

    def cleared(self, labels: Tensor) -> Tensor:
        """The labels with 0 in this field. Padding stays."""
        return labels & (~((2**self.bits - 1) << self.shift) | (labels >> 63))


FEATURE, POSITION, SAMPLE, PART = Field(0, 24), Field(24, 23), Field(47, 5), Field(52, 11)


def with_features(sites: Tensor, count: int, axis: int = -1) -> Tensor:
    """The labels of a tensor that has `count` features at each site, along a new axis."""
    return (sites[..., None] | torch.arange(count, device="cpu")).movedim(-1, axis)


def in_rows(labels: Tensor, axes: Sequence[int]) -> tuple[Tensor, torch.Size]:
    """A matrix whose rows run along the axes, and the shape of the other axes."""
    moved = labels.movedim(tuple(axes), tuple(range(-len(axes), 0)))
    others = moved.shape[: moved.ndim - len(axes)]
    return moved.reshape(others.numel(), -1), others


def distinct_rows(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows in the order in which they first come, and each row's place among them.

    That order keeps neighbouring pixels close in memory.
    """
    # Sorting one random hash a row is many times faster than comparing the rows.
    factors = torch.randint(2**62, matrix.shape[1:], generator=generator(0, "rows"), device="cpu")
    hashes = ((matrix ^ (matrix >> 24)) * (2 * factors + 1)).sum(1)
    _, firsts, kinds = np.unique(hashes.numpy(), return_index=True, return_inverse=True)
    rows, places = torch.from_numpy(firsts[kinds]).unique(return_inverse=True)
    return matrix[rows], places


def as_table(keys: Tensor, values: Tensor, size: int = 0) -> Tensor | None:
    """A vector with table[keys] = values, or None if one key has two values."""
    keys, values = keys.flatten(), values.flatten()
    table = values.new_zeros(size or int(keys.max()) + 1).scatter_(0, keys, values)
    return table if table[keys].equal(values) else None


def side_by_side(h: Hidden, axes: Sequence[int]) -> tuple[Node, Tensor]:
    """The entries along the axes as the features of one node, and its site at each other index."""
    rows, shape = in_rows(h.labels, axes)
    columns, places = distinct_rows(FEATURE.cleared(rows).T)
    taps, parts = columns.T, PART.of(columns.amax(1).clamp_min(0))
    if not ((PART.of(taps) == parts) | (taps == PADDING)).all():
        raise Refusal(
            "joins different tensors along their positions, so that one weight meets both. "
            "Concatenate along the features only."
        )
    if len(columns) == 1:
        return h.parts[int(parts)], PART.cleared(taps).reshape(shape)
    taps, sites = _new_sites(taps)
    shares = (taps != PADDING) * places.bincount().double() / len(places)
    index = POSITION.of(taps.clamp_min(0))
    nodes = [
        Taps(h.parts[part], index[:, parts == part], shares[:, parts == part])
        for part in parts.unique().tolist()
    ]
    return nodes[0] if len(nodes) == 1 else Blend(*nodes), sites.reshape(shape)


def features_along(labels: Tensor, axes: Sequence[int]) -> tuple[int, bool]:
    """How many different features lie along the axes, and whether always the same ones."""
    features = SAMPLE.cleared(POSITION.cleared(in_rows(labels, axes)[0]))
    named = features.amax(0)
    is_aligned = bool(((features == named) | (features == PADDING)).all())
    return len(named[named != PADDING].unique_consecutive().unique()), is_aligned


def pooled(h: Hidden, axes: Sequence[int], matrix: Tensor) -> Hidden:
    """`matrix`, (new, old), applied to the positions along the axes. The new ones come last."""
    rows, shape = in_rows(h.labels, axes)
    features = SAMPLE.cleared(POSITION.cleared(rows))
    named = features.amax(1, keepdim=True)
    if not ((features == named) | (rows == PADDING)).all():
        raise Refusal("pools over features. Pool over positions only, and mix features by weights.")
    groups, sites = _new_sites(PART.cleared(FEATURE.cleared(rows)))
    window = matrix.abs().topk(int(matrix.count_nonzero(1).max()), dim=1).indices
    taps = groups[:, window].flatten(0, 1)
    weights = matrix.gather(1, window).repeat(len(groups), 1) * (taps != PADDING)
    index = POSITION.of(taps.clamp_min(0))
    parts = tuple(Pool(part, index % part.positions, weights) for part in h.parts)
    positions = POSITION.of(sites)[:, None] * len(matrix) + torch.arange(len(matrix), device="cpu")
    labels = POSITION.cleared(sites)[:, None] | POSITION.put(positions) | named
    return Hidden(parts, labels.view(*shape, -1))


def flattened(h: Hidden, samples: int) -> tuple[Node, int]:
    """All of a sample's entries as the features of a node with one position, and their number."""
    labels = h.labels.flatten()
    owners = SAMPLE.of(labels)
    if not owners.bincount(minlength=samples).eq(len(labels) / samples).all():
        raise Refusal("has no entries of its own for each sample. Keep the batch as it is.")
    rows = labels[owners.argsort(stable=True)].view(samples, -1)
    if not SAMPLE.cleared(rows).eq(SAMPLE.cleared(rows[0])).all():
        raise Refusal("treats the samples differently by their place in the batch.")
    node, sites = side_by_side(Hidden(h.parts, rows), [1])
    return at_positions(node, POSITION.of(sites[:1])), math.prod(rows.shape[1:])


def at_positions(node: Node, positions: Tensor) -> Node:
    """The node with these of its positions, in this order."""
    if positions.equal(torch.arange(node.positions, device="cpu")):
        return node
    return Taps(node, positions[:, None], positions.new_ones(len(positions), 1).double())


def _new_sites(taps: Tensor) -> tuple[Tensor, Tensor]:
    """A new position for each distinct row of sites: those rows, and the new site of every row."""
    samples = torch.where(taps == PADDING, -1, SAMPLE.of(taps))
    owners = samples.amax(1)
    if not ((samples == owners[:, None]) | (samples < 0)).all():
        raise Refusal(
            "mixes different samples, so a sample has no kernel of its own. Keep the batch on "
            "the first axis, and take no means over it."
        )
    distinct, positions = distinct_rows(SAMPLE.cleared(taps))
    return distinct, torch.where(owners < 0, PADDING, SAMPLE.put(owners) | POSITION.put(positions))
