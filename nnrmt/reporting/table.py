"""results.csv, written and read."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nnrmt.studies.schema import COLUMNS, in_order

RESULTS = "results.csv"
_COUNTS = ("width", "step", "trial", "size")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell

    table = table.astype({key: "Int64" for key in _COUNTS if key in table})
    for key in table.select_dtypes(exclude="number"):
        table[key] = table[key].astype(object).map(inert)
    return table.rename(columns=inert).to_csv(index=False, lineterminator="\n")


def from_csv(source: Path | io.StringIO) -> pd.DataFrame:
    """A table of any format. A column that came after it was stored is empty."""
    return in_order(pd.read_csv(source, keep_default_na=False, na_values=[""], low_memory=False))


def as_stored(table: pd.DataFrame) -> pd.DataFrame:
    """With the very types that it has when it is read back from its file."""
    return from_csv(io.StringIO(to_csv(table)))


def applicable(table: pd.DataFrame, record: Mapping[str, Any]) -> pd.DataFrame:
    """A run's table for drawing: without each `limit` that the run says does not apply."""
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
