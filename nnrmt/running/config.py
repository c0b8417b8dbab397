"""The composer of configs, for `nnrmt.run` and the command line alike.

The files of conf/ and experiments/ state every default once, in Hydra's format. Composing them
here, as plain dictionaries, takes a millisecond and shares no state with a caller's own Hydra
application. The tests hold the result to that of Hydra's composer.
"""

import copy
import functools
import importlib.util
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.checks import one_of, unknown_key

Config = dict[str, Any]

# A wheel holds the two folders inside the package, and a checkout holds them beside it.
_PACKAGE = Path(__file__).resolve().parents[1]
_HOME = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
CONF, EXPERIMENTS = _HOME / "conf", _HOME / "experiments"
GROUPS = ("study", "activation", "weights", "model", "data")
CHOICES = (*GROUPS, "experiment")  # the keys whose value names a file
PLUGGABLE = ("activation", "model", "data")
REMOVED = object()  # a value that takes its key out of the config


def compose(
    chosen: Mapping[str, str | None], folders: Sequence[Path] = ()
) -> tuple[Config, dict[str, str]]:
    """The config that these options give, and the option that each group then has.

    `folders` hold further options and presets of the user's. The key `hydra` and the groups under
    hydra/ are for the command line.
    """
    choices = dict(chosen)
    layers = list(_layers(CONF / "config.yaml", "", choices, folders))
    for group in (group for group in chosen if group not in CHOICES):  # a group of the user's
        layers[:0] = _layers_of_the_choice(group, choices, folders)
    config = functools.reduce(_merged, reversed(layers))
    return config, {group: name for group, name in choices.items() if name is not None}


def assign(config: Config, values: Sequence[tuple[str, Any]]) -> Config:
    """The config with these values at their dotted keys. A dictionary is merged into another."""
    if dict(values).get("test_data") is not None:
        config = config | {"n_test": None}  # it is used whole, unless `values` says otherwise
    for key, value in values:
        for part in reversed(key.split(".")):
            value = {part: value}
        config = _merged(config, value)
    return config


def options(group: str, folders: Sequence[Path] = ()) -> dict[str, Path]:
    """The files of a config group, or of the presets, by name. A shipped one hides a user's."""
    found: dict[str, Path] = {}
    shipped = EXPERIMENTS if group == "experiment" else CONF / group
    for folder in (shipped, *(folder / group for folder in folders)):
        for path in sorted(folder.rglob("*.yaml")):
            found.setdefault(path.relative_to(folder).with_suffix("").as_posix(), path)
    return found


def descriptions(group: str) -> dict[str, str]:
    """The line of help of each option that has one: the first comment that opens its file."""
    comments = {name: _opening_comments(path) for name, path in options(group).items()}
    lines = {name: [c for c in each if not c.startswith("@")] for name, each in comments.items()}
    return {name: each[0] for name, each in lines.items() if each}


def base() -> Config:
    """The keys outside the groups, with their defaults."""
    config = _read(CONF / "config.yaml")
    return {key: value for key, value in config.items() if key not in ("defaults", "hydra")}


def defaults_of(group: str, config: Config) -> Config:
    """The keys of the options that a group's config names. A run may have several studies."""
    named = "custom" if "_target_" in config else config.get("name")
    given = map(str, named if isinstance(named, list) else [named])
    names = [name for name in given if name in options(group)]
    return {key: value for name in names for key, value in _option(group, name)[group].items()}


def keys_of(group: str, name: str) -> set[str] | None:
    """The keys that an option takes, or None if it may take any, as a plug-in does."""
    if not _is_own(group, name) and name not in options(group):
        return None  # it is in a config folder of the user's
    own = _option(group, name)[group]
    if "_target_" in own:
        return None
    return {*own, *defaults_of(group, own), *["task"] * (group == "data")}


def require_taken(group: str, names: Sequence[str], values: Mapping[str, Any]) -> None:
    """Refuse a key of a swept group that none of its options takes, and a stray `_target_`.

    A group that has one option checks its other keys itself, when it is built.
    """
    taken = [keys_of(group, name) for name in names]
    if None in taken:
        return
    known = sorted(f"{group}.{key}" for keys in taken for key in keys or ())
    for path, value in values.items():
        key = ".".join(path.split(".")[:2])
        if key == f"{group}._target_":
            raise InputError(
                f"{key} is for {group}=custom, not {','.join(names)}. Or name your own as an "
                f"option, as in {group}=my_file.name."
            )
        if len(names) > 1 and key.startswith(f"{group}.") and key not in known:
            raise unknown_key(key, value, known)


def _layers(
    path: Path, group: str, choices: dict[str, str | None], folders: Sequence[Path]
) -> Iterator[Config]:
    """What a file and its defaults list add to the config, from the last to the first.

    In that order a choice is met before the entry that it overrides, so the first one counts.
    """
    entries = _read(path).get("defaults", [])
    if not isinstance(entries, list):
        raise InputError(f"{path} has defaults={entries}: give a list.")
    for entry in reversed(entries if "_self_" in entries else [*entries, "_self_"]):
        match entry:
            case "_self_":
                yield _packaged(path, group)
            case str():
                other, _, name = entry.removesuffix(".yaml").rpartition("/")
                other = other[1:] if entry.startswith("/") else group
                name = name if entry.startswith("/") else entry.removesuffix(".yaml")
                yield from _layers(_file(other, name, folders), other, choices, folders)
            case dict() if pair := _choice_in(entry):
                is_override, other, name = pair
                choices.setdefault(other, name)
                if not is_override and not other.startswith("hydra/"):
                    yield from _layers_of_the_choice(other, choices, folders)
            case _:
                raise InputError(
                    f"{path} has {entry} among its defaults: give the name of another file, or "
                    "`override /group: name`."
                )


def _choice_in(entry: Config) -> tuple[bool, str, Any] | None:
    """Of an entry `[override] [/]group: name`, whether it overrides, its group and the name."""
    key, name = next(iter(entry.items()), ("", None))
    found = re.fullmatch(r"(override +)?/?([\w/]+)", str(key))
    if not found or len(entry) > 1 or not isinstance(name, str | None):
        return None
    return bool(found[1]), found[2], name


def _layers_of_the_choice(
    group: str, choices: dict[str, str | None], folders: Sequence[Path]
) -> Iterator[Config]:
    if (name := choices[group]) is None:
        return
    name = choices[group] = name.removesuffix(".yaml")
    if _is_own(group, name):
        yield _option(group, name)
    else:
        yield from _layers(_file(group, name, folders), group, choices, folders)


def _file(group: str, name: str, folders: Sequence[Path] = ()) -> Path:
    files = options(group, folders)
    return files[one_of(group, name, files)]


def _option(group: str, name: str) -> Config:
    """What `group=name` adds to the config: the group's keys, and perhaps sizes that suit it."""
    if not _is_own(group, name):
        return _packaged(_file(group, name), group)
    is_file = group == "data" and not _is_importable(name)
    config = _option(group, "file" if is_file else "custom")
    config[group]["path" if is_file else "_target_"] = name
    return config


def _packaged(path: Path, group: str) -> Config:
    """A file's keys, under its group or wherever its `# @package` line puts them."""
    content = {key: value for key, value in _read(path).items() if key != "defaults"}
    package = "_global_" if group in ("", "experiment") else group.replace("/", ".")
    for comment in _opening_comments(path):
        if comment.startswith("@package "):
            package = comment.split()[-1].replace("_group_", group)
    return content if package == "_global_" else assign({}, [(package, content)])


def _is_own(group: str, name: str) -> bool:
    """Whether the name is the user's own function, class or file, and not an option's."""
    return group in PLUGGABLE and bool(re.search(r"[./\\]", name))


def _is_importable(name: str) -> bool:
    if Path(name).is_file() or not all(map(str.isidentifier, name.split("."))):
        return False
    first = name.partition(".")[0]
    return (
        Path(f"{first}.py").is_file()
        or Path(first).is_dir()
        or bool(importlib.util.find_spec(first))
    )


def _merged(config: Any, change: Any) -> Any:
    """Dictionaries merge by key, and anything else is replaced. `widths.0=5` changes one item."""
    if not isinstance(change, dict):
        return change
    if isinstance(config, list) and change and change.keys() <= set(map(str, range(len(config)))):
        return list(_merged({str(k): item for k, item in enumerate(config)}, change).values())
    merged = dict(config) if isinstance(config, dict) else {}
    merged |= {key: _merged(merged.get(key), value) for key, value in change.items()}
    return {key: value for key, value in merged.items() if value is not REMOVED}


def _opening_comments(path: Path) -> list[str]:
    lines = filter(None, map(str.strip, path.read_text("utf-8-sig").splitlines()))
    return [line[1:].strip() for line in itertools.takewhile(lambda line: line[0] == "#", lines)]


def _read(path: Path) -> Config:
    try:
        content = _parsed(path.read_text("utf-8-sig")) or {}
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{path} is no YAML in UTF-8 ({cause_of(error)}): mend it.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no keys: give lines such as `n: 100`.")
    return copy.deepcopy(content)


@functools.cache
def _parsed(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


class _YamlLoader(yaml.SafeLoader):
    """Reads 1e-3 as a number and 2024-01-31 as text, as Hydra does."""


_YamlLoader.add_constructor("tag:yaml.org,2002:timestamp", yaml.SafeLoader.construct_yaml_str)
_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789"
)
