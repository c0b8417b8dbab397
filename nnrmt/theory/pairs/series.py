"""Mehler's series, E f(su)f(tv) = Σ_k c_k(s) c_k(t) ρ^k, with c_k(s) = E f(sξ)h_k(ξ)."""

import itertools

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.theory.pairs.geometry import PairMeans, Pairs

_TILE = (128, 640)  # with its cosines, a tile stays in the cache through all the terms


class MehlerSeries:
    """The first `length` terms. They serve every pair with |ρ| ≤ `reach`.

    By Cauchy–Schwarz, the terms from the k-th on sum to at most |ρ|^k times the part of E f²
    that the earlier coefficients leave over, and Parseval's identity gives that part.
    """

    def __init__(self, f: Piecewise, pairs: Pairs, length: int, tolerance: float) -> None:
        scales, index = torch.cat([pairs.left, pairs.right]).unique(return_inverse=True)
        self._coefficients, self._squares = hermite_coefficients(f, scales, length)
        if not (finite := self._squares.isfinite()).all():
            raise InputError(
                f"the activation is NaN or overflows on a row of norm {scales[~finite][0]:.3g}: "
                "drop or rescale that row, or define the activation there."
            )
        self._left, self._right = index.split([len(pairs.left), len(pairs.right)])
        self._pairs = pairs

        shares = self._coefficients.square() / self._squares.clamp_min(1e-300)
        tails = ((self._squares > 0).double() - shares.cumsum(0)).amax(1).clamp_min(1e-300)
        counts = torch.arange(1, length + 1, dtype=torch.float64)
        self._reaches = (tolerance / tails).pow(1 / counts).clamp_max(1).cummax(0).values
        self._present = (shares.amax(1) > 1e-20).tolist()  # an odd f has no even terms
        self.reach = float(self._reaches[-1])

    def sum(self, closeness: Tensor, closest: float) -> PairMeans:
        """The series for the pairs within reach, given |ρ| as `closeness`, or 0 if not wanted."""
        enough = self._terms_for(closest)
        # Whole tiles are ten times cheaper a term than single pairs, so they serve nearly all.
        sample = closeness.flatten()[:: max(closeness.numel() // 10_000, 1) | 1]
        usual = enough if enough <= 32 else self._terms_for(float(sample.quantile(0.98)))
        matrix = self._sum_tiles(usual)
        if usual < enough:
            wanted = (closeness > self._reaches[usual - 1]) & (closeness <= self.reach)
            self._sum_singly(matrix, *wanted.nonzero(as_tuple=True))
        return PairMeans(matrix, self._squares[self._left], self._squares[self._right])

    def _terms_for(self, closeness: float) -> int:
        return min(int((self._reaches < closeness).sum()) + 1, len(self._reaches))

    def _sum_tiles(self, terms: int) -> Tensor:
        """Horner's rule, on the lower triangle alone if the matrix is symmetric."""
        orders = [k for k in reversed(range(terms)) if self._present[k] or k == 0]
        gaps = [0, *(higher - lower for higher, lower in itertools.pairwise(orders))]
        left, right = (self._coefficients[orders][:, side] for side in (self._left, self._right))
        matrix = torch.zeros_like(self._pairs.cosines)
        (height, breadth), (n, n2) = _TILE, matrix.shape
        for top in range(0, n, height):
            end = min(top + height, n) if self._pairs.symmetric else n2
            for start in range(0, end, breadth):
                rows, columns = slice(top, top + height), slice(start, min(start + breadth, end))
                cosines = self._pairs.cosines[rows, columns].contiguous()
                powers = {gap: cosines**gap for gap in set(gaps[1:])}
                tile = torch.zeros_like(cosines)
                for gap, c, d in zip(gaps, left[:, rows, None], right[:, columns], strict=True):
                    (tile.mul_(powers[gap]) if gap else tile).addcmul_(c, d)
                matrix[rows, columns] = tile
        return matrix

    def _sum_singly(self, matrix: Tensor, rows: Tensor, columns: Tensor) -> None:
        cosines = self._pairs.cosines[rows, columns]
        by_scale = self._coefficients.T.contiguous()
        waiting = cosines.abs().argsort(descending=True)
        while len(waiting):
            terms = self._terms_for(abs(float(cosines[waiting[0]])))
            batch, waiting = waiting.tensor_split([2**17 // terms])
            i, j = rows[batch], columns[batch]
            products = by_scale[self._left[i], :terms] * by_scale[self._right[j], :terms]
            powers = cosines[batch, None].expand(-1, terms - 1).cumprod(1)
            matrix[i, j] = products[:, 0] + (products[:, 1:] * powers).sum(1)
