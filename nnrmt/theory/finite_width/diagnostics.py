"""Whether a finite-width formula holds on these rows: the statistics, and the refusals.

The formulas average over neurons, and take each as nearly a Gaussian vector. The statistics here
measure how far that is from the truth, without drawing a network. Their cut-offs are in
`theory/thresholds.py`. Those that take a resolvent R weigh the kernel's directions as R does, since
λ_min and a fit with a small ridge are decided by directions far below the kernel's entries.
"""

import math

import numpy as np
import torch
from torch import Tensor

from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width.bordered import square
from nnrmt.theory.finite_width.moments import FiniteKernel, KernelLimit
from nnrmt.theory.finite_width.neurons import NeuronOutputs, NeuronTerm

_DIRECTIONS = 48  # along which the scatter is averaged

FAR_FROM_GAUSSIAN = "a neuron's outputs on these rows are too far from a Gaussian vector"
TANGENT_NOISE = "the first layer's part of the NTK has too much noise of its own"
HEAVY_TAILS = "a few rare neurons outweigh the rest on these rows"
_NON_GAUSSIAN_WEIGHTS = (
    "the first layer's weights or biases are not Gaussian, which moves the expected kernel at any "
    "width; Gaussian ones, as from nn.init.normal_, avoid it"
)

# ── Any depth ──


def scatter(kernel: FiniteKernel, resolvent: Tensor | None = None) -> float:
    """The relative variance of eᵀKe between draws, for single rows e or the directions R weighs.

    Of those two averages it is the larger. Column i of R is what is left of row i once the other
    rows have explained what they can, and the columns are sampled by their squared norms.
    """
    limit = kernel.limit
    identity = torch.eye(limit.n, dtype=torch.float64, device="cpu")
    found = []
    for matrix in [identity] if resolvent is None else [identity, resolvent]:
        mass = matrix.square().sum(0).cumsum(0)
        marks = (torch.arange(_DIRECTIONS, device="cpu").to(mass) + 0.5) * (mass[-1] / _DIRECTIONS)
        variances = _variances_by_layer(limit, matrix[:, torch.searchsorted(mass, marks)])
        found.append(sum(v / width for v, width in zip(variances, kernel.widths, strict=True)))
    return max(found)


def _variances_by_layer(limit: KernelLimit, e: Tensor) -> list[float]:
    """The relative variance that one neuron of each layer gives eᵀKe, averaged over the columns e.

    A layer's outputs scale the parts of the kernel above it, and its slopes those up to its own.
    """
    moments, n = limit.moments, limit.n

    def size(part: Tensor) -> Tensor:
        return (part[:n, :n] @ e * e).sum(0).clamp_min(1e-200)

    whole = size(limit.matrix)
    share, variances = torch.zeros_like(whole), []
    for index, sample in enumerate(moments.samples[: limit.depth]):
        outputs = (sample.outputs @ e).square() / size(moments.kernels[index + 1])
        if limit.is_tangent:
            inputs = limit.inputs(index)
            share += size(inputs * moments.backward[index][:n, :n]) / whole
            gain = share / size(inputs * moments.slopes[index][:n, :n])
            one, other = gain * (sample.probes @ e).square()
            above = (1 - share) * outputs
            second = above * (above + one + other)
            second += (1 + limit.outgoing_variances[index]) * one * other
        else:
            second = outputs.square()
        variances.append(max(float(second.mean()) - 1, 0))
    return variances


def require_scatter(found: float, most: float) -> None:
    """Refuses if a few neurons decide the kernel, since the equations average over them."""
    cause = (
        "the kernel varies too much between draws, in the directions that decide it; "
        "a wider network varies less"
    )
    require(found <= most, cause, f"by {math.sqrt(found):.0%}")


def load_dispersion(kernel: FiniteKernel, resolvent: Tensor) -> float:
    """Var q/(Eq·(1 + Eq)) for the loads q = yᵀRy/width of the last layer's neurons."""
    limit = kernel.limit
    y = limit.moments.samples[limit.depth - 1].outputs
    loads = limit.scale * (y @ resolvent * y).sum(1) / kernel.widths[-1]
    return float(loads.var() / loads.mean() / (1 + loads.mean()))


def missed_loss(kernel: FiniteKernel, resolvent: Tensor) -> float:
    """The share of Tr KR that the NTK's last hidden layer loses beyond what the equations say.

    They give every neuron the mean τ, whereas only a few neurons' slopes differ between close rows.
    """
    limit = kernel.limit
    one, other = limit.moments.samples[-1].probes
    tau, gain = _last_tau(limit, resolvent)
    excess = (gain * (one @ resolvent * other).sum(1)).square().mean() - (tau * tau.T).sum()
    loss = (1 + limit.outgoing_variances[-1]) * excess / kernel.widths[-1]
    return float(loss / ((limit.training * resolvent).sum() + 1e-300))


def require_missed_loss(found: float, most: float) -> None:
    """Refuses if the `missed_loss` is too large."""
    cause = (
        "some rows are so close that only a few neurons' slopes tell them apart; "
        "a wider network has more such neurons"
    )
    require(found <= most, cause, f"the equations miss a loss of {found:.0%}")


def saturation(kernel: FiniteKernel, resolvent: Tensor) -> float:
    """A typical eigenvalue of the last hidden layer's τ, which is above 1 around the NTK's peak."""
    tau, _ = _last_tau(kernel.limit, resolvent)
    return float((tau * tau.T).sum() / (tau.trace() + 1e-300)) / kernel.widths[-1]


def _last_tau(limit: KernelLimit, resolvent: Tensor) -> tuple[Tensor, float]:
    """A matrix similar to the last hidden layer's width·τ, and that layer's B over E σ′σ′ᵀ."""
    gain, slopes = limit.moments.read_out_gain, square(limit.moments.slopes[-1], limit.n)
    return gain * limit.inputs(limit.depth - 1) @ (slopes * resolvent), gain


def first_layer_loss(kernel: FiniteKernel, resolvent: Tensor, weights: Tensor) -> float:
    """The share of Tr(K·weights) that the noise in the NTK's first layer takes, to first order.

    The closed forms leave this out, as they take that layer's part for a fixed matrix.
    """
    limit, moments = kernel.limit, kernel.limit.moments
    root, backward = moments.first_root[: limit.n], square(moments.backward[0], limit.n)
    tau, along = (root.T @ (backward * each) @ root for each in (resolvent, weights))
    loss = (1 + limit.outgoing_variances[0]) * (tau * along).sum() / kernel.widths[0]
    return float(loss / (limit.training * weights).sum())


def require_bottleneck(found: float, most: float) -> None:
    """Refuses if `Equations.bottleneck` is too large."""
    cause = (
        "a narrow inner layer limits the NTK, in a way that the equations only estimate; "
        "widen the inner layers"
    )
    require(found <= most, cause, f"{found:.0%} of the kernel rests on that estimate")


# ── Weights that are not Gaussian ──


def relative_shift(limit: KernelLimit, resolvent: Tensor) -> float:
    """The relative change that the first weights' true law makes to the limit, as R weighs it.

    On few inputs, uniform weights leave the entries right and yet halve the smallest eigenvalues.
    """
    if limit.shift is None:
        return 0.0
    moved, whole = limit.shift @ resolvent, limit.training @ resolvent
    return math.sqrt(abs((moved * moved.T).sum()) / ((whole * whole.T).sum() + 1e-300))


def require_shift(found: float, most: float) -> None:
    """Refuses if the first weights' true law moves a quantity by too large a share of itself."""
    require(found <= most, _NON_GAUSSIAN_WEIGHTS, f"by about {found:.0%}")


def require_unshifted_noise(kernel: FiniteKernel) -> None:
    """Refuses if the first weights' true law moves the expected kernel by much beside K − EK."""
    if (shift := kernel.limit.shift) is not None:
        noise = kernel.limit.term.noise / kernel.widths[0]
        is_small = float(shift.square().sum()) <= thresholds.SHIFT_NOISE * noise
        require(is_small, _NON_GAUSSIAN_WEIGHTS, "by too much beside the noise")


# ── One hidden layer ──


def require_one_layer(kernel: FiniteKernel) -> None:
    """Refuses unless the kernel is a mean over independent neurons."""
    cause = "the formula is for a kernel with one hidden layer below it"
    require(kernel.limit.depth == 1, cause)


def require_variation(outputs: NeuronOutputs) -> None:
    """Refuses if all neurons have the same outputs, so that the kernel is not random."""
    varies = outputs.covariance_spectrum[-1] > 0 and outputs.gaussian_noise > 0
    require(varies, "the neurons do not vary on these rows")


def switch_spread(kernel: FiniteKernel, gaps: Tensor) -> float:
    """The relative standard deviation of 1 + a neuron's load that its strongest direction explains.

    The resolvent has Φ's eigenvectors, and the eigenvalues 1/`gaps`.
    """
    outputs = kernel.limit.term.outputs
    loads = outputs.squares @ (kernel.limit.scale / gaps).numpy() / kernel.widths[0]
    by_kind = loads[outputs.order_by_switch].reshape(16, -1).mean(axis=1)
    return float(by_kind.std() / (1 + loads.mean()))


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


def require_typical_noise(term: NeuronTerm, width: int) -> None:
    """Refuses unless a typical draw of ‖K − EK‖_F² is near to its mean."""
    is_resolved = term.noise > thresholds.RESOLVED_NOISE * term.signal
    require(is_resolved, "the neurons hardly vary on these rows", "the noise is only rounding")
    sample, sampled = term.outputs.sample, term.sampled_noise
    seen, most = sampled.mean / term.noise, thresholds.SAMPLED_NOISE_FACTOR
    evidence = f"{len(sample.outputs)} neurons show {seen:.0%} of the noise that is predicted"
    require(1 / most <= seen <= most, HEAVY_TAILS, evidence)
    # The exact noise is for Gaussian weights, and the sampled one for their true kurtosis.
    factors = most, thresholds.SAMPLED_NOISE_FACTOR_NON_GAUSSIAN
    most = float(np.interp(abs(sample.dense.kurtosis - 3), [0, 1], factors))
    require(1 / most <= seen <= most, _NON_GAUSSIAN_WEIGHTS, evidence)
    is_steady = sampled.variance <= thresholds.NOISE_VARIANCE * width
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
