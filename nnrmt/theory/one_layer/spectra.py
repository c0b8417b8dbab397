"""The laws, extreme eigenvalues and norms of a two-layer network's kernels."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, poch

from nnrmt.theory.answers import require
from nnrmt.theory.laws import DeformedMarchenkoPastur, DeformedSemicircle, Law
from nnrmt.theory.laws.distances import distances_when_shifted
from nnrmt.theory.one_layer.checks import NOT_GAUSSIAN, OWN_NOISE, Checks
from nnrmt.theory.one_layer.neuron import Neuron
from nnrmt.theory.one_layer.sample import NeuronSample
from nnrmt.theory.one_layer.turning_points import centred_edge, centred_image, raw_edge
from nnrmt.theory.tracy_widom import Extreme, larger


class _End(NamedTuple):
    """An end of K − EK, as its distance from 0.

    Of its standard deviation, `apart` moves the other end away too, and `along` moves it closer.
    """

    size: Extreme
    apart: float
    along: float


class OneLayer:
    """A method raises `Refusal` if its formula does not hold on these rows at this width."""

    def __init__(self, neuron: Neuron) -> None:
        self.neuron, self._sample = neuron, NeuronSample(neuron)
        self.checks = Checks(neuron, self._sample)

    def law(self, width: int) -> Law:
        """The law of the CK (Louart, Liao and Couillet, 2018)."""
        self.checks.raw_bulk(width)
        return DeformedMarchenkoPastur(self.neuron.population, len(self.neuron.x) / width)

    def centred_law(self, width: int) -> Law:
        """The law of √(width/n)(K − EK), but for the two outliers of y's mean. It is unchecked."""
        bulk, population = self.neuron.bulk, self.neuron.population
        return DeformedSemicircle(bulk if bulk.any() else population, len(bulk) / width)

    def distance_to(self, law: Law, kernel: str, width: int) -> Extreme:
        """The Kolmogorov distance from the centred spectrum to another law."""
        self.checks.centred_bulk(kernel, width)
        neuron, n, shifts = self.neuron, len(self.neuron.x), np.zeros(1)
        if kernel == "ntk":  # the draw of ‖a‖² moves the whole spectrum
            shift = math.sqrt((neuron.weights.kurtosis - 1) / n) * np.median(neuron.slopes)
            shifts = shift * ndtri((np.arange(32) + 0.5) / 32)
        apart = distances_when_shifted(self.centred_law(width), law, shifts)
        grained = np.hypot(apart + 0.7 / n, 2.3 / n)  # n eigenvalues come no closer to any law
        return Extreme(float(grained.mean()), math.hypot(grained.std(), 0.7 / n))

    def smallest(self, width: int) -> Extreme:
        """λ_min of the CK."""
        least, change, unrest = self._smallest(width)
        evidence = f"in the CK's weakest directions, by {max(abs(change), unrest):.0%}"
        require(abs(change) < 0.15 and unrest < 0.5, NOT_GAUSSIAN, evidence)
        return least

    def ceiling_of_smallest(self, width: int) -> float:
        """Where `smallest` objects, its correction falls short. So a right value is below this."""
        mean, std = self._smallest(width)[0]
        return mean + std / 2

    def largest(self, kernel: str, width: int) -> Extreme:
        """λ_max of the CK: where Φ's top eigenvalue s lands, z(s), or the edge if z falls there.

        This is the transition of Baik, Ben Arous and Péché (2005).
        """
        require(kernel == "ck", "only the CK has a formula for it", "`limit` is the mean kernel's")
        self.checks.varies()
        population, drift = self.neuron.population, self.neuron.drift[-1]
        rest, top = population[:-1], population[-1]
        pulls = rest / np.maximum(top - rest, 1e-100 * top)
        if (slope := 1 - pulls @ pulls / width) > 0.5:
            variance = 2 * max(top**2 - drift**4, 0) * slope / width
            found = Extreme(float(top * (1 + pulls.sum() / width)), math.sqrt(variance))
        else:
            found = raw_edge(population, width, side=1).extreme
        self.checks.light_tails("ck", width, found.mean)
        self.checks.unbiased_eigenvalue("ck", found.mean / 2)
        return found

    def frobenius_error(self, kernel: str, width: int, bias: float = 0.0) -> Extreme:
        """The Frobenius distance from K to a matrix that is `bias` away from EK.

        Its mean square is exact, and the square is taken as gamma-distributed.
        """
        noise, sampled = self.neuron.noise(kernel) / width, self._sample.noise(kernel)
        if noise >= 0.1 * bias**2:
            self.checks.typical_noise(kernel, width)
        self.checks.unbiased_noise(kernel, width)
        square = noise + bias**2
        variance = (sampled.variance / width + 2 * sampled.overlap) * (noise / square) ** 2
        shape = 1 / max(variance, 1e-12)
        mean = math.sqrt(square / shape) * float(poch(shape, 0.5))
        return Extreme(mean, math.nan if bias else math.sqrt(max(square - mean**2, 0)))

    def square_norm(self, kernel: str, width: int) -> float:
        """E‖K‖_F², exactly, if a typical draw is near to it."""
        signal = float(self.neuron.means[kernel].square().sum())
        if (noise := self.neuron.noise(kernel) / width) >= 0.1 * signal:
            self.checks.typical_noise(kernel, width)
        self.checks.unbiased_eigenvalue(kernel, math.sqrt(signal) / 3)
        return signal + noise

    def end(self, kernel: str, width: int, side: int) -> Extreme:
        """The least eigenvalue of K − EK if `side` is −1, and the greatest if it is +1."""
        mean, std = self._end(kernel, width, side).size
        evidence = f"an extreme eigenvalue varies by {std / max(mean, 1e-300):.0%} of itself"
        require(std < 0.6 * mean, "too few directions dominate the kernel", evidence)
        return Extreme(side * mean, std)

    def spectral_error(self, kernel: str, width: int) -> Extreme:
        """‖K − EK‖, the larger of the two ends."""
        require(kernel != "psi", "only the CK and the whole NTK have a centred law", "use those")
        left, right = (self._end(kernel, width, side) for side in (-1, 1))
        return larger(left.size, right.size, left.apart * right.apart - left.along * right.along)

    def _smallest(self, width: int) -> tuple[Extreme, float, float]:
        """λ_min, its relative correction for y's true law, and how unequal the neurons are."""
        population = self.neuron.population
        if (spare := width + 1 - len(population)) < 1 or not population[0]:
            return Extreme(0.0, 0.0), 0.0, 0.0
        # One more neuron in the edge, and a wider spread, match Wishart matrices down to width n.
        (mean, std), point, bare, _ = raw_edge(population, width + 1, side=-1)
        resolvent = point / bare / (population - point)
        shift, unrest = self._sample.shift_of_left_edge(width, resolvent)
        # Where the neurons' weights 1/(1 + q) hardly vary, the shift shows as spread alone.
        change = shift / mean * min(3.5 * unrest, 1)
        return Extreme(mean * math.exp(min(change, 1)), std * (1 + 1.2 / spare)), change, unrest

    def _end(self, kernel: str, width: int, side: int) -> _End:
        neuron, stretch = self.neuron, self._stretch(kernel)
        x, bulk, drift = neuron.population, neuron.bulk, neuron.drift
        (mean, std), point, bare, directions = centred_edge(bulk, width, side)
        if x[-1] > point:  # y's mean, times that of the draws' noise, is an outlier on each side
            bare, stretch = centred_image(bulk, width, side, x[-1]), self._stretch("ck")
            std = math.sqrt(drift @ drift * (bulk @ bulk) / (2 * bulk.sum() * width))
            mean, apart, along = math.sqrt(max(bare**2 - std**2, 0)), std, 0.0
            shift, weights = (
                max(x[-1] ** 2 - drift[-1] ** 4, 0) / 2,
                np.r_[x[:-1], x[:-1].sum() or 1],
            )
        else:  # with one direction only, the two ends are one eigenvalue
            mean, apart, along = side * mean, 0.0, std * directions ** (-1 / 3)
            shift, weights = 0.0, x / (point - x) ** 2
        if kernel == "ntk":  # the draw of ‖a‖² scales all of Ψ
            shift += (neuron.weights.kurtosis - 1) * (neuron.slopes @ weights / weights.sum()) ** 2
        self.checks.light_tails(kernel, width, abs(bare))
        self.checks.unbiased_eigenvalue(kernel, abs(bare))
        std, along = (math.sqrt((stretch * each) ** 2 + shift / width) for each in (std, along))
        return _End(Extreme(stretch * mean, std), stretch * apart, along)

    def _stretch(self, kernel: str) -> float:
        """The factor that gives the Gaussian law the exact noise, which must not be far from it."""
        neuron, noise, cause = self.neuron, self.neuron.noise(kernel), NOT_GAUSSIAN
        self.checks.varies()
        if kernel == "ntk":  # the draw of ‖a‖² moves the spectrum, and does not widen it
            self._stretch("ck")
            noise -= (neuron.weights.kurtosis - 1) * float(neuron.means["psi"].square().sum())
            cause = OWN_NOISE
        ratio = noise / neuron.gaussian_noise
        require(0.3 < ratio < 2.5, cause, f"the exact noise is {ratio:.2g} times the law's")
        return math.sqrt(ratio)
