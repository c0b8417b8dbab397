"""Calls that involve no hidden tensor: on the data alone, or on parameters and buffers alone."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from nnrmt.theory.limits.reading.book import Call
from nnrmt.theory.limits.reading.laws import constant_of
from nnrmt.theory.limits.reading.operations.moves import RESHAPES, SELECTIONS, is_copy, moved
from nnrmt.theory.limits.reading.values import (
    Data,
    Entries,
    Expression,
    Fixed,
    Refusal,
    map_leaves,
)


def of_data(call: Call) -> list[Data]:
    """Any function of the data will do, since it is simply redone on all the samples."""

    def recorded(arg: Any) -> Any:
        if isinstance(value := call.value(arg), Data):
            return value.expression
        return arg.detach().clone() if isinstance(arg, Tensor) else arg

    first, *others = call.values.values()
    arguments, found = map_leaves(recorded, (call.args, call.kwargs)), []
    for index, result in enumerate(call.results):
        expression = Expression(index, call.function, arguments)
        is_plain = isinstance(first, Data) and not any(isinstance(v, Data) for v in others)
        entries = _followed(call, first.entries, index) if is_plain else None  # type: ignore[union-attr]
        if isinstance(first, Data) and entries:
            found.append(Data(expression, first.origin, entries))
        else:
            found.append(Data(expression, expression, Entries(result.shape)))
    return found


def of_fixed(call: Call) -> list[Fixed]:
    """A parameter that trains may be moved and scaled. Of a frozen one, any function will do."""
    return [_derived(call, i, result) for i, result in enumerate(call.results)]


def _derived(call: Call, index: int, result: Tensor) -> Fixed:
    if not (operands := [(tensor, call.fixed(tensor)) for tensor in call.tensors]):
        return Fixed(frozenset([id(result)]), Entries(result.shape))
    tensor, lead = max(operands, key=lambda operand: (operand[1].rate > 0, operand[0].numel()))
    if call.name == "embedding" and call.kwargs["padding_idx"] is None:
        rows, table = call.args[0].cpu(), call.fixed(call.args[1])
        return replace(table, entries=table.entries.moved(lambda t: t[rows]), is_whole=False)
    if tensor is operands[0][0] and (entries := _followed(call, lead.entries, index)):
        rate = 0.0 if call.name in ("detach", "data") else lead.rate
        is_whole = lead.is_whole and result.numel() == tensor.numel()
        return replace(lead, entries=entries, rate=rate, is_whole=is_whole)
    if (factor := _factor(call, tensor, result)) is not None:
        return replace(lead, rate=lead.rate * factor**2)
    if lead.rate:
        raise Refusal(
            f"applies {call.name} to the parameter {lead.name!r}, as weight_norm or a mask does. "
            "A parameter that trains may only be reshaped and multiplied by a number: remove "
            "the parametrisation, or freeze it."
        )
    origins = frozenset().union(*(fixed.origins for t, fixed in operands if t.numel() > 1))
    return Fixed(origins, Entries(result.shape))


def _followed(call: Call, entries: Entries, index: int) -> Entries | None:
    """The entries of a result, if the call only copies or moves those of its first argument."""
    if is_copy(call) or call.name in ("detach", "data"):
        return entries
    if call.args and call.name in f"{RESHAPES} {SELECTIONS}".split():
        return entries.moved(partial(lambda index, labels: moved(call, labels)[index], index))
    return None


def _factor(call: Call, tensor: Tensor, result: Tensor) -> float | None:
    """The derivative of a result that is `tensor` times or plus a frozen number."""
    others = [arg for arg in call.args if arg is not tensor]
    if call.name not in ("add", "mul") or len(others) != 1 or result.shape != tensor.shape:
        return None
    fixed, number = call.value(others[0]), constant_of(others[0])
    if number is None or (isinstance(fixed, Fixed) and fixed.rate):
        return None
    return number if call.name == "mul" else 1.0
