"""Symmetric matrices over n training rows and then the test rows, without the test rows' pairs.

Such a matrix is stored as its first n rows, and then its diagonal as one more row. With no test
rows it is simply square. Sums and entrywise products work on this form as it stands.
"""

import torch
from torch import Tensor


def bordered(rows: Tensor, diagonal: Tensor) -> Tensor:
    return rows if len(rows) == len(diagonal) else torch.cat([rows, diagonal[None]])


def square(matrix: Tensor, n: int) -> Tensor:
    """The block of the training rows."""
    return matrix[..., :n, :n].contiguous()


def diagonal_of(matrix: Tensor, n: int) -> Tensor:
    return matrix.diagonal() if len(matrix) == n else matrix[n]


def outer(a: Tensor, b: Tensor, n: int) -> Tensor:
    """Σ_k a_k b_kᵀ, for a and b of shape (k, rows)."""
    return bordered(a[:, :n].T @ b, (a * b).sum(0))


def misses(gains: Tensor) -> Tensor:
    """The weights whose entrywise product with K sums to Σ e_tᵀKe_t, for e_t = (−gains_t, 1_t)."""
    n, tests = gains.shape
    on_diagonal = torch.cat([gains.new_zeros(n), gains.new_ones(tests)])
    return bordered(torch.cat([gains @ gains.T, -2 * gains], dim=1), on_diagonal)


def sandwich(root: Tensor, weights: Tensor, n: int) -> Tensor:
    """rootᵀ W root, for a square W or for weights in the form that `misses` gives."""
    product = root[:n].T @ (weights[:n] @ root)
    if len(weights) > n:
        product += (root.T * weights[n]) @ root
    return (product + product.T) / 2
