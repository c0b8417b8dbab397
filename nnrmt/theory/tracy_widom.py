"""Where an extreme eigenvalue lies beside the edge of its law (Tracy and Widom, 1996)."""

import math
from typing import NamedTuple

from scipy.special import ndtr

# The Tracy–Widom law of real matrices.
_MEAN, _STD = -1.2065336, 1.2679831


class Extreme(NamedTuple):
    """The mean and the standard deviation of one eigenvalue, over the draws of the weights."""

    mean: float
    std: float

    def times(self, factor: float) -> "Extreme":
        return Extreme(factor * self.mean, factor * self.std)


def at_edge(edge: float, steepness: float, n: int, side: int) -> Extreme:
    """The outermost of n eigenvalues whose density falls as (steepness/π)·√|edge − x|.

    `side` is −1 at a left edge and +1 at a right one. Just outside the edge, the Stieltjes
    transform differs from its value there by steepness·√|edge − z|.
    """
    scale = (steepness * n) ** (-2 / 3)
    return Extreme(edge + side * _MEAN * scale, _STD * scale)


def larger(first: Extreme, second: Extreme, covariance: float = 0.0) -> Extreme:
    """The larger of two variables that are taken as jointly Gaussian (Clark, 1961)."""
    lead = first.mean - second.mean
    spread = math.sqrt(max(first.std**2 + second.std**2 - 2 * covariance, 1e-300))
    ahead = float(ndtr(lead / spread))
    tie = spread * math.exp(-(min(abs(lead / spread), 40) ** 2) / 2) / math.sqrt(2 * math.pi)
    gain = lead * ahead + tie
    square = (lead**2 + first.std**2) * ahead + second.std**2 * (1 - ahead) + lead * tie
    return Extreme(second.mean + gain, math.sqrt(max(square - gain**2, 0)))
