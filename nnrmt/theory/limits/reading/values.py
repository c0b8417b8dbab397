"""What a tensor of the forward pass can be: fixed, data, hidden, or beyond the rules."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nnrmt.theory.limits.graph import Node

Move = Callable[[Tensor], Tensor]


class Refusal(Exception):
    """A call that has no rule. The text continues a sentence whose subject is the layer."""


@dataclass(frozen=True)
class Entries:
    """Where a tensor's entries come from: a tensor of `shape`, rearranged by the `moves`."""

    shape: torch.Size
    moves: tuple[Move, ...] = ()

    def moved(self, move: Move) -> "Entries":
        return replace(self, moves=(*self.moves, move))

    def indices(self) -> Tensor:
        """For each entry, its flat index in the tensor that it comes from."""
        indices = torch.arange(self.shape.numel(), device="cpu").view(self.shape)
        for move in self.moves:
            indices = move(indices)
        return indices


@dataclass(frozen=True, eq=False)
class Fixed:
    """A tensor that does not depend on x: a parameter, a buffer, or a function of those.

    Attributes:
        origins: The `id` of each tensor that it was made from.
        name: That of the parameter, if there is one.
        rate: If it trains, the square of its derivative with respect to the parameter. Else 0.
        is_whole: Whether it holds each of the original entries exactly once.
    """

    origins: frozenset[int]
    entries: Entries
    name: str = ""
    rate: float = 0.0
    is_whole: bool = True

    @property
    def trains(self) -> bool:
        return self.rate > 0


@dataclass(frozen=True, eq=False)
class Expression:
    """The output number `index` of `function`, whose arguments hold further expressions.

    Without a function it is the tensor number `index` of the samples.
    """

    index: int
    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True, eq=False)
class Data:
    """A function of x alone. `expression` gives it, and it holds the `entries` of `origin`."""

    expression: Expression
    origin: Expression
    entries: Entries
    trains = False


@dataclass(frozen=True, eq=False)
class Hidden:
    """A tensor that depends on random weights. `labels` say which of the `parts` is where."""

    parts: tuple[Node, ...]
    labels: Tensor

    @property
    def trains(self) -> bool:
        return any(part.trains for part in self.parts)


@dataclass(frozen=True, eq=False)
class Unreadable:
    """The result of a call that has no rule. That matters only if a kernel depends on it."""

    reason: str
    trains = False


Value: TypeAlias = Fixed | Data | Hidden | Unreadable


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """`value` with `change(leaf)` for each leaf of its lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item) for item in value)
    if type(value) is dict:
        return {key: map_leaves(change, item) for key, item in value.items()}
    return change(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if type(value) is dict else value
    is_nested = isinstance(value, list | tuple) or type(value) is dict
    return [tensor for item in items for tensor in tensors_in(item)] if is_nested else []
