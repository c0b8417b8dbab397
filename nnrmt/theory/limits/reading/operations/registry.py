"""The operations, by the names of their torch functions, without underscores at either end."""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Called with the `Call` and then its own arguments. It returns the value of each result.
PRIMITIVES: dict[str, Callable[..., Any]] = {}
# Called in place of the function, and read in turn. NotImplemented leaves the call as it is.
COMPOSITES: dict[str, Callable[..., Any]] = {}


def primitive(names: str) -> Callable[[F], F]:
    return _entered_in(PRIMITIVES, names)


def composite(names: str) -> Callable[[F], F]:
    return _entered_in(COMPOSITES, names)


def _entered_in(table: dict[str, Callable[..., Any]], names: str) -> Callable[[F], F]:
    def enter(function: F) -> F:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return enter
