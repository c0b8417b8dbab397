"""The exact moments of what one neuron adds to a two-layer network's kernels.

With y = σ(Xw) and s = a·σ′(Xw), it adds yyᵀ to "ck", ssᵀ ⊙ G to "psi", and both to "ntk".
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nnrmt.activations import Activation, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.entries import Entries
from nnrmt.numerics.gram import gram
from nnrmt.numerics.piecewise import Piecewise, gaussian_radius
from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.spectra import population_of
from nnrmt.theory.chain import Dense
from nnrmt.theory.edgeworth import weight_shift
from nnrmt.theory.pairs import pair_means

_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Neuron:
    """One neuron on the float64 rows x, whose expected kernels are `means`, by name.

    The entries of w and a follow `weights`, of variance 1. The moments take w as Gaussian.
    """

    activation: Activation
    x: Tensor
    means: dict[str, Tensor]
    weights: Entries = Entries()
    _moments: dict[int, float] = field(default_factory=dict, init=False)

    @cached_property
    def overlaps(self) -> Tensor:
        """G = XXᵀ."""
        return gram(self.x)

    @cached_property
    def population(self) -> np.ndarray:
        """spec Φ, in ascending order."""
        return population_of(self.means["ck"])

    @cached_property
    def basis(self) -> Tensor:
        """Φ's eigenvectors, in columns."""
        return torch.linalg.eigh(self.means["ck"]).eigenvectors

    @cached_property
    def drift(self) -> np.ndarray:
        """μ = Ey, in Φ's eigenbasis."""
        return (self._mean @ self.basis).numpy()

    @cached_property
    def bulk(self) -> np.ndarray:
        """spec(Φ − μμᵀ), the spectrum of y's covariance."""
        return population_of(torch.addr(self.means["ck"], self._mean, self._mean, alpha=-1))

    @cached_property
    def slopes(self) -> np.ndarray:
        """Ψ's diagonal, in Φ's eigenbasis."""
        return ((self.means["psi"] @ self.basis) * self.basis).sum(0).numpy()

    def noise(self, kernel: str) -> float:
        """width·E‖K − EK‖_F² at every width, or infinity if σ has no fourth moment."""
        # The terms are y⁴, 2y²s²G and s⁴G², and `power` counts the factors of σ′ on each side.
        factors = {"ck": {0: 1.0}, "psi": {2: 1.0}, "ntk": {0: 1.0, 1: 2.0, 2: 1.0}}[kernel]
        total = sum(factor * self._fourth_moment(power) for power, factor in factors.items())
        return max(total - float(self.means[kernel].square().sum()), 0.0)

    def bias(self, kernel: str) -> Tensor:
        """Roughly how far the weights' true law moves the expected kernel from `means`."""
        x, dim = self.x, self.x.shape[1]
        dense = Dense(1, dim, 0.0, dim, 0.0, self.activation, self.weights.kurtosis)
        parts = [weight_shift(dense, x)] if kernel != "psi" else []
        parts += [weight_shift(dense, x, derivative=True) * self.overlaps] if kernel != "ck" else []
        return sum(parts[1:], start=parts[0])

    @property
    def gaussian_noise(self) -> float:
        """What the CK's `noise` would be if y were a Gaussian vector, as the laws take it."""
        population, drift = self.population, self.drift
        return float(population.sum() ** 2 + population @ population - 2 * (drift @ drift) ** 2)

    def _fourth_moment(self, power: int) -> float:
        """Σ_ij G_ij^power · E g(u_i)g(u_j), for g = σ^(2 − power)·(aσ′)^power."""
        if power not in self._moments:
            self._moments[power] = self._integrate(power)
        return self._moments[power]

    def _integrate(self, power: int) -> float:
        sigma = calculus_of(self.activation)

        def piecewise(norm: float) -> Piecewise:
            f = sigma.piecewise(norm, derivative=power > 0)

            def product(z: Tensor) -> Tensor:
                return sigma.value(z) * f.function(z) if power == 1 else f.function(z).square()

            return replace(f, function=product, radius=gaussian_radius(product, norm, "σ²"))

        # The noise is what is left of these sums once ‖EK‖_F² has cancelled.
        left = self.gaussian_noise / max(self.population @ self.population, 1e-300)
        tolerance = _TOLERANCE * min(max(left, 1e-8), 1)
        try:
            means, _ = pair_means(piecewise, self.overlaps, self.overlaps.diagonal(), tolerance)
        except InputError:  # σ² has no Gaussian variance
            return math.inf
        total = float((means * self.overlaps**power).sum())
        return total * self.weights.kurtosis if power == 2 else total

    @cached_property
    def _mean(self) -> Tensor:
        norms = self.x.norm(dim=1)
        f = calculus_of(self.activation).piecewise(float(norms.max()))
        return hermite_coefficients(f, norms, 1)[0][0]
