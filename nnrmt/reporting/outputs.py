"""A finished run, and its files."""

import io
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
import yaml

from nnrmt.reporting.atomic import locked, write_together
from nnrmt.reporting.record import Record, look_up, read_record, record_files
from nnrmt.reporting.results import Launch
from nnrmt.reporting.style import Style
from nnrmt.reporting.table import RESULTS, applicable, to_csv
from nnrmt.reporting.terminal import aligned, headline_rows, paragraphs
from nnrmt.studies.charts import ROLES, Figure
from nnrmt.studies.findings import Findings

ARRAYS, _EVENTS = "arrays.npz", "events.out.tfevents.{}.nnrmt"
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
    style: Style = field(default_factory=Style)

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

    def write(self, folder: Path, draw: bool, companions: Mapping[str, str] | None = None) -> None:
        """Replace an earlier run's files, and no others. If that fails, the earlier run stays.

        `companions` are the texts of any further files, by their paths in the folder.
        """
        start, figures = time.perf_counter(), self.figures if draw else {}
        pictures = figure_files(figures, self.style)
        runs = ["", *(role for role in ROLES[1:] if any(folder.glob(f"{role}/events.*")))]
        events = self._events({name: pictures[f"figures/{name}.png"] for name in figures}, runs)
        np.savez(archive := io.BytesIO(), **cast(dict[str, Any], self.arrays))
        data = {ARRAYS: archive.getvalue(), RESULTS: to_csv(self.table).encode()}
        record = self.record | {
            "status": "complete",
            "figures": list(figures),
            "sizes": {name: len(content) for name, content in data.items()},
            "checksum": zlib.crc32(data[RESULTS]),
            "timings": self.record["timings"] | {"writing": time.perf_counter() - start},
            "finished": datetime.now(UTC).isoformat(),
        }
        with locked(folder):
            # A running TensorBoard reads a file once, and then only those with later names. It
            # never gets to them if the first is gone, so that one stays, empty.
            earlier, newest = _EVENTS.format("*"), _EVENTS.format(time.time_ns())
            files = {path: b"" for run in events for path in (folder / run).glob(earlier)}
            files |= {folder / run / newest: content for run, content in events.items()}
            write_together(
                dict.fromkeys(_of_the_earlier_run(folder))
                | files
                | {folder / name: content for name, content in (pictures | data).items()}
                | record_files(folder, record, companions or {})
            )

    def _events(self, pngs: Mapping[str, bytes], runs: list[str]) -> dict[str, bytes]:
        from nnrmt.reporting.events import Events  # only a run that is saved needs TensorBoard

        record, events = self.record, Events(runs)
        events.add_hparams({key: look_up(record, key) for key in record["swept"] or _HPARAMS})
        config = yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True)
        notes, results = paragraphs(record["notes"]), aligned(self.headline())
        events.add_card("run", {"Assumptions": notes, "Results": results, "Config": config})
        events.add_table(applicable(self.table, record))
        for (tag, width), values in self.spectra.items():
            events.add_histogram(f"{tag}/eigenvalues", values, width or 0)
        for name, png in pngs.items():
            events.add_png(f"figures/{name}", png)
        return events.by_run()


def figure_files(figures: Mapping[str, Figure], style: Style) -> dict[str, bytes]:
    """Each as PNG and PDF, by its path in the folder."""
    files = {}
    for name, description in figures.items():
        from nnrmt.reporting.figures import render  # matplotlib takes half a second to load

        for kind, content in render(description, style).items():
            files[f"figures/{name}.{kind}"] = content
    return files


def _of_the_earlier_run(folder: Path) -> list[Path]:
    """Its files that the next run may have no match for."""
    earlier = read_record(folder)
    names = [Path(name).name for name in earlier.get("figures", [])]
    figures = [folder / "figures" / f"{name}.{kind}" for name in names for kind in ("png", "pdf")]
    hydra = folder / ".hydra" / "hydra.yaml"  # which may be that of the user's own application
    is_ours = (
        hydra.is_file() and b"${nnrmt_" in hydra.read_bytes() and not Launch.read(folder).stamp
    )
    return [*figures, *[*hydra.parent.glob("*.yaml")] * is_ours]
