"""The scales and angles of a tile of pairs of centred Gaussian variables."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

# An angle is the root of 1 − cosine, so a rounding error in the cosine of two equal variables
# would grow from layer to layer. A cosine this near to ±1 is therefore taken for it.
_ROUNDING = 6 * torch.finfo(torch.float64).eps
_NEARLY_PARALLEL = 1 - 1e-7


@dataclass(frozen=True)
class Tile:
    """K pairs of positions (p, q), for each pair of samples in `rows` × `columns`: (K, a, b).

    Without `columns` each sample meets only itself, and b = 1.
    """

    p: Tensor
    q: Tensor
    rows: slice
    columns: slice | None

    def sides(self, table: Tensor) -> tuple[Tensor, Tensor]:
        """The entries of a (positions, samples, ...) table on either side of each pair."""
        left = table[:, self.rows].index_select(0, self.p).unsqueeze(2)
        if self.columns is None:
            return left, table[:, self.rows].index_select(0, self.q).unsqueeze(2)
        return left, table[:, self.columns].index_select(0, self.q).unsqueeze(1)


class Parallel(NamedTuple):
    """The nearly parallel pairs of a tile, whose sines a rounded cosine fixes only to 1e-8."""

    where: tuple[Tensor, ...]
    sines: Tensor


def row_products(x: Tensor, x2: Tensor) -> tuple[Tensor, Parallel]:
    """x·x2ᵀ as a tile, (1, a, b), and the sines of its nearly parallel pairs, free of cancellation.

    Equal rows have exactly the square of their norm.
    """
    (left, units), (right, units2) = _polar(x), _polar(x2)
    cosines = units @ units2.T
    rows, columns = (cosines.abs() > _NEARLY_PARALLEL).nonzero(as_tuple=True)
    sines = x.new_zeros(len(rows))
    step = max(2**20 // x.shape[1], 1)
    for batch in (slice(start, start + step) for start in range(0, len(rows), step)):
        u, v = units[rows[batch]], units2[columns[batch]]
        sines[batch] = (u - v).norm(dim=1) * (u + v).norm(dim=1) / 2
    cosines[rows, columns] = cosines[rows, columns].sign() * (1 - sines**2).sqrt()
    products = cosines.mul_(torch.outer(left, right))
    return products[None], Parallel((torch.zeros_like(rows), rows, columns), sines)


class Pairs:
    """The pairs (u, v) of a tile, from their covariances and a (positions, samples) table of
    standard deviations. What several functions of one pair need is computed once."""

    def __init__(
        self, covariances: Tensor, scales: Tensor, tile: Tile, parallel: Parallel | None = None
    ) -> None:
        self.covariances, self.tile, self._parallel = covariances, tile, parallel
        self.left, self.right = tile.sides(scales)
        self.products = self.left.clamp_min(1e-150) * self.right.clamp_min(1e-150)
        self.cosines = covariances.div(self.products).mul_(1 + _ROUNDING).clamp_(-1, 1)

    @cached_property
    def sines(self) -> Tensor:
        one = self.cosines.new_ones(())
        sines = torch.addcmul(one, self.cosines, self.cosines, value=-1).sqrt_()
        return sines if self._parallel is None else sines.index_put_(*self._parallel)

    @cached_property
    def arcsines(self) -> Tensor:
        """The arcsines of the cosines: π/2 less the angles."""
        arcsines = self.cosines.asin()
        if self._parallel is not None:
            index, sines = self._parallel
            arcsines[index] = self.cosines[index].sign() * sines.acos()
        return arcsines

    @cached_property
    def identical(self) -> tuple[Tensor, ...]:
        """The pairs that are one variable twice: the diagonal, and duplicate rows."""
        index = (self.cosines == 1).nonzero(as_tuple=True)
        s, t = self.scales_at(index)
        return tuple(axis[(s - t).abs() <= _ROUNDING * s] for axis in index)

    def scales_at(self, index: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return self.left.expand_as(self.cosines)[index], self.right.expand_as(self.cosines)[index]


def _polar(x: Tensor) -> tuple[Tensor, Tensor]:
    norms = x.norm(dim=1)
    return norms, x / torch.where(norms > 0, norms, 1)[:, None]
