"""Invert z(w) on its physical branch, by Newton's method walked down from high above the axis."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnrmt.errors import AccuracyError


class Image(NamedTuple):
    z: np.ndarray
    dz: np.ndarray
    physical: np.ndarray


Chart = Callable[[np.ndarray], Image]
Start = Callable[[np.ndarray], np.ndarray]


@np.errstate(all="ignore")  # a Newton step may overflow; such a point is simply tried again
def invert(chart: Chart, z: np.ndarray, start: Start, height: float) -> np.ndarray:
    """The w with chart(w).z = z, for Im z > 0. `start` gives it roughly at `height` and above.

    The physical solution is unique, so one that passes the chart's test is right however it was
    found. Most points therefore start from their neighbours, and only the rest walk down.
    """
    w, solved = np.empty_like(z), np.zeros(len(z), dtype=bool)
    if len(z) > 48:
        few = np.argsort(z.real)[::6]
        guess = np.interp(z.real, z.real[few], invert(chart, z[few], start, height))
        w, solved = _newton(chart, z, guess, steps=10, accuracy=1e-14)
    if not solved.all():
        w[~solved] = _walk(chart, z[~solved], start, height)
    return w


def _walk(chart: Chart, z: np.ndarray, start: Start, height: float) -> np.ndarray:
    heights = np.maximum(height, 2 * np.abs(z))
    top, stride = z.real + 1j * heights, np.full(len(z), 0.2)
    w = _newton(chart, top, start(top), steps=20, accuracy=1e-3)[0]
    for _ in range(400):
        (active,) = np.nonzero(heights > z.imag)
        if not active.size:
            # Rounding may keep the last digits out of reach, but the others are worth keeping.
            polished = _newton(chart, z, w, steps=8, accuracy=1e-14)[0]
            return np.where(_newton(chart, z, polished, steps=1, accuracy=1e-2)[1], polished, w)
        lower = np.maximum(heights[active] * stride[active], z.imag[active])
        moved, arrived = _newton(chart, z.real[active] + 1j * lower, w[active], 6, accuracy=1e-2)
        w[active[arrived]], heights[active[arrived]] = moved[arrived], lower[arrived]
        stride[active] = np.maximum(stride[active] ** np.where(arrived, 1.6, 0.4), 1e-4)
    raise AccuracyError(
        f"the law's equation could not be solved near {z[heights > z.imag][0].real:.6g}: "
        "its population may span too many orders of magnitude."
    )


def _newton(
    chart: Chart, z: np.ndarray, w: np.ndarray, steps: int, accuracy: float
) -> tuple[np.ndarray, np.ndarray]:
    """Newton's method, until z is met to `accuracy` times its height, or to within rounding."""
    w, solved, active = w.copy(), np.zeros(len(z), dtype=bool), np.arange(len(z))
    for _ in range(steps):
        image, goal = chart(w[active]), z[active]
        miss = image.z - goal
        rounding = 8e-15 * (np.abs(goal) + np.abs(w[active] * image.dz))
        met = (np.abs(miss) <= accuracy * goal.imag + rounding) & (image.z.imag > 0)
        solved[active] = met & image.physical
        w[active[~met]] -= (miss / image.dz)[~met]
        active = active[~met]
        if not active.size:
            break
    return w, solved
