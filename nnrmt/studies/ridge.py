"""Ridge regression on a network's kernel, against width: Wang and Zhu's Theorems 2.12 to 2.17."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from nnrmt.architectures import NotApplicable
from nnrmt.errors import AccuracyError
from nnrmt.numerics.labels import accuracy
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.ridge import KernelRegression
from nnrmt.studies.charts import Figure, trend_panel
from nnrmt.studies.findings import Findings, Row, describe
from nnrmt.studies.matrix_free import operators
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Answer, Prediction, Question, Refusal
from nnrmt.theory.finite_width.ridge import Forecast
from nnrmt.theory.sampled import SAMPLED, UNSTEADY, Expected, standard_error, steady

Scores = dict[str, float]  # by quantity
Scoreboard = dict[tuple[str, float], list[Scores]]  # of every trial, by kernel and ridge

_OUTPUTS_DRAWN = 10**6  # for a forecast of the accuracy


@study(
    Peak(9, 8),
    streamed=Peak(38, 21),
    climbs_widths=True,
    fits_ridges=True,
    takes_test_rows=True,
    can_be_matrix_free=True,
    labels={"train_error": "training error"},
)
def ridge(setup: Setup) -> Findings:
    """Fit each kernel at each width and ridge, which draws the double-descent curve.

    The rows stay fixed. Each trial has new weights and, if they are synthetic, new labels.
    """
    task, architecture = setup.task, setup.architecture
    if not len(task.x_test):
        raise NotApplicable(
            f"study=ridge has no test rows at n={len(task.x)} and n_test={setup.n_test}: "
            "lower n to leave some, and keep n_test above 0."
        )
    if not architecture.fixed_by:
        architecture.require_fresh_draws(task, setup.ladder[0], "ridge")
    headline = ("train_error", "test_error", "test_accuracy", "kernel_test_error")
    findings = Findings("ridge", headline, setup.between, architecture.has_width)
    scorer = Scorer(setup, findings)
    limits = {} if setup.is_matrix_free else _limits(setup, findings, scorer)
    expect = partial(_expect, setup, findings, scorer, limits)
    if setup.is_matrix_free:
        _measure_by_products(setup, findings, scorer)
    else:
        expect(())
        if setup.trials:
            _measure(setup, findings, scorer)
    findings.figures["ridge"] = setup.smoothed(expect, partial(_figure, findings, setup))
    return findings


class Scorer:
    """The errors and the accuracy of a regression, as measured or as forecast, trial by trial.

    It holds the labels of all the trials side by side, so that one solve serves them all.
    """

    def __init__(self, setup: Setup, findings: Findings) -> None:
        task, self.trials = setup.task, range(max(setup.trials, 1))
        self.quantities = ["train_error", "test_error", *["test_accuracy"] * task.is_classification]
        self._distinct = len(self.trials) if task.teacher else 1
        train, test = zip(*(task.labels(setup.seed, t) for t in range(self._distinct)), strict=True)
        self.y, self.y_test = torch.cat(train, dim=1), torch.cat(test, dim=1)
        self._ridges, self._findings, self._columns = setup.ridges, findings, train[0].shape[1]
        self._noise: Tensor | None = None

    def regress(
        self, kernel: str, square: Tensor, cross: Tensor, trials: Sequence[int], **rounding: float
    ) -> dict[float, list[Scores]]:
        """The scores of a kernel, by ridge, in each of these trials."""
        y = torch.cat([self.labels(trial) for trial in trials], dim=1)
        scores = {}
        for penalty, fit in self._findings.fits(kernel, self._ridges, rounding, square, y).items():
            if fit is None:
                scores[penalty] = [dict.fromkeys(self.quantities, math.nan) for _ in trials]
                continue
            outputs = cross.T @ fit.coefficients
            pieces = (part.cpu().split(self._columns, dim=1) for part in (fit.residuals, outputs))
            scores[penalty] = [self.score(*case) for case in zip(trials, *pieces, strict=True)]
        return scores

    def expect(self, quantity: str, value: Tensor | Forecast | float) -> list[Prediction]:
        """What the theory's value for `y` says of a quantity in each trial."""
        found = []
        for trial, target in enumerate(self.y_test.split(self._columns, dim=1)):
            if isinstance(value, Tensor):
                found.append(Prediction(float(value[self._of(trial)].mean())))
            elif not isinstance(value, Forecast):
                found.append(Prediction(value))
            elif quantity == "test_error":
                forecast = value.columns(self._of(trial))
                found.append(
                    Prediction(forecast.test_error(target), forecast.test_error_std(target))
                )
            else:
                if self._noise is None:
                    draws = min(_OUTPUTS_DRAWN // target.numel() + 1, 1000)
                    self._noise = gaussian((draws, *target.shape), 0, "accuracy")
                outputs = value.columns(self._of(trial)).outputs(self._noise)
                found.append(Prediction(accuracy(outputs, target)))
        return found * (len(self.trials) // self._distinct)

    def labels(self, trial: int) -> Tensor:
        return self.y[:, self._of(trial)]

    def score(self, trial: int, residuals: Tensor, outputs: Tensor) -> Scores:
        target = self.y_test[:, self._of(trial)]
        scores = {
            "train_error": float(residuals.square().mean()),
            "test_error": float((outputs - target).square().mean()),
        }
        if "test_accuracy" in self.quantities:
            scores["test_accuracy"] = accuracy(outputs, target)
        return scores

    def _of(self, trial: int) -> slice:
        start = trial % self._distinct * self._columns
        return slice(start, start + self._columns)


def _expect(
    setup: Setup,
    findings: Findings,
    scorer: Scorer,
    limits: dict[int, Scoreboard],
    between: Sequence[int],
) -> None:
    theory, widths = setup.theory, setup.ladder
    for kernel, penalty in itertools.product(setup.compute.kernels, setup.ridges):
        question = Question(
            kernel, "effective_dimension", labels=scorer.y, ridge=penalty, targets=scorer.y_test
        )
        questions = [question._replace(quantity=quantity) for quantity in scorer.quantities]
        for asked, values in findings.ask(theory, questions, widths, between).items():
            for width in sorted({*widths, *values}):
                predicted = scorer.expect(asked.quantity, values.get(width, math.nan))
                scores = limits.get(width, {}).get((kernel, penalty))
                for trial, value in enumerate(predicted):
                    limit = scores[trial].get(asked.quantity, math.nan) if scores else math.nan
                    where = Row(width=width, ridge=penalty, trial=trial)
                    findings.expect(kernel, asked.quantity, value._replace(limit=limit), **where)
        dimensions = findings.predict(theory, [question], widths)[question]
        findings.expect_by_width(kernel, question.quantity, dimensions, ridge=penalty)


def _limits(setup: Setup, findings: Findings, scorer: Scorer) -> dict[int, Scoreboard]:
    """The limit at each width. On the way, it adds the rows of the regression on the mean kernel.

    That regression is the limit, except where Wang and Zhu's, in n and dim as well, holds.
    """
    limits: dict[int, Scoreboard] = {}
    for widths, reference in _references(setup):
        board = _regress_on(reference, setup, scorer)
        asymptotic = {} if reference.parts else _asymptotic(setup, findings, scorer, widths[-1])
        if setup.trials:
            _add_kernel_rows(findings, reference, board, asymptotic)
        if reference.parts:
            replicas = [_regress_on(rest, setup, scorer) for rest in reference.jackknife()]
            board, errors = _jackknife(findings, widths[0], board, replicas)
            _add_kernel_rows(findings, reference, errors if setup.trials else {}, {})
        limits |= dict.fromkeys(widths, board | asymptotic)
    return limits


def _asymptotic(setup: Setup, findings: Findings, scorer: Scorer, width: int) -> Scoreboard:
    board, teacher = Scoreboard(), setup.data.linear_teacher(setup.task)
    for kernel, penalty in itertools.product(setup.compute.kernels, setup.ridges):
        question = Question(kernel, "ridge_errors", "limit", ridge=penalty, teacher=teacher)
        if isinstance(answer := setup.theory.answer(question, width), Answer):
            scores = dict(zip(("train_error", "test_error"), answer.value, strict=True))
            board[kernel, penalty] = [scores] * len(scorer.trials)
        else:
            answer = Answer(None, "infinite-width kernel")
        for quantity in scorer.quantities:
            findings.record(question._replace(quantity=quantity), width, answer)
    return board


def _references(setup: Setup) -> Iterator[tuple[list[int], Expected]]:
    """Each distinct expected kernel, with the widths that it holds for."""
    for width in setup.ladder:
        reference = setup.reference(width)  # if none, the effective dimension's limit says why
        if reference and reference.width is None:
            yield setup.ladder, reference
            return
        if reference:
            yield [width], reference


def _regress_on(reference: Expected, setup: Setup, scorer: Scorer) -> Scoreboard:
    (squares, crosses, *_), board = reference.to(setup.compute.device), Scoreboard()
    for kernel in setup.compute.kernels:
        path = scorer.regress(kernel, squares[kernel], crosses[kernel], scorer.trials)
        board |= {(kernel, penalty): scores for penalty, scores in path.items()}
    return board


def _jackknife(
    findings: Findings, width: int, board: Scoreboard, replicas: list[Scoreboard]
) -> tuple[Scoreboard, Scoreboard]:
    """The scores of a sampled mean that are steady enough to be limits, and all their errors."""
    limits, errors = Scoreboard(), Scoreboard()
    for (kernel, penalty), trials in board.items():
        limits[kernel, penalty], errors[kernel, penalty] = [], []
        for trial, scores in enumerate(trials):
            others = {q: [each[kernel, penalty][trial][q] for each in replicas] for q in scores}
            kept = {q: float(steady(scores[q], others[q])) for q in scores}
            limits[kernel, penalty].append(kept)
            errors[kernel, penalty].append(
                {f"{q}_standard_error": float(standard_error(others[q])) for q in scores}
            )
            for quantity, value in kept.items():
                answer = Refusal(UNSTEADY) if math.isnan(value) else Answer(value, SAMPLED)
                findings.record(Question(kernel, quantity, "limit", ridge=penalty), width, answer)
    return limits, errors


def _add_kernel_rows(
    findings: Findings, reference: Expected, board: Scoreboard, limits: Scoreboard
) -> None:
    for (kernel, penalty), trials in board.items():
        for trial, scores in enumerate(trials):
            known = limits[kernel, penalty][trial] if (kernel, penalty) in limits else {}
            for quantity, value in scores.items():
                limit = Prediction(limit=known.get(quantity, math.nan))
                where = Row(width=reference.width, ridge=penalty, trial=trial)
                findings.add(kernel, f"kernel_{quantity}", value, limit, **where)


def _measure(setup: Setup, findings: Findings, scorer: Scorer) -> None:
    negligible = 1e-12 * float(scorer.y.square().mean())
    with findings.measuring():
        draws = setup.architecture.draws(
            setup.task, setup.ladder, setup.seeds, test=True, margin=setup.margin
        )
        for trial, width, squares, crosses in draws:
            for kernel, square in squares.items():
                rounding = {"eps": draws.eps, "error": draws.errors.get((kernel, width), 0.0)}
                path = scorer.regress(kernel, square, crosses[kernel], [trial], **rounding)
                spectrum = eigenvalues(square)
                spectrum = spectrum[spectrum > rounding_floor(spectrum[-1], len(square), draws.eps)]
                for penalty, (scores,) in path.items():
                    is_fitted = not math.isnan(scores["train_error"])
                    dimension = (spectrum / (spectrum + penalty)).sum() if is_fitted else math.nan
                    where = Row(width=width, ridge=penalty, trial=trial)
                    for quantity, value in (scores | {"effective_dimension": dimension}).items():
                        findings.add(kernel, quantity, value, resolution=negligible, **where)
    findings.precision = draws.precision


def _measure_by_products(setup: Setup, findings: Findings, scorer: Scorer) -> None:
    for trial, width, name, kernel, cross in operators(setup, findings, setup.ladder, test=True):
        assert cross is not None
        y = scorer.labels(trial)
        for penalty in setup.ridges:
            try:
                fit = KernelRegression(kernel, y, penalty, task="regression")
                scores = scorer.score(trial, y, fit.scores(cross).cpu())
                scores["train_error"] = fit.train_error
            except AccuracyError as error:
                findings.unmeasured(name, penalty, error)
                scores = dict.fromkeys(scorer.quantities, math.nan)
            for quantity, value in scores.items():
                findings.add(name, quantity, value, width=width, ridge=penalty, trial=trial)


def _figure(findings: Findings, setup: Setup) -> Figure:
    table = findings.plotted()
    quantities = ["test_error", "train_error", *["test_accuracy"] * setup.task.is_classification]
    x, series = ("ridge", []) if setup.architecture.fixed_by else ("width", ["ridge"])
    panels = [
        trend_panel(
            table[table.kernel == kernel],
            quantity,
            x,
            series,
            title=describe({"kernel": kernel}),
            log_y=quantity != "test_accuracy",
        )
        for kernel in setup.compute.kernels
        for quantity in quantities
    ]
    return Figure(panels, columns=len(quantities))
