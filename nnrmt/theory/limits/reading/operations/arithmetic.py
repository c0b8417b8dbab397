"""Sums and products: with a bias or a gain, with another branch, or with the data."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.reading.book import Call, Use
from nnrmt.theory.limits.reading.formula import Constant, Step
from nnrmt.theory.limits.reading.laws import Law, bias_law, constant_of, weight_law
from nnrmt.theory.limits.reading.layout import (
    FEATURE,
    PART,
    POSITION,
    SAMPLE,
    as_table,
    at_positions,
)
from nnrmt.theory.limits.reading.operations.entrywise import (
    DEPENDENT,
    are_alike,
    joined,
    require_no_padding,
)
from nnrmt.theory.limits.reading.operations.registry import primitive
from nnrmt.theory.limits.reading.values import Data, Fixed, Hidden, Refusal
from nnrmt.theory.limits.rules import Product, Scale, Shift, Sum


@primitive("add mul")
def arithmetic(call: Call, input: Any, other: Any, alpha: float = 1) -> Hidden:
    """The layers have left only alpha=1."""
    first, second = sorted([input, other], key=lambda arg: _rank(call.value(arg)))
    h = _spread(call, first, second)
    if isinstance(call.value(second), Data | Hidden):
        return _of_branches(call, h, _spread(call, second, h))
    make = _shift if call.name == "add" else _scale
    fixed = call.value(second)
    return Hidden(
        tuple(make(call, h, second, fixed if isinstance(fixed, Fixed) else None)), h.labels
    )


def _rank(value: Any) -> int:
    return 0 if isinstance(value, Hidden) else 1 if isinstance(value, Data) else 2


def _spread(call: Call, tensor: Tensor, partner: Any) -> Hidden:
    """An operand in the shape of the result. Data have their features where the partner has."""
    value, shape = call.traced(tensor), call.result.shape
    if isinstance(value, Data):
        marks = FEATURE.of(partner.labels) if isinstance(partner, Hidden) else None
        marks = call.fixed(partner).entries.indices() if marks is None else marks
        varying = (a for a in range(-1, -marks.ndim - 1, -1) if marks.diff(dim=a).any())
        axis = next(varying, None)
        value = call.book.as_hidden(value, axis if axis and -axis <= tensor.ndim else None)
    require_no_padding(value)
    return value if value.labels.shape == shape else Hidden(value.parts, value.labels.expand(shape))


def _scale(call: Call, h: Hidden, gain: Any, fixed: Fixed | None) -> Iterator[Node]:
    factor = constant_of(gain)
    if factor is None:
        raise Refusal(
            "multiplies by gains that differ between entries, as those of a trained norm do. Pass "
            "the model as it was initialised, with constant gains."
        )
    rate, use = (fixed.rate, Use(call.place, fixed, gain)) if fixed else (0.0, None)
    if rate and gain.numel() == 1:
        raise _one_number(fixed)
    for part, classes in zip(h.parts, _classes(h, fixed if rate else None), strict=True):
        node = Scale(part, factor, rate, classes)
        call.book.steps[node] = Step("mul", torch.mul, (part, Constant(factor, rate, classes)))
        if use and rate:
            call.book.uses[node].append(use)
        if (rate or factor != 1) and not node.is_shared:
            call.note(
                node, "gain" if rate else "scale", f"{factor:.4g}", fixed.name if fixed else ""
            )
        yield node


def _shift(call: Call, h: Hidden, bias: Any, fixed: Fixed | None) -> Iterator[Node]:
    """A bias whose entries are equal is that number, unless its layer has only one output."""
    offset, rate = constant_of(bias), fixed.rate if fixed else 0.0
    if fixed and fixed.name and not FEATURE.of(h.labels).any():
        offset = None
    use = Use(call.place, fixed, bias) if fixed and (rate or offset is None) else None
    sharing = _classes(h, use.fixed if use else None)
    law = Law(offset, 0.0) if offset is not None else _law(bias, sharing)
    variance = law.variance * call.book.pooling.ratio(fixed.name if fixed else "")
    for part, classes in zip(h.parts, sharing, strict=True):
        node = Shift(part, law.mean, variance, rate, classes)
        call.book.laws[node] = law
        if not variance:
            call.book.steps[node] = Step(
                "add", torch.add, (part, Constant(law.mean, rate, classes))
            )
        if use:
            call.book.uses[node].append(use)
            numbers = f"mean {law.mean:.4g}, " * bool(law.mean) + f"variance {variance:.4g}"
            call.note(node, "bias", numbers + ", frozen" * (not rate), use.fixed.name)
        elif law.mean and not node.is_shared:
            call.note(node, "shift", f"{law.mean:.4g}")
        yield node


def _law(bias: Tensor, sharing: list[Tensor | None]) -> Law:
    """A bias that differs between positions must be independent between them, as weights are."""
    if all(classes is None for classes in sharing):
        return bias_law(bias)
    table = bias.squeeze()
    return weight_law(table.reshape(len(table), -1))


def _classes(h: Hidden, fixed: Fixed | None) -> list[Tensor | None]:
    """For each part, the classes of positions that share the entries of a parameter."""
    if fixed is None:
        return [None] * len(h.parts)
    indices = fixed.entries.indices().expand(h.labels.shape)
    found = []
    for part, (labels, entries) in zip(h.parts, _by_part(h, indices), strict=True):
        positions, features = POSITION.of(labels), FEATURE.of(labels)
        least = entries.new_full((part.positions,), int(entries.max()))
        classes = least.scatter_reduce_(0, positions, entries, "amin").unique(return_inverse=True)[
            1
        ]
        keys = classes[positions] * (features.max() + 1) + features
        if as_table(keys, entries) is None or as_table(entries, keys) is None:
            raise _one_number(fixed)
        found.append(None if classes[positions].eq(classes[positions[0]]).all() else classes)
    return found


def _one_number(fixed: Fixed | None) -> Refusal:
    name = repr(fixed.name) if fixed and fixed.name else "a gain or a bias"
    return Refusal(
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
            raise Refusal("slices a concatenation. Use the tensor that went into it instead.")
        yield h.labels[inside], other[inside]


def _of_branches(call: Call, a: Hidden, b: Hidden) -> Hidden:
    if are_alike(a, b):
        return Hidden(
            tuple(_combined(call, *pair) for pair in zip(a.parts, b.parts, strict=True)), a.labels
        )
    for lead, other in [(a, b), (b, a)]:
        partners = [
            _partner(p, *found, other)
            for p, found in zip(lead.parts, _by_part(lead, other.labels), strict=True)
        ]
        if all(partners):
            pairs = [(p, q) for p, q in zip(lead.parts, partners, strict=True) if q]
            if any(p.sources & q.sources for p, q in pairs):
                raise Refusal(DEPENDENT)
            return Hidden(tuple(_combined(call, *pair) for pair in pairs), lead.labels)
    raise Refusal(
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


def _combined(call: Call, a: Node, b: Node) -> Node:
    function: Callable[..., Tensor] = torch.add if call.name == "add" else torch.mul
    if a.sources & b.sources or (a.is_shared and b.is_shared):
        return joined(call, Step(call.name, function, (a, b)))
    node = Sum(a, b) if call.name == "add" else Product(a, b)
    if not (a.is_shared or b.is_shared):
        call.note(node, "sum of branches" if call.name == "add" else "product of branches")
    return node
