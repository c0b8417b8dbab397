"""What makes two jobs the same: their config, and the content of the files that it names."""

import ast
import functools
import hashlib
import json
import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nnrmt.reporting.record import WITHOUT_EFFECT, relative
from nnrmt.running.config import GROUPS, PLUGGABLE, Config, base, defaults_of

_WORDS_OF_DATA = ("target", "task", "link", "preprocess")  # keys whose values are never paths
_FIRST_SYS_PATH = tuple(sys.path)  # before any plug-in could add to it
# The keys of the first stored format. Never add to them: a later key counts only once it is set
# to another value than its default, so that a stored sweep still knows its jobs. For the same
# reason, a later key's default must never change.
_FORMAT_1 = {
    "": "n n_test dim width widths ridges kernels trials seed scale device precision backend "
    "panels figure",
    "study": "name centring matrices shift steps every learning_rate",
    "activation": "name _target_ normalize kinks frequency alpha negative_slope",
    "weights": "name variance gaussian_share",
    "model": "name _target_ depth input_shape layer checkpoint initialisations",
    "data": "name _target_ variance gaussian_share decay components separation preprocess classes "
    "task target signal noise link path label_column label_path key label_key header "
    "index_column delimiter decimal skip_rows",
}


def fingerprint(config: Config, cwd: Path) -> str:
    relevant = _without_later_defaults("", config, base())
    relevant = {key: value for key, value in relevant.items() if key not in WITHOUT_EFFECT}
    for group in (group for group in GROUPS if isinstance(config.get(group), dict)):
        own = config[group]
        relevant[group] = _without_later_defaults(group, own, defaults_of(group, own))
    text = json.dumps([_canonical(relevant), digests(config, cwd)], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def digests(config: Config, cwd: Path) -> dict[str, str]:
    """The SHA-256 of each data file, checkpoint and plug-in source, by its path from `cwd`."""
    return _digests(_files(config, cwd, [cwd, *_own(_FIRST_SYS_PATH)]), cwd)


def imported(config: Config, cwd: Path) -> dict[str, str]:
    """The digests of the sources in folders that plug-ins have added to `sys.path` by now.

    They are unknown until the plug-in has run, so they are no part of the fingerprint.
    """
    first = [cwd, *_own(_FIRST_SYS_PATH)]
    added = [folder for folder in (cwd / each for each in _own(sys.path)) if folder not in first]
    return _digests(_files(config, cwd, [*added, *first]) - _files(config, cwd, first), cwd)


def changed(digests: Mapping[str, str], cwd: Path) -> list[str]:
    """The names of the files that no longer have these digests."""
    now = _digests({cwd / name for name in digests}, cwd)
    return [
        name for name, digest in digests.items() if now.get(relative(cwd / name, cwd)) != digest
    ]


def _files(config: Config, cwd: Path, roots: list[Path]) -> set[Path]:
    """The files that a config may name: any text but an option's name or one of its words."""
    paths: set[Path] = set()
    for group in (*PLUGGABLE, "test_data"):
        keys = config.get(group)
        if isinstance(keys, dict):
            words = [*["name"] * ("_target_" not in keys), *_WORDS_OF_DATA * (group == "data")]
            keys = {key: value for key, value in keys.items() if key not in words}
        for key, text in _strings(keys):
            if key == "_target_":
                _add_sources(text, roots, paths)
            else:
                paths.add(cwd / (Path(text).expanduser() if text.startswith("~/") else text))
    return paths


def _digests(paths: set[Path], cwd: Path) -> dict[str, str]:
    files = (path for path in sorted(paths) if os.access(path, os.R_OK) and path.is_file())
    return {relative(path, cwd): _digest(path, path.stat().st_ctime_ns) for path in files}


def _without_later_defaults(group: str, config: Config, defaults: Config) -> Config:
    later = defaults.keys() - _FORMAT_1[group].split()
    return {k: value for k, value in config.items() if k not in later or value != defaults[k]}


def _canonical(value: Any) -> Any:
    """A config with each whole float as an integer, so that 1e3 and 1000 are the same job."""
    if isinstance(value, dict):
        return {str(key): _canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_canonical, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _strings(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else ((key, item) for item in value)
        for inner, item in items:
            yield from _strings(item, inner)
    elif isinstance(value, str):
        yield key, value


def _own(entries: Iterable[str]) -> list[Path]:
    """Where the user's own code is: everywhere but in Python itself and its installed packages."""
    installed = (sys.prefix, sys.base_prefix, site.getusersitepackages())
    folders = [Path(entry) for entry in entries if entry]
    return [folder for folder in folders if not any(map(folder.is_relative_to, installed))]


def _add_sources(name: str, roots: list[Path], found: set[Path]) -> None:
    """The files behind a dotted name, and those of the user's that they import in turn."""
    parts = name.split(".")
    if parts[0] == "nnrmt" or not all(part.isidentifier() for part in parts):
        return
    for count in range(1, len(parts) + 1):
        stems = (root.joinpath(*parts[:count]) for root in roots)
        files = (file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")))
        path = next(filter(Path.is_file, files), None)
        if path is not None and path not in found:
            found.add(path)
            package = parts[: count if path.name == "__init__.py" else count - 1]
            for module in _imports(path, package):
                _add_sources(module, roots, found)


def _imports(path: Path, package: list[str]) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, OSError):
        return  # the job itself will report it
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            base = [*base, node.module] if node.module else base
            yield ".".join(base)
            yield from (".".join([*base, alias.name]) for alias in node.names)


@functools.lru_cache(maxsize=256)
def _digest(path: Path, last_change: int) -> str:
    """Cached by the time of the last change, so that a sweep reads a large file once."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
