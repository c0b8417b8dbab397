"""The largest eigenpairs, by SciPy's ARPACK."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from nnrmt.numerics.operators.symmetric import Symmetric
from nnrmt.numerics.seeds import gaussian


def top_eigenpairs(matrix: Symmetric, k: int, size: float) -> tuple[Tensor, Tensor]:
    """Descending eigenvalues and their vectors, on the CPU. `size` is at most the largest."""

    def times(vector: np.ndarray) -> np.ndarray:
        # ARPACK's tolerance is relative to each eigenvalue, so they are moved to 1 and above.
        image = matrix.times(torch.from_numpy(vector[:, None]).to(matrix.device))
        return image[:, 0].cpu().numpy() / size + vector

    tolerance = max(10 * matrix.eps, 1e-12)
    values, vectors = _largest(times, np.empty((matrix.n, 0)), k, tolerance)
    # One start vector sees a repeated eigenvalue once, so others look for further copies.
    while _largest(times, vectors, 1, 1e-2)[0][0] > 0.99 * np.sort(values)[-k]:
        value, vector = _largest(times, vectors, 1, tolerance)
        if value[0] <= np.sort(values)[-k] + 10 * tolerance * values.max():
            break
        values, vectors = np.r_[values, value], np.c_[vectors, vector]
    order = np.argsort(-values)[:k]
    return torch.from_numpy((values[order] - 1) * size), torch.from_numpy(vectors[:, order])


def _largest(
    times: Callable[[np.ndarray], np.ndarray], known: np.ndarray, k: int, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """The k largest eigenpairs that are orthogonal to the `known` eigenvectors."""

    def deflated(vector: np.ndarray) -> np.ndarray:
        image = times(vector - known @ (known.T @ vector))
        return image - known @ (known.T @ image)

    n, count = known.shape
    start = gaussian((n,), 0, "arpack", count).numpy()
    operator = LinearOperator((n, n), deflated, dtype=float)
    return eigsh(operator, k, which="LA", v0=start, tol=tolerance)
