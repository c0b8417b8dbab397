"""All that the theory says of a two-layer network on given rows, each part computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from torch import Tensor

from nnrmt.activations import Activation
from nnrmt.numerics.entries import Entries
from nnrmt.numerics.gram import gram
from nnrmt.numerics.spectra import population_of, spectral_norm
from nnrmt.theory.approximations import eigenvalue_floor, hermite_polynomial, phi0, psi0
from nnrmt.theory.assumptions import activation_objections
from nnrmt.theory.base import CentredLaws, Prediction, RidgeLimits
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.extremes import largest_of_ck, smallest_of_ck, smallest_of_ntk
from nnrmt.theory.kernels import ExpectedKernels, expected_kernels
from nnrmt.theory.laws import DeformedMarchenkoPastur, DeformedSemicircle, Law
from nnrmt.theory.reference import Reference, by_name
from nnrmt.theory.ridge import Errors, FiniteWidthRidge, Forecast, ridge_limit

CENTRINGS = ("exact", "hermite", "hermite_no_mu", "linear")


@dataclass(eq=False)
class TwoLayerTheory(DenseTheory):
    """Weights of variance v act as unit ones on longer rows, so the rows come stretched by √v."""

    activation: Activation
    weights: Entries
    _ridges: dict[str, FiniteWidthRidge] = field(default_factory=dict, init=False)

    def chain(self, width: int) -> Chain:
        dim = self.x.shape[1]
        hidden = Dense(width, dim, 0.0, dim, 0.0, self.activation)
        return Chain((hidden,), Dense(1, 1.0, 0.0, 1.0, 0.0), ck_scale=1.0)

    def infinite(self, width: int, test: bool = False) -> Reference:
        if self.weights.kurtosis != 3:
            self.note(
                f"Φ assumes Gaussian weights, and these are {self.weights.name}: `predicted` and "
                "`limit` are approximate, and a kernel's distance to Φ does not fall to 0."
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
        if kernel != "ck":
            return None
        return DeformedMarchenkoPastur(self._population, len(self.x) / width)

    def centred_laws(self, kernel: str, width: int) -> CentredLaws | None:
        """The limit is the deformed semicircle of [WZ] Theorem 2.1."""
        if kernel == "psi":
            return None
        law = DeformedSemicircle(self._population, len(self.x) / width)
        return CentredLaws(law, self._limit_law)

    def predict(
        self, kernel: str, quantity: str, widths: Sequence[int], between: Sequence[int] = ()
    ) -> dict[int, Prediction]:
        every = [*widths, *between]
        match quantity:
            case "lambda_min":
                floor = eigenvalue_floor(self.activation, kernel)
                smallest = self._smallest(kernel, every if kernel == "ck" else widths)
                return {width: Prediction(least, limit=floor) for width, least in smallest.items()}
            case "lambda_max" if kernel == "ck":
                return {w: Prediction(largest_of_ck(self._population, w)) for w in widths}
            case "frobenius_norm":
                return {w: Prediction(math.sqrt(self._squares(kernel, w))) for w in widths}
            case "effective_rank":
                trace = float(self._means[kernel].trace())
                return {w: Prediction(trace**2 / self._squares(kernel, w)) for w in widths}
            case "spectral_error" if kernel != "psi":
                return {width: self._spectral_error(kernel, width) for width in widths}
            case "frobenius_error" if kernel != "psi":
                return {width: self._frobenius_error(width) for width in every}
            case "hermite_error":
                return dict.fromkeys(widths, Prediction(limit=spectral_norm(self._bias(kernel))))
            case "hermite_frobenius_error":
                # The noise and the bias are orthogonal, so their squares add.
                bias = float(self._bias(kernel).norm())
                noise = self.predict(kernel, "frobenius_error", widths)
                sizes = {w: math.hypot(each.value, bias) for w, each in noise.items()}
                return {w: Prediction(sizes.get(w, math.nan), limit=bias) for w in widths}
        return super().predict(kernel, quantity, widths, between)

    def forecasts(
        self,
        kernel: str,
        y: Tensor,
        ridge: float,
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[int, Forecast]:
        if kernel not in self._ridges:
            square, cross = self._square, self._cross
            if kernel == "ck":
                square, cross = square._replace(psi=None), cross._replace(psi=None)
            elif kernel == "psi":  # it has so many features that none of it counts as random
                square, cross = (
                    ExpectedKernels(0 * phi, psi, 0 * diagonal)
                    for phi, psi, diagonal in (square, cross)
                )
            self._ridges[kernel] = FiniteWidthRidge(square, cross)
        return self._ridges[kernel].forecasts(y, ridge, [*widths, *between])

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
        least = self._population[0] if kernel == "ck" else max(self.least(kernel, width), 0)
        return float(least) * (1 - math.sqrt(min(len(self.x) / width, 1))) ** 2

    def _smallest(self, kernel: str, widths: Sequence[int]) -> dict[int, float]:
        """λ_min at each width. Ψ is taken as fixed, but for the bound on its rank."""
        if kernel == "ck":
            return {width: smallest_of_ck(self._population, width) for width in widths}
        psi, (n, dim) = self._means["psi"], self.x.shape
        if kernel == "psi":
            found = dict.fromkeys(widths, float(population_of(psi)[0]))
        else:
            found = smallest_of_ntk(self._square.phi, psi, widths)
        features = dim + 1 if kernel == "ntk" else dim  # of each neuron
        return {width: found[width] if width * features >= n else 0.0 for width in widths}

    def _spectral_error(self, kernel: str, width: int) -> Prediction:
        """K − Φ is √γ times a matrix that follows the centred law, and H − EH is close to it."""
        root, laws = math.sqrt(len(self.x) / width), self.centred_laws(kernel, width) or ()
        value, limit = (root * max(map(abs, law.extremes())) for law in laws)
        return Prediction(value, limit=limit)

    def _frobenius_error(self, width: int) -> Prediction:
        """[WZ] Remark 2.4."""
        populations = self._population, self._limit_population
        value, limit = (float(each.sum()) / math.sqrt(width) for each in populations)
        return Prediction(value, limit=limit)

    def _squares(self, kernel: str, width: int) -> float:
        """E‖K‖_F². The draw of the neurons adds (Tr Φ)²/width to it."""
        noise = 0.0 if kernel == "psi" else float(self._population.sum()) ** 2 / width
        return float(self._means[kernel].square().sum()) + noise

    def _bias(self, kernel: str) -> Tensor:
        return self._means[kernel] - self.approximation(kernel, "hermite")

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
    def _population(self) -> np.ndarray:
        """spec Φ."""
        return population_of(self._square.phi)

    @cached_property
    def _limit_population(self) -> np.ndarray:
        """1 − b² + b² spec G."""
        slope, offset = hermite_polynomial(self.activation, "ck").linearised()
        return offset + slope * self.geometry.spectrum

    @cached_property
    def _limit_law(self) -> Law:
        return DeformedSemicircle(self._limit_population)
