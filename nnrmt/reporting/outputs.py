"""A finished run's files."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from nnrmt.reporting.atomic import write_atomically
from nnrmt.reporting.events import EVENTS, Events
from nnrmt.reporting.table import RESULTS, to_csv
from nnrmt.studies.charts import Figure

ARRAYS = "arrays.npz"


@dataclass
class Outputs:
    """The reports of a run, merged. Spectra are by tag and width."""

    table: pd.DataFrame = field(default_factory=pd.DataFrame)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    spectra: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)

    def write(
        self, folder: Path, card: Mapping[str, str], hparams: Mapping[str, object]
    ) -> dict[str, int]:
        """Returns the sizes of the data files, by which a reader can tell that they are whole."""
        events = Events()
        events.add_hparams(hparams)
        events.add_card("run", card)
        events.add_table(self.table)
        arrays = dict(self.arrays)
        for (tag, width), values in self.spectra.items():
            events.add_histogram(f"{tag}/eigenvalues", values, width or 0)
            arrays[f"{tag}/eigenvalues" + (f"/{width}" if width else "")] = values
        for name, png in write_figures(folder, self.figures).items():
            events.add_png(f"figures/{name}", png)

        np.savez(archive := io.BytesIO(), allow_pickle=False, **arrays)
        files = {ARRAYS: archive.getvalue(), RESULTS: to_csv(self.table).encode()}
        for name, content in {EVENTS: events.content(), **files}.items():
            write_atomically(folder / name, content)
        return {name: len(content) for name, content in files.items()}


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


def remove_outputs(folder: Path, figures: list[str]) -> None:
    """Remove what an earlier run wrote here, and nothing else."""
    for path in [
        *(folder / name for name in (RESULTS, ARRAYS, EVENTS)),
        *folder.glob("**/.*.part"),
    ]:
        path.unlink(missing_ok=True)
    remove_figures(folder, figures)
