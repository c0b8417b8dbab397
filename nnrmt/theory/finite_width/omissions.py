"""What the equations leave out: its size, the correction for it, and the refusal if it is large.

The equations are exact only for wide layers of neurons that are alike within each kind. Three
statistics measure the rest without drawing a network. To first order each moves a quantity's
logarithm in proportion, so a prediction is corrected by a linear form in them, and is withheld
where one of them is too large for that. `python -m benchmarks.cutoffs` derives the numbers.
"""

import math
from typing import NamedTuple

from torch import Tensor

from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width import diagnostics
from nnrmt.theory.finite_width.bordered import forms, square
from nnrmt.theory.finite_width.equations import Equations, LoadedLayer
from nnrmt.theory.finite_width.kinds import InnerKinds
from nnrmt.theory.finite_width.moments import FiniteKernel

_NEURONS = 512  # of each layer's sample, that the missed loss is averaged over
_CAUSES = (
    diagnostics.SCATTERED,
    "a few neurons carry the kernel's weakest directions, as where only they tell close rows "
    "apart; a wider network has more of them",
    "a narrow inner layer limits the NTK, in a way that the equations only estimate; "
    "widen the inner layers",
)


class Omissions(NamedTuple):
    """The three statistics at one resolvent R. The two losses are shares of Tr K̃R².

    Attributes:
        scatter: The relative variance of eᵀKe between draws, as `diagnostics.scatter` gives it.
        missed_loss: What the kernel loses, to first order, beyond what the equations say.
        bottleneck: The loss of a deep NTK that rests on a form fitted to simulations.
    """

    scatter: float
    missed_loss: float
    bottleneck: float

    @classmethod
    def of_equations(
        cls, kernel: FiniteKernel, equations: Equations, state: Tensor, resolvent: Tensor
    ) -> "Omissions":
        """What a solution of the general equations leaves out."""
        weights, moments = resolvent @ resolvent, kernel.limit.moments
        missed = _by_slopes(kernel, resolvent, weights)
        loaded = (equations.loaded(state, each) for each in (resolvent, weights))
        for index, (by_r, by_w) in enumerate(zip(*loaded, strict=True)):
            outputs, shares = moments.samples[index].outputs[:_NEURONS], by_r.kinds.shares
            loads, sizes = (forms(each.weights, outputs) for each in (by_r, by_w))
            load = float(shares @ by_r.traces) / kernel.widths[index]
            kept = float(shares @ by_w.traces) * mean_damping(loads, sizes, load)
            missed += float(shares * by_w.dampings @ by_w.traces) - kept
            if index:
                missed += _passed_up(kernel, index, by_r, by_w)
        whole = float((equations.equivalent(state) * weights).sum()) + 1e-300
        _require_steady_norms(kernel, resolvent, weights, whole)
        bottleneck = equations.doubtful_loss(state, weights) / whole
        return cls(diagnostics.scatter(kernel, resolvent), missed / whole, bottleneck)

    @classmethod
    def of_closed_form(cls, kernel: FiniteKernel, resolvent: Tensor, s: float) -> "Omissions":
        """What one hidden layer loses by one damping s, and by a fixed first part of the NTK."""
        limit, n, weights = kernel.limit, kernel.limit.n, resolvent @ resolvent
        images = limit.moments.samples[0].outputs @ resolvent
        loads = (images * limit.moments.samples[0].outputs).sum(1)
        top = float((square(limit.top, n) * weights).sum())
        missed = top * (s - mean_damping(loads, images.square().sum(1), 1 / s - 1))
        missed += _by_slopes(kernel, resolvent, weights, is_fixed=True)
        whole = float((limit.training * weights).sum()) - (1 - s) * top + 1e-300
        _require_steady_norms(kernel, resolvent, weights, whole)
        return cls(diagnostics.scatter(kernel, resolvent), missed / whole, 0.0)

    def times(self, scatter: float, missed_loss: float, bottleneck: float) -> "Omissions":
        """Each statistic times a quantity's sensitivity to it."""
        return Omissions(
            *(a * b for a, b in zip(self, (scatter, missed_loss, bottleneck), strict=True))
        )


def correction(quantity: str, family: str, effects: Omissions) -> float:
    """The factor that corrects a quantity of a "ck", an "ntk" or a "deep ntk", or a refusal."""
    slopes, cutoffs = thresholds.OMISSIONS[quantity, family]
    for effect, cutoff, cause in zip(effects, cutoffs, _CAUSES, strict=False):
        require(abs(effect) <= cutoff, cause, f"an effect of {effect:.2g}, above {cutoff:g}")
    return math.exp(sum(slope * effect for slope, effect in zip(slopes, effects, strict=False)))


def mean_damping(loads: Tensor, sizes: Tensor, mean_load: float) -> float:
    """The mean of 1/(1 + load) over sampled neurons of these sizes, whose loads have this mean."""
    loads, sizes = loads.clamp_min(0) + 1e-100, sizes.clamp_min(0) + 1e-100
    return float(sizes @ (1 + loads * (mean_load / loads.mean())).reciprocal() / sizes.sum())


def _require_steady_norms(
    kernel: FiniteKernel, resolvent: Tensor, weights: Tensor, whole: float
) -> None:
    """Refuses if the part of the norms' parameters, which the equations take as fixed, is not.

    It is a sample covariance of the neurons too, and loses what one damping would take from it.
    """
    if kernel.limit.is_tangent and isinstance(part := kernel.limit.moments.of_norms, Tensor):
        part = square(part, kernel.limit.n)
        load = float((part * resolvent).sum()) / min(kernel.widths)
        loss = float((part * weights).sum()) / whole * load / (1 + load)
        cause = "the norms' gains and biases make a noisy part of the NTK; a wider network has less"
        require(loss < thresholds.NORMS_LOSS, cause, f"it loses {loss:.1%}")


def _passed_up(kernel: FiniteKernel, index: int, by_r: LoadedLayer, by_w: LoadedLayer) -> float:
    """The loss of the layer below that passes through E σ′σ′ᵀ, less what the kinds' slopes pass.

    The two differ on clusters of rows, each of which switches a neuron on and off by itself.
    """
    kinds, limit = by_r.kinds, kernel.limit
    assert isinstance(kinds, InnerKinds)
    slopes = limit.layers[index].gain * square(limit.moments.slopes[index], limit.n)
    below, linear = kinds.without_direction(by_r.below), kinds.linear_part(by_r.dampings**0)
    r, w = (below * (each.weights + each.weights.T) / 2 for each in (by_r, by_w))
    excess = ((slopes @ r) * (w @ slopes)).sum() - (linear * r).sum() * (linear * w).sum()
    s = (kinds.shares * by_w.dampings @ by_w.traces) / (kinds.shares @ by_w.traces + 1e-300)
    return float(s**2 * excess) / kernel.widths[index - 1]


def _by_slopes(
    kernel: FiniteKernel, resolvent: Tensor, weights: Tensor, is_fixed: bool = False
) -> float:
    """The loss in the NTK's parts A ⊙ B because each neuron has a τ of its own.

    The equations give them all the mean τ, and a part that `is_fixed` is given no τ at all. A
    spread in τ that all neurons share is harmless in simulations, unlike one that rare neurons
    make. So the excess over the mean τ's loss is weighed by its own ratio to that loss.
    """
    limit, moments, total = kernel.limit, kernel.limit.moments, 0.0
    for index, variance in enumerate(limit.outgoing_variances):
        above, width = moments.above(index), kernel.widths[index]
        above = square(above, limit.n) if isinstance(above, Tensor) else above
        one, other = moments.samples[index].probes[:, : 2 * _NEURONS]
        images = one @ (above * weights)
        r, w = ((each * other).sum(1).view(-1, 2) for each in (one @ (above * resolvent), images))
        # Two neurons share each v, so the products across a pair are those of the mean τ.
        of_mean = abs(float((r * w.flip(1)).mean())) + 1e-300
        excess = max(float((r * w).mean()) - of_mean, 0)
        load = of_mean / (abs(float((images * one).sum(1).mean())) + 1e-300) / width
        loss = excess**2 / of_mean / (1 + load) ** 2 + is_fixed * of_mean
        total += (1 + variance) * loss / width
    return total
