"""run.json, which says what a folder holds and whether it is whole: see docs/outputs.md."""

import contextlib
import json
import zlib
from collections.abc import Mapping
from os.path import relpath
from pathlib import Path
from typing import Any

from nnrmt.errors import InputError
from nnrmt.reporting.atomic import write_together
from nnrmt.reporting.table import RESULTS

FORMAT_VERSION = 2
RECORD = "run.json"
WITHOUT_EFFECT = ("progress", "figures", "style", "figure_size")  # keys that change no number
_OF_ANY_RECORD = {"status", "config", "choices", "overridden", "cwd", "fingerprint", "files"}
_OF_A_RESULT = _OF_ANY_RECORD | {"swept", "versions", "notes", "headlines", "sizes"}

Record = dict[str, Any]


def write_record(folder: Path, record: Record, companions: Mapping[str, str] | None = None) -> None:
    """That of a run without results, with any other files that belong to it."""
    write_together(record_files(folder, record, companions or {}))


def record_files(folder: Path, record: Record, companions: Mapping[str, str]) -> dict[Path, str]:
    """run.json comes last. Its `cwd` is relative to the folder, so that they can move together."""
    cwd = relative(Path(record["cwd"]).resolve(), folder.resolve())
    content = {"format_version": FORMAT_VERSION, **record, "cwd": cwd}
    text = json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n"
    return {folder / name: each for name, each in {**companions, RECORD: text}.items()}


def read_record(folder: Path) -> Record:
    """One that cannot be read, or is missing from beside a table, has the status "damaged"."""
    if not any((folder / name).exists() for name in (RECORD, RESULTS)):
        return {"status": "running", "files": {}}
    record: Record = {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        record |= json.loads((folder / RECORD).read_bytes())
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {record['format_version']}, and this nnrmt reads up to "
            f"{FORMAT_VERSION}: upgrade it."
        )
    needed = _OF_A_RESULT if record.get("status") == "complete" else _OF_ANY_RECORD
    return record if record.keys() >= needed else {"status": "damaged", "files": {}}


def is_complete(folder: Path, record: Record) -> bool:
    """Whether the run finished, and its data files are still as it left them."""
    if record["status"] != "complete":
        return False
    sizes = {folder / name: size for name, size in record["sizes"].items()}
    if not all(path.is_file() and path.stat().st_size == sizes[path] for path in sizes):
        return False
    return record.get("checksum") in (None, zlib.crc32((folder / RESULTS).read_bytes()))


def sources(record: Record) -> dict[str, str]:
    """The digest of each data and plug-in file that the run read, by its path."""
    return record["files"] | record.get("imported", {})


def relative(path: Path, start: Path) -> str:
    """`path` as seen from `start`, or whole if the two are on different drives."""
    try:
        return relpath(path, start)
    except ValueError:
        return str(path)


def leaves(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config by its dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        is_nested = isinstance(value, dict)
        flat |= leaves(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return flat


def look_up(record: Record, key: str) -> Any:
    """The value that a run had for a command-line key: a group's option, or a config value.

    Where the config leaves a size to the data, it is the size that the data had.
    """
    value = record.get("config")
    for part in key.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    if isinstance(value, dict) and isinstance(value.get("name"), str) and "_target_" not in value:
        return value["name"]
    if key in record.get("choices", {}):
        return record["choices"][key]
    return record.get("data", {}).get(key) if value is None else value
