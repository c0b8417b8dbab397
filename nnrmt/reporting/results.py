"""Read back a run or a sweep, from the disk alone."""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from nnrmt.errors import InputError
from nnrmt.reporting.atomic import write_atomically
from nnrmt.reporting.record import (
    RECORD,
    WITHOUT_EFFECT,
    Record,
    is_complete,
    leaves,
    look_up,
    read_record,
)
from nnrmt.reporting.table import RESULTS, applicable, as_stored, cell_of, from_csv, with_keys
from nnrmt.studies.schema import COLUMNS

_LAUNCH = "launch.json"


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """The table of results.csv, for the folder of a run or of a sweep, finished or not.

    A sweep's table is built afresh from its finished jobs, with a column for each swept key.
    A run that failed or is unfinished gives no rows, and a warning.
    """
    path = Path(folder).expanduser()
    if (path / RECORD).exists() or (path / ".hydra").exists():
        if is_complete(path, read_record(path)):
            return from_csv(path / RESULTS)
        warnings.warn(f"The run in {path} is not complete, so it gives no rows.", stacklevel=2)
        return pd.DataFrame(columns=COLUMNS)
    sweep = Sweep.read(path)
    if sweep.unfinished or sweep.not_begun:
        warnings.warn(f"Some jobs in {path} are not complete, and give no rows.", stacklevel=2)
    return sweep.table()


@dataclass(frozen=True)
class Launch:
    """One sweep command. The sweep's folder keeps the last, and each job the last that wanted it.

    stamp: sorts as the commands' times do.
    """

    stamp: str = ""
    swept: tuple[str, ...] = ()
    jobs: int = 0

    @classmethod
    def read(cls, folder: Path) -> "Launch":
        if not (folder / _LAUNCH).exists():
            return cls()
        stored = json.loads((folder / _LAUNCH).read_bytes())
        return cls(stored["stamp"], tuple(stored["swept"]), stored["jobs"])

    def write(self, folder: Path) -> None:
        write_atomically(folder / _LAUNCH, json.dumps(asdict(self)) + "\n")


@dataclass(frozen=True)
class Sweep:
    """What a sweep's folder holds, by job folder.

    finished: the complete jobs, whichever command asked for them.
    superseded: complete jobs that read an earlier version of a data or plug-in file.
    unfinished: the last command's jobs that failed, were stopped, or are running.
    not_begun: how many of its jobs have no folder yet.
    """

    finished: dict[Path, Record]
    superseded: list[Path]
    unfinished: dict[Path, Record]
    not_begun: int
    keys: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        paths = {file.parent for name in (RECORD, _LAUNCH) for file in folder.glob(f"*/{name}")}
        last, records = Launch.read(folder), {path: read_record(path) for path in sorted(paths)}
        if not paths and not last.stamp:
            raise InputError(f"{folder} holds no run or sweep: give a folder that nnrmt wrote.")
        stamps = {path: Launch.read(path).stamp for path in records}
        by_age = sorted(records, key=lambda path: (stamps[path], records[path].get("started", "")))
        current = {name: digest for p in by_age for name, digest in records[p]["files"].items()}

        finished, superseded, unfinished = {}, [], {}
        for path in sorted(by_age, key=lambda path: records[path].get("started", "")):
            record = records[path]
            if not is_complete(path, record):
                if stamps[path] == last.stamp:
                    unfinished[path] = record
            elif last.stamp and record["files"].items() - current.items():
                superseded.append(path)
            else:
                finished[path] = record
        not_begun = max(last.jobs - list(stamps.values()).count(last.stamp), 0)
        return cls(finished, superseded, unfinished, not_begun, _keys(last, [*finished.values()]))

    def table(self, for_drawing: bool = False) -> pd.DataFrame:
        tables = []
        for path, record in self.finished.items():
            rows = from_csv(path / RESULTS)
            rows = applicable(rows, record) if for_drawing else rows
            tables.append(with_keys(rows, {key: look_up(record, key) for key in self.keys}))
        empty = with_keys(pd.DataFrame(columns=COLUMNS), dict.fromkeys(self.keys, ""))
        return as_stored(pd.concat(tables) if tables else empty)


def _keys(last: Launch, records: list[Record]) -> list[str]:
    """The swept keys, the sizes that differ, and whatever else it takes to tell the jobs apart."""

    def count(keys: Sequence[str]) -> int:
        return len({tuple(cell_of(look_up(record, key)) for key in keys) for record in records})

    swept = [*last.swept, *(key for record in records for key in record["swept"])]
    keys = list(dict.fromkeys([*swept, *(key for key in ("n", "dim") if count([key]) > 1)]))
    given = [key for record in records for key in (*record["overridden"], *record["choices"])]
    for key in dict.fromkeys(
        [*given, *(k for record in records for k in leaves(record["config"]))]
    ):
        if key not in WITHOUT_EFFECT and count([key]) > 1 and count([*keys, key]) > count(keys):
            keys.append(key)
    return keys
