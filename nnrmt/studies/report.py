"""What a study returns. The terminal, the files and TensorBoard are all views of it."""

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from nnrmt.studies.charts import Figure

_KEYS = ("study", "kernel", "quantity", "width", "ridge", "step", "trial")
_VALUES = ("measured", "predicted", "limit")


@dataclass
class Report:
    """A tidy table with its arrays, figures and notes.

    headline: the quantities that a short summary shows.
    spectra: eigenvalues of shape (trials, count), by name and width.
    figures: by name; the first is the main one.
    """

    study: str
    headline: tuple[str, ...]
    rows: list[dict[str, object]] = field(default_factory=list)
    spectra: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    precision: str = "float64"
    measuring_seconds: float = 0.0

    def add(
        self,
        kernel: str,
        quantity: str,
        measured: float,
        predicted: float = math.nan,
        limit: float = math.nan,
        **where: object,
    ) -> None:
        """One row. `where` holds its width, ridge, step and trial, and any column of its own."""
        values = dict(zip(_VALUES, map(float, (measured, predicted, limit)), strict=True))
        self.rows.append({"kernel": kernel, "quantity": quantity, **values, **where})

    def note(self, *sentences: str) -> None:
        self.notes += [sentence for sentence in sentences if sentence not in self.notes]

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(self.rows).assign(study=self.study)
        own = [column for column in table if column not in _KEYS + _VALUES]
        table = table.reindex(columns=[*_KEYS, *_VALUES, *own])
        return table.astype(dict.fromkeys(_KEYS[3:], float))

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Count the time as spent on networks and their eigenvalues, and not on the theory."""
        start = time.perf_counter()
        yield
        self.measuring_seconds += time.perf_counter() - start
