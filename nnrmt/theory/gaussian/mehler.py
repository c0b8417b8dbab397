"""Mehler's series, E f(su)f(tv) = Σ_k c_k(s) c_k(t) ρ^k, with c_k(s) = E f(sξ)h_k(ξ).

The Hermite coefficients c_k are smooth in log s, whatever f is. Where there are many scales, as
when each pixel of each image has its own, they are therefore integrated at a few and interpolated,
on pieces that are halved until the interpolation is exact.

The j-th derivative of f, as a distribution, has the coefficients √((k + j)!/k!)·c_{k+j}(s)/s^j. So
the same table gives the expectations that Price's theorem asks for.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.quadrature import Piecewise, hermite_coefficients
from nnrmt.theory.gaussian.pairs import Pairs, PairTile

_ORDERS_AT_ONCE = 128
_POINTS = chebyshev.chebpts1(20)
_FIT = torch.from_numpy(np.linalg.inv(chebyshev.chebvander(_POINTS, len(_POINTS) - 1)))
_ZERO = -1000.0  # the log₂ that stands for a scale of 0
Derivatives = tuple[int, int]  # how often f is differentiated at u and at v: 0, 1 or 2 times


class MehlerSeries:
    """The first `length` terms of the series, which serve every pair with |ρ| ≤ `reach`.

    By Cauchy–Schwarz, the terms from the k-th on sum to at most |ρ|^k times the part of E f² that
    the earlier coefficients leave over, and Parseval's identity gives that part.
    """

    def __init__(self, f: Piecewise, scales: Tensor, length: int, tolerance: float) -> None:
        self.length, self.expansion, self._scales = length, Expansion(f, scales, length + 2), scales
        coefficients, squares = self.expansion.samples[:-1], self.expansion.samples[-1]
        shares = coefficients.square() / squares.clamp_min(1e-300)
        tails = ((squares > 0).double() - shares[:length].cumsum(0)).amax(1).clamp_min(1e-300)
        counts = torch.arange(1, length + 1, dtype=torch.float64, device="cpu")
        self._reaches = (tolerance / tails).pow(1 / counts).clamp_max(1).cummax(0).values
        self._present = (shares.amax(1) > 1e-20).tolist()  # an odd f has no even terms
        self.reach = float(self._reaches[-1])

    def sum(
        self, pairs: Pairs, closeness: Tensor, closest: float, derivatives: Derivatives = (0, 0)
    ) -> Tensor:
        """The series for the pairs within reach, given |ρ| as `closeness`, or 0 if not wanted.

        With the `derivatives` (i, j) it is that of s^i t^j E f⁽ⁱ⁾(su)f⁽ʲ⁾(tv).
        """
        enough = self._terms_for(closest)
        # Whole tiles are twenty times cheaper a term than single pairs, so they serve nearly all.
        sample = closeness.flatten()[:: max(closeness.numel() // 4000, 1) | 1]
        usual = enough if enough <= 32 else self._terms_for(float(sample.quantile(0.99)))
        means = self._sum_tile(pairs, usual, derivatives)
        if usual < enough:
            wanted = (closeness > float(self._reaches[usual - 1])) & (closeness <= self.reach)
            index = wanted.nonzero(as_tuple=True)
            scales = pairs.scales_at(index)
            means[index] = self._sum_singly(scales, pairs.cosines[index], derivatives)
        return means

    def _terms_for(self, closeness: float) -> int:
        return min(int((self._reaches < closeness).sum()) + 1, self.length)

    def _sum_tile(self, pairs: Pairs, terms: int, derivatives: Derivatives) -> Tensor:
        """Horner's rule, with the positions along the last axis, which is then the longest."""
        present = [all(self._present[k + j] for j in derivatives) for k in range(terms)]
        orders = [k for k in reversed(range(terms)) if present[k] or k == 0]
        gaps = [0, *(higher - lower for higher, lower in itertools.pairwise(orders))]
        cosines = pairs.cosines.permute(1, 2, 0).contiguous()
        powers = {gap: cosines**gap for gap in set(gaps[1:])}
        total = torch.zeros_like(cosines)
        coefficients = self._coefficients(pairs.tile, orders, derivatives)
        for gap, (c, d) in zip(gaps, coefficients, strict=True):
            (total.mul_(powers[gap]) if gap else total).addcmul_(c, d)
        return total.permute(2, 0, 1).contiguous()

    def _coefficients(
        self, tile: PairTile, orders: list[int], derivatives: Derivatives
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """c_k on either side of the tile's pairs, for each order."""
        scales = [self._scales[:, side].T for side in (tile.rows, tile.columns or tile.rows)]
        p, q = tile.p.expand(len(scales[0]), -1), tile.q.expand(len(scales[1]), -1)
        for some in torch.tensor(orders, device=p.device).split(_ORDERS_AT_ONCE):
            left, right = map(self.expansion.derived, scales, (some, some), derivatives)
            for c, d in zip(left.contiguous(), right.contiguous(), strict=True):
                yield c.gather(1, p)[:, None], d.gather(1, q).unsqueeze(0 if tile.columns else 1)

    def _sum_singly(
        self, scales: tuple[Tensor, Tensor], cosines: Tensor, derivatives: Derivatives
    ) -> Tensor:
        means, waiting = torch.empty_like(cosines), cosines.abs().argsort(descending=True)
        while len(waiting):
            terms = self._terms_for(abs(float(cosines[waiting[0]])))
            batch, waiting = waiting.tensor_split([2**18 // terms])
            orders, sides = torch.arange(terms, device=batch.device), (s[batch] for s in scales)
            c, d = map(self.expansion.derived, sides, (orders, orders), derivatives)
            products, powers = (c * d).T, cosines[batch, None].expand(-1, terms - 1).cumprod(1)
            means[batch] = products[:, 0] + (products[:, 1:] * powers).sum(1)
        return means


class Expansion:
    """The Hermite coefficients c_k(s) for k < `length`, and then E f(sξ)², at the given scales.

    Attributes:
        samples: That table at the scales where it was integrated, on the CPU.
    """

    def __init__(self, f: Piecewise, scales: Tensor, length: int) -> None:
        distinct = scales.cpu().unique()
        self._per_octave = 1
        while 2 * len(_POINTS) * len(pieces := self._locate(distinct)[0].unique()) < len(distinct):
            nodes = (pieces[:, None] + (torch.from_numpy(_POINTS) + 1) / 2) / self._per_octave
            self.samples = _integrals(f, nodes.exp2().masked_fill(nodes < _ZERO + 1, 0), length)
            fits = self.samples.view(length + 1, len(pieces), -1) @ _FIT.T
            if _has_converged(fits, max(f.error, 1e-12)):
                self._keys = pieces.to(scales.device)
                self._table = fits.transpose(0, 1).contiguous().to(scales.device)
                return
            self._per_octave *= 2
        self._per_octave, self.samples = 0, _integrals(f, distinct, length)
        self._keys, self._table = distinct.to(scales.device), self.samples.to(scales.device)

    def at(self, scales: Tensor, rows: Tensor | slice) -> Tensor:
        """Some rows of the table at some of the scales, of shape (rows, *scales.shape)."""
        flat = scales.flatten().contiguous()
        if not self._per_octave:
            found = self._table[rows][:, torch.searchsorted(self._keys, flat)]
            return found.view(-1, *scales.shape)
        pieces, within = self._locate(flat)
        degrees = torch.arange(len(_POINTS), device=flat.device)[:, None]
        basis, table = (degrees * within.acos()).cos_(), self._table[:, rows]
        pieces = torch.searchsorted(self._keys, pieces)
        found = flat.new_empty(len(flat), table.shape[1])
        for piece in pieces.unique().tolist():
            (inside,) = (pieces == piece).nonzero(as_tuple=True)
            found.index_copy_(0, inside, basis[:, inside].T @ table[piece].T)
        return found.T.reshape(-1, *scales.shape)

    def derived(self, scales: Tensor, orders: Tensor, j: int) -> Tensor:
        """s^j times some coefficients of the j-th derivative of f, as `at` lays them out."""
        coefficients = self.at(scales, orders + j)
        for i in range(1, j + 1):
            coefficients *= (orders + i).double().sqrt().view(-1, *[1] * scales.ndim)
        return coefficients

    def _locate(self, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The piece of each scale, and its place there from −1 to 1."""
        place = scales.log2().clamp_min(_ZERO) * self._per_octave
        return place.floor(), 2 * (place - place.floor()) - 1


def _integrals(f: Piecewise, scales: Tensor, length: int) -> Tensor:
    coefficients, squares = hermite_coefficients(f, scales.flatten(), length)
    if not (finite := squares.isfinite()).all():
        raise InputError(
            "the activation is NaN or overflows on a row of norm "
            f"{scales.flatten()[~finite][0]:.3g}: drop or rescale that row, or define the "
            "activation there."
        )
    return torch.cat([coefficients, squares[None]])


def _has_converged(fits: Tensor, tolerance: float) -> bool:
    """Whether the last two Chebyshev coefficients are negligible on every piece."""
    squares, last = fits[-1, :, :1], fits[:, :, -2:]
    errors = last[:-1].norm(dim=0) * squares.sqrt() + last[-1].abs()
    return bool((errors <= tolerance * squares).all())
