"""Linear maps of positions. They act on C and T alike, and the plan applies them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nnrmt.theory.limits.graph import Marginals, Moments, Node, total
from nnrmt.theory.pairs import Tile
from nnrmt.theory.pairs.fast import RowSums


class Gather(Node):
    """Each new position s draws on the old positions `index[s]`, with the `weights[s]`.

    Both have shape (positions, taps), and lie on the CPU. Zero padding has the weight 0.
    """

    nanoseconds = 8.0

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

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        return inputs[0]


class Taps(Gather):
    """Several positions side by side as features, as a convolution or a flatten has them.

    C′(s, s′) = Σ_t weight_t·C(index[s, t], index[s′, t]), so equal positions stay equal.
    """

    @property
    def terms(self) -> int:
        return self.index.shape[1]

    def old_pairs(self, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.index[p], self.index[q], torch.minimum(self.weights[p], self.weights[q])


class Pool(Gather):
    """A weighted sum over positions, feature by feature: C′ = A C Aᵀ, from unequal positions."""

    @property
    def terms(self) -> int:
        return self.index.shape[1] ** 2

    def old_pairs(self, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        left, right = torch.broadcast_tensors(self.index[p, :, None], self.index[q, None])
        weights = self.weights[p, :, None] * self.weights[q, None]
        return left.flatten(1), right.flatten(1), weights.flatten(1)


class Blend(Node):
    """Tensors side by side as features. Their `Taps` have weighted each by its share."""

    def __init__(self, *parts: Node) -> None:
        super().__init__(*parts)
        self.is_centred = all(part.is_centred for part in parts)
        self.centre = 0.0 if all(part.centre == 0 for part in parts) else None

    def mean(self, known: Marginals) -> Tensor:
        return torch.stack([known.mean(part) for part in self.inputs]).sum(0)

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        c = sum((part.c for part in inputs[1:]), start=inputs[0].c)
        return Moments(c, total(*(part.t for part in inputs)))
