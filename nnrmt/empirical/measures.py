"""The numbers that sum up a kernel."""

import math

import numpy as np
from torch import Tensor


def measures(kernel: Tensor, spectrum: np.ndarray, y: Tensor | None) -> dict[str, float]:
    """λ_min, λ_max, the effective rank (Tr K)²/Tr K², and the alignment with labels (n, k).

    The alignment is the cosine between K and yyᵀ. `spectrum` is K's, in ascending order.
    """
    size = float(np.linalg.norm(spectrum)) or math.nan
    found = {
        "lambda_min": float(spectrum[0]),
        "lambda_max": float(spectrum[-1]),
        "effective_rank": (float(spectrum.sum()) / size) ** 2,
    }
    if y is not None:
        y = y.to(kernel)
        found["alignment"] = float((y * (kernel @ y)).sum() / (y.T @ y).norm()) / size
    return found
