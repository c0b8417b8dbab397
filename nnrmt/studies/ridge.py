"""Ridge regression on a network's kernel, against width: [WZ] Theorems 2.12 to 2.17."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from nnrmt.architectures import NotApplicable
from nnrmt.numerics.spectra import eigenvalues, rounding_floor
from nnrmt.studies.charts import Figure, describe, trend_panel
from nnrmt.studies.findings import Findings, Row
from nnrmt.studies.matrix_free import measure_errors
from nnrmt.studies.scoring import Scorer, Scores
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.base import UNKNOWN, Prediction
from nnrmt.theory.reference import Reference

# The scores of every trial, by kernel and ridge.
Scoreboard = dict[tuple[str, float], list[Scores]]


@study(
    Peak(9, 8),
    streamed=Peak(30, 18),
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
    scorer = Scorer(setup)
    if setup.is_matrix_free:
        measure_errors(setup, findings, scorer)
    else:
        limits = _limits(setup, findings, scorer)
        for kernel, penalty in itertools.product(setup.compute.kernels, setup.ridges):
            _expect(setup, findings, scorer, kernel, penalty, limits)
        if setup.trials:
            _measure(setup, findings, scorer)
    findings.figures["ridge"] = _figure(findings, setup)
    return findings


def _limits(setup: Setup, findings: Findings, scorer: Scorer) -> dict[int, Scoreboard]:
    """The limit at each width. On the way, add the rows of the regression on the mean kernel."""
    formula = setup.theory.ridge_limits(setup.data.linear_teacher(setup.task))
    asymptotic: Scoreboard = {}
    if formula:
        findings.doubt_limit(setup.theory.objections())
        for case in itertools.product(setup.compute.kernels, setup.ridges):
            train, test = formula(*case)
            asymptotic[case] = [{"train_error": train, "test_error": test}] * len(scorer.trials)
    limits: dict[int, Scoreboard] = {}
    for widths, reference in _references(setup):
        board = _regress_on(reference, setup, scorer)
        if setup.trials:
            _add_kernel_rows(findings, reference, board, asymptotic)
        if reference.parts:
            replicas = [_regress_on(rest, setup, scorer) for rest in reference.jackknife()]
            _add_kernel_rows(findings, reference, _jackknife(replicas), {})
        else:
            limits |= dict.fromkeys(widths, asymptotic or board)
    return limits


def _references(setup: Setup) -> Iterator[tuple[list[int], Reference]]:
    """Each distinct expected kernel, with the widths that it holds for."""
    ask = setup.theory.reference if setup.trials else setup.theory.infinite
    for width in setup.ladder:
        if reference := ask(width, test=True):
            if reference.width is None:
                yield setup.ladder, reference
                return
            yield [width], reference


def _regress_on(reference: Reference, setup: Setup, scorer: Scorer) -> Scoreboard:
    reference, board = reference.to(setup.compute.device), Scoreboard()
    for kernel in setup.compute.kernels:
        path = scorer.regress(reference.square[kernel], reference.cross[kernel], scorer.trials)
        board |= {(kernel, penalty): scores for penalty, scores in path.items()}
    return board


def _jackknife(replicas: list[Scoreboard]) -> Scoreboard:
    def errors(scores: tuple[Scores, ...]) -> Scores:
        spreads = {quantity: np.std([each[quantity] for each in scores]) for quantity in scores[0]}
        return {f"{q}_standard_error": s * math.sqrt(len(scores) - 1) for q, s in spreads.items()}

    return {
        case: list(map(errors, zip(*(replica[case] for replica in replicas), strict=True)))
        for case in replicas[0]
    }


def _add_kernel_rows(
    findings: Findings, reference: Reference, board: Scoreboard, limits: Scoreboard
) -> None:
    for (kernel, penalty), trials in board.items():
        for trial, scores in enumerate(trials):
            known = limits[kernel, penalty][trial] if limits else {}
            for quantity, value in scores.items():
                limit = Prediction(limit=known.get(quantity, math.nan))
                where = Row(width=reference.width, ridge=penalty, trial=trial)
                findings.add(kernel, f"kernel_{quantity}", value, limit, **where)


def _expect(
    setup: Setup,
    findings: Findings,
    scorer: Scorer,
    kernel: str,
    penalty: float,
    limits: dict[int, Scoreboard],
) -> None:
    theory, widths, between = setup.theory, setup.ladder, setup.between
    forecasts = theory.forecasts(kernel, scorer.y, penalty, widths, between)
    nothing: list[Scores] = [{}] * len(scorer.trials)
    for width in sorted({*widths, *forecasts}):
        predicted = scorer.expect(forecasts[width]) if width in forecasts else nothing
        limit = limits.get(width, {}).get((kernel, penalty), nothing)
        for trial, (values, ends) in enumerate(zip(predicted, limit, strict=True)):
            for quantity in values | ends:
                both = UNKNOWN._replace(
                    value=values.get(quantity, math.nan), limit=ends.get(quantity, math.nan)
                )
                findings.expect(kernel, quantity, both, width=width, ridge=penalty, trial=trial)
    dimensions = theory.effective_dimensions(kernel, penalty, widths, between)
    findings.expect_by_width(kernel, "effective_dimension", dimensions, ridge=penalty)


def _measure(setup: Setup, findings: Findings, scorer: Scorer) -> None:
    def margin(kernel: str, width: int) -> float:
        return min(setup.ridges) + setup.theory.margin(kernel, width)

    precision, negligible = setup.compute.precision, 1e-12 * float(scorer.y.square().mean())
    with findings.measuring():
        draws = setup.architecture.draws(
            setup.task, setup.ladder, setup.seeds, test=True, margin=margin
        )
        for trial, width, squares, crosses in draws:
            for kernel, square in squares.items():
                resolution = draws.resolution(kernel, width, float(square.norm()), len(square))
                path = scorer.regress(square, crosses[kernel], [trial], resolution)
                spectrum = eigenvalues(square)
                spectrum = spectrum[spectrum > rounding_floor(spectrum[-1], len(square), draws.eps)]
                for penalty, (scores,) in path.items():
                    scores["effective_dimension"] = (spectrum / (spectrum + penalty)).sum()
                    where = Row(width=width, ridge=penalty, trial=trial)
                    for quantity, value in scores.items():
                        findings.add(kernel, quantity, value, resolution=negligible, **where)
                if precision in ("float32", "half") and resolution > margin(kernel, width) / 100:
                    findings.note(
                        f"At precision={precision}, rounding may exceed 1% of λ_min + λ and "
                        "move the ridge errors: compare with precision=auto."
                    )
    findings.precision = draws.precision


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
