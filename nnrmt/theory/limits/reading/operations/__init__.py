"""One function for each kind of call that a model may make, and the choice among them.

To add a layer that can be written with the calls known here, write it in `layers`, as plain torch
code. Anything else is a `primitive`, which makes nodes from the labels of its operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nnrmt.theory.limits.reading.book import Call
from nnrmt.theory.limits.reading.laws import looks_drawn

# Importing these enters their functions in the registry.
from nnrmt.theory.limits.reading.operations import arithmetic, layers, means, moves  # noqa: F401
from nnrmt.theory.limits.reading.operations.entrywise import entrywise, is_entrywise
from nnrmt.theory.limits.reading.operations.registry import COMPOSITES, PRIMITIVES
from nnrmt.theory.limits.reading.operations.unweighted import of_data, of_fixed
from nnrmt.theory.limits.reading.operations.weights import WEIGHTED
from nnrmt.theory.limits.reading.values import Data, Fixed, Hidden, Refusal, Unreadable, Value


def composite_for(call: Call) -> Callable[..., Any] | None:
    """The simpler calls that stand for this one, if it has to do with parameters."""
    if call.name not in COMPOSITES or call.operands(Unreadable):
        return None
    is_of_parameters = not call.operands(Data) and any(f.name for f in call.operands(Fixed))
    return COMPOSITES[call.name] if is_of_parameters or _is_hidden(call) else None


def values_of(call: Call) -> Sequence[Value]:
    """What each of the call's results is."""
    if unreadable := call.operands(Unreadable):
        return unreadable[:1] * len(call.results)
    if not torch.is_grad_enabled() and any(value.trains for value in call.values.values()):
        raise Refusal(
            "works on parameters that train under no_grad or in an autograd.Function, whose "
            "gradient cannot be seen. Freeze those parameters, or use plain torch calls."
        )
    if not _is_hidden(call):
        return of_data(call) if call.operands(Data) else of_fixed(call)
    rule = PRIMITIVES.get(call.name, entrywise if is_entrywise(call.name) else None)
    if rule is None or not call.results:
        raise call.unknown()
    found = call.through(rule, call)
    return found if isinstance(found, list) else [found]


def _is_hidden(call: Call) -> bool:
    """Whether the result depends on x and on random weights.

    A frozen matrix that meets the data is a layer if it is a parameter or looks drawn. Any other,
    such as a filter or a change of basis, belongs to the data.
    """
    if call.operands(Hidden) or not call.operands(Data):
        return bool(call.operands(Hidden))
    if call.name not in WEIGHTED.split():
        return any(fixed.trains for fixed in call.operands(Fixed))
    return any(
        isinstance(fixed := call.value(tensor), Fixed) and (fixed.name or looks_drawn(tensor))
        for tensor in call.tensors
    )
