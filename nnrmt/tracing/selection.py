"""The tensor whose kernel is wanted, out of whatever a model returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch

Select = Callable[..., Any] | str | int | None


def selected(output: Any, batch: Batch, select: Select) -> Any:
    """`output[select]` for a key or an index, or else `select(output)`.

    A function of two arguments gets the batch too, in the form of x, to pool under its mask.
    """
    if select is None:
        return output
    if isinstance(output, Tensor) and not callable(select):
        raise InputError(
            f"select={select!r} names an item, but the model returns one tensor. For a part of "
            "it, pass a function, such as select=lambda out: out[:, 0]."
        )
    try:
        if not callable(select):
            return output[select]
        if _takes_inputs(select):
            return select(output, batch.kwargs or (batch.args if batch.args[1:] else batch.args[0]))
        return select(output)
    except (LookupError, AttributeError, TypeError) as error:
        raise InputError(
            f"`select` fails with {type(error).__name__}: {error}. The model returns "
            f"{describe_output(output)}. Pass a key, an index or a function of that."
        ) from error


def describe_output(output: Any) -> str:
    """What a model returns, as error messages name it."""
    kind = type(output).__name__
    if isinstance(output, Tensor):
        return f"a tensor of {output.dtype} and shape {tuple(output.shape)}"
    keys = output if isinstance(output, Mapping) else getattr(output, "_fields", None)
    if keys is not None:
        return f"{kind} with the keys {', '.join(map(repr, keys))}"
    if isinstance(output, tuple | list):
        return f"{kind} with the items {', '.join(map(str, range(len(output))))}"
    return kind


def _takes_inputs(select: Callable[..., Any]) -> bool:
    if not inspect.isfunction(select):
        return False
    return select.__code__.co_argcount - len(select.__defaults__ or ()) == 2
