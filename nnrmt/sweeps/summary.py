"""A sweep's table, figures and list of jobs, built from what its jobs left on the disk."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from nnrmt.reporting.atomic import write_atomically
from nnrmt.reporting.outputs import remove_figures, write_figures
from nnrmt.reporting.results import Sweep
from nnrmt.reporting.table import COLUMNS, RESULTS, column_of, to_csv
from nnrmt.studies import STUDIES
from nnrmt.studies.charts import ROLES, Figure, Panel, describe, trend_panel


def summarise(folder: Path) -> tuple[str, bool]:
    """Write results.csv, summary.txt and figures/. Returns the text, and whether it is all."""
    sweep = Sweep.read(folder)
    table, text = sweep.table(), _account(sweep)
    write_atomically(folder / "summary.txt", text + "\n")
    write_atomically(folder / RESULTS, to_csv(table))
    headlines = {s: q for record in sweep.finished.values() for s, q in record["headlines"].items()}
    remove_figures(folder, [f"summary_{study}" for study in STUDIES])
    figures = {f"summary_{s}": _figure(table[table.study == s], q) for s, q in headlines.items()}
    write_figures(folder, {name: figure for name, figure in figures.items() if figure.panels})
    return text, not sweep.unfinished and not sweep.not_begun


def _account(sweep: Sweep) -> str:
    lines = [
        f"{len(sweep.finished)} job(s) complete, {len(sweep.unfinished) + sweep.not_begun} not."
    ]
    for path, record in sweep.unfinished.items():
        cause = record.get("error", "it was stopped, or is still running")
        lines.append(
            f"{'failed' if record['status'] == 'failed' else 'unfinished'}: {path.name}: {cause}"
        )
    if sweep.not_begun:
        lines.append(f"{sweep.not_begun} job(s) have not begun.")
    for path in sweep.superseded:
        lines.append(f"left out: {path.name}: it read an earlier version of a data or plug-in file")
    caveats = {
        path.name
        for path, record in sweep.finished.items()
        if any("not apply" in note or "approximate" in note for note in record["notes"])
    }
    if caveats:
        lines.append(
            f"In {len(caveats)} job(s) some theory does not apply: see the notes in run.json."
        )
    return "\n".join(lines)


def _figure(table: pd.DataFrame, quantities: Sequence[str]) -> Figure:
    """A row for each kernel, and a column for each of the study's main quantities."""
    shown = [q for q in quantities if (table.quantity == q).any()]
    panels = [
        replace(_panel(rows, quantity), title=describe({"kernel": kernel}))
        for kernel, of_kernel in table.groupby("kernel", sort=False)
        for quantity in shown
        if len(rows := of_kernel[of_kernel.quantity == quantity])
    ]
    return Figure(panels, columns=len(shown))


def _panel(rows: pd.DataFrame, quantity: str) -> Panel:
    """The error bars are over the seeds if there are several, and otherwise over the trials."""
    if rows.step.nunique() > 1 and rows.width.nunique() > 1:
        rows = rows[rows.step == rows.step.max()]
    own = [key for key in rows if key not in COLUMNS and key != "seed"]
    varied = [
        key
        for key in ("step", "size", "width", *own, "ridge")
        if key in rows and rows[key].nunique() > 1
    ]
    if "width" in varied and column_of("width") in varied:
        varied.remove(column_of("width"))
    varied = list(dict.fromkeys(varied))
    numeric = [key for key in varied if rows[key].dtype.kind in "if" and rows[key].notna().all()]
    x = next(iter(numeric + varied), "kernel")
    repeat = "seed" if "seed" in rows and rows.seed.nunique() > 1 else "trial"
    by = list(dict.fromkeys(["quantity", x, *varied, repeat]))
    means = rows.groupby(by, sort=False, dropna=False)[list(ROLES)].mean().reset_index()
    if x not in numeric:
        means[x] = means[x].astype(str).astype(object)
    log_x = x in numeric and _spans_decades(means[x], 0.9)
    series = [key for key in varied if key != x]
    return trend_panel(
        means, quantity, x, series, log_x=log_x, log_y=_spans_decades(means.measured, 1)
    )


def _spans_decades(values: pd.Series, count: float) -> bool:
    return bool(values.min() > 0 and values.max() > 10**count * values.min())
