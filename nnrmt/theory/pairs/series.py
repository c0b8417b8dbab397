"""Mehler's series, E f(su)f(tv) = Σ_k c_k(s) c_k(t) ρ^k, with c_k(s) = E f(sξ)h_k(ξ)."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.theory.pairs.expansion import Expansion
from nnrmt.theory.pairs.geometry import Pairs, Tile

_ORDERS_AT_ONCE = 128


class MehlerSeries:
    """The first `length` terms, for a table of scales. They serve every pair with |ρ| ≤ `reach`.

    By Cauchy–Schwarz, the terms from the k-th on sum to at most |ρ|^k times the part of E f²
    that the earlier coefficients leave over, and Parseval's identity gives that part.
    """

    def __init__(self, f: Piecewise, scales: Tensor, length: int, tolerance: float) -> None:
        self.length, self.expansion, self._scales = length, Expansion(f, scales, length), scales
        coefficients, squares = self.expansion.samples[:-1], self.expansion.samples[-1]
        shares = coefficients.square() / squares.clamp_min(1e-300)
        tails = ((squares > 0).double() - shares.cumsum(0)).amax(1).clamp_min(1e-300)
        counts = torch.arange(1, length + 1, dtype=torch.float64, device="cpu")
        self._reaches = (tolerance / tails).pow(1 / counts).clamp_max(1).cummax(0).values
        self._present = (shares.amax(1) > 1e-20).tolist()  # an odd f has no even terms
        self.reach = float(self._reaches[-1])

    def sum(self, pairs: Pairs, closeness: Tensor, closest: float) -> Tensor:
        """The series for the pairs within reach, given |ρ| as `closeness`, or 0 if not wanted."""
        enough = self._terms_for(closest)
        # Whole tiles are twenty times cheaper a term than single pairs, so they serve nearly all.
        sample = closeness.flatten()[:: max(closeness.numel() // 4000, 1) | 1]
        usual = enough if enough <= 32 else self._terms_for(float(sample.quantile(0.99)))
        means = self._sum_tile(pairs, usual)
        if usual < enough:
            wanted = (closeness > float(self._reaches[usual - 1])) & (closeness <= self.reach)
            index = wanted.nonzero(as_tuple=True)
            means[index] = self._sum_singly(*pairs.scales_at(index), pairs.cosines[index])
        return means

    def _terms_for(self, closeness: float) -> int:
        return min(int((self._reaches < closeness).sum()) + 1, self.length)

    def _sum_tile(self, pairs: Pairs, terms: int) -> Tensor:
        """Horner's rule, with the positions along the last axis, which is then the longest."""
        orders = [k for k in reversed(range(terms)) if self._present[k] or k == 0]
        gaps = [0, *(higher - lower for higher, lower in itertools.pairwise(orders))]
        cosines = pairs.cosines.permute(1, 2, 0).contiguous()
        powers = {gap: cosines**gap for gap in set(gaps[1:])}
        total = torch.zeros_like(cosines)
        for gap, (c, d) in zip(gaps, self._coefficients(pairs.tile, orders), strict=True):
            (total.mul_(powers[gap]) if gap else total).addcmul_(c, d)
        return total.permute(2, 0, 1).contiguous()

    def _coefficients(self, tile: Tile, orders: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
        """c_k on either side of the tile's pairs, for each order."""
        scales = [self._scales[:, side].T for side in (tile.rows, tile.columns or tile.rows)]
        p, q = tile.p.expand(len(scales[0]), -1), tile.q.expand(len(scales[1]), -1)
        for some in torch.tensor(orders, device=p.device).split(_ORDERS_AT_ONCE):
            left, right = (self.expansion.at(side, some).contiguous() for side in scales)
            for c, d in zip(left, right, strict=True):
                yield c.gather(1, p)[:, None], d.gather(1, q).unsqueeze(0 if tile.columns else 1)

    def _sum_singly(self, s: Tensor, t: Tensor, cosines: Tensor) -> Tensor:
        means, waiting = torch.empty_like(cosines), cosines.abs().argsort(descending=True)
        while len(waiting):
            terms = self._terms_for(abs(float(cosines[waiting[0]])))
            batch, waiting = waiting.tensor_split([2**18 // terms])
            c, d = (self.expansion.at(side[batch], slice(terms)).T for side in (s, t))
            products, powers = c * d, cosines[batch, None].expand(-1, terms - 1).cumprod(1)
            means[batch] = products[:, 0] + (products[:, 1:] * powers).sum(1)
        return means
