"""Entrywise functions. Those that follow one another on one Gaussian tensor are one activation."""

import functools
from typing import Any

import torch
from torch import Tensor

from nnrmt.theory.limits.graph import Marginals, Node
from nnrmt.theory.limits.reading.book import Call
from nnrmt.theory.limits.reading.formula import Constant, Formula, Step, unwind
from nnrmt.theory.limits.reading.laws import constant_of
from nnrmt.theory.limits.reading.layout import PADDING
from nnrmt.theory.limits.reading.values import Fixed, Hidden, Refusal
from nnrmt.theory.limits.rules import Entrywise, Statistic

# The entrywise functions that torch does not tag as such.
_UNTAGGED = """hardswish softsign tanhshrink log_sigmoid logsigmoid rrelu rpow arctan arcsinh
    absolute special_erf special_erfc special_expit special_ndtr special_log_ndtr special_sinc
    special_expm1 special_log1p greater less greater_equal less_equal invert and or long int bool"""

DEPENDENT = (
    "combines branches that depend on the same weights. One of them must end in a linear layer "
    "or a convolution of its own."
)


@functools.cache
def is_entrywise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = [getattr(packet, o) for o in getattr(packet, "overloads", list)()]
    return name in _UNTAGGED.split() or any(torch.Tag.pointwise in o.tags for o in overloads)


def entrywise(call: Call, *args: Any, **kwargs: Any) -> Hidden:
    def operand(arg: Any) -> Any:
        value = call.value(arg)
        if value is None or isinstance(value, Hidden):
            return value or arg
        if isinstance(value, Fixed) and not value.rate and (c := constant_of(arg)) is not None:
            return Constant(c)
        raise Refusal(
            f"calls {call.name} with a second tensor that trains, varies or depends on x. An "
            "activation may only hold frozen numbers, besides gains and biases."
        )

    if len(call.results) > 1 or any(t.numel() > call.result.numel() for t in call.tensors):
        raise call.unknown()  # max, for one, also reduces
    return apply_step(
        call, Step(call.name, call.function, args, (*kwargs.items(),)).mapped(operand)
    )


def apply_step(call: Call, step: Step) -> Hidden:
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


def joined(call: Call, step: Step) -> Node:
    """The node that a step makes of other nodes."""
    operands: list[Node] = step.operands(Node)
    if all(node.is_shared for node in operands):
        return _of_statistics(step, operands)
    if found := unwind(operands, call.book.steps, lambda node: node.centre is not None):
        base, earlier = found
        formula = Formula.of(base, [*earlier, (None, step)])
        node: Node = Entrywise(base, formula.curves, trains=any(formula.trained()))
        call.note(node, formula.__name__)
        call.book.uses[node] += [use for n, _ in earlier for use in call.book.uses[n]]  # type: ignore[index]
    else:
        node = Node(*operands)
        call.book.refusals[node] = f"{call.place.described} {_objection(step, operands)}"
    call.book.steps[node] = step
    return node


def are_alike(a: Hidden, b: Hidden) -> bool:
    """Whether each entry of one has the part, position and feature of that entry of the other."""
    is_equal = a.labels is b.labels or a.labels.equal(b.labels)
    return is_equal and [p.positions for p in a.parts] == [p.positions for p in b.parts]


def require_no_padding(h: Hidden) -> None:
    if h.labels.min() == PADDING:
        raise Refusal("works on zero padding. Pad just before convolving or pooling.")


def _of_statistics(step: Step, operands: list[Node]) -> Statistic:
    if any(node.trains for node in operands):
        raise Refusal(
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
        "or with x, a pooled activation, or a sum after a gain that trains. Put the activation "
        "right after a linear layer or its norm, as pre-activation residual blocks do."
    )
