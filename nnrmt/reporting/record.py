"""run.json and launch.json, which say what a folder holds and whether it is whole.

docs/outputs.md describes their content. Folders of every earlier format must go on opening.
"""

import contextlib
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from os.path import relpath
from pathlib import Path
from typing import Any

from nnrmt.errors import InputError

FORMAT_VERSION = 3
RECORD, RESULTS, ARRAYS = "run.json", "results.csv", "arrays.npz"
LAUNCH, SUMMARY, SWEEP_CONFIG = "launch.json", "summary.txt", "multirun.yaml"
DAMAGED_STAMP = "!"  # of a launch.json that cannot be read; it sorts before any time
# The keys that change no number, or none beyond its rounding.
WITHOUT_EFFECT = ("progress", "figures", "style", "figure_size", "memory")
_OF_ANY_RECORD = {"status", "config", "choices", "overridden", "cwd", "fingerprint", "files"}
_OF_A_RESULT = _OF_ANY_RECORD | {"swept", "versions", "notes", "headlines", "sizes"}

Record = dict[str, Any]


@dataclass(frozen=True, order=True)
class Launch:
    """One sweep command. The sweep's folder keeps the last, and each job the last that wanted it.

    stamp: sorts as the commands' times do.
    """

    stamp: str = ""
    swept: tuple[str, ...] = ()
    jobs: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Launch":
        if not (folder / LAUNCH).is_file():
            return cls()
        try:
            stored = json.loads((folder / LAUNCH).read_bytes())
            return cls(str(stored["stamp"]), tuple(map(str, stored["swept"])), int(stored["jobs"]))
        except (ValueError, KeyError, TypeError):
            return cls(DAMAGED_STAMP)

    @property
    def is_known(self) -> bool:
        """Whether there was a launch.json to read, and a sweep had written it."""
        return self.stamp not in ("", DAMAGED_STAMP)

    def text(self) -> str:
        return json.dumps(asdict(self)) + "\n"


def record_text(folder: Path, record: Record) -> str:
    """The content of run.json. Its `cwd` is relative to the folder, so both can move together."""
    cwd = relative(Path(record["cwd"]).resolve(), folder.resolve())
    content = {"format_version": FORMAT_VERSION, **record, "cwd": cwd}
    return json.dumps(content, indent=2, ensure_ascii=False, default=str) + "\n"


def read_record(folder: Path) -> Record:
    """A record that cannot be read, or is missing from beside a table, has the status "damaged"."""
    if not any((folder / name).exists() for name in (RECORD, RESULTS)):
        return {"status": "running", "files": {}}
    record: Record = {}
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, ValueError, TypeError):
        record |= json.loads((folder / RECORD).read_bytes())
    if isinstance(version := record.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, and this nnrmt reads up to "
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
