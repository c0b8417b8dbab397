"""A quantity along a ladder of widths, with more widths where its curve bends."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import numpy as np

from nnrmt.errors import AccuracyError, InputError
from nnrmt.theory.answers import Refusal
from nnrmt.theory.finite_width.budget import Budget
from nnrmt.theory.finite_width.kernel import Kernel

Answer = TypeVar("Answer")

_STRAIGHT = 0.02  # how far a drawn line may be from the curve, in the logarithm
_ALLOWANCE = 1e10  # the work that the widths between may take: a few seconds


class Curve(ABC, Generic[Answer]):
    """Each width starts from the solution at a nearby one.

    Attributes:
        refusals: the objection that left a quantity empty, by its name and the width.
    """

    quantity: str

    def __init__(self, kernel_at: Callable[[int], Kernel], budget: Budget) -> None:
        self._kernel_at, self._budget = kernel_at, budget
        self._heights: dict[int, np.ndarray] = {}
        self.refusals: dict[str, dict[int, Refusal]] = defaultdict(dict)

    def along(self, widths: Sequence[int], between: Sequence[int] = ()) -> dict[int, Answer]:
        """The answers that pass their checks, at `widths` and at some of those `between`."""
        found: dict[int, Answer] = {}

        def visit(width: int) -> float:
            before = self._budget.spent
            with self._refusing(self.quantity, width):
                kernel = self._kernel_at(width)
                self._budget.spent += kernel.n**3  # for the closed form and the checks
                found[width] = self._answer(kernel, width)
            return self._budget.spent - before

        dearest = max(map(visit, sorted(widths, reverse=True)), default=0.0)
        candidates, allowance = set(between), _ALLOWANCE
        while allowance > dearest and (width := _most_bent(self._heights, candidates)):
            candidates.remove(width)
            allowance -= visit(width)
        return found

    @abstractmethod
    def _answer(self, kernel: Kernel, width: int) -> Answer:
        """It also records the curve's `_heights` there, as logarithms."""

    @contextmanager
    def _refusing(self, quantity: str, width: int) -> Iterator[None]:
        try:
            yield
        except Refusal as objection:
            self.refusals[quantity][width] = objection.with_traceback(None)
        except AccuracyError as error:
            cause = "the finite-width equations did not converge"
            self.refusals[quantity][width] = Refusal(cause, str(error))
        except InputError as error:
            cause = "the finite-width equations cannot be set up"
            self.refusals[quantity][width] = Refusal(cause, str(error).rstrip("."))


def nearest(known: dict[int, Answer], width: int) -> Answer | None:
    return known[min(known, key=lambda w: abs(math.log(w / width)))] if known else None


def _most_bent(heights: dict[int, np.ndarray], candidates: set[int]) -> int | None:
    """The candidate in the middle of the gap that a straight line spans worst."""
    widths = sorted(heights)
    if len(widths) < 2:
        return None
    gaps = np.diff(np.log(widths))
    slopes = np.diff([heights[width] for width in widths], axis=0) / gaps[:, None]
    turns = np.r_[len(widths) == 2, np.abs(np.diff(slopes, axis=0)).max(1), 0]
    errors = np.maximum(turns[:-1], turns[1:]) * gaps / 8
    for gap in np.argsort(-errors)[: (errors > _STRAIGHT).sum()]:
        low, high = widths[gap : gap + 2]
        if inside := [width for width in candidates if low < width < high]:
            return min(inside, key=lambda width: abs(math.log(width**2 / (low * high))))
    return None
