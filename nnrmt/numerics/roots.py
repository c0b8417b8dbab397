"""Bisection of many brackets at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike


def bisect(
    holds: Callable[[np.ndarray], np.ndarray], good: ArrayLike, bad: ArrayLike
) -> np.ndarray:
    """The last point, from `good` towards `bad`, at which a condition holds.

    The ends themselves are never evaluated, so they may be poles.
    """
    good, bad = np.asarray(good, dtype=float), np.asarray(bad, dtype=float)
    for _ in range(56):
        middle = (good + bad) / 2
        with np.errstate(divide="ignore", invalid="ignore"):
            verdict = holds(middle)
        good, bad = np.where(verdict, middle, good), np.where(verdict, bad, middle)
    return good
