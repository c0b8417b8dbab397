"""The scales and angles of a tile of pairs of centred Gaussian variables."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.products import gram

# An angle is the root of 1 − cosine, so a rounding error in the cosine of two equal variables
# would grow from layer to layer. A cosine this near to ±1 is therefore taken for it.
_ROUNDING = 6 * torch.finfo(torch.float64).eps
_NEARLY_PARALLEL = 1 - 1e-7


@dataclass(frozen=True)
class PairTile:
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
    products, left, right = gram(x, None if x2 is x else x2), x.norm(dim=1), x2.norm(dim=1)
    is_close = products.abs() > torch.outer(_NEARLY_PARALLEL * left, right)
    rows, columns = is_close.nonzero(as_tuple=True)
    sines, step = x.new_zeros(len(rows)), max(2**20 // x.shape[1], 1)
    for batch in (slice(start, start + step) for start in range(0, len(rows), step)):
        i, j = rows[batch], columns[batch]
        u, v = x[i] / left[i, None], x2[j] / right[j, None]
        sines[batch] = (u - v).norm(dim=1) * (u + v).norm(dim=1) / 2
    sizes = left[rows] * right[columns] * (1 - sines**2).sqrt()
    products[rows, columns] = sizes.copysign(products[rows, columns])
    return products[None], Parallel((torch.zeros_like(rows), rows, columns), sines)


class Pairs:
    """The pairs (u, v) of a tile, from their covariances and a (positions, samples) table of
    standard deviations. What several functions of one pair need is computed once."""

    def __init__(
        self, covariances: Tensor, scales: Tensor, tile: PairTile, parallel: Parallel | None = None
    ) -> None:
        self.covariances, self.tile, self._parallel = covariances, tile, parallel
        self.scales, (self.left, self.right) = scales, tile.sides(scales)
        self.products = self.left.clamp_min(1e-150) * self.right.clamp_min(1e-150)
        ratios = covariances.new_zeros(()).addcdiv(covariances, self.products, value=1 + _ROUNDING)
        self.cosines = ratios.clamp_(-1, 1)

    @cached_property
    def sines(self) -> Tensor:
        one = self.cosines.new_ones(())
        sines = sqrt(torch.addcmul(one, self.cosines, self.cosines, value=-1))
        return sines if self._parallel is None else sines.index_put_(*self._parallel)

    @cached_property
    def arcsines(self) -> Tensor:
        """The arcsines of the cosines: π/2 less the angles."""
        arcsines = arcsin(self.cosines)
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


# On a CPU torch leaves these two to MKL, which on AMD processors takes two to three times as long
# as NumPy does.
def arcsin(values: Tensor) -> Tensor:
    return torch.from_numpy(np.arcsin(values.numpy())) if values.is_cpu else values.asin()


def sqrt(values: Tensor) -> Tensor:
    return torch.from_numpy(np.sqrt(values.numpy())) if values.is_cpu else values.sqrt()
