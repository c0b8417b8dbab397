"""Tensors that are not random: the data, and means over infinitely many features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nnrmt.theory.limits.graph import Marginals, Moments, Node
from nnrmt.theory.pairs import Tile, row_products

_FEW = 4  # up to so many features, a sum of outer products is quicker than a matrix product


class Rows(Node):
    """Data with a vector of features at each position: C = xᵀx′/features."""

    def __init__(self, positions: int, features: int) -> None:
        super().__init__()
        self.positions, self.features, self.is_shared = positions, features, features == 1
        self.sources = frozenset() if self.is_shared else frozenset(["data"])

    def mean(self, known: Marginals) -> Tensor:
        return known.data[self].mean(2)

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        x = known.data[self]
        if self.positions == 1 and tile.columns is None:
            return Moments(x[:, tile.rows].norm(dim=2, keepdim=True).square() / self.features)
        if self.positions == 1:
            rows = x[0, tile.rows]
            columns = rows if tile.columns == tile.rows else x[0, tile.columns]
            products, parallel = row_products(rows, columns)
            return Moments(products.div_(self.features), parallel=parallel)
        if tile.columns and self.features > _FEW and len(tile.p) == self.positions:
            left, right = tile.sides(x)
            return Moments((left[:, :, 0] @ right[:, 0].mT).div_(self.features))
        products = torch.mul(*tile.sides(x[:, :, 0]))
        for feature in range(1, self.features):
            products.addcmul_(*tile.sides(x[:, :, feature]))
        return Moments(products.div_(self.features))


class Tokens(Node):
    """Indices as one-hot vectors: C = 1/vocabulary where they are equal. A negative one is 0."""

    def __init__(self, positions: int, vocabulary: int) -> None:
        super().__init__()
        self.positions, self.vocabulary = positions, vocabulary

    def mean(self, known: Marginals) -> Tensor:
        return (known.data[self][:, :, 0] >= 0).double() / self.vocabulary

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        left, right = tile.sides(known.data[self][:, :, 0])
        return Moments(((left == right) & (left >= 0)).double().div_(self.vocabulary))


class Statistic(Node):
    """A number for each sample and position: `value` of the marginals of earlier nodes.

    Its gradient reaches the features of a tensor along one direction among infinitely many, so
    T = 0. That is why a layer norm acts on T as a fixed scale does.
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

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        return Moments(torch.mul(*tile.sides(known.mean(self))))
