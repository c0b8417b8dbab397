"""results.csv, written and read, and the table of a sweep, built from the disk alone."""

import io
import json
import os
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from nnrmt.errors import InputError
from nnrmt.reporting.folders import holds_a_sweep, job_folders
from nnrmt.reporting.locks import is_locked
from nnrmt.reporting.record import (
    DAMAGED_STAMP,
    RECORD,
    RESULTS,
    WITHOUT_EFFECT,
    Launch,
    Record,
    is_complete,
    leaves,
    look_up,
    read_record,
    sources,
)
from nnrmt.studies.findings import COLUMNS, in_order

_COUNTS = ("width", "step", "trial", "size", "rank")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # also after apostrophes, so that the escape can be undone
# Before 3.1, pandas reads the last digit of a float exactly only if it is asked to.
_PANDAS = tuple(map(int, pd.__version__.split(".")[:2]))
EXACT_ROUNDING: dict[str, Any] = {"float_precision": "round_trip"} if _PANDAS < (3, 1) else {}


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
    if (path / RECORD).exists() or ((path / ".hydra").exists() and not holds_a_sweep(path)):
        if is_complete(path, read_record(path)):
            return from_csv(path / RESULTS)
        warnings.warn(f"The run in {path} is not complete, so it gives no rows.", stacklevel=2)
        return pd.DataFrame(columns=COLUMNS)
    sweep = StoredSweep.read(path)
    if not sweep.is_whole:
        warnings.warn(f"Some jobs in {path} are not complete, and give no rows.", stacklevel=2)
    return sweep.table()


@dataclass(frozen=True)
class StoredSweep:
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
    def read(cls, folder: Path) -> "StoredSweep":
        last, records = Launch.read(folder), {p: read_record(p) for p in job_folders(folder)}
        if not records and not holds_a_sweep(folder):
            raise InputError(f"{folder} holds no run or sweep: give a folder that nnrmt wrote.")
        launches = {path: Launch.read(path) for path in records}
        if not last.is_known:  # the jobs' copies stand in
            last = max([last, *launches.values()])
        wanted = {path for path in records if launches[path].stamp in (last.stamp, DAMAGED_STAMP)}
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
            rows = _applicable(rows, record) if for_drawing else rows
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


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.astype({key: "Int64" for key in _COUNTS if key in table})
    escaped = _with_text(table, lambda text: "'" * bool(_FORMULA.match(text)) + text)
    return escaped.to_csv(index=False, lineterminator="\n")


def from_csv(source: Path | io.StringIO) -> pd.DataFrame:
    """A table of any format, with its text as it was given. A later format's column is empty."""
    blanks = {"keep_default_na": False, "na_values": [""]}
    names = {"layer": str}  # in a Sequential they look like numbers, and 1.10 is not 1.1
    table = pd.read_csv(source, dtype=names, low_memory=False, **blanks, **EXACT_ROUNDING)
    return in_order(_with_text(table, lambda t: t.removeprefix("'") if _FORMULA.match(t) else t))


def _with_text(table: pd.DataFrame, change: Callable[[str], str]) -> pd.DataFrame:
    """With each name, and each cell that is text, changed."""
    table = table.rename(columns=change)
    for key in table.select_dtypes(exclude="number"):
        texts = (cell for cell in table[key].unique() if isinstance(cell, str))
        if changes := {text: new for text in texts if (new := change(text)) != text}:
            table[key] = table[key].mask(table[key].isin(changes), table[key].map(changes))
    return table


def as_stored(table: pd.DataFrame) -> pd.DataFrame:
    """With the very types that it has when it is read back from its file."""
    return from_csv(io.StringIO(to_csv(table)))


def _applicable(table: pd.DataFrame, record: Mapping[str, Any]) -> pd.DataFrame:
    """A run's table for drawing: without each `limit` that a record of format 2 doubts."""
    tags = table.study + ("/panel_" + table.panel.astype(str) if "panel" in table else "")
    return table.assign(limit=table.limit.mask(tags.isin(record.get("doubted_limits", ()))))


def with_keys(table: pd.DataFrame, values: Mapping[str, Any]) -> pd.DataFrame:
    """Add a column for each config key but `study`, which has one."""
    cells = {column_of(key): cell_of(value) for key, value in values.items() if key != "study"}
    return table.assign(**cells)


def column_of(key: str) -> str:
    """`width` is taken by the width of each row, so the key becomes `swept_width`."""
    return f"swept_{key}" if key in COLUMNS else key


def cell_of(value: Any) -> str | float:
    """A config value, much as the command line would give it."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if isinstance(value, str | int | float):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str).replace(
        '"', ""
    )
