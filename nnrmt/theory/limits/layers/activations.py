"""Entrywise functions. Those that follow one another on one Gaussian tensor are one activation."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from nnrmt.activations import Activation, calculus_of
from nnrmt.activations.calculus import Calculus
from nnrmt.errors import InputError
from nnrmt.theory.gaussian import (
    HalfLines,
    Integrals,
    Pairs,
    PairTile,
    integrals_of,
    standard_deviations,
)
from nnrmt.theory.limits.calls import Hidden, Static, TorchCall, composite, require_no_padding
from nnrmt.theory.limits.graph import (
    Constant,
    Marginals,
    Node,
    NoRule,
    SecondMoments,
    Step,
    sharing,
    total,
)
from nnrmt.theory.limits.initialisation import constant_of
from nnrmt.theory.limits.layers.normalisation import Statistic, channelwise

if TYPE_CHECKING:
    from nnrmt.theory.limits.first_layer import Cubature, FirstLayer

# Bounds on the relative error of an entry, well inside the 1e-8 and 1e-5 that are promised.
_BUILTIN_TOLERANCE, _CUSTOM_TOLERANCE = 1e-9, 1e-7
# A kink in a later layer turns an error δ near ρ = 1 into √δ.
_TOLERANCE_BEFORE_A_KINK = 1e-12
# The entrywise functions that some release of torch does not tag as pointwise. The activations of
# torch.nn are all here, so that none of them depends on the release.
_UNTAGGED = """relu relu6 leaky_relu rrelu elu celu selu gelu silu mish softplus softsign softshrink
    hardshrink tanhshrink hardtanh hardsigmoid hardswish threshold log_sigmoid logsigmoid rpow
    arctan arcsinh absolute special_erf special_erfc special_expit special_ndtr special_log_ndtr
    special_sinc special_expm1 special_log1p greater less greater_equal less_equal invert and or
    long int bool"""

DEPENDENT = (
    "combines branches that depend on the same weights. One of them must end in a linear layer "
    "or a convolution of its own."
)


class Nonlinearity(NamedTuple):
    """An activation σ as a function of its centred input, with its responses to its parameters.

    For each gain or bias θ inside σ that trains, a response holds √rate·∂σ/∂θ and the classes of
    the positions that share θ.
    """

    value: Activation
    responses: tuple[tuple[Activation, Tensor | None], ...] = ()


class _Prepared(NamedTuple):
    value: "Integrals | Cubature"
    slope: "Integrals | Cubature | None"
    responses: list[tuple["Integrals | Cubature", Tensor | None]]


class Entrywise(Node):
    """An activation of a Gaussian tensor u, with C′ = E σ(u)σ(u′).

    Its tangent kernel is T′ = T·E σ′(u)σ′(u′) + Σ_θ rate·E ∂σ/∂θ(u) ∂σ/∂θ(u′). With `derivative`,
    σ′ takes the place of σ, and the node gives C alone. A first layer may have a `law` of its own.

    The analysis of σ takes time, and most nodes are only steps of a longer composition. So
    `nonlinearity` is called once the node is known to matter.
    """

    def __init__(
        self,
        u: Node,
        nonlinearity: Callable[[], Nonlinearity],
        trains: bool = False,
        derivative: bool = False,
    ) -> None:
        super().__init__(u)
        self._nonlinearity, self.measures, self.trains = nonlinearity, (u,), u.trains or trains
        self.derivative, self.precedes_a_kink = derivative, True
        self.law: FirstLayer | None = None

    @cached_property
    def nonlinearity(self) -> Nonlinearity:
        return self._nonlinearity()

    @property
    def is_smooth(self) -> bool:
        return bool(calculus_of(self.nonlinearity.value).piecewise().spans.all())

    @property
    def nanoseconds(self) -> float:  # type: ignore[override]
        if self.law:
            return self.law.nanoseconds
        return (
            8.0 if HalfLines.fit(calculus_of(self.nonlinearity.value).piecewise(), 1.0) else 300.0
        )

    def has_closed_form(self, known: Marginals) -> bool:
        value, slope, responses = self._prepared(known)
        functions = value, slope or value, *(g for g, _ in responses)
        return all(isinstance(f, HalfLines) for f in functions)

    def slope(self) -> "Entrywise":
        """A node whose C is E σ′(u)σ′(u′)."""
        node = Entrywise(self.inputs[0], self._nonlinearity, derivative=True)
        node.law = self.law
        return node

    def mean(self, known: Marginals) -> Tensor:
        return self._prepared(known).value.means(known.scales[self])

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        ((c, t, parallel),), prepared = inputs, self._prepared(known)
        if centre := self.inputs[0].centre:
            c = c - centre**2
        pairs = Pairs(c, known.scales[self], tile, parallel)
        if t is not None and prepared.slope:
            t = prepared.slope.pair_means(pairs).mul_(t)
        responses = (g.pair_means(pairs) * sharing(tile, by) for g, by in prepared.responses)
        c = prepared.value.pair_means(pairs)
        if self.law and tile.columns:  # a later kink would magnify the rounding of its long sums
            squares = tile.sides(known.squares[self].detach())[0].expand_as(c)
            c.detach()[pairs.identical] = squares[pairs.identical]
        return SecondMoments(c, total(t, *responses))

    def _prepared(self, known: Marginals) -> _Prepared:
        if self not in known.prepared:
            known.prepared[self] = self._prepare(known)
        return known.prepared[self]

    def _prepare(self, known: Marginals) -> _Prepared:
        squares, asked = known.squares[self.inputs[0]], known.tolerance
        if not squares.isfinite().all():
            raise InputError(
                "The variance of a hidden layer overflows float64 or is NaN: use fewer layers, "
                "smaller weights or smaller data, and a norm's eps above 0."
            )
        (u,), sigma = self.inputs, calculus_of(self.nonlinearity.value)
        known.scales[self] = scales = standard_deviations(squares - (u.centre or 0) ** 2)
        final = asked or (_BUILTIN_TOLERANCE if sigma.is_builtin else _CUSTOM_TOLERANCE)
        tolerance = _TOLERANCE_BEFORE_A_KINK if self.precedes_a_kink and not asked else final

        def integrals(f: Calculus, derivative: bool, tolerance: float) -> "Integrals | Cubature":
            gaussian = _integrals(f, derivative, scales, tolerance)
            return (
                self.law.integrals(f, derivative, gaussian, known, scales) if self.law else gaussian
            )

        return _Prepared(
            integrals(sigma, self.derivative, tolerance),
            integrals(sigma, True, final) if u.trains else None,
            [
                (integrals(calculus_of(g), False, final), classes)
                for g, classes in self.nonlinearity.responses
            ],
        )


def _integrals(sigma: Calculus, derivative: bool, scales: Tensor, tolerance: float) -> Integrals:
    """The Gaussian expectations of σ or σ′ for these standard deviations."""
    closed_form = _half_lines(sigma, derivative, math.frexp(float(scales.detach().max()))[1])
    piecewise = partial(sigma.piecewise, derivative=derivative)
    return (
        closed_form.suited_to(scales) if closed_form else integrals_of(piecewise, scales, tolerance)
    )


@functools.lru_cache(maxsize=256)
def _half_lines(sigma: Calculus, derivative: bool, octave: int) -> HalfLines | None:
    """The closed form for all scales below 2^octave. The layers of a deep network share it."""
    return HalfLines.fit(sigma.piecewise(derivative=derivative), 2.0**octave)


@dataclass(frozen=True)
class Slot:
    """The result of an earlier step of a composition. The input has the number 0."""

    number: int


@dataclass(frozen=True)
class Composition:
    """Entrywise steps as one function of z, whose input is z + `centre`.

    With `by`, it is instead √rate times the derivative by the constant in the step of that number.
    """

    steps: tuple[Step, ...]
    centre: float = 0.0
    by: int | None = None

    @classmethod
    def of(cls, base: Node, steps: list[tuple[Node | None, Step]]) -> "Composition":
        """The function from `base` through the steps, each given with the node that it makes."""
        slots = {node: Slot(number) for number, (node, _) in enumerate([(base, None), *steps])}
        mapped = (
            step.mapped(lambda a: slots[a] if isinstance(a, Node) else a) for _, step in steps
        )
        return cls(tuple(mapped), base.centre or 0.0)

    @property
    def __name__(self) -> str:
        names = [step.name for step in self.steps if step.name not in ("add", "mul")]
        return "∘".join(reversed(names)) or ("polynomial" if self.steps else "identity")

    def __call__(self, z: Tensor) -> Tensor:
        if self.by is None:
            return self._run(z, None)
        (constant,) = self.steps[self.by].operands(Constant)
        with torch.inference_mode(False), torch.enable_grad():
            theta = torch.full_like(z, constant.value, requires_grad=True)
            value = self._run(z if z.requires_grad else z.detach(), theta).sum()
            (slope,) = torch.autograd.grad(value, theta, create_graph=z.requires_grad)
        return slope * constant.rate**0.5

    def trained(self) -> Iterator[tuple[int, Constant]]:
        """The constants that train, each with the number of its step."""
        for number, step in enumerate(self.steps):
            yield from ((number, c) for c in step.operands(Constant) if c.rate)

    def nonlinearity(self) -> Nonlinearity:
        responses = tuple(
            (_analysed(Composition(self.steps, self.centre, number)), constant.classes)
            for number, constant in self.trained()
        )
        return Nonlinearity(_analysed(self), responses)

    def _run(self, z: Tensor, theta: Tensor | None) -> Tensor:
        results = [z + self.centre if self.centre else z]

        def value_of(arg: Any) -> Any:
            if isinstance(arg, Constant):
                return theta if len(results) - 1 == self.by else z.new_tensor(arg.value)
            return results[arg.number] if isinstance(arg, Slot) else arg

        for step in self.steps:
            results.append(step(value_of))
        return results[-1]


def unwind(
    nodes: list[Node], is_base: Callable[[Node], bool]
) -> tuple[Node, list[tuple[Node | None, Step]]] | None:
    """The latest base of which the nodes are entrywise functions, and the steps from there."""
    frontier, undone = set(nodes), list[tuple[Node | None, Step]]()
    while True:
        last = max(frontier, key=lambda node: node.serial)
        if len(frontier) == 1 and is_base(last):
            return last, undone[::-1]
        if last.step is None:
            return None
        frontier = frontier - {last} | set(last.step.operands(Node))
        undone.append((last, last.step))


@functools.lru_cache(maxsize=256)
def _analysed(composition: Composition) -> Activation:
    """The composition as an `Activation`. Layers share its analysis, which is slow."""
    return Activation(composition, normalize=False)


@functools.cache
def is_entrywise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, o) for o in getattr(packet, "overloads", list)()]
    return name in _UNTAGGED.split() or any(torch.Tag.pointwise in o.tags for o in overloads)


def entrywise(call: TorchCall, *args: Any, **kwargs: Any) -> Hidden:
    """Reads an entrywise call on hidden tensors and frozen numbers."""

    def operand(arg: Any) -> Any:
        value = call.value(arg)
        if value is None or isinstance(value, Hidden):
            return value or arg
        if isinstance(value, Static) and not value.rate and (c := constant_of(arg)) is not None:
            return Constant(c)
        raise NoRule(
            f"calls {call.name} with a second tensor that trains, varies or depends on x. An "
            "activation may only hold frozen numbers, besides gains and biases."
        )

    if len(call.results) > 1 or any(t.numel() > call.result.numel() for t in call.tensors):
        raise call.unknown()  # max, for one, also reduces
    return apply_step(
        call, Step(call.name, call.function, args, (*kwargs.items(),)).mapped(operand)
    )


def apply_step(call: TorchCall, step: Step) -> Hidden:
    """A step whose operands are whole hidden tensors, applied to each of their parts."""
    first, *others = step.operands(Hidden)
    if not all(are_alike(first, other) for other in others):
        raise call.unknown()
    require_no_padding(first)
    parts = [
        joined(call, step.mapped(lambda a, i=i: a.parts[i] if isinstance(a, Hidden) else a))  # type: ignore[misc]
        for i in range(len(first.parts))
    ]
    return Hidden(tuple(parts), first.labels.expand(call.result.shape))


def joined(call: TorchCall, step: Step) -> Node:
    """The node that a step makes, joined with the earlier steps since the last Gaussian tensor."""
    operands: list[Node] = step.operands(Node)
    if all(node.is_shared for node in operands):
        return _of_statistics(step, operands)
    if found := unwind(operands, lambda node: node.centre is not None):
        base, earlier = found
        composition = Composition.of(base, [*earlier, (None, step)])
        node: Node = Entrywise(base, composition.nonlinearity, trains=any(composition.trained()))
        call.note(node, composition.__name__)
        call.trace.uses[node] += [use for n, _ in earlier for use in call.trace.uses[n]]  # type: ignore[index]
    else:
        node = Node(*operands)
        call.trace.refusals[node] = f"{call.place.described} {_objection(step, operands)}"
    node.step = step
    return node


def are_alike(a: Hidden, b: Hidden) -> bool:
    """Whether each entry of one has the part, position and feature of that entry of the other."""
    is_equal = a.labels is b.labels or a.labels.equal(b.labels)
    return is_equal and [p.positions for p in a.parts] == [p.positions for p in b.parts]


def _of_statistics(step: Step, operands: list[Node]) -> Statistic:
    """An entrywise function of numbers that all features share, such as a norm's variance."""
    if any(node.trains for node in operands):
        raise NoRule(
            f"applies {step.name} to a number that trains and that all features share, so its "
            "term in the NTK stays random at any width. Freeze that parameter."
        )

    def value(known: Marginals) -> Tensor:
        def value_of(arg: Any) -> Any:
            if isinstance(arg, Constant):
                return known.mean(operands[0]).new_tensor(arg.value)
            return known.mean(arg) if isinstance(arg, Node) else arg

        return step(value_of).double()

    return Statistic(value, *operands)


def _objection(step: Step, operands: list[Node]) -> str:
    if step.name in ("add", "mul"):
        return DEPENDENT
    if len(set(operands)) > 1:
        return (
            f"calls {step.name} on different hidden tensors, which can only be added or multiplied."
        )
    return (
        f"applies {step.name} to a tensor that is not Gaussian, such as a sum with an activation "
        "or with x, a pooled activation, a depthwise convolution, or a sum after a gain that "
        "trains. Put the activation right after a linear layer or its norm, as pre-activation "
        "residual blocks do."
    )


@composite("prelu")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    return torch.where(input > 0, input, channelwise(input, weight, None))


@composite("hardsigmoid")
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Written out, since torch's own has no second derivative."""
    return (input + 3).clamp(0, 6) / 6
