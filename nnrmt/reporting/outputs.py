"""A finished run, and its files."""

import io
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from nnrmt.reporting.atomic import write_atomically
from nnrmt.reporting.record import Record, look_up, read_record, write_record
from nnrmt.reporting.table import RESULTS, applicable, to_csv
from nnrmt.reporting.terminal import aligned, headline_rows, paragraphs
from nnrmt.studies.charts import Figure
from nnrmt.studies.findings import Findings

ARRAYS, EVENTS = "arrays.npz", "events.out.tfevents.0.nnrmt"
_HPARAMS = ("study", "activation", "model", "data", "n", "dim", "width", "seed")


@dataclass
class Outputs:
    """The findings of a run's studies, merged. `record` becomes run.json.

    spectra: by tag and width. `arrays` holds them too.
    """

    record: Record
    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    spectra: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)

    def add(self, findings: Findings, panel: str) -> None:
        """All but the table, which is joined at the end."""
        tag = "/".join(filter(None, [findings.study, panel]))
        self.arrays |= {f"{tag}/{name}": array for name, array in findings.arrays.items()}
        for (name, width), values in findings.spectra.items():
            self.spectra[f"{tag}/{name}", width] = values
            self.arrays[f"{tag}/{name}/eigenvalues" + (f"/{width}" if width else "")] = values
        self.figures |= {f"{n}_{panel}".rstrip("_"): f for n, f in findings.figures.items()}
        self.record.setdefault("headlines", {})[findings.study] = findings.headline
        self.record.setdefault("doubted_limits", []).extend([tag] * (not findings.limit_applies))

    def headline(self) -> list[list[str]]:
        return headline_rows(self.table, self.record["headlines"])

    def summary(self) -> str:
        return f"{aligned(self.headline())}\n\n{paragraphs(self.record['notes'])}".rstrip()

    def write(self, folder: Path, draw: bool) -> None:
        """run.json is written last, so until it says "complete" nothing in the folder counts."""
        start, figures = time.perf_counter(), self.figures if draw else {}
        earlier, record = read_record(folder), self.record | {"figures": list(figures)}
        write_record(folder, record)
        _remove_outputs(folder, earlier.get("figures", []))
        events = self._events(write_figures(folder, figures))
        np.savez(archive := io.BytesIO(), allow_pickle=False, **self.arrays)
        files = {ARRAYS: archive.getvalue(), RESULTS: to_csv(self.table).encode()}
        for name, content in {EVENTS: events, **files}.items():
            write_atomically(folder / name, content)
        record["sizes"] = {name: len(content) for name, content in files.items()}
        record["timings"] = record["timings"] | {"writing": time.perf_counter() - start}
        finished = datetime.now(UTC).isoformat()
        write_record(folder, record | {"status": "complete", "finished": finished})

    def _events(self, pngs: Mapping[str, bytes]) -> bytes:
        from nnrmt.reporting.events import Events  # only a run that is saved needs TensorBoard

        record, events = self.record, Events()
        events.add_hparams({key: look_up(record, key) for key in record["swept"] or _HPARAMS})
        config = yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True)
        notes, results = paragraphs(record["notes"]), aligned(self.headline())
        events.add_card("run", {"Assumptions": notes, "Results": results, "Config": config})
        events.add_table(applicable(self.table, record))
        for (tag, width), values in self.spectra.items():
            events.add_histogram(f"{tag}/eigenvalues", values, width or 0)
        for name, png in pngs.items():
            events.add_png(f"figures/{name}", png)
        return events.content()


def write_figures(folder: Path, figures: Mapping[str, Figure]) -> dict[str, bytes]:
    """Write each as PNG and PDF under figures/, and return the PNGs."""
    pngs = {}
    for name, description in figures.items():
        from nnrmt.reporting.figures import render  # matplotlib takes half a second to load

        files = render(description)
        for suffix, content in files.items():
            write_atomically(folder / "figures" / f"{name}.{suffix}", content)
        pngs[name] = files["png"]
    return pngs


def remove_figures(folder: Path, names: list[str]) -> None:
    for name in names:
        for suffix in ("png", "pdf"):
            (folder / "figures" / f"{Path(name).name}.{suffix}").unlink(missing_ok=True)


def _remove_outputs(folder: Path, figures: list[str]) -> None:
    """Remove what an earlier run wrote here, and nothing else."""
    for path in [
        *(folder / name for name in (RESULTS, ARRAYS, EVENTS)),
        *folder.glob("**/.*.part"),
    ]:
        path.unlink(missing_ok=True)
    remove_figures(folder, figures)
