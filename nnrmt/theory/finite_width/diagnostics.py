"""Whether a finite-width formula holds on these rows: the statistics, and the refusals.

The formulas average over neurons, and take each as nearly a Gaussian vector. The statistics here
measure how far that is from the truth, without drawing a network. Their cut-offs are in
`theory/thresholds.py`. Those that take a resolvent R weigh the kernel's directions as R does, since
λ_min and a fit with a small ridge are decided by directions far below the kernel's entries.
"""

import math

import numpy as np
from torch import Tensor

from nnrmt.numerics.spectra import rough_norm
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.moments import FiniteKernel
from nnrmt.theory.finite_width.neurons import NeuronOutputs, NeuronTerm

FAR_FROM_GAUSSIAN = "a neuron's outputs on these rows are too far from a Gaussian vector"
TANGENT_NOISE = "the first layer's part of the NTK has too much noise of its own"
HEAVY_TAILS = "a few rare neurons outweigh the rest on these rows"
SCATTERED = (
    "the kernel varies too much between draws, in the directions that decide it; "
    "a wider network varies less"
)

# ── Any depth ──


def scatter(kernel: FiniteKernel, resolvent: Tensor | None = None) -> float:
    """The relative variance of eᵀKe between draws, for single rows e or the directions R weighs.

    Of those two averages it is the larger. Column i of R is what is left of row i once the other
    rows have explained what they can.
    """
    found = [kernel.limit.variances_of_rows]
    found += [] if resolvent is None else [kernel.limit.variances_along(resolvent)]
    return max(sum(np.divide(variances, kernel.widths).tolist()) for variances in found)


def require_scatter(found: float, most: float) -> None:
    """Refuses if a few neurons decide the kernel, since the equations average over them."""
    require(found <= most, SCATTERED, f"by {math.sqrt(found):.0%}")


# ── One hidden layer ──


def require_one_layer(kernel: FiniteKernel) -> None:
    """Refuses unless the kernel is a mean over independent neurons."""
    cause = "the formula is for a kernel with one hidden layer below it"
    require(kernel.limit.depth == 1, cause)


def require_variation(outputs: NeuronOutputs) -> None:
    """Refuses if all neurons have the same outputs, so that the kernel is not random."""
    varies = outputs.covariance_spectrum[-1] > 0 and outputs.gaussian_noise > 0
    require(varies, "the neurons do not vary on these rows")


def count_error(outputs: NeuronOutputs, width: int) -> float:
    """The largest change that y's true law makes to Tr K(K + λ)⁻¹/n, to first order."""
    x, errors = outputs.population, [0.0]
    for kappa in np.quantile(x[x > 0], [0, 0.1, 0.5, 0.9]):
        if (used := (x / (x + kappa)).sum() / width) < 1:
            loads = outputs.squares @ (1 / (x + kappa)) / (width * (1 - used))
            errors.append(abs((loads / (1 + loads)).mean() - used) * width / len(x))
    return float(max(errors))


def fourth_moment_excess(outputs: NeuronOutputs) -> float:
    """E‖y‖⁴ over a Gaussian vector's, less 1, once y is whitened."""
    shares = outputs.population * outputs.whitening
    gaussian = shares.sum() ** 2 + 2 * shares @ shares
    return float(np.mean((outputs.squares @ outputs.whitening) ** 2) / gaussian - 1)


def require_known_mean(kernel: FiniteKernel, end: float = math.inf) -> None:
    """Refuses if the error in EK is not small beside K − EK, or beside an `end` of its spectrum.

    For weights that are not Gaussian, EK is a cubature or else the Gaussian kernel.
    """
    limit, (width,) = kernel.limit, kernel.widths
    if limit.layers[0].is_gaussian:
        return
    cause = (
        "the first layer's weights are not Gaussian, and at this width the kernel is nearer to its "
        "mean than that mean is known; Gaussian weights, as from nn.init.normal_, have an exact one"
    )
    if size := limit.moments.cubature_size:
        require(width <= thresholds.CUBATURE_WIDTH * size, cause)
    else:
        shift, noise = limit.scale * limit.term.outputs.shift, limit.term.noise / width
        require(float(shift.square().sum()) <= thresholds.SHIFT_NOISE * noise, cause)
        require(rough_norm(shift) <= thresholds.SHIFT_CENTRED_EDGE * end, cause)


def require_typical_noise(term: NeuronTerm, width: int) -> None:
    """Refuses unless a typical draw of ‖K − EK‖_F² is near to its mean."""
    is_resolved = term.noise > thresholds.RESOLVED_NOISE * term.signal
    require(is_resolved, "the neurons hardly vary on these rows", "the noise is only rounding")
    sample, sampled = term.outputs.sample, term.sampled_noise
    seen, most = sampled.mean / term.noise, thresholds.SAMPLED_NOISE_FACTOR
    evidence = f"{len(sample.outputs)} neurons show {seen:.0%} of the noise that is predicted"
    require(1 / most <= seen <= most, HEAVY_TAILS, evidence)
    # The sample, too, must be large enough to show the mean.
    is_steady = sampled.variance <= thresholds.NOISE_VARIANCE * min(width, len(sample.outputs) / 16)
    require(is_steady, HEAVY_TAILS, "the noise varies as much as its mean")


def require_light_tails(term: NeuronTerm, width: int, eigenvalue: float) -> None:
    """Refuses if rare neurons, or the one of largest ‖y‖, make much of an eigenvalue's size."""
    if term.noise / width >= thresholds.NEGLIGIBLE_NOISE * eigenvalue**2:
        require_typical_noise(term, width)
    outputs = term.outputs
    count = len(outputs.squares)
    size = min(width, count)
    heaviest, gaussian = (
        norms[: count // size * size].reshape(-1, size).max(axis=1).mean()
        for norms in (outputs.squares.sum(axis=1), outputs.gaussian_norms)
    )
    share = term.scale * float(heaviest - gaussian) / width / eigenvalue
    evidence = f"the heaviest alone adds {share:.0%} to the eigenvalue"
    require(share < thresholds.HEAVIEST_NEURON, HEAVY_TAILS, evidence)
