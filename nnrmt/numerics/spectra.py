"""Eigenvalues of symmetric matrices, always in float64."""

import math

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.seeds import gaussian


def eigenvalues(matrix: Tensor) -> np.ndarray:
    """In ascending order."""
    return torch.linalg.eigvalsh(matrix.double()).cpu().numpy()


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


def population_of(expected: Tensor) -> np.ndarray:
    """The spectrum of a kernel that theory supplies, with what is only rounding put at 0."""
    values = eigenvalues(expected)
    return np.where(
        values > max(rounding_floor(values[-1], len(values)), -2 * values[0]), values, 0
    )
