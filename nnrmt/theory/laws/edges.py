"""Edges and gaps, with no density: they are the images of the real w where a solution is stable.

This is the rule of Silverstein and Choi (1995), put so that it serves both deformed laws.
"""

from collections.abc import Callable

import numpy as np

from nnrmt.numerics.roots import bisect
from nnrmt.theory.laws.law import Interval

_NEAR_END = np.geomspace(1e-13, 0.02, 24)
_FINE = np.r_[_NEAR_END, np.linspace(0.04, 0.96, 47), 1 - _NEAR_END[::-1]]
_COARSE = np.array([0.02, 0.25, 0.5, 0.75, 0.98])


@np.errstate(all="ignore")
def stable_intervals(
    instability: Callable[[np.ndarray], np.ndarray], intervals: np.ndarray, scale: float
) -> np.ndarray:
    """The parts of the given intervals of w in which `instability` is below 1, in order.

    The first interval is open to the left and the last to the right. `scale` is w's usual size.
    """

    def spread(which: np.ndarray, shares: np.ndarray) -> np.ndarray:
        low, high = which[:, :1], which[:, 1:]
        w = np.where(np.isinf(low), high - scale * (1 / shares - 1), low + (high - low) * shares)
        return np.where(np.isinf(high), low + scale * shares / (1 - shares), w)

    def measure(w: np.ndarray) -> np.ndarray:
        return np.nan_to_num(instability(w.ravel()), nan=np.inf).reshape(w.shape)

    if len(intervals) > 64:  # Most spaces between a population's eigenvalues are far from stable.
        least = measure(spread(intervals, _COARSE)).min(axis=1)
        promising = (least < max(3, np.sort(least)[32])) | np.isinf(intervals).any(axis=1)
        intervals = intervals[promising]

    # A gap that has only just opened is narrow, so look again around the most stable point.
    best = measure(spread(intervals, _FINE)).argmin(axis=1).clip(1, len(_FINE) - 2)
    closer = np.linspace(_FINE[best - 1], _FINE[best + 1], 32, axis=1)
    w = np.sort(np.hstack([spread(intervals, _FINE), spread(intervals, closer)]), axis=1)
    # Closer than this to an end, which is a pole or an edge, there is only rounding.
    ends = np.nan_to_num(intervals, posinf=0, neginf=0)
    margin = np.minimum(1e-9 * np.abs(ends), 1e-3 * np.diff(intervals))
    w = w.clip(intervals[:, :1] + margin[:, :1], intervals[:, 1:] - margin[:, 1:])

    stable = np.pad(measure(w) < 1, ((0, 0), (1, 1)))
    w = np.pad(w, ((0, 0), (1, 1)), mode="edge")
    row, column = np.nonzero(stable[:, 1:] != stable[:, :-1])
    opens = ~stable[row, column]
    inside, outside = w[row, column + opens], w[row, column + ~opens]
    return bisect(lambda points: measure(points) < 1, inside, outside).reshape(-1, 2)


def between(gaps: np.ndarray, scale: float) -> list[Interval]:
    """The intervals that are left between gaps, but for the specks that atoms leave."""
    gaps = np.sort(np.where(np.abs(gaps) < 1e-12 * scale, 0.0, gaps), axis=1)
    gaps = gaps[gaps[:, 0].argsort()]
    left, right = np.maximum.accumulate(gaps[:-1, 1]), gaps[1:, 0]
    wide = right - left > 1e-6 * np.maximum(np.abs(left), np.abs(right)) + 1e-11 * scale
    return list(zip(left[wide].tolist(), right[wide].tolist(), strict=True))
