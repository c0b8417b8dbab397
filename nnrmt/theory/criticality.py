"""The edge of chaos: whether a signal survives a deep, wide network at initialisation.

Poole et al. (2016), and Schoenholz et al. (2017). From layer to layer, the variance q of the
pre-activations and the correlation c between those of two inputs follow

    q ← σ_w² E σ(u)² + σ_b²,    c ← (σ_w² E σ(u)σ(u′) + σ_b²)/q,

for Gaussians u and u′ of that variance and correlation. The slope of the second map is
σ_w² E σ′(u)σ′(u′), and its value χ at c = 1 is the factor by which a squared perturbation grows.
"""

import math
from dataclasses import dataclass
from functools import cache, partial

import torch
from scipy.optimize import brentq

from nnrmt.activations import Activation, calculus_of
from nnrmt.activations.activation import ActivationLike
from nnrmt.numerics.checks import non_negative, positive
from nnrmt.numerics.quadrature import gaussian_rule
from nnrmt.numerics.tensors import CPU
from nnrmt.theory.gaussian import pair_means

_LEAST_Q, _MOST_Q = 1e-10, 1e12  # the range in which a fixed point is searched for
_ROUNDING = 1e-12
_ON_THE_EDGE = 1e-7  # of χ − 1: the fixed point of c is a double root to within rounding


@dataclass(frozen=True)
class Criticality:
    """What a signal comes to in a deep network.

    Attributes:
        q: The fixed point of the pre-activations' variance. It is 0 if the signal dies out, and
            infinite if it explodes.
        c: The stable fixed point of the correlation between two inputs. It is 1 in the ordered
            phase, χ ≤ 1, and less in the chaotic one. It is NaN if the signal explodes.
        chi: χ = σ_w² E σ′(√q ξ)², by which a squared gradient grows in each layer.
        depth_scale: The number of layers in which a correlation gets e times nearer to `c`. It is
            infinite on the edge, and NaN if the signal explodes.
        critical_weight_std: The σ_w at which χ = 1, at this σ_b. It is NaN if χ jumps over 1 as
            the signal starts to explode, as it does for GELU with a small bias.
    """

    q: float
    c: float
    chi: float
    depth_scale: float
    critical_weight_std: float


def criticality(
    activation: ActivationLike, weight_std: float = 1.0, bias_std: float = 0.0, *, q0: float = 1.0
) -> Criticality:
    """The fixed points, χ and the depth scale of a deep dense network, and its edge of chaos.

    Args:
        activation: A name, a function or a module, taken as it is and never normalised.
        weight_std: σ_w, for weights of variance σ_w²/fan-in. `nn.Linear` starts at 1/√3.
        bias_std: σ_b, for biases of variance σ_b².
        q0: The variance in the first layer, which decides between several fixed points.

    Raises:
        InputError: If the activation jumps, or grows too fast to have a Gaussian variance.

    Examples:
        >>> import torch, nnrmt
        >>> found = nnrmt.criticality(torch.tanh, weight_std=1.5, bias_std=0.3)
        >>> round(found.chi, 2), round(found.critical_weight_std, 2)
        (1.06, 1.4)
    """
    layer = WideLayer(
        activation
        if isinstance(activation, Activation)
        else Activation(activation, normalize=False),
        non_negative("bias_std", bias_std) ** 2,
        positive("q0", q0),
    )
    gain = positive("weight_std", weight_std) ** 2
    q = layer.fixed_variance(gain)
    chi = layer.chi(gain, q)
    if math.isinf(q):
        c = slope = math.nan
    elif chi > 1 + _ON_THE_EDGE:
        c, slope = layer.fixed_correlation(gain, q)
    else:
        c, slope = 1.0, chi
    depth_scale = math.inf if slope > 1 - _ON_THE_EDGE else slope and -1 / math.log(slope)
    return Criticality(q, c, chi, depth_scale, layer.critical_weight_std())


class WideLayer:
    """An activation after biases of variance `bias`, and weights of variance gain/fan-in."""

    def __init__(self, activation: Activation, bias: float, q0: float = 1.0) -> None:
        self.bias, self.q0, self._piecewise = bias, q0, cache(calculus_of(activation).piecewise)

    def fixed_variance(self, gain: float) -> float:
        """The first fixed point in the direction in which q moves from `q0`."""

        def excess(q: float) -> float:
            return gain * self._mean_square(q) + self.bias - q

        q, behind, change = self.q0, self.q0, excess(self.q0)
        if abs(change) <= _ROUNDING * q:  # as for ReLU at σ_w² = 2, where every q is fixed
            return q
        while True:
            step = 1.25 if 1e-2 < q < 1e2 else 8.0  # activations bend at inputs of about 1
            following = q * step if change > 0 else q / step * (q > _LEAST_Q)
            if following > _MOST_Q * max(gain, self.bias, 1):
                return math.inf
            moved = excess(following) * math.copysign(1, change)
            if moved <= -_ROUNDING * following:
                return brentq(excess, behind, following, xtol=1e-300, rtol=1e-14)
            q, behind = following, following if moved > 0 else behind

    def chi(self, gain: float, q: float) -> float:
        """χ at this variance, or its limit as q goes to 0 or to infinity."""
        if math.isfinite(q):
            return gain * self._mean_square(max(q, 1e-24), derivative=True)
        near, far = (self._mean_square(q, derivative=True) for q in (_MOST_Q / 100, _MOST_Q))
        return gain * far if far < 1.1 * near else math.inf

    def fixed_correlation(self, gain: float, q: float) -> tuple[float, float]:
        """The fixed point below 1 and the slope there. The map is convex, as Newton needs."""
        c = 0.0
        for _ in range(100):
            slope = gain * self._mean_product(q, c, derivative=True)
            gap = (gain * self._mean_product(q, c) + self.bias) / q - c
            if gap < 1e-15 or slope >= 1 or c + gap / (1 - slope) >= 1:
                break
            c += gap / (1 - slope)
        return c, max(slope, 0.0)

    def critical_weight_std(self) -> float:
        """The least σ_w at which χ reaches 1, or NaN if it jumps over 1."""

        def excess(gain: float) -> float:
            return min(self.chi(gain, self.fixed_variance(gain)), 2.0) - 1 + 10 * _ROUNDING

        low = high = 1 / self._mean_square(self.q0, derivative=True)
        while excess(low) > 0:
            low, high = low / 2, low
        while excess(high) < 0:
            low, high = high, 2 * high
        gain = brentq(excess, low, high, xtol=1e-300, rtol=1e-10)
        return math.sqrt(gain) if abs(excess(gain)) < 1e-4 else math.nan

    def _mean_square(self, q: float, derivative: bool = False) -> float:
        """E σ(√q ξ)², or that of σ′."""
        scale = math.sqrt(q)
        f = self._piecewise(2.0 ** math.ceil(math.log2(max(scale, 1))), derivative)
        cuts = torch.cat([f.breaks / (scale or 1.0), f.breaks.new_zeros(1)])
        _, nodes, weights = gaussian_rule(cuts[None], f.radius)
        return float((weights * f.function(scale * nodes).square()).sum())

    def _mean_product(self, q: float, c: float, derivative: bool = False) -> float:
        """E σ(u)σ(u′), or that of σ′."""
        covariances = q * torch.tensor([[1.0, c]], dtype=torch.float64, device=CPU)
        piecewise = partial(self._piecewise, derivative=derivative)
        variances = covariances[0, :1].repeat(2)
        return float(pair_means(piecewise, covariances, variances, 1e-13)[0][0, 1])
