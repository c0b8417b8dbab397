"""Symmetric matrices over n training rows and then the test rows, without the test rows' pairs.

Such a bordered matrix is stored as its first n rows, and then its diagonal as one more row. With no
test rows it is simply square. Sums and entrywise products work on this form as it stands.
"""

import torch
from torch import Tensor

from nnrmt.numerics.spectra import rounding_floor


def bordered(rows: Tensor, diagonal: Tensor) -> Tensor:
    """Packs a matrix's first n rows and its whole diagonal."""
    return rows if len(rows) == len(diagonal) else torch.cat([rows, diagonal[None]])


def square(matrix: Tensor, n: int) -> Tensor:
    """The block of the training rows."""
    return matrix[..., :n, :n].contiguous()


def diagonal_of(matrix: Tensor, n: int) -> Tensor:
    """The diagonal over the training rows and the test rows."""
    return matrix.diagonal() if len(matrix) == n else matrix[n]


def outer(a: Tensor, b: Tensor, n: int) -> Tensor:
    """Σ_k a_k b_kᵀ, for a and b of shape (k, rows)."""
    return bordered(a[:, :n].T @ b, (a * b).sum(0))


def forms(weights: Tensor, a: Tensor, n: int | None = None) -> Tensor:
    """The sum of weights ⊙ a_k a_kᵀ for each row a_k of a. Without n the weights are square."""
    found = (a[:, :n] @ weights[:n] * a).sum(1)
    return found if n in (None, len(weights)) else found + a.square() @ weights[n]


def residual_weights(gains: Tensor) -> Tensor:
    """The weights whose entrywise product with any K sums to Σ_t e_tᵀKe_t.

    Here e_t is test row t less the combination `gains[:, t]` of the training rows.
    """
    n, tests = gains.shape
    on_diagonal = torch.cat([gains.new_zeros(n), gains.new_ones(tests)])
    return bordered(torch.cat([gains @ gains.T, -2 * gains], dim=1), on_diagonal)


def sandwich(root: Tensor, weights: Tensor, n: int) -> Tensor:
    """rootᵀ W root, for a square W or for one that `residual_weights` gave."""
    product = root[:n].T @ (weights[:n] @ root)
    if len(weights) > n:
        product += (root.T * weights[n]) @ root
    return (product + product.T) / 2


def thin_root(kernel: Tensor, n: int) -> Tensor:
    """An L with LLᵀ = kernel except between test rows, and no more columns than its rank."""
    values, vectors = torch.linalg.eigh(kernel[:n, :n])
    kept = values > rounding_floor(float(values[-1]), n)
    return kernel[:n].T @ (vectors[:, kept] / values[kept].sqrt())


def cholesky_root(kernel: Tensor, n: int) -> Tensor:
    """A quicker substitute for `thin_root`, which it falls back on if the kernel is singular."""
    lower, failed = torch.linalg.cholesky_ex(kernel[:n, :n])
    if failed:
        return thin_root(kernel, n)
    return torch.cat([lower, torch.linalg.solve_triangular(lower, kernel[:n, n:], upper=False).T])


def rank_one_fit(matrix: Tensor, n: int) -> Tensor:
    """The ppᵀ that best fits a matrix off its diagonal, by damped alternating least squares."""
    off = matrix[:n].clone().fill_diagonal_(0)
    p = off.abs().mean(0).sqrt()
    for _ in range(30):
        others = p[:n] @ p[:n] - torch.cat([p[:n].square(), p.new_zeros(len(p) - n)])
        p = (p + (p[:n] @ off / others).nan_to_num(0, 0, 0)) / 2
    return outer(p[None], p[None], n)
