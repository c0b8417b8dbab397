"""Moments of one neuron's term that no pairwise integral gives, by Monte Carlo integration.

They test what the laws assume: that a neuron's quadratic forms vary as a Gaussian vector's do.
The neurons come from a stream of their own, and no kernel is formed from them.
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nnrmt.activations import calculus_of
from nnrmt.numerics.entries import Neurons
from nnrmt.numerics.seeds import derive, gaussian
from nnrmt.theory.one_layer.neuron import Neuron

_SEED = derive(0, "theory", "neuron sample")


class Noise(NamedTuple):
    """For two neurons' centred terms A and B: E‖A‖_F², and Var ‖A‖_F² and E⟨A, B⟩².

    The last two are over the square of the first.
    """

    mean: float
    variance: float
    overlap: float


@dataclass(frozen=True, eq=False)
class NeuronSample:
    neuron: Neuron
    count: int = 2048
    _noises: dict[str, Noise] = field(default_factory=dict, init=False)

    def noise(self, kernel: str) -> Noise:
        if kernel not in self._noises:
            mean = self.neuron.means[kernel]
            along, size = self._along(kernel, mean), mean.square().sum()
            own, mixed = (
                self._products(kernel, shift) - along - along.roll(shift) + size for shift in (0, 1)
            )
            unit = own.mean().clamp_min(1e-300)
            moments = own.mean(), (own / unit).var(), (mixed / unit).square().mean()
            self._noises[kernel] = Noise(*map(float, moments))
        return self._noises[kernel]

    def excess_of_heaviest(self, width: int) -> float:
        """By how much the largest ‖y‖²/width of `width` neurons exceeds a Gaussian vector's."""
        size = min(width, self.count)
        own, usual = (
            norms[: self.count // size * size].reshape(-1, size).max(axis=1).mean()
            for norms in (self._squares.sum(axis=1), self._gaussian_norms)
        )
        return float(own - usual) / width

    def shift_of_left_edge(self, width: int, resolvent: np.ndarray) -> tuple[float, float]:
        """How far y's true law moves the CK's left edge, and how much 1 + q varies, relatively.

        With R the diagonal `resolvent` at the edge, a neuron counts as yyᵀ/(1 + q) for
        q = yᵀRy/width. The shift is the change in that along R², to first order.
        """
        x, direction = self.neuron.population, resolvent**2 / (resolvent @ resolvent)
        squares = self._squares * (x / self._squares.mean(0).clip(1e-300))  # the means are known
        q, gains = squares @ resolvent / width, x * resolvent / width
        load, damping = x @ direction, 1 + gains.sum()
        usual = (
            load * (1 + 2 * (gains @ gains) / damping**2) - 2 * (x * direction) @ gains / damping
        )
        shift = (squares @ direction / (1 + q)).mean() - usual / damping
        return float(shift), float(q.std() / damping)

    def error_of_count(self, width: int) -> float:
        """The largest change that y's true law makes to Tr K(K + λ)⁻¹/n, to first order."""
        x, errors = self.neuron.population, [0.0]
        for kappa in np.quantile(x[x > 0], [0, 0.1, 0.5, 0.9]):
            if (used := (x / (x + kappa)).sum() / width) < 1:
                q = self._squares @ (1 / (x + kappa)) / (width * (1 - used))
                errors.append(abs((q / (1 + q)).mean() - used) * width / len(x))
        return float(max(errors))

    @cached_property
    def whitened_excess(self) -> float:
        """E‖y‖⁴ over a Gaussian vector's, less 1, once Φ's larger directions are made equal."""
        shares = self.neuron.population * self._whitening
        usual = shares.sum() ** 2 + 2 * shares @ shares
        return float(np.mean((self._squares @ self._whitening) ** 2) / usual - 1)

    @cached_property
    def whitened_slope_noise(self) -> float:
        """The first layer's noise over the CK's, in that same metric, from one probe a neuron."""
        neuron, s = self.neuron, self._s
        whiten = neuron.basis * s.new_tensor(self._whitening).sqrt()
        probes = gaussian(tuple(s.shape), _SEED, "probes") @ whiten.T
        images = s * ((s * probes) @ neuron.overlaps) - probes @ neuron.means["psi"]
        usual = (neuron.population @ self._whitening) ** 2
        return float((images @ whiten).square().sum(1).mean() / usual)

    def _along(self, kernel: str, matrix: Tensor) -> Tensor:
        """⟨each neuron's term, matrix⟩."""
        parts = [_forms(self._y, matrix)] if kernel != "psi" else []
        parts += [_forms(self._s, matrix * self.neuron.overlaps)] if kernel != "ck" else []
        return sum(parts[1:], start=parts[0])

    def _products(self, kernel: str, shift: int) -> Tensor:
        """⟨each neuron's term, that of the neuron `shift` places before it⟩."""
        y, g = self._y, self.neuron.overlaps
        of_ck = (y * y.roll(shift, 0)).sum(1).square()
        if kernel == "ck":
            return of_ck
        s = self._s
        of_psi = _forms(s * s.roll(shift, 0), g * g)
        if kernel == "psi":
            return of_psi
        return of_ck + of_psi + _forms(y * s.roll(shift, 0), g) + _forms(s * y.roll(shift, 0), g)

    @cached_property
    def _inputs(self) -> tuple[Tensor, Tensor]:
        x = self.neuron.x
        w, a = Neurons(x.shape[1], _SEED, self.neuron.weights).draw(0, self.count)
        return w.double() @ x.T, a.double()

    @cached_property
    def _y(self) -> Tensor:
        return calculus_of(self.neuron.activation).value(self._inputs[0])

    @cached_property
    def _s(self) -> Tensor:
        u, a = self._inputs
        return calculus_of(self.neuron.activation).slope(u) * a[:, None]

    @cached_property
    def _squares(self) -> np.ndarray:
        """y's squared coordinates in Φ's eigenbasis."""
        return (self._y @ self.neuron.basis).square().numpy()

    @cached_property
    def _gaussian_norms(self) -> np.ndarray:
        drift, noise = self.neuron.drift, gaussian(self._squares.shape, _SEED, "usual").numpy()
        spread = np.sqrt(np.maximum(self.neuron.population - drift**2, 0))
        return ((drift + spread * noise) ** 2).sum(axis=1)

    @cached_property
    def _whitening(self) -> np.ndarray:
        x = self.neuron.population
        return 1 / (x + np.median(x[x > 0]))


def _forms(rows: Tensor, matrix: Tensor) -> Tensor:
    return ((rows @ matrix) * rows).sum(1)
