"""A finished run: as Python sees it, as the terminal prints it, and as the files of its folder."""

import html
import io
import os
import textwrap
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
import yaml

from nnrmt.numerics.checks import one_of
from nnrmt.reporting.folders import (
    EVENTS,
    figure_names,
    is_a_job,
    publish,
    require_free_for_a_run,
    written_in,
)
from nnrmt.reporting.locks import locked
from nnrmt.reporting.record import ARRAYS, RECORD, RESULTS, Record, look_up, record_text, sources
from nnrmt.reporting.results import cell_of, to_csv
from nnrmt.reporting.style import Style
from nnrmt.studies.charts import ROLES, Figure
from nnrmt.studies.findings import KEYS, Findings, own_keys, top_ranked
from nnrmt.studies.study import Deferred

if TYPE_CHECKING:
    import matplotlib.figure
    from matplotlib.axes import Axes

_HPARAMS = ("study", "activation", "model", "data", "n", "dim", "width", "seed")


class Report:
    """What `nnrmt.run` found: each measurement beside its theory, with notes and figures.

    `print(report)` shows the main quantities and the notes, and so does a notebook.

    Examples:
        >>> import nnrmt
        >>> report = nnrmt.run("kernels", n=40, dim=40, width=160, trials=2)
        >>> report.arrays["kernels/ck/eigenvalues/160"].shape
        (2, 40)
    """

    def __init__(self, outputs: "Outputs") -> None:
        self._outputs = outputs
        for figure in outputs.figures.values():
            if isinstance(figure, Deferred):
                figure.release()

    @property
    def table(self) -> pd.DataFrame:
        """A row for each number, with the columns of results.csv."""
        return self._outputs.table

    @property
    def notes(self) -> list[str]:
        """What the run did with the data, and why any prediction is missing or in doubt."""
        return self._outputs.record["notes"]

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        """Eigenvalues and curves, under the names that they have in arrays.npz."""
        return self._outputs.arrays

    def plot(
        self, name: str | None = None, *, ax: "Axes | Iterable[Axes] | None" = None
    ) -> "matplotlib.figure.Figure":
        """Draw the run in your own matplotlib style, and return the figure.

        Args:
            name: The study to draw, if the run has several. By default all of them.
            ax: One `Axes` for the first panel, or several for as many panels. By default a new
                pyplot figure holds them all.
        """
        from nnrmt.reporting.figures import show

        figures = self._outputs.finished_figures()
        chosen = [*figures.values()] if name is None else [figures[one_of("name", name, figures)]]
        whole = Figure([p for f in chosen for p in f.panels], max(f.columns for f in chosen))
        return show(whole, [] if ax is None else np.ravel(np.asarray(ax, object)).tolist())

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run's folder, which `load_results` and TensorBoard open, and return its path.

        It replaces an earlier run there, and leaves any other file alone.

        Raises:
            InputError: The folder holds a file of your own under a name that a run writes, such
                as results.csv, or it belongs to a sweep. Nothing has been changed.
        """
        path, outputs = Path(folder).expanduser(), self._outputs
        draw = outputs.record["config"]["figures"] is not False
        require_free_for_a_run(path, figure_names(outputs.figures if draw else ()), outputs.inputs)
        outputs.write(path, draw)
        return path

    def __repr__(self) -> str:
        studies = ", ".join(self._outputs.record["headlines"])
        return f"<Report of {studies}: {len(self.table)} rows, {len(self.notes)} notes>"

    def __str__(self) -> str:
        return self._outputs.summary()

    def _repr_html_(self) -> str:
        names, *rows = self._outputs.headline()
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.notes)
        return f"{pd.DataFrame(rows, columns=names).to_html(index=False)}<ul>{notes}</ul>"


@dataclass
class Outputs:
    """The findings of a run's studies, merged. `record` becomes run.json.

    spectra: by tag and width. `arrays` holds them too.
    """

    record: Record
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    spectra: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict)
    figures: dict[str, Figure | Deferred] = field(default_factory=dict)
    style: Style = field(default_factory=Style)

    def add(self, findings: Findings, panel: str) -> None:
        """Take in a study's findings but for their table, which is joined at the end."""
        tag = "/".join(filter(None, [findings.study, panel]))
        self.arrays |= {f"{tag}/{name}": array for name, array in findings.arrays.items()}
        for (name, width), values in findings.spectra.items():
            self.spectra[f"{tag}/{name}", width] = values
            self.arrays[f"{tag}/{name}/eigenvalues" + (f"/{width}" if width else "")] = values
        self.figures |= {f"{n}_{panel}".rstrip("_"): f for n, f in findings.figures.items()}
        self.record.setdefault("headlines", {})[findings.study] = findings.headline
        methods = self.record.setdefault("methods", {}).setdefault(findings.study, {})
        for cell, names in findings.methods.items():  # joined over the panels
            methods[cell] = list(dict.fromkeys([*methods.get(cell, []), *names]))

    def finished_figures(self) -> dict[str, Figure]:
        """The figures, with any curves solved that had waited to be drawn."""
        found = {name: f() if isinstance(f, Deferred) else f for name, f in self.figures.items()}
        self.figures |= found
        return found

    def __getstate__(self) -> dict[str, Any]:
        """A deferred figure holds the user's functions, which may not be pickled."""
        return vars(self) | {"figures": self.finished_figures()}

    def headline(self) -> list[list[str]]:
        return _headline_rows(self.table, self.record["headlines"])

    def summary(self) -> str:
        return f"{_aligned(self.headline())}\n\n{paragraphs(self.record['notes'])}".rstrip()

    @property
    def inputs(self) -> list[Path]:
        """The data and plug-in files that the run read."""
        return [Path(self.record["cwd"], name) for name in sources(self.record)]

    def write(self, folder: Path, draw: bool, companions: Mapping[str, str] | None = None) -> None:
        """Replace an earlier run's files, and no others. If that fails, the earlier run stays.

        `companions` are the texts of any further files, by their paths in the folder.
        """
        start, figures = time.perf_counter(), self.finished_figures() if draw else {}
        pictures, companions = figure_files(figures, self.style), dict(companions or {})
        np.savez(archive := io.BytesIO(), **cast(dict[str, Any], self.arrays))
        data = {ARRAYS: archive.getvalue(), RESULTS: to_csv(self.table).encode()}
        with locked(folder):
            if not is_a_job(folder):  # the user may have put a file here while the run was at work
                require_free_for_a_run(folder, [*pictures, *companions], self.inputs)
            earlier = written_in(folder)
            pngs = {name: pictures[f"figures/{name}.png"] for name in figures}
            events = self._event_files(pngs, earlier)
            record = self.record | {
                "status": "complete",
                "figures": list(figures),
                "sizes": {name: len(content) for name, content in data.items()},
                "checksum": zlib.crc32(data[RESULTS]),
                "timings": self.record["timings"] | {"writing": time.perf_counter() - start},
                "finished": datetime.now(UTC).isoformat(),
            }
            seal = {RECORD: record_text(folder, record)}
            publish(folder, {**events, **pictures, **data, **companions, **seal}, stale=earlier)

    def _event_files(self, pngs: Mapping[str, bytes], earlier: Iterable[str]) -> dict[str, bytes]:
        """TensorBoard's files, by their paths in a folder that holds the `earlier` files.

        A running TensorBoard reads a file once, and then only those with later names. It never
        gets to them if the first is gone, so an earlier event file stays, empty.
        """
        from nnrmt.reporting.events import Events  # only a run that is saved needs TensorBoard

        emptied = [name for name in earlier if PurePosixPath(name).match(EVENTS.format("*"))]
        record, events = self.record, Events({"", *(name.rpartition("/")[0] for name in emptied)})
        events.add_hparams({key: look_up(record, key) for key in record["swept"] or _HPARAMS})
        config = yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True)
        notes, results = paragraphs(record["notes"]), _aligned(self.headline())
        events.add_card("run", {"Notes": notes, "Results": results, "Config": config})
        events.add_table(self.table, record["headlines"])
        for (tag, width), values in self.spectra.items():
            events.add_histogram(f"{tag}/eigenvalues", values, width or 0)
        for name, png in pngs.items():
            events.add_png(f"figures/{name}", png)
        newest = EVENTS.format(time.time_ns())
        files = {PurePosixPath(run, newest).as_posix(): c for run, c in events.by_run().items()}
        return dict.fromkeys(emptied, b"") | files


def figure_files(figures: Mapping[str, Figure], style: Style) -> dict[str, bytes]:
    """Each figure as PNG and PDF, by its path in the folder."""
    files = {}
    for name, description in figures.items():
        from nnrmt.reporting.figures import render  # matplotlib takes half a second to load

        for kind, content in render(description, style).items():
            files[f"figures/{name}.{kind}"] = content
    return files


def paragraphs(notes: Iterable[str]) -> str:
    wrap = textwrap.TextWrapper(100, initial_indent="- ", subsequent_indent="  ")
    return "\n".join(map(wrap.fill, notes))


def _headline_rows(table: pd.DataFrame, headlines: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """Each study's main quantities at their last width and step: the mean ± its standard error.

    The first row names the columns.
    """
    own = own_keys(table)
    lines = []
    for study, quantities in headlines.items():
        rows = top_ranked(table[(table.study == study) & table.quantity.isin(quantities)])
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


def _in_order(rows: pd.DataFrame, apart: list[str], quantities: Sequence[str]) -> list:
    groups = list(rows.groupby(apart, sort=False, dropna=False))
    cases = list(dict.fromkeys(str(key[:-1]) for key, _ in groups))
    return sorted(groups, key=lambda g: (cases.index(str(g[0][:-1])), quantities.index(g[0][-1])))


def _cell(value: object) -> str:
    return "" if pd.isna(value) else str(cell_of(getattr(value, "item", lambda: value)()))


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
