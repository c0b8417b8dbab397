"""The short table that a run prints."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from nnrmt.reporting.table import COLUMNS, cell_of
from nnrmt.studies.charts import ROLES


def headline_table(table: pd.DataFrame, headlines: Mapping[str, Sequence[str]]) -> str:
    """Each study's main quantities at their last width and step: the mean ± its standard error."""
    own = [column for column in table if column not in COLUMNS]
    lines = []
    for study, quantities in headlines.items():
        rows = table[(table.study == study) & table.quantity.isin(quantities)]
        ranges = [key for key in ("width", "step", "size") if key in rows]
        apart = ["kernel", *(key for key in ["ridge", *own] if key not in ranges), "quantity"]
        for _, group in _in_order(rows, apart, quantities):
            for key in ranges:
                group = group[group[key].isna() | (group[key] == group[key].max())]
            where = {key: _cell(group[key].iloc[0]) for key in [*COLUMNS[:6], *own]}
            mean, error = group[list(ROLES)].mean(), group.measured.sem()
            spread = f" ± {error:.1g}" if error > 1e-12 * abs(mean.measured) else ""
            numbers = {role: "" if pd.isna(mean[role]) else f"{mean[role]:.4g}" for role in ROLES}
            lines.append(where | numbers | {"measured": numbers["measured"] + spread})
    return _aligned(lines)


def paragraphs(notes: Iterable[str]) -> str:
    wrap = textwrap.TextWrapper(100, initial_indent="- ", subsequent_indent="  ")
    return "\n".join(map(wrap.fill, notes))


def _in_order(rows: pd.DataFrame, apart: list[str], quantities: Sequence[str]) -> list:
    groups = list(rows.groupby(apart, sort=False, dropna=False))
    cases = list(dict.fromkeys(str(key[:-1]) for key, _ in groups))
    return sorted(groups, key=lambda g: (cases.index(str(g[0][:-1])), quantities.index(g[0][-1])))


def _cell(value: object) -> str:
    return "" if pd.isna(value) else str(cell_of(getattr(value, "item", lambda: value)()))


def _aligned(lines: list[dict[str, str]]) -> str:
    keys = [key for key in lines[0] if key in ROLES or any(line[key] for line in lines)]
    rows = [keys, *([line[key] for key in keys] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
