"""The left edge of the spectrum: the largest E at which the equations have a solution for λ = −E.

The solutions fold back at the edge, where they are slow to find. So Tr R is held fixed instead,
and E follows from it as a smooth function with one maximum. That is climbed from below and finished
by extrapolation, as just beyond it the NTK's equations jump to a solution that means nothing.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.numerics.roots import bisect
from nnrmt.theory.finite_width.fixed_point import fixed_point
from nnrmt.theory.finite_width.old_equations import Equations
from nnrmt.theory.tracy_widom import Extreme, at_edge

_STRIDE = 0.4  # in log Tr R
_MOST_POINTS, _MOST_STEPS = 24, 14
_NEAR = 0.025  # the share of E that is left to extrapolation, and that again for each setback


class Point(NamedTuple):
    """The solution with R positive and log(Tr R/n) = level."""

    level: float
    energy: float
    state: Tensor
    resolvent: Tensor


def left_edge(equations: Equations, level: float, start: Tensor) -> tuple[Extreme, list[Point]]:
    """The smallest eigenvalue, and the three points that gave it, from a level below the edge's."""
    points: list[Point] = []
    stride, setbacks = _STRIDE, 0
    for _ in range(_MOST_POINTS):
        point = _point(equations, level, points[-1].state if points else start)
        if point and (not points or point.energy > points[-1].energy):
            points = [*points[-2:], point]
        elif len(points) < 2:  # the start was beyond the edge
            points, level = [], level - 3 * _STRIDE
            continue
        else:
            stride, setbacks = stride / 2, setbacks + 1
        if len(points) == 3:
            distance, rise, bend = (_vertex if setbacks else _summit)(points)
            if rise < _NEAR * (1 + setbacks) * abs(points[-1].energy):
                steepness = math.exp(points[-1].level + distance) / math.sqrt(bend)
                return at_edge(points[-1].energy + rise, steepness, equations.n, side=-1), points
            stride = min(stride, 0.7 * distance)
        level = points[-1].level + stride
    raise AccuracyError("they show no edge")


def _summit(points: list[Point]) -> tuple[float, float, float]:
    """How far the top of E lies beyond the last point and above it, and −E″/2 there.

    With T = Tr R/n, 1/(E + 1/T) is linear in T for Marchenko and Pastur's law: here, a parabola.
    """
    last, transforms = points[-1], np.exp([point.level for point in points])
    energies = np.array([point.energy for point in points])
    parabola = Polynomial.fit(transforms, 1 / (energies + 1 / transforms), 2)
    distances, step = np.linspace(-_STRIDE, 2 * _STRIDE, 61, retstep=True)
    transforms = np.exp(last.level + distances)
    energies = 1 / parabola(transforms) - 1 / transforms
    top = int(np.argmax(np.diff(energies) < 0))
    if not top:
        return math.inf, math.inf, 0.0
    bend = -np.diff(energies[top - 1 : top + 2], 2).item() / (2 * step**2)
    return distances[top], energies[top] - last.energy, bend


def _vertex(points: list[Point]) -> tuple[float, float, float]:
    """The same by a parabola in the level, which is surer once the top is known to be near."""
    levels = [point.level - points[-1].level for point in points]
    curvature, slope, _ = np.polyfit(levels, [point.energy for point in points], 2)
    if curvature >= 0:
        return math.inf, math.inf, 0.0
    return -slope / (2 * curvature), -(slope**2) / (4 * curvature), -curvature


def _point(equations: Equations, level: float, start: Tensor) -> Point | None:
    """None if the sweeps do not settle, as happens beyond the edge."""
    last: list[Point] = []

    def sweep(state: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(equations.kernel(state))
        energy = _energy_at(values.numpy(), math.exp(level))
        last[:] = [Point(level, energy, state, (vectors / (values - energy)) @ vectors.T)]
        return equations.following(state, last[0].resolvent)

    try:
        state = fixed_point(sweep, start, 4e-3, most_steps=_MOST_STEPS)
    except AccuracyError:
        return None
    return last[0]._replace(state=state)


def _energy_at(values: np.ndarray, transform: float) -> float:
    """The E below the eigenvalues at which the mean of 1/(value − E) is `transform`."""
    ends = values[0] - 1 / transform, values[0]
    return float(bisect(lambda energy: np.mean(1 / (values - energy)) < transform, *ends))
