"""The files of conf/ and experiments/, which state every default once."""

import copy
import functools
import importlib.util
import re
from pathlib import Path
from typing import Any

import yaml

from nnrmt.numerics.checks import one_of

Config = dict[str, Any]

# A wheel holds the two folders inside the package, and a checkout holds them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, EXPERIMENTS = _HOME / "conf", _HOME / "experiments"
GROUPS = ("study", "activation", "weights", "model", "data")
PLUGGABLE = ("activation", "model", "data")


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as Hydra does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
)


def options(group: str) -> dict[str, Path]:
    """The files of a config group, or of the presets, by name."""
    folder = EXPERIMENTS if group == "experiment" else CONF / group
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def base() -> Config:
    """The keys outside the groups, with their defaults."""
    config = _read(CONF / "config.yaml")
    return {key: value for key, value in config.items() if key not in ("defaults", "hydra")}


def default_choices(preset: str | None = None) -> dict[str, str]:
    """The option of each group, for a run that names none."""
    lists = [_read(CONF / "config.yaml"), option("experiment", preset) if preset else {}]
    entries = (each for file in lists for each in file.get("defaults", ()) if each != "_self_")
    chosen = {k.removeprefix("override /"): v for entry in entries for k, v in entry.items()}
    return {group: chosen[group] for group in GROUPS}


def is_own(group: str, name: str) -> bool:
    """Whether the name is the user's own function, class or file, and not a shipped option."""
    return group in PLUGGABLE and bool(re.search(r"[./\\]", name))


def option(group: str, name: str) -> Config:
    """What `group=name` adds to the config: the group's keys, and perhaps sizes that suit it."""
    if is_own(group, name):
        is_file = group == "data" and not _is_importable(name)
        config = option(group, "file" if is_file else "custom")
        config[group]["path" if is_file else "_target_"] = name
        return config
    path = options(group)[one_of(group, name, options(group))]
    is_global = group == "experiment" or path.read_text("utf-8").startswith("# @package _global_")
    return _read(path) if is_global else {group: _read(path)}


def defaults_of(group: str, config: Config) -> Config:
    """The keys of the options that a group's config names. A run may have several studies."""
    named = "custom" if "_target_" in config else config.get("name")
    given = map(str, named if isinstance(named, list) else [named])
    names = [name for name in given if name in options(group)]
    return {key: value for name in names for key, value in option(group, name)[group].items()}


def keys_of(group: str, name: str) -> set[str] | None:
    """The keys that an option takes, or None if it may take any, as a plug-in does."""
    if not is_own(group, name) and name not in options(group):
        return None  # it is in a config folder of the user's
    own = option(group, name)[group]
    if "_target_" in own:
        return None
    return {*own, *defaults_of(group, own), *["task"] * (group == "data")}


def _is_importable(name: str) -> bool:
    if Path(name).is_file() or not all(map(str.isidentifier, name.split("."))):
        return False
    first = name.partition(".")[0]
    return (
        Path(f"{first}.py").is_file()
        or Path(first).is_dir()
        or bool(importlib.util.find_spec(first))
    )


def _read(path: Path) -> Config:
    return copy.deepcopy(_parsed(path.read_text("utf-8")))


@functools.cache
def _parsed(text: str) -> Config:
    return yaml.load(text, _Loader)
