"""`Report`: a run as Python sees it."""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of
from nnrmt.reporting.outputs import Outputs
from nnrmt.reporting.results import Launch
from nnrmt.studies.charts import Figure

if TYPE_CHECKING:
    from collections.abc import Iterable

    import matplotlib.figure
    from matplotlib.axes import Axes


class Report:
    """What `nnrmt.run` found: each measurement beside its theory, with notes and figures.

    `print(report)` shows the main quantities and the notes, and so does a notebook.

    Examples:
        >>> import nnrmt
        >>> report = nnrmt.run("kernels", n=40, dim=40, width=160, trials=2)
        >>> report.arrays["kernels/ck/eigenvalues/160"].shape
        (2, 40)
    """

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs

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

        figures = self._outputs.figures
        chosen = [*figures.values()] if name is None else [figures[one_of("name", name, figures)]]
        whole = Figure([p for f in chosen for p in f.panels], max(f.columns for f in chosen))
        return show(whole, [] if ax is None else np.ravel(np.asarray(ax, object)).tolist())

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a run's folder, which `load_results` and TensorBoard open, and return its path.

        It replaces an earlier run there, and leaves any other file alone.
        """
        path = Path(folder).expanduser()
        if Launch.read(path).stamp:
            raise InputError(f"{path} belongs to a sweep: give another folder.")
        self._outputs.write(path, draw=self._outputs.record["config"]["figures"] is not False)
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
