"""Kernels that stand in for Φ and Ψ when the rows are nearly orthonormal.

[WZ] takes σ centred with Eσ² = 1. For any other σ, ζ_0 and Eσ² take the places of 0 and 1.
"""

import math
from typing import NamedTuple

from torch import Tensor

from nnrmt.activations import Activation, ActivationLike
from nnrmt.numerics.checks import one_of
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.gram import gram
from nnrmt.numerics.tensors import Rows, as_rows, warn_of_detaching
from nnrmt.theory.kernels import unambiguous

KERNELS = ("ck", "ntk", "psi")


class Polynomial(NamedTuple):
    """Σ_{k=1..3} weights[k − 1]·G^k + floor·I, with entrywise powers of G."""

    weights: Tensor
    floor: float

    def of(self, overlaps: Tensor) -> Tensor:
        first, second, third = self.weights.tolist()
        matrix = ((third * overlaps + second) * overlaps + first) * overlaps
        matrix.diagonal().add_(self.floor)
        return matrix

    def linearised(self) -> tuple[float, float]:
        """(c1, c0) such that the kernel acts as c1·G + c0·I in the limit."""
        c0 = self.floor + float(self.weights[1:].sum())
        return float(self.weights[0]), c0 if c0 > 1e-12 else 0.0


def hermite_polynomial(activation: Activation, kernel: str) -> Polynomial:
    """[WZ] (1.11) without μμᵀ for "ck", (2.7) for "psi", and their sum for "ntk"."""
    one_of("kernel", kernel, KERNELS)
    squares = activation.hermite(3).square()
    weights, total = squares.new_zeros(3), 0.0
    if kernel != "psi":
        weights, total = squares[1:], activation.second_moment - float(squares[0])
    if kernel != "ck":  # η_{k−1}² = k ζ_k²
        weights, total = weights + squares[1:] * squares.new_tensor([1, 2, 3]), total + activation.a
    floor = total - float(weights.sum())
    return Polynomial(weights, floor if floor > 1e-12 else 0.0)


def eigenvalue_floor(activation: Activation, kernel: str) -> float:
    """The lower bound on λ_min at large width: [WZ] Theorem 2.5 (CK) and Theorem 2.9 (NTK)."""
    return hermite_polynomial(activation, "ck" if kernel == "ck" else "psi").floor


def phi0(activation: ActivationLike, x: Rows) -> Tensor:
    """Approximates the expected CK of nearly orthonormal rows, by Wang and Zhu's (1.11).

    Φ0 = μμᵀ + Σ_{k=1..3} ζ_k² G^k + (1 − Σ_{k=1..3} ζ_k²) I, with μ_i = √2 ζ_2 (‖x_i‖ − 1).
    The activation is given as to `expected_ck`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.phi0("linear", torch.tensor([[1.0, 0.0], [0.5, 0.5]])).tolist()
        [[1.0, 0.5], [0.5, 0.5]]
    """
    warn_of_detaching("the kernel", x=x)
    activation, x = unambiguous(activation), as_rows(x)
    zeta = activation.hermite(2).tolist()
    mu = zeta[0] + math.sqrt(2) * zeta[2] * (as_float64(x).norm(dim=1) - 1)
    return hermite_polynomial(activation, "ck").of(gram(as_float64(x))).addr_(mu, mu).to(x)


def psi0(activation: ActivationLike, x: Rows) -> Tensor:
    """Approximates the first layer's part of the expected NTK, by Wang and Zhu's (2.7).

    Ψ0 = Σ_{k=0..2} η_k² G^{k+1} + (a − Σ_{k=0..2} η_k²) I, for nearly orthonormal rows.
    The activation is given as to `expected_ck`.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.psi0("quadratic", torch.tensor([[1.0, 0.0], [0.5, 0.5]])).tolist()
        [[2.0, 0.5], [0.5, 0.5]]
    """
    warn_of_detaching("the kernel", x=x)
    x = as_rows(x)
    return hermite_polynomial(unambiguous(activation), "psi").of(gram(as_float64(x))).to(x)
