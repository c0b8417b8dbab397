"""The user's own activation, model or data. `_target_` names it or, from Python, holds it."""

import contextlib
import functools
import inspect
import pydoc
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.randomness import seeded_globals
from nnrmt.reporting.record import Record
from nnrmt.running.config import Config
from nnrmt.running.fingerprint import imported

_loaded: dict[Path, str] = {}  # the digest that each source had when this process last loaded it


@contextlib.contextmanager
def importing_from(folder: Path, record: Record) -> Iterator[None]:
    """Work in the user's folder, with their sources as they are now, and keep the run's `imported`.

    Unlike `python -m`, a console script and a launcher's worker cannot import from there. And a
    sweep's process outlives its jobs, so it may hold a module whose file has since been edited.
    """
    known = record["imported"] = imported(record["config"], folder)
    digests = {(folder / name).resolve(): each for name, each in (record["files"] | known).items()}
    if any(_loaded.get(path, digest) != digest for path, digest in digests.items()):
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if file and Path(file).resolve() in digests:
                del sys.modules[name]
    _loaded.update(digests)
    sys.path.insert(0, str(folder))
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        record["imported"] = imported(record["config"], folder) | record["imported"]
        _loaded.update({(folder / name).resolve(): d for name, d in record["imported"].items()})
        with contextlib.suppress(ValueError):  # a plug-in may have replaced the whole path
            sys.path.remove(str(folder))


def resolve(group: str, config: Config) -> tuple[Callable[..., Any], Config]:
    """The target, and the other keys as its arguments. Those may have targets of their own."""
    name = config["_target_"]
    try:
        target = pydoc.locate(name) if isinstance(name, str) else name
        arguments = {key: value for key, value in config.items() if key != "_target_"}
        if _has_target(arguments):
            from hydra.utils import instantiate  # nothing else that Python calls needs Hydra

            with seeded_globals(0):
                arguments = instantiate(arguments, _convert_="all")
    except Exception as error:
        raise InputError(
            f"{group}._target_={name} fails to load ({cause_of(error)}): mend it or its arguments."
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
        with seeded_globals(0):
            return target(**arguments)
    except Exception as error:
        raise InputError(
            f"{group}._target_={config['_target_']} failed ({cause_of(error)}): "
            f"set each of its arguments as {group}.<name>=."
        ) from error


def activation_function(config: Config) -> Callable[..., Any]:
    """A function of z is bound to its arguments. A class or a factory is called with them."""
    target, arguments = resolve("activation", config)
    if inspect.isclass(target) or (inspect.isfunction(target) and _is_factory(target, arguments)):
        return build("activation", config)
    return functools.partial(target, **arguments) if arguments else target


def _has_target(value: Any) -> bool:
    if isinstance(value, dict):
        return "_target_" in value or _has_target(list(value.values()))
    return isinstance(value, list) and any(map(_has_target, value))


def _is_factory(function: Callable[..., Any], arguments: Config) -> bool:
    try:
        inspect.signature(function).bind_partial(torch.zeros((), device="cpu"), **arguments)
    except TypeError:
        return set(arguments) <= set(inspect.signature(function).parameters)
    return False
