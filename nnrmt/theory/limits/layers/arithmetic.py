"""Sums and products: with a bias or a gain, with another branch, or with the data.

The `rate` of a parameter is the square of the factor by which it enters, or 0 if it does not train.
Its `classes` number the positions so that those which share its entries have one number. With None,
all positions share them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.calls import (
    FEATURE,
    PART,
    POSITION,
    SAMPLE,
    Data,
    Hidden,
    Static,
    TorchCall,
    Use,
    as_table,
    composite,
    in_rows,
    primitive,
    require_no_padding,
)
from nnrmt.theory.limits.graph import (
    Affine,
    Constant,
    Marginals,
    Node,
    NoRule,
    SecondMoments,
    Step,
    sharing,
    total,
)
from nnrmt.theory.limits.initialisation import EntryLaw, bias_law, constant_of, weight_law
from nnrmt.theory.limits.layers.activations import DEPENDENT, are_alike, joined
from nnrmt.theory.limits.layers.inputs import as_hidden
from nnrmt.theory.limits.layers.mixing import lies_along_positions, mix, sum_of_mixings
from nnrmt.theory.limits.layers.pooling import at_positions


class Scale(Node):
    """A gain γ that is the same for all features: C′ = γ²C and T′ = γ²T + rate·C."""

    def __init__(
        self, h: Node, factor: float, rate: float = 0.0, classes: Tensor | None = None
    ) -> None:
        super().__init__(h)
        self.factor, self.rate, self.classes = factor, rate, classes
        self.is_centred, self.trains = h.is_centred, h.trains or rate > 0
        if h.centre is not None and not rate:  # a gain's gradient is the feature's own value
            self.centre = factor * h.centre

    def mean(self, known: Marginals) -> Tensor:
        return self.factor * known.mean(self.inputs[0])

    def affine(self) -> Affine | None:
        return Affine(self.factor**2, self.rate) if self.classes is None else None

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        c, t, parallel = Affine(self.factor**2).apply(inputs[0])
        own = inputs[0].c * (self.rate * sharing(tile, self.classes))
        return SecondMoments(c, total(t, own), parallel)


class Shift(Node):
    """A bias of mean m and variance v: C′ = C + m(μ + μ′) + m² + v, and T′ = T + rate."""

    def __init__(
        self,
        h: Node,
        offset: float,
        variance: float = 0.0,
        rate: float = 0.0,
        classes: Tensor | None = None,
        kurtosis: float = 3.0,
    ) -> None:
        super().__init__(h)
        self.kurtosis = kurtosis
        self.offset, self.variance, self.rate, self.classes = offset, variance, rate, classes
        self.is_centred, self.trains = h.is_centred and not offset, h.trains or rate > 0
        self.centre = None if h.centre is None else h.centre + offset
        if variance:
            self.sources, self.is_shared = h.sources | {self.serial}, False

    def mean(self, known: Marginals) -> Tensor:
        return known.mean(self.inputs[0]) + self.offset

    def affine(self) -> Affine | None:
        if self.classes is not None or (self.offset and not self.inputs[0].is_centred):
            return None
        return Affine(offset=self.offset**2 + self.variance, tangent_offset=self.rate)

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        ((c, t, parallel),), (h,) = inputs, self.inputs
        shared = sharing(tile, self.classes)
        if self.rate:
            t = (c.new_zeros(()).expand_as(c) if t is None else t) + self.rate * shared
        if not (self.offset or self.variance):
            return SecondMoments(c, t, parallel)
        c = c + (self.offset**2 + self.variance * shared)
        if self.offset and not h.is_centred:
            for mean in tile.sides(known.mean(h)):
                c.add_(mean, alpha=self.offset)
        return SecondMoments(c, t)


class Sum(Node):
    """The sum of two independent tensors: C′ = C₁ + C₂ + μ₁μ₂′ + μ₂μ₁′ and T′ = T₁ + T₂."""

    def __init__(self, first: Node, second: Node) -> None:
        super().__init__(first, second)
        self.is_centred = first.is_centred and second.is_centred
        if first.centre is not None and second.centre is not None:
            self.centre = first.centre + second.centre

    def mean(self, known: Marginals) -> Tensor:
        return known.mean(self.inputs[0]) + known.mean(self.inputs[1])

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        first, second = inputs
        c = first.c + second.c
        if not any(node.is_centred for node in self.inputs):
            (a, a2), (b, b2) = (tile.sides(known.mean(node)) for node in self.inputs)
            c.addcmul_(a, b2).addcmul_(b, a2)
        return SecondMoments(c, total(first.t, second.t))


class Product(Node):
    """The product of two independent tensors: C′ = C₁C₂ and T′ = T₁C₂ + C₁T₂."""

    def __init__(self, first: Node, second: Node) -> None:
        super().__init__(first, second)
        self.is_centred = first.is_centred or second.is_centred
        for gaussian, other in [(first, second), (second, first)]:
            if gaussian.centre == 0 and other.is_shared and not other.trains:
                self.centre = 0.0

    def mean(self, known: Marginals) -> Tensor:
        return known.mean(self.inputs[0]) * known.mean(self.inputs[1])

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        first, second = inputs
        terms = (a.t * b.c for a, b in [(first, second), (second, first)] if a.t is not None)
        return SecondMoments(first.c * second.c, total(*terms))


@primitive("add mul")
def arithmetic(call: TorchCall, input: Any, other: Any, alpha: float = 1) -> Hidden:
    """Reads a sum or a product. The composite `add` has already dealt with any alpha but 1."""
    first, second = sorted([input, other], key=lambda arg: _rank(call.value(arg)))
    h = _spread(call, first, second)
    if isinstance(call.value(second), Data | Hidden):
        return _of_branches(call, h, _spread(call, second, h))
    static = value if isinstance(value := call.value(second), Static) else None
    if call.name == "mul" and static and (axis := _axis_of_positions(h, second, static)):
        factors = second.detach().movedim(axis, -1).flatten()[: second.shape[axis]]
        return mix(call, h, axis, sparse.diags_array(factors.cpu().double().numpy()))
    if call.name == "mul":
        return Hidden(tuple(_scale(call, h, second, static)), h.labels)
    return Hidden(tuple(_shift(call, h, first, second, static)), h.labels)


@composite("add")
def add(input: Any, other: Any, alpha: float = 1) -> Tensor:
    return NotImplemented if alpha == 1 else input + other * alpha


@composite("multiply")
def multiply(input: Any, other: Any) -> Tensor:
    return input * other


@composite("sub subtract")
def sub(input: Any, other: Any, alpha: float = 1) -> Tensor:
    return input + other * -alpha


@composite("rsub")
def rsub(input: Any, other: Any, alpha: float = 1) -> Tensor:
    return input * -alpha + other


@composite("neg negative")
def neg(input: Tensor) -> Tensor:
    return input * -1


@composite("div divide true_divide")
def div(input: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode:
        return NotImplemented
    return input * (other.reciprocal() if isinstance(other, Tensor) else 1 / other)


@composite("rdiv")
def rdiv(input: Tensor, other: Any) -> Tensor:
    return input.reciprocal() * other


def _rank(value: Any) -> int:
    """Sorts the operands so that a hidden tensor comes first, and one that is static last."""
    return 0 if isinstance(value, Hidden) else 1 if isinstance(value, Data) else 2


def _spread(call: TorchCall, tensor: Tensor, partner: Any) -> Hidden:
    """An operand broadcast to the result. Data take the axis of their features from the partner."""
    value, shape = call.traced(tensor), call.result.shape
    if isinstance(value, Data):
        marks = FEATURE.of(partner.labels) if isinstance(partner, Hidden) else None
        marks = call.static(partner).entries.indices() if marks is None else marks
        varying = (a for a in range(-1, -marks.ndim - 1, -1) if marks.diff(dim=a).any())
        axis = next(varying, None)
        value = as_hidden(call.trace, value, axis if axis and -axis <= tensor.ndim else None)
    require_no_padding(value)
    return value if value.labels.shape == shape else Hidden(value.parts, value.labels.expand(shape))


def _axis_of_positions(h: Hidden, gain: Tensor, static: Static) -> int | None:
    """The axis, if a fixed gain varies along the positions alone, as a graph's degrees do."""
    axes = [axis for axis in range(-gain.ndim, 0) if gain.diff(dim=axis).any()]
    is_fixed = not static.name and len(axes) == 1
    return axes[0] if is_fixed and lies_along_positions(h, axes[0]) else None


def _scale(call: TorchCall, h: Hidden, gain: Any, static: Static | None) -> Iterator[Node]:
    """The nodes of h times a constant gain, one for each part of h."""
    factor = constant_of(gain)
    if factor is None:
        raise NoRule(
            "multiplies by gains that differ between entries, as those of a trained norm do. Pass "
            "the model as it was initialised, with constant gains."
        )
    rate, use = (static.rate, Use(call.place, static, gain)) if static else (0.0, None)
    if rate and gain.numel() == 1:
        raise _one_number(static)
    for part, classes in zip(h.parts, _classes(h, static if rate else None), strict=True):
        node = Scale(part, factor, rate, classes)
        node.step = Step("mul", torch.mul, (part, Constant(factor, rate, classes)))
        if use and rate:
            call.trace.uses[node].append(use)
        if (rate or factor != 1) and not node.is_shared:
            call.note(
                node, "gain" if rate else "scale", f"{factor:.4g}", static.name if static else ""
            )
        yield node


def _shift(
    call: TorchCall, h: Hidden, values: Tensor, bias: Any, static: Static | None
) -> Iterator[Node]:
    """The nodes of h plus a bias, one for each part of h, whose tensor holds the `values`.

    A bias whose entries are all equal is that constant, unless its layer has only one output.
    """
    offset, rate = constant_of(bias), static.rate if static else 0.0
    if static and static.name and not FEATURE.of(h.labels).any():
        offset = None
    use = Use(call.place, static, bias) if static and (rate or offset is None) else None
    sharing = _classes(h, use.static if use else None)
    fan_in = call.trace.fan_ins.get(h.parts[0])
    law = _law(bias, values, static, sharing, fan_in) if offset is None else EntryLaw(offset, 0.0)
    variance, kurtosis = call.trace.pooling.moments(static.name if static else "", law)
    for part, classes in zip(h.parts, sharing, strict=True):
        node = Shift(part, law.mean, variance, rate, classes, kurtosis)
        call.trace.laws[node] = law
        if not variance:
            node.step = Step("add", torch.add, (part, Constant(law.mean, rate, classes)))
        if use:
            call.trace.uses[node].append(use)
            numbers = f"mean {law.mean:.4g}, " * bool(law.mean) + f"variance {variance:.4g}"
            call.note(node, "bias", numbers + ", frozen" * (not rate), use.static.name)
        elif law.mean and not node.is_shared:
            call.note(node, "shift", f"{law.mean:.4g}")
        yield node


def _law(
    bias: Tensor,
    values: Tensor,
    static: Static | None,
    sharing: list[Tensor | None],
    fan_in: int | None,
) -> EntryLaw:
    """The law of a bias that is added to `values`.

    One that differs between positions must be independent between them, as weights are.
    """
    assert static is not None
    if any(classes is not None for classes in sharing):
        table = bias.squeeze()
        return weight_law(table.reshape(len(table), -1))
    bias, values = torch.broadcast_tensors(bias.detach(), values.detach())
    entries = static.entries.indices().expand(bias.shape)
    axes = [axis for axis in range(bias.ndim) if entries.diff(dim=axis).any()]
    _, once = np.unique(in_rows(entries, axes)[0][0].numpy(), return_index=True)
    return bias_law(in_rows(bias, axes)[0][0, once], in_rows(values, axes)[0][:, once], fan_in)


def _classes(h: Hidden, static: Static | None) -> list[Tensor | None]:
    """For each part, the classes of positions that share the entries of a parameter."""
    if static is None:
        return [None] * len(h.parts)
    indices = static.entries.indices().expand(h.labels.shape)
    found = []
    for part, (labels, entries) in zip(h.parts, _by_part(h, indices), strict=True):
        positions, features = POSITION.of(labels), FEATURE.of(labels)
        least = entries.new_full((part.positions,), int(entries.max()))
        classes = least.scatter_reduce_(0, positions, entries, "amin").unique(return_inverse=True)[
            1
        ]
        keys = classes[positions] * (features.max() + 1) + features
        if as_table(keys, entries) is None or as_table(entries, keys) is None:
            raise _one_number(static)
        found.append(None if classes[positions].eq(classes[positions[0]]).all() else classes)
    return found


def _one_number(static: Static | None) -> NoRule:
    name = repr(static.name) if static and static.name else "a gain or a bias"
    return NoRule(
        f"shares {name} between features, so its term in the kernel stays random at any width. "
        "Give each feature its own, or leave it out by freezing it or with parameters=."
    )


def _by_part(h: Hidden, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The labels of each part's entries, and the entries of `other` in the same places."""
    if len(h.parts) == 1:
        yield h.labels.flatten(), other.flatten()
        return
    for number in range(len(h.parts)):
        inside = PART.of(h.labels) == number
        if not inside.any():
            raise NoRule("slices a concatenation. Use the tensor that went into it instead.")
        yield h.labels[inside], other[inside]


def _of_branches(call: TorchCall, a: Hidden, b: Hidden) -> Hidden:
    """The sum or product of two hidden tensors, whose features must match one to one."""
    if are_alike(a, b):
        return Hidden(
            tuple(_combined(call, *pair) for pair in zip(a.parts, b.parts, strict=True)), a.labels
        )
    for lead, other in [(a, b), (b, a)]:
        entries = [*_by_part(lead, other.labels)]
        partners = [
            _partner(p, *found, other) for p, found in zip(lead.parts, entries, strict=True)
        ]
        if all(partners):
            triples = zip(lead.parts, partners, entries, strict=True)
            return Hidden(
                tuple(_of_slices(call, p, q, *e) for p, q, e in triples if q), lead.labels
            )
    raise NoRule(
        f"calls {call.name} on tensors whose samples or features do not match one to one. Give "
        "both branches the same features."
    )


def _partner(part: Node, labels: Tensor, met: Tensor, other: Hidden) -> Node | None:
    """The part of `other` whose entries `met` a part's `labels`, moved to that part's positions."""
    partner = other.parts[int(PART.of(met[0]))]
    positions = as_table(POSITION.of(labels), POSITION.of(met), part.positions)
    is_one = PART.of(met).eq(PART.of(met[0])).all() and SAMPLE.of(met).equal(SAMPLE.of(labels))
    mine, theirs = FEATURE.of(labels), FEATURE.of(met)
    is_matched = partner.is_shared or (
        not part.is_shared
        and as_table(mine, theirs) is not None
        and as_table(theirs, mine) is not None
    )
    return (
        at_positions(partner, positions)
        if is_one and is_matched and positions is not None
        else None
    )


def _of_slices(call: TorchCall, a: Node, b: Node, *labels: Tensor) -> Node:
    """The sum or product of two nodes, of which the entries with these labels meet.

    Different features of one layer are independent, so slices that do not overlap are too.
    """
    if b.is_shared:
        return _combined(call, a, b)
    features = [FEATURE.of(some) for some in labels]
    if features[0].equal(features[1]) and not a.sources & b.sources:
        return _combined(call, a, b)
    mine, theirs = (
        {source: node.borrowed.get(source, own.unique()) for source in node.sources}
        for node, own in zip((a, b), features, strict=True)
    )
    for source in a.sources & b.sources:
        first, second = mine[source], theirs[source]
        if source == "data" or first is None or second is None or torch.isin(first, second).any():
            raise NoRule(DEPENDENT)
        theirs[source] = torch.cat([first, second])
    node = _of_independent(call, a, b)
    node.borrowed = a.borrowed | theirs
    return node


def _combined(call: TorchCall, a: Node, b: Node) -> Node:
    function: Callable[..., Tensor] = torch.add if call.name == "add" else torch.mul
    if not (a.sources & b.sources or (a.is_shared and b.is_shared)):
        return _of_independent(call, a, b)
    mixing = sum_of_mixings(a, b) if call.name == "add" else None
    return mixing or joined(call, Step(call.name, function, (a, b)))


def _of_independent(call: TorchCall, a: Node, b: Node) -> Node:
    node = Sum(a, b) if call.name == "add" else Product(a, b)
    if not (a.is_shared or b.is_shared):
        call.note(node, "sum of branches" if call.name == "add" else "product of branches")
    return node
