"""run.json, which says what a folder holds and whether it is whole: see docs/outputs.md."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnrmt.errors import InputError
from nnrmt.reporting.atomic import write_atomically

FORMAT_VERSION = 2
RECORD = "run.json"
WITHOUT_EFFECT = ("progress", "figures")  # the config keys that change no number

Record = dict[str, Any]


def write_record(folder: Path, record: Record) -> None:
    """`cwd` is stored relative to the folder, so that the two can move together."""
    cwd = os.path.relpath(Path(record["cwd"]).resolve(), folder.resolve())
    content = {"format_version": FORMAT_VERSION, **record, "cwd": cwd}
    write_atomically(
        folder / RECORD, json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n"
    )


def read_record(folder: Path) -> Record:
    """A record that is missing or damaged reads as that of a run that never finished."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return {"status": "running", "files": {}}
    if record.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {record['format_version']}, and this nnrmt reads up to "
            f"{FORMAT_VERSION}: upgrade it."
        )
    return record


def is_complete(folder: Path, record: Record) -> bool:
    """Whether the run finished, and its data files still have the sizes that it gave them."""
    return record.get("status") == "complete" and all(
        (folder / name).is_file() and (folder / name).stat().st_size == size
        for name, size in record["sizes"].items()
    )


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
