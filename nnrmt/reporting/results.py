"""Read back a run or a sweep, from the disk alone."""

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import pandas as pd

from nnrmt.errors import InputError
from nnrmt.reporting.atomic import is_locked, locked, write_atomically
from nnrmt.reporting.record import (
    RECORD,
    WITHOUT_EFFECT,
    Record,
    is_complete,
    leaves,
    look_up,
    read_record,
    sources,
)
from nnrmt.reporting.table import RESULTS, applicable, as_stored, cell_of, from_csv, with_keys
from nnrmt.studies.schema import COLUMNS

_LAUNCH = "launch.json"
_UNKNOWN = "!"  # the stamp of a launch.json that is damaged, which sorts before any time


def load_results(folder: str | os.PathLike[str]) -> pd.DataFrame:
    """Read the table of a saved run or sweep, finished or not, with the columns of results.csv.

    A sweep's table is built afresh from its finished jobs, with a column for each swept key.
    A run that failed or is unfinished gives no rows, and a warning.

    Examples:
        >>> import nnrmt
        >>> report = nnrmt.run("kernels", n=20, dim=20, width=40, figures=False)
        >>> nnrmt.load_results(report.save("my_run")).equals(report.table)
        True
    """
    path = Path(folder).expanduser()
    if (path / RECORD).exists() or (path / ".hydra").exists():
        if is_complete(path, read_record(path)):
            return from_csv(path / RESULTS)
        warnings.warn(f"The run in {path} is not complete, so it gives no rows.", stacklevel=2)
        return pd.DataFrame(columns=COLUMNS)
    sweep = Sweep.read(path)
    if not sweep.is_whole:
        warnings.warn(f"Some jobs in {path} are not complete, and give no rows.", stacklevel=2)
    return sweep.table()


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
        if not (folder / _LAUNCH).exists():
            return cls()
        try:
            stored = json.loads((folder / _LAUNCH).read_bytes())
            return cls(str(stored["stamp"]), tuple(map(str, stored["swept"])), int(stored["jobs"]))
        except (ValueError, KeyError, TypeError):
            return cls(_UNKNOWN)

    def write(self, folder: Path) -> None:
        with locked(folder):
            write_atomically(folder / _LAUNCH, json.dumps(asdict(self)) + "\n")


@dataclass(frozen=True)
class Sweep:
    """What a sweep's folder holds, by job folder.

    finished: the complete jobs, whichever command asked for them.
    superseded: complete jobs that read an earlier version of a data or plug-in file.
    damaged: jobs whose files are no longer as they were written, whichever command asked for them.
    unfinished: the last command's jobs that failed, were stopped, are running or are damaged.
    not_begun: how many of its jobs have no folder yet.
    """

    finished: dict[Path, Record]
    superseded: list[Path]
    damaged: list[Path]
    unfinished: dict[Path, Record]
    not_begun: int
    keys: list[str]

    @classmethod
    def read(cls, folder: Path) -> "Sweep":
        paths = {file.parent for name in (RECORD, _LAUNCH) for file in folder.glob(f"*/{name}")}
        last, records = Launch.read(folder), {path: read_record(path) for path in sorted(paths)}
        if not paths and not last.stamp:
            raise InputError(f"{folder} holds no run or sweep: give a folder that nnrmt wrote.")
        launches = {path: Launch.read(path) for path in records}
        if last.stamp in ("", _UNKNOWN):  # the jobs' copies stand in
            last = max([last, *launches.values()])
        wanted = {path for path in records if launches[path].stamp in (last.stamp, _UNKNOWN)}
        by_start = sorted(records, key=lambda path: records[path].get("started", ""))
        by_age = sorted(by_start, key=launches.__getitem__)
        current = {name: digest for p in by_age for name, digest in sources(records[p]).items()}

        finished, superseded, damaged = {}, [], []
        unfinished: dict[Path, Record] = {}
        for path in by_start:
            record = records[path]
            if not is_complete(path, record):
                damaged += [path] * (record["status"] in ("complete", "damaged"))
                unfinished |= {path: record} if path in wanted else {}
            elif last.stamp and _is_outdated(record, current):
                superseded.append(path)
            else:
                finished[path] = record
        not_begun, keys = max(last.jobs - len(wanted), 0), _keys(last, [*finished.values()])
        return cls(finished, superseded, damaged, unfinished, not_begun, keys)

    @property
    def is_whole(self) -> bool:
        return not (self.damaged or self.unfinished or self.not_begun)

    @property
    def running(self) -> list[Path]:
        return [path for path in self.unfinished if is_locked(path)]

    def table(self, for_drawing: bool = False) -> pd.DataFrame:
        tables = []
        for path, record in self.finished.items():
            rows = from_csv(path / RESULTS)
            rows = applicable(rows, record) if for_drawing else rows
            tables.append(with_keys(rows, {key: look_up(record, key) for key in self.keys}))
        empty = with_keys(pd.DataFrame(columns=COLUMNS), dict.fromkeys(self.keys, ""))
        return as_stored(pd.concat(tables) if tables else empty)


def _is_outdated(record: Record, current: Mapping[str, str]) -> bool:
    """Format 1 has no digest of a file that a plug-in's `name` gives, so any may be the newer."""
    groups = [each for each in record["config"].values() if isinstance(each, dict)]
    named = {os.path.normpath(str(each.get("name"))) for each in groups if "_target_" in each}
    read = dict.fromkeys(named & current.keys()) | sources(record)
    return bool(read.items() - current.items())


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
