"""The spectra of symmetric matrices, and the sizes and the precision up to which they are found."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.tensors import CPU, as_float64

# The most rows that `eigh` takes. LAPACK counts the 2n² + 6n + 1 numbers of its workspace for the
# eigenvectors in 32 bits. cuSOLVER's is larger, and is reported to fail near 25,000 rows.
_MOST_ROWS, _MOST_ROWS_ON_CUDA = 32_766, 23_000


def can_diagonalise(n: int, device: torch.device = CPU) -> bool:
    """Whether `eigh` takes n rows on this device. If not, prefer a route that needs no `eigh`."""
    return n <= (_MOST_ROWS_ON_CUDA if device.type == "cuda" else _MOST_ROWS)


def require_diagonalisable(n: int, cause: str, remedy: str = "choose a smaller size") -> None:
    """Refuse work for which `eigenpairs` will fail. `cause` gives the size, as in "n=40000"."""
    if not can_diagonalise(n):
        raise InputError(
            f"{cause} needs the eigenvectors of a matrix of {n:,} rows, and torch finds them for "
            f"at most {_MOST_ROWS:,}: {remedy}."
        )


def eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors as columns."""
    require_diagonalisable(len(matrix), "This")
    values, vectors = torch.linalg.eigh(_where_diagonalisable(matrix))
    return values.to(matrix.device), vectors.to(matrix.device)


def _where_diagonalisable(matrix: Tensor) -> Tensor:
    return matrix if can_diagonalise(len(matrix), matrix.device) else matrix.cpu()


def eigenvalues(matrix: Tensor) -> np.ndarray:
    """The eigenvalues of a symmetric matrix, in float64 and in ascending order."""
    return torch.linalg.eigvalsh(as_float64(_where_diagonalisable(matrix))).cpu().numpy()


def spectral_norm(matrix: Tensor) -> float:
    return float(np.abs(eigenvalues(matrix)).max())


def power_iteration(times: Callable[[Tensor], Tensor], start: Tensor, steps: int) -> Tensor:
    """The image of the unit vector that `steps` products with a symmetric matrix lead to.

    Its direction tends to the top eigenvector, and its length to the spectral norm, from below.
    """
    vector = start
    for _ in range(steps):
        vector = times(torch.nn.functional.normalize(vector, dim=0, eps=1e-300))
    return vector


def rough_norm(matrix: Tensor) -> float:
    """The spectral norm of a symmetric matrix, to a few per cent and from below."""
    start = gaussian((len(matrix),), 0, "power iteration").to(matrix)
    return float(power_iteration(matrix.mv, start, 30).norm())


def rounding_floor(largest: float, n: int, eps: float = math.ulp(1.0)) -> float:
    """The size below which an eigenvalue of an n × n matrix cannot be told from 0."""
    return 4 * math.sqrt(n) * eps * largest


def resolution_of(values: np.ndarray, dtype: torch.dtype) -> float:
    """The size below which rounding hides these ascending eigenvalues of a kernel in `dtype`."""
    # Rounding the entries scatters the eigenvalues on the scale of an entry, not of the norm.
    entries = rounding_floor(values.mean(), len(values), torch.finfo(dtype).eps)
    return float(max(entries, rounding_floor(values[-1], len(values))))


def require_gram(smallest: float, largest: float, resolution: float) -> None:
    """Refuse a kernel whose smallest eigenvalue is too far below 0 to be rounding."""
    if smallest < -max(100 * resolution, 1e-4 * largest):
        raise InputError(f"kernel has the eigenvalue {smallest:.3g}: pass a Gram matrix.")


def population_of(expected: Tensor) -> np.ndarray:
    """The spectrum of a kernel that theory supplies, with what is only rounding put at 0."""
    values = eigenvalues(expected)
    return np.where(
        values > max(rounding_floor(values[-1], len(values)), -2 * values[0]), values, 0
    )
