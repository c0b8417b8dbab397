"""An entrywise function of a Gaussian tensor."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

from nnrmt.activations import Activation, calculus_of
from nnrmt.errors import InputError
from nnrmt.theory.limits.graph import Marginals, Moments, Node, sharing, total
from nnrmt.theory.pairs import Integrals, Pairs, Tile, integrals_of
from nnrmt.theory.pairs.closed_form import HalfLines

# Bounds on the relative error of an entry, well inside the 1e-8 and 1e-5 that are promised.
_BUILTIN_TOLERANCE, _CUSTOM_TOLERANCE = 1e-9, 1e-7
# A kink in a later layer turns an error δ near ρ = 1 into √δ.
_TOLERANCE_BEFORE_A_KINK = 1e-12


class Curves(NamedTuple):
    """σ, of the centred input. For each gain or bias θ inside it that trains, √rate·∂σ/∂θ and the
    classes of the positions that share θ."""

    value: Activation
    responses: tuple[tuple[Activation, Tensor | None], ...] = ()


class _Prepared(NamedTuple):
    scales: Tensor
    value: Integrals
    slope: Integrals | None
    responses: list[tuple[Integrals, Tensor | None]]


class Entrywise(Node):
    """C′ = E σ(u)σ(u′), and T′ = T·E σ′(u)σ′(u′) + Σ_θ rate·E ∂σ/∂θ(u) ∂σ/∂θ(u′).

    The analysis of σ takes time, and most nodes are only steps of a longer formula. So `curves`
    is called once the node is known to matter. With `derivative`, σ′ takes the place of σ,
    and the node gives C alone.
    """

    def __init__(
        self, u: Node, curves: Callable[[], Curves], trains: bool = False, derivative: bool = False
    ) -> None:
        super().__init__(u)
        self._curves, self.measures, self.trains = curves, (u,), u.trains or trains
        self.derivative, self.precedes_a_kink = derivative, True

    @cached_property
    def curves(self) -> Curves:
        return self._curves()

    @property
    def is_smooth(self) -> bool:
        return bool(calculus_of(self.curves.value).piecewise().spans.all())

    @property
    def nanoseconds(self) -> float:  # type: ignore[override]
        return 15.0 if HalfLines.fit(calculus_of(self.curves.value).piecewise(), 1.0) else 300.0

    def slope(self) -> "Entrywise":
        """A node whose C is E σ′(u)σ′(u′)."""
        return Entrywise(self.inputs[0], self._curves, derivative=True)

    def mean(self, known: Marginals) -> Tensor:
        prepared = self._prepared(known)
        return prepared.value.means(prepared.scales)

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        ((c, t, parallel),), prepared = inputs, self._prepared(known)
        if centre := self.inputs[0].centre:
            c = c - centre**2
        pairs = Pairs(c, prepared.scales, tile, parallel)
        if t is not None and prepared.slope:
            t = prepared.slope.pair_means(pairs).mul_(t)
        responses = (g.pair_means(pairs) * sharing(tile, by) for g, by in prepared.responses)
        return Moments(prepared.value.pair_means(pairs), total(t, *responses))

    def _prepared(self, known: Marginals) -> _Prepared:
        if self not in known.prepared:
            known.prepared[self] = self._prepare(known.squares[self.inputs[0]], known.tolerance)
        return known.prepared[self]

    def _prepare(self, squares: Tensor, asked: float | None) -> _Prepared:
        if not squares.isfinite().all():
            raise InputError(
                "The variance of a hidden layer overflows float64 or is NaN: use fewer layers, "
                "smaller weights or smaller data, and a norm's eps above 0."
            )
        (u,), sigma = self.inputs, calculus_of(self.curves.value)
        scales = (squares - (u.centre or 0) ** 2).clamp_min(0).sqrt()
        final = asked or (_BUILTIN_TOLERANCE if sigma.is_builtin else _CUSTOM_TOLERANCE)
        tolerance = _TOLERANCE_BEFORE_A_KINK if self.precedes_a_kink and not asked else final
        slope = partial(sigma.piecewise, derivative=True)
        return _Prepared(
            scales,
            integrals_of(slope if self.derivative else sigma.piecewise, scales, tolerance),
            integrals_of(slope, scales, final) if u.trains else None,
            [
                (integrals_of(calculus_of(g).piecewise, scales, final), classes)
                for g, classes in self.curves.responses
            ],
        )
