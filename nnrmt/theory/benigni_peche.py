"""The theorems of Benigni and Péché (2023), on the largest eigenvalues of one random layer.

They concern M = YYᵀ/n for Y = σ(WX/√dim), where W and X have independent entries, and width, dim
and n grow together. Throughout, φ = dim/n and ψ = dim/width.

Theorem 2.2   `PenningtonWorah`, the law of the bulk
Theorem 2.4   `linear_equivalent`, a Gaussian matrix with the same largest eigenvalues
Theorem 2.5   `RandomLayer.top_eigenvalues`, the limits of the outliers
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from nnrmt.activations import Activation, ActivationLike, as_activation, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative, positive, whole
from nnrmt.numerics.products import GramSum, products_for
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.randomness import Entries, Neurons, derive
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.numerics.tensors import CPU
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.chain import Dense
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law, MarchenkoPastur

TOP = 3  # how many of the largest eigenvalues are followed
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

    def top_eigenvalues(self, spikes: list[float], count: int = TOP) -> list[float]:
        """The limits of the largest eigenvalues: the outliers, and then the right edge."""
        outliers = [position for spike in spikes if (position := self.outlier(spike)) is not None]
        return (sorted(outliers, reverse=True) + [self.support()[1]] * count)[:count]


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
    """A draw of the (width, width) matrix M, by Benigni and Péché's linear equivalent.

    As in their Theorem 2.4, Y becomes √(θ1 − θ2) Z + √(θ2/dim) W̃X̃ + J, with Z, W̃ and X̃ Gaussian.
    J has two constant diagonal blocks, of entries √(4θ3(Kurt − 1)/dim) for the `kurtoses` of W and
    of X. The samples are streamed, so memory does not grow with n.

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


class RandomRows(NamedTuple):
    """n rows of dim independent entries over √dim, which each trial draws afresh.

    Attributes:
        seeds: One for each draw of the linear equivalent, none of which a measurement uses.
    """

    entries: Entries
    n: int
    dim: int
    seeds: tuple[int, ...]
    device: torch.device


@dataclass(frozen=True, eq=False)
class RandomLayer:
    """A dense layer with no bias on random rows, in the paper's terms."""

    dense: Dense
    rows: RandomRows

    @cached_property
    def mean(self) -> float:
        """The mean of an entry of Y, which the theorems need taken off."""
        mean = float(self._on_unit_entries(0.0).hermite(0)[0])
        return mean if abs(mean) >= 1e-9 else 0.0

    @cached_property
    def activation(self) -> Activation:
        """The centred σ that gives the same Y from weights and data of variance 1."""
        return self._on_unit_entries(self.mean)

    @cached_property
    def thetas(self) -> Thetas:
        return thetas(self.activation)

    @cached_property
    def law(self) -> PenningtonWorah:
        theta1, theta2, _ = self.thetas
        return PenningtonWorah(theta1, theta2, self.rows.dim / self.rows.n, self._psi)

    @property
    def spikes(self) -> list[float]:
        """The spike of the weights, and that of the data."""
        return [self.thetas.spike(kurtosis, self._psi) for kurtosis in self._kurtoses]

    @property
    def top_eigenvalues(self) -> list[float]:
        """The limits of the largest eigenvalues. Theorem 2.5 proves the first one's at θ2 = 0."""
        return self.law.top_eigenvalues(self.spikes)

    def equivalents(self) -> np.ndarray:
        """The largest eigenvalues of a draw of the linear equivalent, in a row for each seed."""
        _, n, dim, seeds, device = self.rows
        sizes = self.thetas, n, dim, self.dense.width, self._kurtoses
        draws = (linear_equivalent(*sizes, seed, device=device) for seed in seeds)
        return np.stack([eigenvalues(draw)[::-1][:TOP] for draw in draws])

    def require_equivalence(self) -> None:
        """Refuses if what the linear equivalent leaves out would move M's edge by about 20%."""
        (theta1, _, theta3), sigma = self.thetas, calculus_of(self.activation)
        n, dim, width, edge = self.rows.n, self.rows.dim, self.dense.width, self.law.support()[1]
        uneven = 0.0
        for count, kurtosis, weight in zip((width, n), self._kurtoses, (1, width / n), strict=True):
            reach = math.sqrt((kurtosis - 1) / dim) * ndtri(1 - 0.5 / count)
            squares = torch.tensor([max(1 - reach, 0), 1 + reach], dtype=torch.float64, device=CPU)
            norms = squares.sqrt()
            variances = hermite_coefficients(sigma.piecewise(float(norms[1])), norms, 1)[1]
            uneven += weight * (float(variances.max()) - theta1) ** 2 / (theta1 * edge)
        far = "so `limit` is far too"
        require(
            uneven < thresholds.LINEAR_UNEVEN_NORMS,
            f"the rows' norms differ too much for this activation, {far}; a larger dim helps",
            f"dim is {dim}",
        )

        ends = torch.tensor([-1.0, 1.0], dtype=torch.float64, device=CPU) * ndtri(0.5 / n / width)
        share = float(sigma.value(ends).square().max()) / (n * edge)
        require(
            share < thresholds.LINEAR_LARGEST_ENTRY,
            f"a few entries of Y outweigh the rest, {far}; a larger n helps",
            f"one is {share:.0%} of the edge",
        )

        share = 2 * theta3 * ((1 + math.sqrt(2 * min(n, width)) / dim) ** 2 - 1) / edge
        require(
            share < thresholds.LINEAR_QUADRATIC_RANK,
            f"σ's quadratic part has too low a rank to be noise, {far}; a larger dim helps",
            f"dim is {dim}",
        )

    def _on_unit_entries(self, mean: float) -> Activation:
        sigma = self.dense.activation
        assert sigma is not None
        scale = math.sqrt(self.dense.gain / self.rows.dim * self.rows.entries.variance)
        if scale == 1 and not mean:
            return sigma
        return Activation(lambda z: sigma(scale * z) - mean, normalize=False)

    @property
    def _psi(self) -> float:
        return self.rows.dim / self.dense.width

    @property
    def _kurtoses(self) -> tuple[float, float]:
        return self.dense.kurtosis, self.rows.entries.kurtosis
