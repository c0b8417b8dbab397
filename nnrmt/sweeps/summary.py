"""A sweep's table, figures and list of jobs, built from what its jobs left on the disk."""

import contextlib
import re
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml

from nnrmt.reporting.folders import figure_names, publish, require_free, written_in
from nnrmt.reporting.locks import locked
from nnrmt.reporting.record import RESULTS, SUMMARY, SWEEP_CONFIG
from nnrmt.reporting.report import figure_files, paragraphs
from nnrmt.reporting.results import StoredSweep, column_of, to_csv
from nnrmt.reporting.style import Style
from nnrmt.studies.charts import Figure, Panel, trend_panel
from nnrmt.studies.findings import VALUES, describe, own_keys, top_ranked


def summarise(folder: Path, draw: bool = True) -> tuple[str, StoredSweep]:
    """Write results.csv, summary.txt and figures/. Returns the text, and what it is about."""
    sweep = StoredSweep.read(folder)
    text, figures = _account(sweep), _figures(sweep) if draw else {}
    require_free(folder, [SUMMARY, RESULTS, *figure_names(figures)])
    with locked(folder):
        stale = [name for name in written_in(folder) if name.startswith("figures/")]
        publish(folder, {SUMMARY: text + "\n", RESULTS: to_csv(sweep.table())}, stale)
        if figures:  # after the table, which a figure that fails must not cost
            publish(folder, figure_files(figures, _style(folder)))
    return text, sweep


def _style(folder: Path) -> Style:
    """The style of the last command, whichever drew the jobs' own figures."""
    with contextlib.suppress(OSError, yaml.YAMLError, UnicodeError, LookupError, TypeError):
        config = yaml.safe_load((folder / SWEEP_CONFIG).read_text("utf-8"))
        cwd = Path(config["hydra"]["runtime"]["cwd"])
        return Style.of(config, cwd)
    return Style()


def _account(sweep: StoredSweep) -> str:
    missing, running = len({*sweep.unfinished, *sweep.damaged}) + sweep.not_begun, sweep.running
    lines = [*_notes(sweep), f"{len(sweep.finished)} job(s) complete, {missing} not."]
    for path, record in sweep.unfinished.items():
        if path in running:
            lines.append(f"running: {path.name}")
        elif path not in sweep.damaged:
            status = "failed" if record["status"] == "failed" else "unfinished"
            lines.append(f"{status}: {path.name}: {record.get('error', 'it was killed')}")
    for path in sweep.damaged:
        lines.append(f"damaged: {path.name}: sweep over its values again, or delete its folder")
    if sweep.not_begun:
        lines.append(f"{sweep.not_begun} job(s) have not begun.")
    for path in sweep.superseded:
        lines.append(f"left out: {path.name}: it read an earlier version of a data or plug-in file")
    return "\n".join([*lines, *_mixed_versions(sweep)])


def _mixed_versions(sweep: StoredSweep) -> list[str]:
    counts = Counter(
        f"nnrmt {record['versions']['nnrmt']} (format {record['format_version']})"
        for record in sweep.finished.values()
    )
    if len(counts) < 2:
        return []
    shares = " and ".join(f"{count} from {version}" for version, count in sorted(counts.items()))
    return [
        f"The table mixes versions: its jobs are {shares}. A prediction may have been corrected "
        "between them, so sweep into a new folder before you compare their predictions."
    ]


def _notes(sweep: StoredSweep) -> list[str]:
    """The jobs' notes. Of those that differ only in their numbers, the first stands for all."""
    alike: dict[str, dict[Path, str]] = defaultdict(dict)
    for path, record in sweep.finished.items():
        for note in record["notes"]:
            alike[re.sub(r"\d[\d.,e+ -]*", "", note)].setdefault(path, note)
    counted = []
    for first, *others in (list(notes.values()) for notes in alike.values()):
        example = "" if set(others) <= {first} else ", for example"
        counted.append(f"In {1 + len(others)} job(s){example}: {first}")
    return [paragraphs(counted), ""] if counted else []


def _figures(sweep: StoredSweep) -> dict[str, Figure]:
    """A figure for each main quantity, with a row for each kernel and a column for each ridge."""
    headlines = {s: q for record in sweep.finished.values() for s, q in record["headlines"].items()}
    table, figures = top_ranked(sweep.table(for_drawing=True)), {}
    for (study, quantity), rows in table.groupby(["study", "quantity"], sort=False):
        if quantity in headlines[study]:
            parts = rows.groupby(["kernel", "ridge"], dropna=False)
            panels = [
                replace(_panel(part, quantity), title=describe({"kernel": kernel, "ridge": ridge}))
                for (kernel, ridge), part in parts
            ]
            figures[f"summary_{study}_{quantity}"] = Figure(
                panels, min(max(rows.ridge.nunique(), 2), 4)
            )
    return figures


def _panel(rows: pd.DataFrame, quantity: str) -> Panel:
    """A quantity against what was swept, with error bars over the seeds or else the trials."""
    own = [key for key in own_keys(rows) if key not in ("seed", "size", column_of("width"))]
    if rows.step.nunique() > 1 and rows.width.nunique() > 1:  # each job's own last step
        last = rows.groupby(["study", *own], dropna=False).step.transform("max")
        rows = rows[rows.step == last].assign(step=None)
    ranged = [key for key in ("step", "size", "width") if key in rows and rows[key].nunique() > 1]
    if not rows.width.notna().any() and column_of("width") in rows:
        own.append(column_of("width"))
    varied = ranged + [key for key in own if rows[key].nunique() > 1]
    numeric = [key for key in varied if rows[key].dtype.kind in "if" and rows[key].notna().all()]
    x = "layer" if "layer" in varied else next(iter(numeric + varied), "kernel")
    repeat = "seed" if "seed" in rows and rows.seed.nunique() > 1 else "trial"
    by = list(dict.fromkeys(["quantity", *varied, x, repeat]))
    means = rows.groupby(by, dropna=False, sort=False)[list(VALUES)].mean().reset_index()
    if x not in numeric:
        means[x] = means[x].astype(str).astype(object)
    series = [key for key in varied if key != x]
    log_x, log_y = x in numeric and _spans_a_decade(means[x]), _spans_a_decade(means.measured)
    order = series if x == "layer" else [*series, x]  # layers stay as the model runs them
    means = means.sort_values(order, kind="stable")
    return trend_panel(means, quantity, x, series, log_x=log_x, log_y=log_y)


def _spans_a_decade(values: pd.Series) -> bool:
    return bool(0 < 8 * values.min() <= values.max())
