"""[BP]: the spectrum of M = YYᵀ/n for Y = σ(WX/√dim), when width, dim and n grow together.

Throughout, φ = dim/n and ψ = dim/width.
"""

import math
from typing import NamedTuple

import torch
from scipy.special import ndtri
from torch import Tensor

from nnrmt.activations import Activation, ActivationLike, as_activation, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative, positive, whole
from nnrmt.numerics.entries import Neurons
from nnrmt.numerics.gram import GramSum
from nnrmt.numerics.products import products_for
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.seeds import derive
from nnrmt.numerics.tensors import CPU, require_memory
from nnrmt.theory.answers import require
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law, MarchenkoPastur

_BLOCK = 1024


class Thetas(NamedTuple):
    """θ1 = Var σ(ξ), θ2 = ζ_1² and θ3 = ζ_2²/2."""

    theta1: float
    theta2: float
    theta3: float

    def spike(self, kurtosis: float, psi: float) -> float:
        """α = θ3(Kurt − 1)/ψ. The weights give one spike and the data another."""
        return self.theta3 * (kurtosis - 1) / psi


def thetas(activation: ActivationLike, scale: float = 1.0) -> Thetas:
    """The constants of z ↦ σ(scale·z), centred, for `scale` = std(W)·std(X).

    They come from Hermite coefficients, so σ needs no derivative.

    Examples:
        >>> import nnrmt
        >>> [round(theta, 6) for theta in nnrmt.thetas("quadratic")]
        [1.0, 0.0, 0.5]
    """
    sigma = as_activation(activation)
    if positive("scale", scale) != 1:
        unscaled = sigma
        sigma = Activation(lambda z: unscaled(scale * z), normalize=False)
    mean, slope, bend = sigma.hermite(2).tolist()
    variance = sigma.second_moment - mean**2
    theta2, theta3 = (part if part > 1e-16 * variance else 0.0 for part in (slope**2, bend**2 / 2))
    return Thetas(variance, min(theta2, variance), theta3)


class PenningtonWorah(DeformedMarchenkoPastur):
    """The bulk of M = YYᵀ/n at linear width: MP(φ/ψ) ⊠ (θ1 − θ2 + θ2·MP(1/ψ)).

    It is the law of Pennington and Worah (2017), in the form of Benigni and Péché's Theorem 2.2.
    `threshold` is the least spike that leaves it, and `outlier(spike)` is where that one lands.

    Examples:
        >>> import nnrmt
        >>> round(nnrmt.PenningtonWorah(1, 0, phi=0.1, psi=1).outlier(1), 6)
        2.2
    """

    def __init__(self, theta1: float, theta2: float, phi: float, psi: float) -> None:
        rest = positive("theta1", theta1) - non_negative("theta2", theta2)
        if rest < -1e-12 * theta1:
            raise InputError(
                f"theta2={theta2} is above theta1={theta1}, which no activation gives."
            )
        ratio = positive("phi", phi) / positive("psi", psi)
        population: Law | list[float] = [theta1]
        if theta2 > 1e-12 * theta1:
            population = MarchenkoPastur(1 / psi).affine(theta2, rest * (rest > 1e-12 * theta1))
        super().__init__(population, ratio)

    def top_eigenvalues(self, spikes: list[float], count: int = 3) -> list[float]:
        """The limits of the largest eigenvalues: the outliers, and then the right edge."""
        outliers = [position for spike in spikes if (position := self.outlier(spike)) is not None]
        return (sorted(outliers, reverse=True) + [self.support()[1]] * count)[:count]


def require_equivalence(
    sigma: Activation, n: int, dim: int, width: int, kurtoses: tuple[float, float], edge: float
) -> None:
    """Object if what the linear equivalent leaves out would move M's `edge` by about 20%."""
    (theta1, _, theta3), calculus = thetas(sigma), calculus_of(sigma)
    uneven = 0.0
    for count, kurtosis, weight in [(width, kurtoses[0], 1.0), (n, kurtoses[1], width / n)]:
        reach = math.sqrt((kurtosis - 1) / dim) * ndtri(1 - 0.5 / count)
        norms = torch.tensor([max(1 - reach, 0), 1 + reach], dtype=torch.float64, device=CPU).sqrt()
        heaviest = float(
            hermite_coefficients(calculus.piecewise(float(norms[1])), norms, 1)[1].max()
        )
        uneven += weight * (heaviest - theta1) ** 2 / (theta1 * edge)
    require(uneven < 0.15, "the rows' norms differ too much for this activation", f"dim is {dim}")

    farthest = torch.tensor([-1.0, 1.0], dtype=torch.float64, device=CPU) * ndtri(0.5 / n / width)
    share = float(calculus.value(farthest).square().max()) / (n * edge)
    require(share < 0.3, "a few entries of Y outweigh the rest", f"one is {share:.0%} of the edge")

    share = 2 * theta3 * ((1 + math.sqrt(2 * min(n, width)) / dim) ** 2 - 1) / edge
    require(share < 0.3, "σ's quadratic part has too low a rank to be noise", f"dim is {dim}")


def linear_equivalent(
    constants: Thetas,
    n: int,
    dim: int,
    width: int,
    kurtoses: tuple[float, float] = (3.0, 3.0),
    seed: int = 0,
    *,
    device: torch.device | str = CPU,
) -> Tensor:
    """A draw of M, of shape (width, width), with Y replaced as in [BP] Theorem 2.4.

    Y becomes √(θ1 − θ2) Z + √(θ2/dim) W̃X̃ + J, with Z, W̃ and X̃ Gaussian. J has two constant
    diagonal blocks, of entries √(4θ3(Kurt − 1)/dim) for the `kurtoses` of W and of X. The samples
    are streamed, so memory does not grow with n.

    Examples:
        >>> import nnrmt
        >>> nnrmt.linear_equivalent(nnrmt.thetas("cos"), n=500, dim=50, width=40).shape
        torch.Size([40, 40])
    """
    (theta1, theta2, theta3), device = constants, torch.device(device)
    n, dim, width = whole("n", n), whole("dim", dim), whole("width", width)
    require_memory(24 * width**2 + 4 * width * dim, f"width={width}", device)
    noise, data, weights = (
        Neurons(size, derive(seed, "linear equivalent", name), device=device)
        for size, name in [(width, "noise"), (dim, "data"), (dim, "weights")]
    )
    products = products_for("float32", device, "auto" if n * width**2 > 1e10 else "torch")
    w = products.operand(weights.draw(0, width)[0] * math.sqrt(theta2 / dim))
    total = GramSum(width, width, device)
    halves = [(0, n // 2, slice(0, width // 2)), (n // 2, n, slice(width // 2, width))]
    for (first, last, rows), kurtosis in zip(halves, kurtoses, strict=True):
        for start in range(first, last, _BLOCK):
            stop = min(start + _BLOCK, last)
            y = noise.draw(start, stop)[0].T * math.sqrt(max(theta1 - theta2, 0))
            if theta2:
                y += products.multiply(w, products.operand(data.draw(start, stop)[0]))
            y[rows] += math.sqrt(4 * theta3 * (kurtosis - 1) / dim)
            total.add(products.operand(y), products)
    return total.mean(n)
