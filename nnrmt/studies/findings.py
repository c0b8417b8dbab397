"""What a study returns: each measurement beside what was expected of it."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnrmt.architectures import Draws
from nnrmt.theory.base import UNKNOWN, Prediction

if TYPE_CHECKING:
    from nnrmt.studies.charts import Figure

# The columns of a table of results. Any column that is not a value is a key.
KEYS = ("study", "kernel", "quantity", "width", "ridge", "step", "trial")
VALUES = ("measured", "predicted", "limit", "predicted_std")
COLUMNS = (*KEYS, *VALUES)

Row = dict[str, Any]
_THEORY = ("predicted", "predicted_std", "limit")  # the columns of a `Prediction`
_SELF_EVIDENT = ("activation", "activation.name", "matrix")
_STANDARD_ERRORS, _SHARE = 4, 0.15  # beyond both, a measurement contradicts its prediction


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
    figures: dict[str, "Figure"] = field(default_factory=dict)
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


def disagreements(findings: Findings) -> list[str]:
    """A note on each quantity that contradicts its prediction, which gives its worst case."""
    rows = findings.resolved().dropna(subset=["measured", "predicted"])
    keys = [key for key in (*KEYS, *own_keys(rows)) if key not in ("study", "trial", "resolution")]
    trials = rows.assign(gap=rows.measured - rows.predicted).groupby(keys, dropna=False, sort=False)
    means = trials[["measured", "predicted", "predicted_std", "resolution"]].mean()
    # A few trials may agree by chance, so the theory's own spread counts too.
    error = np.fmax(trials.gap.sem(), means.predicted_std / np.sqrt(trials.size())).fillna(0)
    gap = (means.measured - means.predicted).abs()
    means["share"] = (gap / means.predicted.abs()).fillna(np.inf)
    is_off = (gap > np.fmax(_STANDARD_ERRORS * error, means.resolution)) & (means.share > _SHARE)

    sentences = []
    for (kernel, quantity), cases in means[is_off].reset_index().groupby(keys[:2], sort=False):
        worst = cases.loc[cases.share.idxmax()]
        where = describe({key: worst[key] for key in keys[2:]})
        others = f", and so it is in {len(cases) - 1} more case(s)" * (len(cases) > 1)
        sentences.append(
            f"The {describe({'kernel': kernel})}'s {quantity} in study={findings.study} is over "
            f"{_STANDARD_ERRORS} standard errors and {_SHARE:.0%} from its prediction"
            f"{f' at {where}' * bool(where)}: {worst.measured:.3g} measured, "
            f"{worst.predicted:.3g} predicted{others}."
        )
    return sentences


def rounding_notes(draws: Draws, spectra: Mapping[tuple[str, int | None], np.ndarray]) -> list[str]:
    """Says where a smallest eigenvalue is not resolved. It is reported as it is, never clamped.

    `spectra` holds ascending eigenvalues of shape (trials, n), by kernel and width.
    """
    zero: dict[str, list[int | None]] = defaultdict(list)
    rough: dict[str, list[int | None]] = defaultdict(list)
    for (kernel, width), values in spectra.items():
        resolution = draws.resolution(kernel, width or 0, values.max(), values.shape[1])
        if (least := np.abs(values[:, 0]).min()) <= 100 * resolution:
            (zero if least <= resolution else rough)[kernel].append(width)

    def where(kernel: str, widths: list[int | None]) -> str:
        at = f" at width {', '.join(map(str, widths))}" if any(widths) else ""
        return f"λ_min of the {describe({'kernel': kernel})}{at}"

    return [
        *(
            f"{where(*case)} is below what the precision resolves: read it as 0."
            for case in zero.items()
        ),
        *(f"{where(*case)} may be off by over 1% from rounding." for case in rough.items()),
    ]


def own_keys(table: pd.DataFrame) -> list[str]:
    """The keys that a study, a preset or a sweep has added."""
    return [column for column in table if column not in COLUMNS]


def in_order(table: pd.DataFrame) -> pd.DataFrame:
    """The table with every declared column, empty if need be, and then its own."""
    return table.reindex(columns=[*COLUMNS, *own_keys(table)])


def describe(values: dict[str, object]) -> str:
    """Column values for a title or a legend, as in "NTK, n = 500"."""

    def one(key: str, value: object) -> str:
        if key == "kernel":
            return str(value).upper().replace("PSI", "Ψ").replace("_", ", layer ")
        if isinstance(value, float):
            value = int(value) if value.is_integer() else f"{value:g}"
        return str(value) if key in _SELF_EVIDENT else f"{key} = {value}"

    return ", ".join(one(key, value) for key, value in values.items() if not pd.isna(value))
