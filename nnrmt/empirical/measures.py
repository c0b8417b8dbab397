"""The numbers that sum up a kernel."""

import math

import numpy as np
from torch import Tensor

from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.operators import DenseOperator, Operator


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
