"""results.csv, written and read."""

import io
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nnrmt.data.files.table import EXACT_ROUNDING
from nnrmt.studies.schema import COLUMNS, in_order

RESULTS = "results.csv"
_COUNTS = ("width", "step", "trial", "size")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")  # also after apostrophes, so that the escape can be undone


def to_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    table = table.astype({key: "Int64" for key in _COUNTS if key in table})
    escaped = _with_text(table, lambda text: "'" * bool(_FORMULA.match(text)) + text)
    return escaped.to_csv(index=False, lineterminator="\n")


def from_csv(source: Path | io.StringIO) -> pd.DataFrame:
    """A table of any format, with its text as it was given. A later format's column is empty."""
    blanks = {"keep_default_na": False, "na_values": [""]}
    table = pd.read_csv(source, low_memory=False, **blanks, **EXACT_ROUNDING)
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
