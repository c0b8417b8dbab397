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

    def products(self, table: Tensor, least: float | None = None) -> Tensor:
        """The inner products of the two sides of a (positions, samples, features) table.

        Entries below `least`, if that is given, are raised to it.
        """
        if self.columns and len(self.p) == len(table) ** 2:
            # These are all the pairs of positions, in order, so broadcasting needs no gather.
            rows, columns = table[:, self.rows, None], table[:, None, self.columns]
            left, right = (side.movedim(3, 0) for side in torch.broadcast_tensors(rows, columns))
            left, right = left.contiguous()[:, :, None], right.contiguous()[:, None]
        else:
            left, right = (side.movedim(3, 0) for side in self.sides(table))
        if least is not None:
            left, right = left.clamp_min(least), right.clamp_min(least)
        products = left[0] * right[0]
        for feature in range(1, len(left)):
            products.addcmul_(left[feature], right[feature])
        return products.flatten(0, -3)


class Parallel(NamedTuple):
    """The nearly parallel pairs of a tile, whose sines a rounded cosine fixes only to 1e-8."""

    where: tuple[Tensor, ...]
    sines: Tensor


def row_products(x: Tensor, x2: Tensor) -> tuple[Tensor, Parallel]:
    """x·x2ᵀ as a tile, (1, a, b), and the sines of its nearly parallel pairs, free of cancellation.

    Equal rows have exactly the square of their norm.
    """
    is_tracked = x.requires_grad or x2.requires_grad
    products = gram(x, None if x2 is x and not is_tracked else x2)
    return products[None], _refine_parallel_(products.detach(), x.detach(), x2.detach())


def _refine_parallel_(products: Tensor, x: Tensor, x2: Tensor) -> Parallel:
    """Mends the rounding of the products of nearly parallel rows, which changes no gradient."""
    left, right = x.norm(dim=1), x2.norm(dim=1)
    is_close = products.abs() > torch.outer(_NEARLY_PARALLEL * left, right)
    rows, columns = is_close.nonzero(as_tuple=True)
    sines, step = x.new_zeros(len(rows)), max(2**20 // x.shape[1], 1)
    for batch in (slice(start, start + step) for start in range(0, len(rows), step)):
        i, j = rows[batch], columns[batch]
        u, v = x[i] / left[i, None], x2[j] / right[j, None]
        sines[batch] = (u - v).norm(dim=1) * (u + v).norm(dim=1) / 2
    sizes = left[rows] * right[columns] * (1 - sines**2).sqrt()
    products[rows, columns] = sizes.copysign(products[rows, columns])
    return Parallel((torch.zeros_like(rows), rows, columns), sines)


class Pairs:
    """The pairs (u, v) of a tile, from their covariances and a (positions, samples) table of
    standard deviations. What several functions of one pair need is computed once.

    Gradients pass through `covariances` and `scales` alone: all that is derived here is detached.
    """

    def __init__(
        self, covariances: Tensor, scales: Tensor, tile: PairTile, parallel: Parallel | None = None
    ) -> None:
        self.covariances, self.scales, self.tile = covariances, scales, tile
        self._parallel = parallel
        self.products = tile.products(scales.detach()[:, :, None], least=1e-150)
        zero = covariances.new_zeros(())
        ratios = zero.addcdiv(covariances.detach(), self.products, value=1 + _ROUNDING)
        self.cosines = ratios.clamp_(-1, 1)

    @cached_property
    def sides(self) -> tuple[Tensor, Tensor]:
        """The standard deviations of u and of v."""
        return self.tile.sides(self.scales.detach())

    @cached_property
    def cosecants(self) -> Tensor:
        """The reciprocals of the sines, which torch finds faster than the sines themselves."""
        one = self.cosines.new_ones(())
        cosecants = torch.addcmul(one, self.cosines, self.cosines, value=-1).rsqrt_()
        if self._parallel is not None:
            cosecants[self._parallel.where] = 1 / self._parallel.sines
        return cosecants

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

    def are_all_random(self) -> bool:
        """Whether no variable has the variance 0."""
        sides = self.tile.rows, self.tile.columns or self.tile.rows
        return all(self.scales[:, side].detach().min() > 0 for side in sides)

    def scales_at(self, index: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        s, t = (side.expand_as(self.cosines)[index] for side in self.sides)
        return s, t

    def geometry_at(self, index: tuple[Tensor, ...]) -> list[Tensor]:
        """The two scales, the cosines and the sines of some pairs, on the CPU."""
        parts = *self.scales_at(index), self.cosines[index], 1 / self.cosecants[index]
        return [part.cpu() for part in parts]

    def rescaled(self, scales: Tensor) -> "Pairs":
        """Pairs at the same angles, with these standard deviations."""
        covariances = self.tile.products(scales[:, :, None]).mul_(self.cosines)
        return Pairs(covariances, scales, self.tile, self._parallel)


def arcsin(values: Tensor) -> Tensor:
    """On a CPU torch leaves this to MKL, which on AMD processors is far slower than NumPy."""
    return torch.from_numpy(np.arcsin(values.numpy())) if values.is_cpu else values.asin()
