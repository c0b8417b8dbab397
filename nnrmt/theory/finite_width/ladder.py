"""What the widths of one network share: its moments, closed forms, warm starts and budget."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.chain import Chain
from nnrmt.theory.finite_width.diagnostics import require_scatter, scatter
from nnrmt.theory.finite_width.moments import ChainMoments, FiniteKernel, KernelLimit
from nnrmt.theory.finite_width.neurons import FIRST_LAYER_NEURONS
from nnrmt.theory.finite_width.pooled import PooledMoments

T = TypeVar("T")

_KEPT_BYTES = 5e8  # of the moments, of the closed forms, and of the warm starts, each
_STRAIGHT = 0.02  # how far a drawn line may be from its curve, in the logarithm
_NEAR_REFUSAL = 1.2  # the ratio of widths to which the end of a refused stretch is sought
# Work is counted in eigendecompositions, each of size n as n³.
_SMOOTHING = 1e10  # the work that may go into smoothing one curve: a few seconds
_LONG = 1e11  # the work that is announced: about half a minute on two cores
_SOLVES_AHEAD = 8  # as many as a usual ladder has widths


class Ladder:
    """One network at many widths, on fixed rows. Every finite-width formula takes one.

    Ask from the widest network down, since each solve starts from that of the nearest width.

    Args:
        chain_at: Gives the network of a width, or raises a `Refusal`.
        x: The training rows, in float64 on the CPU.
        x_test: The test rows, of which there may be none.
        is_thorough: Whether to solve the general equations where no closed form holds.
        warn: Is called with a sentence, once, before solves that will take long.

    Attributes:
        spent: The work so far, in which an eigendecomposition of size n counts as n³.
        fits: The ridge regressions that have been solved, which three formulas share.
    """

    def __init__(
        self,
        chain_at: Callable[[int], Chain],
        x: Tensor,
        x_test: Tensor,
        is_thorough: bool,
        warn: Callable[[str], None],
    ) -> None:
        self._chain_at, self._x, self._x_test = chain_at, x, x_test
        self.is_thorough, self._warn, self._has_warned = is_thorough, warn, False
        self.spent = 0.0
        self.fits: dict[Hashable, Any] = {}
        self._limits: dict[ChainMoments, dict[str, KernelLimit]] = {}
        self._closed_forms: dict[Hashable, tuple[KernelLimit, Any]] = {}
        self._starts: dict[Hashable, dict[int, Tensor]] = {}

    @property
    def leeway(self) -> float:
        """How much more a closed form may miss, if there is no solve to take its place."""
        return 1.0 if self.is_thorough else thresholds.CHEAP_LEEWAY

    def kernel(self, name: str, width: int, test: bool = False) -> FiniteKernel:
        """The kernel of this name at this width, with the test rows too if `test`."""
        chain = self._chain_at(width)
        moments = self._moments(chain, test and len(self._x_test) > 0)
        limits, limit = self._limits[moments], KernelLimit.named(name, chain, moments)
        if limits.get(name) != limit:
            limits[name] = limit
        widths = tuple(dense.width for dense in chain.hidden[: limit.depth])
        return FiniteKernel(limits[name], widths)

    def closed_form(self, key: Hashable, limit: KernelLimit, make: Callable[[], T]) -> T:
        """What `make` gives, which is made again only if the key's kernel has another limit."""
        forms, n = self._closed_forms, limit.n
        if key not in forms or forms[key][0] is not limit:
            forms.pop(key, None)
            _make_room(forms, 8 * n * (n + len(self._x_test) + FIRST_LAYER_NEURONS))
            forms[key] = limit, make()
        return forms[key][1]

    def warm_start(self, curve: Hashable, width: int) -> Tensor | None:
        """The solver's state at the width that is nearest in ratio, if this curve has any."""
        known = self._starts.get(curve, {})
        return known[min(known, key=lambda w: abs(math.log(w / width)))] if known else None

    def keep_start(self, curve: Hashable, width: int, state: Tensor) -> None:
        """Keeps a state for `warm_start`. An NTK's is n × n, so a curve may keep only its last."""
        if sum(s.nbytes for known in self._starts.values() for s in known.values()) > _KEPT_BYTES:
            self._starts.pop(curve, None)
        self._starts.setdefault(curve, {})[width] = state

    def charge_checks(self) -> None:
        """Counts the work of a closed form whose checks multiply n × n matrices."""
        self.spent += len(self._x) ** 3

    def charge_sweeps(self, kernel: FiniteKernel, sweeps: int) -> None:
        """Counts this many sweeps of the equations, or refuses if they are barred or futile."""
        require(self.is_thorough, "it needs the full equations", "theory=cheap skips them")
        require_scatter(scatter(kernel), thresholds.SCATTER_WORTH_SOLVING)
        limit, n = kernel.limit, kernel.limit.n
        tangents = limit.is_tangent * (limit.depth - 1 + min((limit.moments.dim + 1) / n, 1))
        count = sweeps * (0.3 + 0.2 * limit.depth + 1.8 * tangents)
        if not self._has_warned and self.spent + _SOLVES_AHEAD * count * n**3 > _LONG:
            self._has_warned = True
            self._warn(
                f"Each solve of the finite-width equations costs about {count:.0f} "
                f"eigendecompositions of size {n}, where a trial takes two, so they "
                "dominate this run: theory=cheap skips them."
            )
        self.spent += count * n**3

    def smoothing(
        self, heights: dict[int, np.ndarray], candidates: Iterable[int], dearest: float
    ) -> Iterator[int]:
        """Further widths at which a figure's curve bends, for as long as they are cheap.

        Args:
            heights: The curve's logarithmic heights by width. The caller adds each new width's,
                unless the prediction is refused there.
            candidates: The widths to choose from.
            dearest: The most work that one width has taken so far.
        """
        left, tried, allowed = set(candidates), set[int](), self.spent + _SMOOTHING
        while self.spent + dearest < allowed:
            if (width := _most_bent(heights, left - tried, tried - heights.keys())) is None:
                return
            tried.add(width)
            yield width

    def _moments(self, chain: Chain, test: bool) -> ChainMoments:
        for moments in self._limits:
            if moments.serves(chain):
                if moments.has_test_rows or not test:
                    return moments
                del self._limits[moments]
                break
        self._closed_forms.clear()
        x_test, latest = self._x_test if test else self._x[:0], next(reversed(self._limits), None)
        moments = (PooledMoments if chain.patches else ChainMoments)(chain, self._x, x_test, latest)
        _make_room(self._limits, moments.most_bytes)
        self._limits[moments] = {}
        return moments


def _make_room(kept: dict[Any, Any], size: int) -> None:
    """Drops entries of about this many bytes each, until one more fits.

    The newest go first. Entries are asked for in cycles, in which the oldest is the next one due.
    """
    while kept and (len(kept) + 1) * size > _KEPT_BYTES:
        kept.popitem()


def _most_bent(
    heights: dict[int, np.ndarray], candidates: set[int], refused: set[int]
) -> int | None:
    """The candidate in the middle of the gap that a straight line spans worst.

    Where widths in that gap were refused, only the stretches outside those are tried.
    """
    widths = sorted(heights)
    if len(widths) < 2:
        return None
    gaps = np.diff(np.log(widths))
    slopes = np.diff([heights[width] for width in widths], axis=0) / gaps[:, None]
    turns = np.r_[len(widths) == 2, np.abs(np.diff(slopes, axis=0)).max(1), 0]
    errors = np.maximum(turns[:-1], turns[1:]) * gaps / 8
    for gap in np.argsort(-errors)[: (errors > _STRAIGHT).sum()]:
        low, high = widths[gap : gap + 2]
        spans = [(low, high)]
        if holes := [width for width in refused if low < width < high]:
            spans = [(low, min(holes)), (max(holes), high)]
            spans = [(low, high) for low, high in spans if high > _NEAR_REFUSAL * low]
        for low, high in spans:
            if inside := [width for width in candidates if low < width < high]:
                return min(inside, key=lambda width: abs(math.log(width**2 / (low * high))))
    return None
