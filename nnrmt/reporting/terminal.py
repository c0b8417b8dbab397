"""The short table that a run prints."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from nnrmt.reporting.table import cell_of
from nnrmt.studies.charts import ROLES
from nnrmt.studies.schema import KEYS, own_keys


def headline_rows(table: pd.DataFrame, headlines: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Each study's main quantities at their last width and step: the mean ± its standard error.

    The first row names the columns.
    """
    own = own_keys(table)
    lines = []
    for study, quantities in headlines.items():
        rows = table[(table.study == study) & table.quantity.isin(quantities)]
        ranges = [key for key in ("width", "step", "size") if key in rows]
        apart = ["kernel", *(key for key in ["ridge", *own] if key not in ranges), "quantity"]
        for _, group in _in_order(rows, apart, quantities):
            for key in ranges:
                group = group[group[key].isna() | (group[key] == group[key].max())]
            where = {key: _cell(group[key].iloc[0]) for key in [*KEYS, *own] if key != "trial"}
            mean, error = group[list(ROLES)].mean(), group.measured.sem()
            spread = f" ± {error:.1g}" if error > 1e-12 * abs(mean.measured) else ""
            numbers = {role: "" if pd.isna(mean[role]) else f"{mean[role]:.4g}" for role in ROLES}
            lines.append(where | numbers | {"measured": numbers["measured"] + spread})
    used = [
        key for key in next(iter(lines), ROLES) if key in ROLES or any(line[key] for line in lines)
    ]
    return [used, *([line[key] for key in used] for line in lines)]


def paragraphs(notes: Iterable[str]) -> str:
    wrap = textwrap.TextWrapper(100, initial_indent="- ", subsequent_indent="  ")
    return "\n".join(map(wrap.fill, notes))


def _in_order(rows: pd.DataFrame, apart: list[str], quantities: Sequence[str]) -> list:
    groups = list(rows.groupby(apart, sort=False, dropna=False))
    cases = list(dict.fromkeys(str(key[:-1]) for key, _ in groups))
    return sorted(groups, key=lambda g: (cases.index(str(g[0][:-1])), quantities.index(g[0][-1])))


def _cell(value: object) -> str:
    return "" if pd.isna(value) else str(cell_of(getattr(value, "item", lambda: value)()))


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
