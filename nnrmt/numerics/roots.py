"""Bisection of many brackets at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

_MOST_HALVINGS = 110  # enough for all the digits of a root that is 1e-17 of its bracket


def bisect(
    holds: Callable[[np.ndarray], np.ndarray], good: ArrayLike, bad: ArrayLike
) -> np.ndarray:
    """The last point, from `good` towards `bad`, at which a condition holds.

    The ends may be poles: what the condition says there is never used.
    """
    good, bad = np.asarray(good, dtype=float), np.asarray(bad, dtype=float)
    for _ in range(_MOST_HALVINGS):
        middle = (good + bad) / 2
        if ((middle == good) | (middle == bad)).all():
            break
        with np.errstate(divide="ignore", invalid="ignore"):
            verdict = holds(middle)
        verdict = (middle != bad) & (verdict | (middle == good))
        good, bad = np.where(verdict, middle, good), np.where(verdict, bad, middle)
    return good
