"""The expected kernels Φ and Ψ, for any activation, rows of any norm, and any depth."""

from typing import NamedTuple

from torch import Tensor

from nnrmt.activations import Activation, ActivationLike, as_activation, calculus_of
from nnrmt.numerics.checks import whole
from nnrmt.numerics.tensors import Rows, as_rows, require_memory
from nnrmt.theory.pairs import Pairs, pair_means

# Bounds on the relative error of an entry, well inside the 1e-8 and 1e-5 that are promised.
_BUILTIN_TOLERANCE, _CUSTOM_TOLERANCE = 1e-9, 1e-7
# A kink in the next layer turns an error δ near ρ = 1 into √δ.
_HIDDEN_TOLERANCE = 1e-12


class ExpectedKernels(NamedTuple):
    """Φ and Ψ between x and x2, and Φ(x2_j, x2_j), in float64 on the CPU. EH is Φ + Ψ."""

    phi: Tensor
    psi: Tensor | None
    phi_diagonal: Tensor


def expected_ck(
    activation: ActivationLike, x: Rows, x2: Rows | None = None, depth: int = 1
) -> Tensor:
    """Φ_ij = E σ(wᵀx_i)σ(wᵀx2_j) for w ~ N(0, I), of shape (n, n2).

    At `depth` L this is Φ_L, where Φ_l = E σ(u)σ(u)ᵀ for u ~ N(0, Φ_{l−1}), from Φ_0 = XXᵀ.
    """
    x, x2 = _checked(x, x2)
    return expected_kernels(as_activation(activation), x, x2, depth, ntk=False).phi.to(x)


def expected_ntk(
    activation: ActivationLike, x: Rows, x2: Rows | None = None, depth: int = 1
) -> Tensor:
    """Φ + Ψ with Ψ_ij = x_iᵀx2_j E σ′(wᵀx_i)σ′(wᵀx2_j), of shape (n, n2).

    At `depth` L this is Θ_L, where Θ_l = Φ_l + Θ_{l−1} ⊙ E σ′(u)σ′(u)ᵀ, from Θ_0 = XXᵀ.
    """
    x, x2 = _checked(x, x2)
    phi, psi, _ = expected_kernels(as_activation(activation), x, x2, depth, ntk=True)
    assert psi is not None
    return phi.add_(psi).to(x)


def expected_kernels(
    activation: Activation, x: Tensor, x2: Tensor | None = None, depth: int = 1, ntk: bool = False
) -> ExpectedKernels:
    depth = whole("depth", depth)
    require_memory(64 * len(x) * len(x if x2 is None else x2), f"n={len(x)}")
    sigma = calculus_of(activation)
    final = _BUILTIN_TOLERANCE if sigma.is_builtin else _CUSTOM_TOLERANCE
    pairs = Pairs.of_rows(x.cpu().double(), None if x2 is None else x2.cpu().double())
    theta, psi = pairs.covariances() if ntk else None, None
    for layer in range(1, depth + 1):
        norm = pairs.largest_scale
        if theta is not None:
            slopes = pair_means(sigma.piecewise(norm, derivative=True), pairs, final).matrix
            psi = slopes.mul_(theta)
        tolerance = final if layer == depth else _HIDDEN_TOLERANCE
        phi = pair_means(sigma.piecewise(norm), pairs, tolerance)
        if layer < depth:
            theta = None if psi is None else phi.matrix + psi
            pairs = Pairs.of_covariance(phi, symmetric=x2 is None)
    return ExpectedKernels(phi.matrix, psi, phi.right)


def _checked(x: Rows, x2: Rows | None) -> tuple[Tensor, Tensor | None]:
    x = as_rows(x)
    return x, None if x2 is None else as_rows(x2, "x2", x.shape[1])
