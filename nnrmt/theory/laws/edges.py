"""Edges and gaps, with no density: they are the images of the real w where a solution is stable.

This is the rule of Silverstein and Choi (1995), put so that it serves both deformed laws.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnrmt.numerics.roots import bisect
from nnrmt.theory.laws.law import Interval

_NEAR_END = np.r_[0, np.geomspace(1e-13, 0.02, 24)]
_FINE = np.r_[_NEAR_END, np.linspace(0.04, 0.96, 47), 1 - _NEAR_END[::-1]]
_COARSE = np.array([0, 0.02, 0.25, 0.5, 0.75, 0.98, 1])


class Stable(NamedTuple):
    """Intervals of w, of shape (count, 2), in order.

    An end is `cut` if the solution is still stable there, and it is the free interval that ends.
    Its image is then no edge, but an atom, 0 or infinity.
    """

    ends: np.ndarray
    cut: np.ndarray


@np.errstate(all="ignore")
def stable_intervals(
    instability: Callable[[np.ndarray], np.ndarray], intervals: np.ndarray, scale: float
) -> Stable:
    """The parts of the given intervals of w in which `instability` is below 1.

    `scale` is w's usual size.
    """

    def measure(w: np.ndarray) -> np.ndarray:
        return np.nan_to_num(instability(w.ravel()), nan=np.inf).reshape(w.shape)

    if len(intervals) > 64:  # Most spaces between a population's eigenvalues are far from stable.
        least = measure(_spread(intervals, _COARSE, scale)).min(axis=1)
        promising = (least < max(3, np.sort(least)[32])) | np.isinf(intervals).any(axis=1)
        intervals = intervals[promising]

    # A gap that has only just opened is narrow, so look again around the most stable point.
    w = _spread(intervals, _FINE, scale)
    values = measure(w)
    best = values.argmin(axis=1).clip(2, len(_FINE) - 3)
    closer = _spread(intervals, np.linspace(_FINE[best - 1], _FINE[best + 1], 32, axis=1), scale)
    w, values = np.hstack([w, closer]), np.hstack([values, measure(closer)])
    order = w.argsort(axis=1)

    stable = np.pad(np.take_along_axis(values, order, axis=1) < 1, ((0, 0), (1, 1)))
    w = np.pad(np.take_along_axis(w, order, axis=1), ((0, 0), (1, 1)), mode="edge")
    row, column = np.nonzero(stable[:, 1:] != stable[:, :-1])
    opens = ~stable[row, column]
    inside, outside = w[row, column + opens], w[row, column + ~opens]
    ends = bisect(lambda points: measure(points) < 1, inside, outside)
    return Stable(ends.reshape(-1, 2), np.isin(column, [0, w.shape[1] - 2]).reshape(-1, 2))


def _spread(intervals: np.ndarray, shares: np.ndarray, scale: float) -> np.ndarray:
    """Points at the given shares of the way along each interval, which may be a half-line."""
    low, high = intervals[:, :1], intervals[:, 1:]
    w = np.where(np.isinf(low), high - scale * (1 / shares - 1), low + (high - low) * shares)
    w = np.where(np.isinf(high), low + scale * shares / (1 - shares), w)
    # Closer than this to an end, which is a pole or an edge, there is only rounding.
    ends = intervals.clip(-1e14 * scale, 1e14 * scale)
    margin = np.minimum(1e-9 * np.abs(ends) + 1e-30 * scale, 1e-3 * np.diff(ends))
    return w.clip(ends[:, :1] + margin[:, :1], ends[:, 1:] - margin[:, 1:])


def between(gaps: np.ndarray) -> list[Interval]:
    """The intervals that are left between gaps."""
    gaps = np.sort(gaps, axis=1)
    gaps = gaps[gaps[:, 0].argsort()]
    left, right = np.maximum.accumulate(gaps[:-1, 1]), gaps[1:, 0]
    return list(zip(left[left < right].tolist(), right[left < right].tolist(), strict=True))
