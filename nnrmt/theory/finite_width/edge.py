"""The left edge of the spectrum: the largest E at which the equations have a solution for λ = −E.

The solutions fold back at the edge, where they are slow to find. So Tr R is held fixed instead,
and E follows from it as a smooth function with one maximum.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.numerics.roots import bisect
from nnrmt.theory.finite_width.equations import Equations
from nnrmt.theory.finite_width.fixed_point import fixed_point
from nnrmt.theory.tracy_widom import Extreme, at_edge

_STRIDE = 0.45  # in log Tr R
_MOST_STRIDES = 24
_FLAT = 2e-3  # a rise of E by less than this share ends the search


class Point(NamedTuple):
    """The solution with R positive and log(Tr R/n) = level."""

    level: float
    energy: float
    state: Tensor
    resolvent: Tensor


def left_edge(equations: Equations, level: float, start: Tensor) -> tuple[Extreme, Point]:
    """The smallest eigenvalue and the point nearest to the edge, from a guess at that point."""
    first = _point(equations, level, start)
    second = _point(equations, level + _STRIDE, first.state)
    behind, best = sorted([first, second], key=lambda point: point.energy)
    for _ in range(_MOST_STRIDES):
        ahead = _point(equations, 2 * best.level - behind.level, best.state)
        if ahead.energy < best.energy + _FLAT * abs(best.energy):
            break
        behind, best = best, ahead
    else:
        raise AccuracyError("they show no edge")
    # A parabola through the three, in strides from the best.
    bend = best.energy - (behind.energy + ahead.energy) / 2 + 1e-300
    slope = (ahead.energy - behind.energy) / 2
    strides = min(slope / (2 * bend), 1.0)
    edge = best.energy + strides * (slope - strides * bend)
    transform = math.exp(best.level + strides * (ahead.level - best.level))
    return at_edge(edge, transform * _STRIDE / math.sqrt(bend), equations.n, side=-1), best


def _point(equations: Equations, level: float, start: Tensor) -> Point:
    last: list[Point] = []

    def sweep(state: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(equations.kernel(state))
        energy = _energy_at(values.numpy(), math.exp(level))
        last[:] = [Point(level, energy, state, (vectors / (values - energy)) @ vectors.T)]
        return equations.following(state, last[0].resolvent)

    state = fixed_point(sweep, start, 4e-3)
    return last[0]._replace(state=state)


def _energy_at(values: np.ndarray, transform: float) -> float:
    """The E below the eigenvalues at which the mean of 1/(value − E) is `transform`."""
    ends = values[0] - 1 / transform, values[0]
    return float(bisect(lambda energy: np.mean(1 / (values - energy)) < transform, *ends))
