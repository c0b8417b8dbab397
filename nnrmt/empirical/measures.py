"""The numbers that sum up a kernel."""

import math

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.operators import DenseOperator, Operator
from nnrmt.numerics.spectra import eigenpairs, rounding_floor
from nnrmt.numerics.tensors import as_float64


def measures(
    kernel: Tensor | Operator, eigenvalues: np.ndarray | None, y: Tensor | None
) -> dict[str, float]:
    """λ_min, λ_max, the effective rank (Tr K)²/Tr K², and the alignment with labels (n, k).

    The alignment is the cosine between K and yyᵀ. `eigenvalues` are all of K's, in ascending
    order. Without them λ_min is NaN, since products alone do not find it.
    """
    kernel = DenseOperator(as_float64(kernel)) if isinstance(kernel, Tensor) else kernel
    found = {
        "lambda_min": math.nan if eigenvalues is None else float(eigenvalues[0]),
        "lambda_max": float(kernel.top(1)[0] if eigenvalues is None else eigenvalues[-1]),
        "effective_rank": kernel.effective_rank(),
    }
    if y is not None:
        found["alignment"] = kernel.alignment(y)
    return found


def ranked(
    kernel: Tensor | Operator | tuple[Tensor, Tensor], y: Tensor | None, ranks: int
) -> dict[str, np.ndarray]:
    """The `eigenvalue` of each rank from the top, and the labels' share in the eigenvectors so far.

    The `label_share` of rank k is Σ ‖uᵀy‖²/‖y‖² over the top k eigenvectors u, for any columns y.
    Where the next eigenvalue equals the k-th, as in a null space, those vectors are not determined,
    and the share is NaN. The kernel may be given as its `eigenpairs`.
    """
    eps = math.ulp(1.0)
    if isinstance(kernel, Tensor):
        eps, kernel = torch.finfo(kernel.dtype).eps, eigenpairs(as_float64(kernel))
    if isinstance(kernel, tuple):
        values, vectors = kernel[0].flip(0)[: ranks + 1], kernel[1][:, -ranks:].flip(1)
    else:
        eps = torch.finfo(kernel.torch_dtype).eps
        values, vectors = kernel.top(min(ranks + 1, kernel.shape[0]))
    n = len(vectors)
    top = as_float64(values).cpu().numpy()
    found = {"eigenvalue": top[:ranks]}
    if y is not None:
        y, vectors = as_float64(y).cpu().reshape(n, -1), as_float64(vectors[:, :ranks]).cpu()
        shares = ((vectors.T @ y).square().sum(1).cumsum(0) / y.square().sum()).numpy()
        gaps = -np.diff(top, append=-math.inf)[:ranks]
        blur = max(rounding_floor(top[0], n), rounding_floor(top[0] / n, n, eps))
        found["label_share"] = np.where(gaps > blur, shares, math.nan)
    return found
