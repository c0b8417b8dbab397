"""Where an extreme eigenvalue lies beside the edge of its law (Tracy and Widom, 1996)."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import ndtr

_MEAN, _STD = -1.2065336, 1.2679831  # of the Tracy–Widom law of real matrices
_FEW = 0.45  # the first correction to that mean, which fits symmetric Gaussian matrices of any size
_STEP = 0.01  # of the finite differences at a turning point


class Extreme(NamedTuple):
    """The mean and the standard deviation of an eigenvalue or a norm, over the weights' draws."""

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


def at_turning_point(
    curve: Callable[[float], tuple[float, float]], t: float, pulls: np.ndarray, side: int
) -> tuple[Extreme, float]:
    """The extreme eigenvalue beside an edge, and how many population eigenvalues shape that edge.

    Args:
        curve: Gives a real z outside the spectrum, and the Stieltjes transform there.
        t: The parameter at which z turns back, which is the edge (Silverstein and Choi, 1995).
        pulls: |x/(s − x)| for each population eigenvalue x, where the edge is the image of s.
        side: −1 at a left edge and +1 at a right one.
    """
    z, m = np.array([curve(t - _STEP), curve(t), curve(t + _STEP)]).T
    bend = max(abs(z[0] - 2 * z[1] + z[2]), math.ulp(z[1]))
    steepness = float(abs(m[2] - m[0])) / math.sqrt(2 * bend)
    mean, std = at_edge(float(z[1]), steepness, len(pulls), side)
    directions = float((pulls**3).sum() ** 4 / (pulls**4).sum() ** 3)
    return Extreme(mean - side * _FEW * std * directions ** (-1 / 3), std), directions


class OuterEdge(NamedTuple):
    """An edge of a law that is the image of a point above its population.

    Attributes:
        extreme: The eigenvalue beside the edge.
        point: The turning point s.
        bare: The edge z(s) itself.
        directions: The effective number of population eigenvalues that shape the edge.
    """

    extreme: Extreme
    point: float
    bare: float
    directions: float


def outer_edge(
    population: np.ndarray, width: float, factor: Callable[[float], float], side: int
) -> OuterEdge:
    """An edge of a mean of `width` terms yyᵀ, or of that less its own mean, for a Gaussian y.

    Their laws map a real s above y's `population` to z = s·factor(g), with g = Σ x/(s − x)/width.
    The edge is the least such z if `side` is +1, and the greatest if it is −1.
    """

    def point(t: float) -> float:
        return float(population[-1]) * (1 + math.exp(t))

    def curve(t: float) -> tuple[float, float]:
        s = point(t)
        e = factor(float((population / (s - population)).sum()) / width)
        return s * e, (1 / (population - s)).mean() / e

    t = minimize_scalar(lambda t: side * curve(t)[0], bounds=(-16, 16), options={"xatol": 1e-6}).x
    extreme, directions = at_turning_point(curve, t, population / (point(t) - population), side)
    return OuterEdge(extreme, point(t), curve(t)[0], directions)


def larger(first: Extreme, second: Extreme, covariance: float = 0.0) -> Extreme:
    """The larger of two variables that are taken as jointly Gaussian (Clark, 1961)."""
    lead = first.mean - second.mean
    spread = math.sqrt(max(first.std**2 + second.std**2 - 2 * covariance, 1e-300))
    ahead = float(ndtr(lead / spread))
    tie = spread * math.exp(-(min(abs(lead / spread), 40) ** 2) / 2) / math.sqrt(2 * math.pi)
    gain = lead * ahead + tie
    square = (lead**2 + first.std**2) * ahead + second.std**2 * (1 - ahead) + lead * tie
    return Extreme(second.mean + gain, math.sqrt(max(square - gain**2, 0)))
