"""The extreme eigenvalues of a mean of `width` terms yyᵀ, for a Gaussian vector y.

Outside the spectrum, each of its laws maps a real point s beyond the population to z = s·e(g),
where g = Σ x/(s − x)/width. An edge is where z turns back (Silverstein and Choi, 1995).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from nnrmt.theory.tracy_widom import Extreme, at_edge

_STEP = 0.01  # of the differences, in the logarithm of the distance from s to the population
# The first correction to the Tracy–Widom mean, which fits symmetric Gaussian matrices of any size.
_FEW = 0.45


class Edge(NamedTuple):
    """An extreme eigenvalue, with the turning point s and the bare edge z(s) that it is beside.

    `directions` is the effective number of the population's eigenvalues that shape the edge.
    """

    extreme: Extreme
    point: float
    bare: float
    directions: float


def raw_edge(population: np.ndarray, width: int, side: int) -> Edge:
    """An end of the kernel itself, which follows MP(n/width) ⊠ population."""
    return _edge(population, width, lambda g: 1 + g, side, is_above=side > 0)


def centred_edge(population: np.ndarray, width: int, side: int) -> Edge:
    """An end of the kernel less its mean."""
    return _edge(population, width, lambda g: _centred_factor(g, side), side, is_above=True)


def centred_image(population: np.ndarray, width: int, side: int, point: float) -> float:
    """z(s) for the kernel less its mean, at a point s above the population."""
    return point * _centred_factor(_pull(population, width, point), side)


def _centred_factor(g: float, side: int) -> float:
    root = g + math.sqrt(g * g + 4 * g)
    return root / 2 if side > 0 else -2 * g / root


def _pull(population: np.ndarray, width: int, point: float) -> float:
    return float((population / (point - population)).sum()) / width


def _edge(
    population: np.ndarray, width: int, factor: Callable[[float], float], side: int, is_above: bool
) -> Edge:
    def at(t: float) -> tuple[float, float, float]:
        """s, z and the Stieltjes transform at z."""
        s = population[-1] * (1 + math.exp(t)) if is_above else population[0] / (1 + math.exp(t))
        e = factor(_pull(population, width, s))
        return s, s * e, (1 / (population - s)).mean() / e

    t = minimize_scalar(lambda t: side * at(t)[1], bounds=(-16, 16), options={"xatol": 1e-6}).x
    points, z, m = np.array([at(t - _STEP), at(t), at(t + _STEP)]).T
    bend = max(abs(z[0] - 2 * z[1] + z[2]), math.ulp(z[1]))
    steepness = abs(m[2] - m[0]) / math.sqrt(2 * bend)
    mean, std = at_edge(float(z[1]), float(steepness), len(population), side)
    pulls = np.abs(population / (points[1] - population))
    directions = float((pulls**3).sum() ** 4 / (pulls**4).sum() ** 3)
    extreme = Extreme(mean - side * _FEW * std * directions ** (-1 / 3), std)
    return Edge(extreme, float(points[1]), float(z[1]), directions)
