"""What a study returns: each measurement beside what was expected of it."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from nnrmt.architectures import Draws
from nnrmt.ridge.regression import RidgeFit, fits_by_ridge
from nnrmt.theory.answers import UNKNOWN, Answer, NoTheory, Prediction, Question, Refusal
from nnrmt.theory.predictor import Theory, without_numbers

if TYPE_CHECKING:
    from nnrmt.studies.charts import Figure
    from nnrmt.studies.study import Deferred

# The columns of a table of results. Any column that is not a value is a key.
KEYS = ("study", "kernel", "quantity", "width", "ridge", "step", "trial")
VALUES = ("measured", "predicted", "limit", "predicted_std")
COLUMNS = (*KEYS, *VALUES)

Row = dict[str, Any]
Fits = dict[float, RidgeFit | None]  # by ridge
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
    methods: the names of those that filled each kernel, quantity and column.
    """

    study: str
    headline: tuple[str, ...]
    between: Collection[int] = ()
    has_width: bool = True
    spectra: dict[tuple[str, int | None], np.ndarray] = field(default_factory=dict)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    figures: dict[str, "Figure | Deferred"] = field(default_factory=dict)
    methods: dict[str, list[str]] = field(default_factory=dict)
    precision: str = "float64"
    measuring_seconds: float = 0.0
    _expected: dict[frozenset[tuple[str, Any]], Row] = field(default_factory=dict)
    _measured: list[Row] = field(default_factory=list)
    _resolutions: list[float] = field(default_factory=list)
    _notes: list[str] = field(default_factory=list)
    _refusals: dict["_Cell", dict[int, Refusal]] = field(default_factory=dict)

    def ask(
        self,
        theory: Theory,
        questions: Sequence[Question],
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[Question, dict[int, Any]]:
        """The theory's values, by question and width. Each refusal at `widths` becomes a note."""
        values: dict[Question, dict[int, Any]] = {question: {} for question in questions}
        for question, answers in theory.answers(questions, widths, between).items():
            for width, answer in answers.items():
                if isinstance(answer, Answer):
                    values[question][width] = answer.value
                if width in widths:
                    self.record(question, width, answer)
        return values

    def predict(
        self,
        theory: Theory,
        questions: Sequence[Question],
        widths: Sequence[int],
        between: Sequence[int] = (),
    ) -> dict[Question, dict[int, Prediction]]:
        """`ask`, for quantities that are single numbers, with the limit beside each prediction."""
        values = self.ask(theory, [*questions, *(q.of_limit for q in questions)], widths, between)

        def both(question: Question, width: int) -> Prediction:
            value = values[question].get(width, math.nan)
            mean, std = value if isinstance(value, tuple) else (value, math.nan)
            return Prediction(mean, std, values[question.of_limit].get(width, math.nan))

        return {q: {w: both(q, w) for w in sorted({*widths, *values[q]})} for q in questions}

    def record(self, question: Question, width: int, answer: Answer | Refusal) -> None:
        """Keeps the method that filled a cell, or the cause that left it empty."""
        kernel, quantity, column = question[:3]
        if isinstance(answer, Refusal):
            cell = _Cell(kernel, quantity, column, question.ridge, question.centring, question.rank)
            self._refusals.setdefault(cell, {}).setdefault(width, answer)
            return
        methods = self.methods.setdefault(f"{kernel}/{quantity}/{column}", [])
        methods += [answer.method] * (answer.method not in methods)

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

    def fits(
        self,
        kernel: str,
        ridges: Sequence[float],
        rounding: Mapping[str, float],
        square: Tensor,
        y: Tensor,
    ) -> Fits:
        """Ridge regression at each ridge, or None, with a note, where rounding would decide it.

        `rounding` holds the `eps` and the `error` of `fits_by_ridge`, where they are known.
        """
        fits: Fits = {}
        for ridge, fit in fits_by_ridge(square, y, ridges, **rounding).items():
            if isinstance(fit, Exception):
                self.unmeasured(kernel, ridge, fit)
            fits[ridge] = None if isinstance(fit, Exception) else fit
        return fits

    def unmeasured(self, kernel: str, ridge: float, error: Exception) -> None:
        """Notes a regression that has no result, once for each kernel and ridge."""
        start = f"Some errors of the {_name_of(kernel)} with ridge {ridge:g} are empty: "
        if not any(note.startswith(start) for note in self._notes):
            self.note(start + str(error))

    def note(self, *sentences: str) -> None:
        self._notes += [sentence for sentence in sentences if sentence not in self._notes]

    @property
    def notes(self) -> list[str]:
        """Why each empty cell is empty, and then what the study has to say."""
        return [*_refusal_notes(self._refusals, self.has_width), *self._notes]

    def table(self) -> pd.DataFrame:
        """The measurements or, if none were taken, the expectations alone."""
        return self._frame(self._measured or self._expectations(are_between=False))

    def plotted(self) -> pd.DataFrame:
        """The table as figures show it."""
        rows = self._measured or self._expectations(are_between=False)
        return self._frame(rows + self._expectations(are_between=True))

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


class _Cell(NamedTuple):
    kernel: str
    quantity: str
    column: str
    ridge: float | None
    centring: str
    rank: int | None


def _refusal_notes(refusals: Mapping[_Cell, Mapping[int, Refusal]], has_width: bool) -> list[str]:
    """One sentence for each cause, which names all the cells that it leaves empty."""
    whole: dict[str, tuple[str, set[str]]] = {}
    groups: dict[tuple[str, str, tuple[int, ...]], list[_Cell]] = defaultdict(list)
    for cell, by_width in refusals.items():
        by_cause = defaultdict(list)
        for width, refusal in sorted(by_width.items()):
            if isinstance(refusal, NoTheory):
                _, columns = whole.setdefault(without_numbers(str(refusal)), (str(refusal), set()))
                columns.add(cell.column)
            else:
                by_cause[refusal.cause].append(width)
        for widths in by_cause.values():
            refusal = by_width[widths[-1]]  # ranks share a note, and so give no evidence
            groups[cell.column, refusal.cause if cell.rank else str(refusal), tuple(widths)].append(
                cell
            )

    notes = []
    for cause, columns in whole.values():
        named = _listed(f"`{column}`" for column in sorted(columns, reverse=True))
        notes.append(f"{named} {'are' if len(columns) > 1 else 'is'} empty: {cause}.")
    for (column, cause, at), cells in groups.items():
        kernels: dict[str, list[str]] = defaultdict(list)
        for kernel in dict.fromkeys(cell.kernel for cell in cells):
            quantities = _listed(cell.quantity for cell in cells if cell.kernel == kernel)
            kernels[quantities].append(f"the {_owner(kernel)}")
        what = ", or of ".join(f"{_listed(owners)} {names}" for names, owners in kernels.items())
        ridges = [f"{cell.ridge:g}" for cell in cells if cell.ridge is not None]
        what += f" with ridge {_listed(ridges)}" * (len(ridges) == len(cells))
        if all(ranks := [cell.rank or 0 for cell in cells]):
            what += f" at rank {_ranges(ranks)}" + "," * has_width
        what += f" at width {', '.join(map(str, at))}" * has_width
        notes.append(
            f"No {'prediction' if column == 'predicted' else '`limit`'} of {what}: {cause}."
        )
    return notes


def _name_of(kernel: str) -> str:
    return kernel if "_" in kernel else describe({"kernel": kernel})


def _owner(kernel: str) -> str:
    return _name_of(kernel) + ("'" if kernel.endswith("s") else "'s")


def _ranges(numbers: Iterable[int]) -> str:
    """Whole numbers in words, as in "1 and 3 to 9"."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return _listed(f"{span[0]}" + f" to {span[-1]}" * (len(span) > 1) for span in spans)


def _listed(items: Iterable[str]) -> str:
    *first, last = list(dict.fromkeys(items)) or [""]
    return f"{', '.join(first)} and {last}" if first else last


def disagreements(findings: Findings) -> list[str]:
    """A note on each quantity that contradicts its prediction, which gives its worst case."""
    rows = findings.resolved().dropna(subset=["measured", "predicted"])
    keys = [key for key in (*KEYS, *own_keys(rows)) if key not in ("study", "trial", "resolution")]
    trials = rows.assign(gap=rows.measured - rows.predicted).groupby(keys, dropna=False, sort=False)
    means = trials[["measured", "predicted", "predicted_std", "resolution"]].mean()
    # A few trials may agree by chance, so the theory's own spread counts too.
    error = np.fmax(trials.gap.sem(), means.predicted_std / np.sqrt(trials.size())).fillna(0)
    gap = (means.measured - means.predicted).abs()
    means["has_error"] = (trials.size() > 1) & (error > 0)
    means["share"] = (gap / means.predicted.abs()).fillna(np.inf)
    is_off = (gap > np.fmax(_STANDARD_ERRORS * error, means.resolution)) & (means.share > _SHARE)

    sentences = []
    for (kernel, quantity), cases in means[is_off].reset_index().groupby(keys[:2], sort=False):
        worst = cases.loc[cases.share.idxmax()]
        where = describe({key: worst[key] for key in keys[2:]})
        others = f", and so it is in {len(cases) - 1} more case(s)" * (len(cases) > 1)
        errors = f"{_STANDARD_ERRORS} standard errors and " if worst.has_error else ""
        sentences.append(
            f"The {_owner(kernel)} {quantity} in study={findings.study} is over "
            f"{errors}{_SHARE:.0%} from its prediction"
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


def top_ranked(table: pd.DataFrame) -> pd.DataFrame:
    """The rows that a summary shows: of a quantity that has ranks, only the first."""
    return table[~(table["rank"] > 1)] if "rank" in table else table


def in_order(table: pd.DataFrame) -> pd.DataFrame:
    """The table with every declared column, empty if need be, and then its own."""
    return table.reindex(columns=[*COLUMNS, *own_keys(table)])


def describe(values: dict[str, object]) -> str:
    """Column values for a title or a legend, as in "NTK, n = 500"."""

    def one(key: str, value: object) -> str:
        if key == "kernel":
            if not str(value).startswith(("ck", "ntk", "psi", "nngp")):
                return str(value)
            return str(value).upper().replace("PSI", "Ψ").replace("_", ", layer ")
        if isinstance(value, float):
            value = int(value) if value.is_integer() else f"{value:g}"
        return str(value) if key in _SELF_EVIDENT else f"{key} = {value}"

    return ", ".join(one(key, value) for key, value in values.items() if not pd.isna(value))
