"""Eigenvalues of symmetric matrices, always in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.seeds import gaussian


def eigenvalues(matrix: Tensor) -> np.ndarray:
    """In ascending order."""
    return torch.linalg.eigvalsh(as_float64(matrix)).cpu().numpy()


def spectral_norm(matrix: Tensor) -> float:
    return float(np.abs(eigenvalues(matrix)).max())


def rough_norm(matrix: Tensor) -> float:
    """The spectral norm to a few per cent, from below, by 30 steps of power iteration."""
    vector = gaussian((len(matrix),), 0, "power iteration").to(matrix)
    for _ in range(30):
        vector = matrix @ torch.nn.functional.normalize(vector, dim=0, eps=1e-300)
    return float(vector.norm())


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
