"""All that the theory says of a two-layer network on given rows, each part computed once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.numerics.entries import Entries
from nnrmt.numerics.gram import gram
from nnrmt.numerics.spectra import population_of, spectral_norm
from nnrmt.theory.approximations import eigenvalue_floor, hermite_polynomial, phi0, psi0
from nnrmt.theory.assumptions import Answers, activation_objections
from nnrmt.theory.base import UNKNOWN, CentredLaws, Prediction, RidgeLimits
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.kernels import ExpectedKernels, expected_kernels
from nnrmt.theory.laws import DeformedSemicircle, Law
from nnrmt.theory.one_layer import Neuron, OneLayer
from nnrmt.theory.reference import Reference, by_name
from nnrmt.theory.ridge import Errors, Forecast, ridge_limit

T = TypeVar("T")


@dataclass(eq=False)
class TwoLayerTheory(DenseTheory):
    """Weights of variance v act as unit ones on longer rows, so the rows come stretched by √v."""

    activation: Activation
    weights: Entries

    def chain(self, width: int) -> Chain:
        dim = self.x.shape[1]
        hidden = Dense(width, dim, 0.0, dim, 0.0, self.activation)
        read_out = Dense(1, 1.0, 0.0, 1.0, 0.0, kurtosis=self.weights.kurtosis)
        return Chain((hidden,), read_out, ck_scale=1.0)

    def infinite(self, width: int, test: bool = False) -> Reference:
        if self.weights.kurtosis != 3:
            self.note(
                f"Φ assumes Gaussian weights, and these are {self.weights.name}: `limit` is "
                "approximate, and a kernel's distance to Φ does not fall to 0."
            )
        return Reference(self._means, by_name(self._cross) if test else {})

    def approximation(self, kernel: str, centring: str) -> Tensor:
        if centring == "exact":
            return self.infinite(0).square[kernel]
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

    def law(self, kernel: str, width: int) -> Law | None:
        if not self._keeps_means(kernel, 0.0, "law", [width]):
            return None
        own = Answers(self._layer.law, [width] * (kernel == "ck"))
        law = own.found.get(width) or super().law(kernel, width)
        self.note(*own.notes("the CK's law", [] if law else [width]))
        return law

    def centred_laws(self, kernel: str, width: int) -> CentredLaws | None:
        """The limit is the deformed semicircle of [WZ] Theorem 2.1."""
        if kernel == "psi":
            return None
        check = partial(self._layer.checks.centred_bulk, kernel)
        holds = bool(self._checked(check, kernel, "centred law", [width]))
        return CentredLaws(self._layer.centred_law(width), self._limit_law, holds)

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        if quantity == "lambda_min":
            found = self._smallest(kernel, widths, between)
        elif formula := self._formula(kernel, quantity):
            subject = {"ks_distance_limit": "centred law"}.get(quantity, quantity)
            pairs = self._checked(formula, kernel, subject, widths, between)
            found = {width: Prediction(*pair) for width, pair in pairs.items()}
        else:
            found = super().predict(kernel, quantity, widths, between)
        limit = self._limit(kernel, quantity)
        return {w: found.get(w, UNKNOWN)._replace(limit=limit(w)) for w in [*widths, *between]}

    def forecasts(
        self,
        kernel: str,
        y: Tensor,
        ridge: float,
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[int, Forecast]:
        if not self._keeps_means(kernel, ridge, "ridge errors", widths):
            return {}
        return super().forecasts(kernel, y, ridge, widths, between)

    def ridge_limits(self, teacher: tuple[float, float] | None) -> RidgeLimits:
        if teacher is None or self.weights.variance != 1:
            self.note(
                "The ridge errors' `limit` does not apply, and is left empty: it needs isotropic "
                "synthetic rows with no preprocessing, weights of variance 1 and a linear target."
            )
            return lambda kernel, ridge: Errors(math.nan, math.nan)
        (signal, noise), (n, dim) = teacher, self.x.shape
        return lambda kernel, ridge: ridge_limit(
            self.activation,
            n / dim,
            ridge,
            signal=signal,
            noise=noise,
            kernel=kernel,
            spectrum=self.geometry.spectrum,
        )

    def objections(self) -> list[str]:
        return self.geometry.objections() + activation_objections(self.activation)

    def margin(self, kernel: str, width: int) -> float:
        """The mean's λ_min, shrunk as a sample covariance's would be."""
        is_ck = kernel == "ck"
        least = (self._layer.neuron.population if is_ck else population_of(self._means[kernel]))[0]
        return float(least) * (1 - math.sqrt(min(len(self.x) / width, 1))) ** 2

    def _formula(self, kernel: str, quantity: str) -> Callable[[int], tuple[float, float]] | None:
        """The mean and the standard deviation of a quantity, as a function of the width."""
        layer, n = self._layer, len(self.x)
        match quantity:
            case "lambda_max":
                return partial(layer.largest, kernel)
            case "frobenius_norm":
                return lambda width: (math.sqrt(layer.square_norm(kernel, width)), math.nan)
            case "effective_rank":
                trace = float(self._means[kernel].trace())
                return lambda width: (trace**2 / layer.square_norm(kernel, width), math.nan)
            case "frobenius_error":
                return partial(layer.frobenius_error, kernel)
            case "hermite_frobenius_error":
                return partial(layer.frobenius_error, kernel, bias=float(self._bias(kernel).norm()))
            case "spectral_error":
                return partial(layer.spectral_error, kernel)
            case "left_edge" | "right_edge":
                side = -1 if quantity == "left_edge" else 1
                return lambda width: layer.end(kernel, width, side).times(math.sqrt(width / n))
            case "ks_distance_limit":
                return partial(layer.distance_to, self._limit_law, kernel)
        return None

    def _limit(self, kernel: str, quantity: str) -> Callable[[int], float]:
        """What [WZ] gives for a quantity: size·width^power."""
        size, power = math.nan, 0.0
        match quantity:
            case "lambda_min":
                size = eigenvalue_floor(self.activation, kernel)
            case "hermite_error":
                size = spectral_norm(self._bias(kernel))
            case "hermite_frobenius_error":
                size = float(self._bias(kernel).norm())
            case "frobenius_error" if kernel != "psi":  # Remark 2.4
                size, power = float(self._limit_population.sum()), -0.5
            case "spectral_error" if kernel != "psi":
                size, power = math.sqrt(len(self.x)) * self._limit_law.extremes()[1], -0.5
            case "left_edge" | "right_edge":
                size = self._limit_law.extremes()[quantity == "right_edge"]
            case "ks_distance_limit":
                size = 0.0
        return lambda width: size * width**power

    def _smallest(
        self, kernel: str, widths: Sequence[int], between: Sequence[int]
    ) -> dict[int, Prediction]:
        """The CK's closed form, and wherever that does not hold, the equations of dense layers."""
        if not self._keeps_means(kernel, 0.0, "lambda_min", widths):
            return {}
        if kernel != "ck":
            return super().predict(kernel, "lambda_min", widths, between)
        own = Answers(self._layer.smallest, [*widths, *between])
        found = super().predict(kernel, "lambda_min", [w for w in widths if w in own.objections])
        ceiling = self._layer.ceiling_of_smallest
        found = {width: each for width, each in found.items() if each.value <= ceiling(width)}
        self.note(*own.notes("the CK's lambda_min", set(widths) - found.keys()))
        return found | {width: Prediction(*least) for width, least in own.found.items()}

    def _checked(
        self,
        formula: Callable[[int], T],
        kernel: str,
        subject: str,
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[int, T]:
        answers = Answers(formula, [*widths, *between])
        name = "Ψ" if kernel == "psi" else f"the {kernel.upper()}"
        self.note(*answers.notes(f"{name}'s {subject}", widths))
        return answers.found

    def _keeps_means(self, kernel: str, ridge: float, subject: str, widths: Sequence[int]) -> bool:
        """Whether the formulas for Gaussian weights serve these weights, at this ridge."""
        check = self._layer.checks.unbiased_inverse
        return bool(self._checked(lambda width: check(kernel, ridge), kernel, subject, widths))

    def _bias(self, kernel: str) -> Tensor:
        return self._means[kernel] - self.approximation(kernel, "hermite")

    @cached_property
    def _layer(self) -> OneLayer:
        weights = replace(self.weights, variance=1.0)
        return OneLayer(Neuron(self.activation, self.x, self._means, weights))

    @cached_property
    def _square(self) -> ExpectedKernels:
        return expected_kernels(self.activation, self.x, ntk=self.needs_ntk)

    @cached_property
    def _cross(self) -> ExpectedKernels:
        return expected_kernels(self.activation, self.x, self.x_test, ntk=self.needs_ntk)

    @cached_property
    def _means(self) -> dict[str, Tensor]:
        return by_name(self._square)

    @cached_property
    def _limit_population(self) -> np.ndarray:
        """1 − b² + b² spec G."""
        slope, offset = hermite_polynomial(self.activation, "ck").linearised()
        return offset + slope * self.geometry.spectrum

    @cached_property
    def _limit_law(self) -> Law:
        return DeformedSemicircle(self._limit_population)
