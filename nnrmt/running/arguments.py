"""A group's keys as the arguments of a function. A key that nothing takes is refused."""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any

from nnrmt.numerics.checks import unknown_key
from nnrmt.running.options import Config


def refuse_unknown(prefix: str, config: Config, known: Collection[str]) -> None:
    if (key := next((key for key in config if key not in known), None)) is not None:
        raise unknown_key(f"{prefix}{key}", config[key], [prefix + name for name in known])


def call(
    group: str,
    function: Callable[..., Any],
    config: Config,
    also: Iterable[str] = (),
    but: Collection[str] = (),
    **given: Any,
) -> Any:
    """`also` are keys that something else takes, and `but` parameters that are no keys."""
    takes = parameters(function, [*but, *given])
    refuse_unknown(f"{group}.", config, ["name", *takes, *also])
    return function(**only(config, takes), **given)


def parameters(function: Callable[..., Any], but: Collection[str]) -> list[str]:
    return [name for name in inspect.signature(function).parameters if name not in but]


def only(config: Config, keys: Collection[str]) -> Config:
    return {key: value for key, value in config.items() if key in keys}


def split(config: Config, keys: Collection[str]) -> tuple[Config, Config]:
    return only(config, keys), only(config, set(config) - set(keys))
