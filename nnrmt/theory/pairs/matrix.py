"""The means for a covariance matrix that is given whole."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.theory.pairs.geometry import Pairs, Tile
from nnrmt.theory.pairs.integrals import integrals_of

_TILE = 2**16  # entries, which stay in the cache through all the terms of a series


def pair_means(
    piecewise: Callable[[float], Piecewise],
    covariances: Tensor,
    variances: Tensor,
    tolerance: float,
) -> tuple[Tensor, Tensor]:
    """E f(u_i)f(u_j) for the first n of N variables against all, (n, N), and E f(u_j)², (N,)."""
    scales, (n, count) = variances.sqrt()[None], covariances.shape
    integrals = integrals_of(piecewise, scales, tolerance)
    position, height = torch.zeros(1, dtype=torch.long, device=scales.device), -(-_TILE // count)

    def means(block: Tensor, rows: slice, columns: slice | None) -> Tensor:
        tile = Tile(position, position, rows, columns)
        return integrals.pair_means(Pairs(block[None], scales, tile))[0]

    strips = [slice(top, min(top + height, n)) for top in range(0, n, height)]
    matrix = torch.cat([means(covariances[rows], rows, slice(None)) for rows in strips])
    return matrix, means(variances[:, None], slice(None), None)[:, 0]
