"""The scales and angles of a tile of pairs of centred Gaussian variables."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor
from torch.compiler import is_compiling

from nnrmt.numerics.products import gram

# An angle is the root of 1 − cosine, so a rounding error in the cosine of two equal variables
# would grow from layer to layer. A cosine this near to ±1 is therefore taken for it.
_ROUNDING = 16 * torch.finfo(torch.float64).eps
_SUMMING = 1e-9  # by which two series, or sums over many neurons, may differ
_NEARLY_PARALLEL = 1 - 1e-7
# θ/sin θ for an acute angle θ, as a polynomial in 2·cos θ − 1 that is right to rounding.
_POINTS = chebyshev.chebpts1(20)
_ARC_BY_SINE = chebyshev.cheb2poly(
    chebyshev.chebfit(_POINTS, 1 / np.sinc(np.arccos((_POINTS + 1) / 2) / np.pi), 19)
).tolist()
T = TypeVar("T")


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

    def own_pairs(self, values: Tensor) -> Tensor | None:
        """A view, (K, samples), of the values where a sample meets itself among others."""
        if self.columns is None:
            return None
        offset = (self.rows.start or 0) - (self.columns.start or 0)
        return (
            values.diagonal(offset, 1, 2) if -values.shape[1] < offset < values.shape[2] else None
        )

    def products(self, table: Tensor, least: float | None = None) -> Tensor:
        """The inner products of the two sides of a (positions, samples, features) table.

        Entries below `least`, if that is given, are raised to it.
        """
        left, right = (table[:, side] for side in (self.rows, self.columns or self.rows))
        if least is not None:
            left, right = left.clamp_min(least), right.clamp_min(least)
        left, right = left.unsqueeze(2), right.unsqueeze(1 if self.columns else 2)
        if self.p.shape[0] == table.shape[0] ** 2 > 1 and not is_compiling():
            # These are all the pairs of positions, in order, so broadcasting needs no gather. Sides
            # that are written out for every pair of samples make its inner loop long.
            left, right = (side.contiguous() for side in torch.broadcast_tensors(left, right))
            left, right = left[:, None], right[None]
        else:
            left, right = left.index_select(0, self.p), right.index_select(0, self.q)
        products = left[..., 0] * right[..., 0]
        for feature in range(1, table.shape[2]):
            products.addcmul_(left[..., feature], right[..., feature])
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


class _Cached(Generic[T]):
    """`functools.cached_property` without its lock, which `torch.compile` cannot follow."""

    def __init__(self, method: Callable[[Any], T]) -> None:
        self._method, self._name = method, method.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        setattr(instance, self._name, value := self._method(instance))
        return value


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
        if (own := tile.own_pairs(self.cosines)) is not None:
            # A variable's covariance with itself was summed apart from its variance.
            own.masked_fill_((tile.p == tile.q)[:, None] & (own > 1 - _SUMMING), 1)

    @_Cached
    def sides(self) -> tuple[Tensor, Tensor]:
        """The standard deviations of u and of v."""
        return self.tile.sides(self.scales.detach())

    @_Cached
    def cosecants(self) -> Tensor:
        """The reciprocals of the sines, which torch finds faster than the sines themselves."""
        one = self.cosines.new_ones(())
        cosecants = torch.addcmul(one, self.cosines, self.cosines, value=-1).rsqrt_()
        if self._parallel is not None:
            cosecants[self._parallel.where] = 1 / self._parallel.sines
        return cosecants

    @_Cached
    def arcsines(self) -> Tensor:
        """The arcsines of the cosines: π/2 less the angles."""
        arcsines = (
            _arcsines(self.cosines, self.cosecants) if is_compiling() else _asin(self.cosines)
        )
        if self._parallel is not None:
            index, sines = self._parallel
            arcsines[index] = self.cosines[index].sign() * sines.acos()
        return arcsines

    @_Cached
    def identical(self) -> tuple[Tensor, ...]:
        """The pairs that are one variable twice: the diagonal, and duplicate rows."""
        index = (self.cosines == 1).nonzero(as_tuple=True)
        s, t = self.scales_at(index)
        return tuple(axis[(s - t).abs() <= _ROUNDING * s] for axis in index)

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


def _asin(values: Tensor) -> Tensor:
    """The arcsine. On a CPU torch leaves it to MKL, which on AMD is far slower than NumPy."""
    return torch.from_numpy(np.arcsin(values.numpy())) if values.is_cpu else values.asin()


def _arcsines(cosines: Tensor, cosecants: Tensor) -> Tensor:
    """The arcsines by Estrin's scheme, which when compiled is faster than torch's function."""
    power, terms = 2 * cosines.abs() - 1, [cosines.new_full((), c) for c in _ARC_BY_SINE]
    while len(terms) > 1:
        joined = [torch.addcmul(a, b, power) for a, b in zip(terms[::2], terms[1::2], strict=False)]
        power, terms = power * power, joined + terms[2 * len(joined) :]
    arcsines = math.pi / 2 - terms[0] / cosecants
    return torch.where(cosines < 0, -arcsines, arcsines)
