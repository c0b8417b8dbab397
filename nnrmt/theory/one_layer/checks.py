"""Whether a neuron is near enough to a Gaussian vector, on these rows, for a formula to hold.

Each check raises `Refusal`. Its threshold lies where simulations over many activations and data
sets begin to miss by 20%: `python -m benchmarks accuracy` repeats them.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nnrmt.numerics.spectra import rough_norm
from nnrmt.theory.answers import require
from nnrmt.theory.one_layer.neuron import Neuron
from nnrmt.theory.one_layer.sample import NeuronSample

NOT_GAUSSIAN = "a neuron's outputs on these rows are too far from a Gaussian vector"
OWN_NOISE = "the first layer's part of the NTK has too much noise of its own"
_HEAVY = "a few rare neurons outweigh the rest on these rows"


@dataclass(frozen=True, eq=False)
class Checks:
    neuron: Neuron
    sample: NeuronSample
    _biases: dict[str, Tensor] = field(default_factory=dict, init=False)
    _errors: dict[tuple[str, float], float] = field(default_factory=dict, init=False)

    def varies(self) -> None:
        require(self.neuron.bulk[-1] > 0, "the neurons do not vary on these rows", "K is constant")

    def raw_bulk(self, width: int) -> None:
        self.varies()
        error = self.sample.error_of_count(width)
        require(error < 0.05, NOT_GAUSSIAN, f"the law is off by about {error:.2f}")

    def centred_bulk(self, kernel: str, width: int) -> None:
        self.varies()
        excess = self.sample.whitened_excess
        require(abs(excess) < 0.35, NOT_GAUSSIAN, f"their fourth moment is {excess:+.0%} off")
        if kernel == "ntk":
            own = self.sample.whitened_slope_noise * max(len(self.neuron.x) / width, 1)
            require(own < 0.35, OWN_NOISE, f"{own:.2g} times the CK's, in the bulk")
        self.unbiased_noise(kernel, width)

    def typical_noise(self, kernel: str, width: int) -> None:
        """A typical draw of ‖K − EK‖_F² is near to its mean."""
        exact, sampled = self.neuron.noise(kernel), self.sample.noise(kernel)
        is_resolved = exact > 1e-11 * float(self.neuron.means[kernel].square().sum())
        require(is_resolved, "the neurons hardly vary on these rows", "the noise is only rounding")
        # The exact noise is for Gaussian weights, and the sampled one for the true ones.
        seen, slack = sampled.mean / exact, 1.4 if self.neuron.weights.kurtosis == 3 else 1.25
        evidence = f"{self.sample.count} neurons show {seen:.0%} of the exact noise"
        require(1 / slack <= seen <= slack, _HEAVY, evidence)
        require(sampled.variance <= 0.6 * width, _HEAVY, "the noise varies as much as its mean")

    def light_tails(self, kernel: str, width: int, size: float) -> None:
        """No one neuron makes an eigenvalue of this size."""
        self.typical_noise(kernel, width)
        share = self.sample.excess_of_heaviest(width) / size
        require(share < 0.33, _HEAVY, f"the heaviest alone adds {share:.0%} to the eigenvalue")

    def unbiased_eigenvalue(self, kernel: str, size: float) -> None:
        if self.neuron.weights.kurtosis != 3:
            share = rough_norm(self._bias(kernel)) / size
            require(share < 0.3, self._other_weights, f"by {share:.0%} of the eigenvalue")

    def unbiased_noise(self, kernel: str, width: int) -> None:
        if self.neuron.weights.kurtosis != 3:
            bias, noise = float(self._bias(kernel).norm()), self.neuron.noise(kernel) / width
            require(bias**2 <= 0.15 * noise, self._other_weights, "by too much beside the noise")

    def unbiased_inverse(self, kernel: str, ridge: float) -> None:
        """The weights' law leaves the expected kernel as it is, even in its weak directions."""
        if self.neuron.weights.kurtosis != 3:
            if (kernel, ridge) not in self._errors:
                values, vectors = torch.linalg.eigh(self.neuron.means[kernel])
                whiten = vectors / (values.abs() + ridge + 1e-9 * values[-1]).sqrt()
                whitened = whiten.T @ self._bias(kernel) @ whiten
                self._errors[kernel, ridge] = float(whitened.norm()) / math.sqrt(len(values))
            error = self._errors[kernel, ridge]
            require(error < 0.15, self._other_weights, f"by about {error:.0%}")

    def _bias(self, kernel: str) -> Tensor:
        if kernel not in self._biases:
            self._biases[kernel] = self.neuron.bias(kernel)
        return self._biases[kernel]

    @property
    def _other_weights(self) -> str:
        return f"{self.neuron.weights.name} weights move the expected kernel from the Gaussian one"
