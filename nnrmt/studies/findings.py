"""What a study returns: each measurement beside what was expected of it."""

import contextlib
import math
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from nnrmt.studies.charts import Figure
from nnrmt.studies.schema import KEYS, in_order
from nnrmt.theory.base import UNKNOWN, Prediction

Row = dict[str, Any]
_THEORY = ("predicted", "predicted_std", "limit")  # the columns of a `Prediction`


@dataclass
class Findings:
    """A study says what it expects, and then what it measured, under the same keys.

    headline: the quantities that a short summary shows.
    between: widths at which nothing is measured, whose expectations only smooth a figure.
    has_width: false for a model whose width the run does not set.
    spectra: eigenvalues of shape (trials, count), by name and width.
    figures: by name; the first is the main one.
    """

    study: str
    headline: tuple[str, ...]
    between: Collection[int] = ()
    has_width: bool = True
    spectra: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    figures: dict[str, Figure] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    limit_applies: bool = True
    precision: str = "float64"
    measuring_seconds: float = 0.0
    _expected: dict[frozenset[tuple[str, Any]], Row] = field(default_factory=dict)
    _measured: list[Row] = field(default_factory=list)
    _resolutions: list[float] = field(default_factory=list)

    def expect(self, kernel: str, quantity: str, prediction: Prediction, **where: Any) -> None:
        """`where` holds the other keys. Without a trial, it stands for every trial."""
        keys = {"kernel": kernel, "quantity": quantity, **where}
        self._expected[frozenset(keys.items())] = keys | _values(prediction)

    def expect_by_width(
        self, kernel: str, quantity: str, predictions: Mapping[int, Prediction], **where: Any
    ) -> None:
        for width, prediction in predictions.items():
            self.expect(kernel, quantity, prediction, width=width, **where)

    def expected(self, kernel: str, quantity: str, **where: Any) -> Prediction:
        own = frozenset({"kernel": kernel, "quantity": quantity, **where}.items())
        shared = own - {("trial", where.get("trial"))}
        row = self._expected.get(own) or self._expected.get(shared)
        return Prediction(*(row[column] for column in _THEORY)) if row else UNKNOWN

    def add(
        self,
        kernel: str,
        quantity: str,
        measured: float,
        prediction: Prediction | None = None,
        *,
        resolution: float = 0.0,
        **where: Any,
    ) -> None:
        """One row, beside `prediction` or else what was expected there.

        A gap between the two that is below `resolution` is only rounding.
        """
        theory = _values(prediction or self.expected(kernel, quantity, **where))
        keys = {"kernel": kernel, "quantity": quantity, **where}
        self._measured.append(keys | theory | {"measured": float(measured)})
        self._resolutions.append(resolution)

    def note(self, *sentences: str) -> None:
        self.notes += [sentence for sentence in sentences if sentence not in self.notes]

    def doubt_limit(self, objections: list[str]) -> None:
        """The table keeps a limit whose assumptions fail, but no figure draws it."""
        if objections:
            self.limit_applies = False
            reasons = ", and ".join(objections)
            self.note(f"`limit` does not apply: {reasons}. `predicted` does not assume this.")

    def table(self) -> pd.DataFrame:
        """The measurements or, if none were taken, the expectations alone."""
        return self._frame(self._measured or self._expectations(are_between=False))

    def plotted(self) -> pd.DataFrame:
        """The table as figures show it."""
        rows = self._measured or self._expectations(are_between=False)
        table = self._frame(rows + self._expectations(are_between=True))
        return table if self.limit_applies else table.assign(limit=math.nan)

    def resolved(self) -> pd.DataFrame:
        """The measurements, each with its `resolution`."""
        return self._frame(self._measured).assign(resolution=self._resolutions)

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        """Count the time as spent on networks and their eigenvalues, and not on the theory."""
        start = time.perf_counter()
        yield
        self.measuring_seconds += time.perf_counter() - start

    def _expectations(self, are_between: bool) -> list[Row]:
        rows = [
            r for r in self._expected.values() if (r.get("width") in self.between) == are_between
        ]
        return [row for row in rows if not (are_between and math.isnan(row["predicted"]))]

    def _frame(self, rows: list[Row]) -> pd.DataFrame:
        table = in_order(pd.DataFrame(rows).assign(study=self.study))
        table = table if self.has_width else table.assign(width=math.nan)
        return table.astype(dict.fromkeys(KEYS[3:], float))


def _values(prediction: Prediction) -> Row:
    return dict(zip(_THEORY, map(float, prediction), strict=True))
