"""The user's own activation, model or data, named by `_target_`."""

import functools
import inspect
import pydoc
from collections.abc import Callable
from typing import Any

import torch
from hydra.utils import instantiate

from nnrmt.config import Config
from nnrmt.errors import InputError


def resolve(group: str, config: Config) -> tuple[Callable[..., Any], Config]:
    """The target, and the other keys as its arguments. Those may have targets of their own."""
    name = config["_target_"]
    try:
        target = pydoc.locate(str(name))
        arguments = {key: value for key, value in config.items() if key != "_target_"}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            arguments = instantiate(arguments, _convert_="all") if arguments else {}
    except Exception as error:
        raise InputError(
            f"{group}._target_={name} fails to load ({_cause(error)}): mend it or its arguments."
        ) from error
    if not callable(target):
        raise InputError(
            f"{group}._target_={name} names no function or class: "
            "give file.name, for a file.py in the current folder or an installed module."
        )
    return target, arguments


def build(group: str, config: Config) -> Any:
    """Call the target. Whatever it draws at random is the same in every run."""
    target, arguments = resolve(group, config)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return target(**arguments)
    except Exception as error:
        raise InputError(
            f"{group}._target_={config['_target_']} failed ({_cause(error)}): "
            f"set each of its arguments as {group}.<name>=."
        ) from error


def activation_function(config: Config) -> Callable[..., Any]:
    """A function of z is bound to its arguments. A class or a factory is called with them."""
    target, arguments = resolve("activation", config)
    if inspect.isclass(target) or (inspect.isfunction(target) and _is_factory(target, arguments)):
        return build("activation", config)
    return functools.partial(target, **arguments) if arguments else target


def _is_factory(function: Callable[..., Any], arguments: Config) -> bool:
    try:
        inspect.signature(function).bind_partial(torch.zeros(()), **arguments)
    except TypeError:
        return set(arguments) <= set(inspect.signature(function).parameters)
    return False


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
