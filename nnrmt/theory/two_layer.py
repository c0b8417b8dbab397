"""All that the theory says of a two-layer network on given rows, each part computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.numerics.gram import gram
from nnrmt.numerics.spectra import population_of
from nnrmt.theory.approximations import hermite_polynomial, phi0, psi0
from nnrmt.theory.assumptions import Geometry, activation_objections
from nnrmt.theory.extremes import smallest_of_ck, smallest_of_ntk
from nnrmt.theory.kernels import ExpectedKernels, expected_kernels
from nnrmt.theory.laws import DeformedSemicircle, Law

CENTRINGS = ("exact", "hermite", "hermite_no_mu", "linear")


@dataclass(frozen=True)
class TwoLayerTheory:
    """For N(0, 1) weights, on float64 rows. Ψ is computed only if `ntk` is set."""

    activation: Activation
    x: Tensor
    x_test: Tensor
    ntk: bool
    _least: dict[str, float] = field(default_factory=dict)

    @cached_property
    def square(self) -> ExpectedKernels:
        return expected_kernels(self.activation, self.x, ntk=self.ntk)

    @cached_property
    def cross(self) -> ExpectedKernels:
        return expected_kernels(self.activation, self.x, self.x_test, ntk=self.ntk)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.x)

    @cached_property
    def population(self) -> np.ndarray:
        """spec Φ."""
        return population_of(self.square.phi)

    @cached_property
    def limit_population(self) -> np.ndarray:
        """1 − b² + b² spec G."""
        slope, offset = hermite_polynomial(self.activation, "ck").linearised()
        return offset + slope * self.geometry.spectrum

    @cached_property
    def limit_law(self) -> Law:
        """The deformed semicircle of [WZ] Theorem 2.1."""
        return DeformedSemicircle(self.limit_population)

    def centred_law(self, width: int) -> Law:
        """The law of √(width/n)(K − Φ)."""
        return DeformedSemicircle(self.population, len(self.x) / width)

    def centre(self, kernel: str, centring: str) -> Tensor:
        """The expected kernel, or one of the `CENTRINGS` that stand in for it."""
        if centring == "exact":
            return named(self.square, kernel)
        if centring == "hermite":
            parts = {"ck": [phi0], "psi": [psi0], "ntk": [phi0, psi0]}[kernel]
            first, *rest = (part(self.activation, self.x) for part in parts)
            return sum(rest, start=first)
        polynomial = hermite_polynomial(self.activation, kernel)
        if centring == "hermite_no_mu":
            return polynomial.of(gram(self.x))
        slope, offset = polynomial.linearised()
        linear = slope * gram(self.x)
        linear.diagonal().add_(offset)
        return linear

    def smallest(self, kernel: str, widths: Sequence[int]) -> dict[int, float]:
        """λ_min at each width. Ψ is taken as fixed, but for the bound on its rank."""
        if kernel == "ck":
            return {width: smallest_of_ck(self.population, width) for width in widths}
        psi, (n, dim) = named(self.square, "psi"), self.x.shape
        if kernel == "psi":
            found = dict.fromkeys(widths, float(population_of(psi)[0]))
        else:
            found = smallest_of_ntk(self.square.phi, psi, widths)
        features = dim + 1 if kernel == "ntk" else dim  # of each neuron
        return {width: found[width] if width * features >= n else 0.0 for width in widths}

    def margin(self, kernel: str, width: int) -> float:
        """A size that λ_min stays above: the mean's, shrunk as a sample covariance would be."""
        if kernel not in self._least:
            spectrum = (
                self.population if kernel == "ck" else population_of(named(self.square, kernel))
            )
            self._least[kernel] = float(spectrum[0])
        return self._least[kernel] * (1 - math.sqrt(min(len(self.x) / width, 1))) ** 2

    def objections(self) -> list[str]:
        """Why the limits of [WZ] do not apply; nothing if they do."""
        return self.geometry.objections() + activation_objections(self.activation)


def named(expected: ExpectedKernels, kernel: str) -> Tensor:
    """Φ for "ck", Ψ for "psi" and their sum for "ntk"."""
    if kernel == "ck":
        return expected.phi
    assert expected.psi is not None
    return expected.psi if kernel == "psi" else expected.phi + expected.psi
