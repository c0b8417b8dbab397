"""How a kernel with one hidden layer scatters around its mean: the law, ends and norms of K − EK.

These are the finite-width forms of Wang and Zhu's Theorems 2.1 to 2.3 and 2.7, with the constants
that the theorems leave open. The centred NTK has the law of its read-out's part, as long as the
first layer's part has little noise of its own.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, poch

from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width import diagnostics
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.finite_width.moments import FiniteKernel
from nnrmt.theory.finite_width.neurons import NeuronTerm
from nnrmt.theory.laws import DeformedSemicircle, Law
from nnrmt.theory.laws.law import distances_when_shifted
from nnrmt.theory.tracy_widom import Extreme, larger, outer_edge


def centred_law(ladder: Ladder, name: str, width: int, checked: bool = True) -> Law:
    """The law of √(width/n)(K − EK), apart from the two outliers that a neuron's mean makes.

    This is the deformed semicircle at the ratio n/width, on the covariance of a neuron's outputs.
    Unless `checked`, it is returned even where it does not hold, so that its error can be measured.
    """
    kernel = _with_read_out(ladder, name, width)
    term, (neurons,), n = kernel.limit.term, kernel.widths, kernel.limit.n
    outputs = term.outputs
    if checked:
        diagnostics.require_variation(outputs)
        excess = diagnostics.fourth_moment_excess(outputs)
        is_gaussian = abs(excess) < thresholds.FOURTH_MOMENT_EXCESS
        evidence = f"their fourth moment is {excess:+.0%} off"
        require(is_gaussian, diagnostics.FAR_FROM_GAUSSIAN, evidence)
        own = term.tangent_noise * max(n / neurons, 1)
        evidence = f"{own:.2g} times the CK's, in the bulk"
        require(own < thresholds.TANGENT_NOISE, diagnostics.TANGENT_NOISE, evidence)
        diagnostics.require_known_mean(kernel)
    bulk = outputs.covariance_spectrum if outputs.covariance_spectrum.any() else outputs.population
    return DeformedSemicircle(term.scale * bulk, n / neurons)


def distance_to(ladder: Ladder, name: str, width: int, law: Law) -> Extreme:
    """The Kolmogorov distance from the spectrum of √(width/n)(K − EK) to another law."""
    own, limit, shifts = centred_law(ladder, name, width), ladder.kernel(name, width).limit, [0.0]
    if limit.is_tangent:  # the draw of the read-out's norm moves the whole spectrum
        std = math.sqrt(limit.term.outgoing_variance / limit.n) * np.median(limit.term.psi_diagonal)
        shifts = std * ndtri((np.arange(32) + 0.5) / 32)
    apart, n = distances_when_shifted(own, law, np.asarray(shifts)), limit.n
    grained = np.hypot(apart + 0.7 / n, 2.3 / n)  # n eigenvalues come no closer to any law
    return Extreme(float(grained.mean()), math.hypot(grained.std(), 0.7 / n))


def edge(ladder: Ladder, name: str, width: int, side: int) -> Extreme:
    """The least eigenvalue of K − EK if `side` is −1, and the greatest if it is +1."""
    mean, std = _end(_with_read_out(ladder, name, width), side).size
    evidence = f"an extreme eigenvalue varies by {std / max(mean, 1e-300):.0%} of itself"
    require(std < thresholds.EDGE_SPREAD * mean, "too few directions dominate the kernel", evidence)
    return Extreme(side * mean, std)


def spectral_error(ladder: Ladder, name: str, width: int) -> Extreme:
    """The spectral norm ‖K − EK‖, which is the larger of the two ends."""
    kernel = _with_read_out(ladder, name, width)
    left, right = _end(kernel, -1), _end(kernel, 1)
    return larger(left.size, right.size, left.apart * right.apart - left.along * right.along)


def frobenius_error(ladder: Ladder, name: str, width: int, bias: float = 0.0) -> Extreme:
    """The Frobenius distance from K to a matrix that is `bias` away from EK.

    Its mean square is exact, and the square is taken as gamma-distributed. With a bias, the
    standard deviation depends on that matrix's direction too, and is given as NaN.
    """
    kernel = ladder.kernel(name, width)
    diagnostics.require_one_layer(kernel)
    term, (neurons,) = kernel.limit.term, kernel.widths
    noise, sampled = term.noise / neurons, term.sampled_noise
    if noise >= thresholds.NEGLIGIBLE_NOISE * bias**2:
        diagnostics.require_typical_noise(term, neurons)
    diagnostics.require_known_mean(kernel)
    square = noise + bias**2
    variance = (sampled.variance / neurons + 2 * sampled.overlap) * (noise / square) ** 2
    shape = 1 / max(variance, 1e-12)
    mean = math.sqrt(square / shape) * float(poch(shape, 0.5))
    return Extreme(mean, math.nan if bias else math.sqrt(max(square - mean**2, 0)))


def centred_factor(g: float, side: int) -> float:
    """The e(g) by which the centred law maps a point s above its population to z = s·e(g)."""
    root = g + math.sqrt(g * g + 4 * g)
    return root / 2 if side > 0 else -2 * g / root


def _with_read_out(ladder: Ladder, name: str, width: int) -> FiniteKernel:
    kernel = ladder.kernel(name, width)
    diagnostics.require_one_layer(kernel)
    cause = "only the CK and an NTK that includes the read-out's weights have a centred law"
    require(kernel.limit.scale > 0, cause)
    return kernel


class _End(NamedTuple):
    """An end of the spectrum of K − EK.

    Attributes:
        size: Its distance from 0.
        apart: The part of its standard deviation that moves the other end away from 0 too.
        along: The part that moves the other end towards 0.
    """

    size: Extreme
    apart: float
    along: float


def _end(kernel: FiniteKernel, side: int) -> _End:
    """The edge of the centred law, or the outlier beyond it if the neurons' mean μ makes one."""
    term, (width,) = kernel.limit.term, kernel.widths
    outputs, (of_outputs, stretch) = term.outputs, _stretches(term)
    x, bulk = term.scale * outputs.population, term.scale * outputs.covariance_spectrum
    mu = math.sqrt(term.scale) * outputs.mean
    (mean, std), point, bare, count = outer_edge(
        bulk, width, partial(centred_factor, side=side), side
    )
    if x[-1] > point:  # μ times the mean of the neurons' noise is an outlier on each side
        bare = x[-1] * centred_factor(float((bulk / (x[-1] - bulk)).sum()) / width, side)
        std, stretch = math.sqrt(mu @ mu * (bulk @ bulk) / (2 * bulk.sum() * width)), of_outputs
        mean, apart, along = math.sqrt(max(bare**2 - std**2, 0)), std, 0.0
        shared, weights = max(x[-1] ** 2 - mu[-1] ** 4, 0) / 2, np.r_[x[:-1], x[:-1].sum() or 1]
    else:  # with one direction only, the two ends are one eigenvalue
        mean, apart, along = side * mean, 0.0, std * count ** (-1 / 3)
        shared, weights = 0.0, x / (point - x) ** 2
    # The draw of the read-out's norm scales all of Ψ, and so moves both ends alike.
    shared += term.outgoing_variance * (term.psi_diagonal @ weights / weights.sum()) ** 2
    diagnostics.require_typical_noise(term, width)
    diagnostics.require_light_tails(term, width, abs(bare))
    if count < thresholds.FEW_DIRECTIONS:
        factor, spread = thresholds.TOP_SPREAD_FACTOR, term.top_spread
        evidence = f"the strongest direction varies {spread:.2g} times as much as the law's"
        require(1 / factor < spread < factor, diagnostics.FAR_FROM_GAUSSIAN, evidence)
    diagnostics.require_known_mean(kernel, abs(bare))
    std, along = (math.sqrt((stretch * each) ** 2 + shared / width) for each in (std, along))
    return _End(Extreme(stretch * mean, std), stretch * apart, along)


def _stretches(term: NeuronTerm) -> tuple[float, float]:
    """The factors that give the Gaussian law the exact noise of yyᵀ, and of the whole term."""
    outputs, (low, high) = term.outputs, thresholds.NOISE_RATIO
    diagnostics.require_variation(outputs)

    def stretch(noise: float, cause: str) -> float:
        ratio = noise / outputs.gaussian_noise
        require(low < ratio < high, cause, f"the exact noise is {ratio:.2g} times the law's")
        return math.sqrt(ratio)

    of_outputs = stretch(NeuronTerm(outputs, 1.0).noise, diagnostics.FAR_FROM_GAUSSIAN)
    if term.psi is None:
        return of_outputs, of_outputs
    # The draw of the read-out's norm moves the spectrum, and does not widen it.
    whole = term.noise - term.outgoing_variance * float(term.psi.square().sum())
    return of_outputs, stretch(whole / term.scale**2, diagnostics.TANGENT_NOISE)
