"""Ridge regression on a network's kernel, against width: [WZ] Theorems 2.12 to 2.17."""

import itertools
import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np

from nnrmt.data.sources import Synthetic
from nnrmt.studies.charts import Figure, describe, trend_panel
from nnrmt.studies.models import TwoLayer
from nnrmt.studies.models.base import Reference
from nnrmt.studies.report import Report
from nnrmt.studies.scoring import Scorer, Scores
from nnrmt.studies.setup import NotApplicable, Setup
from nnrmt.theory.ridge import FiniteWidthRidge, ridge_limit

# The scores of every trial, by kernel and ridge.
Scoreboard = dict[tuple[str, float], list[Scores]]


def ridge(setup: Setup) -> Report:
    """The rows stay fixed. Each trial has new weights and, if they are synthetic, new labels."""
    setup.require_any_width("ridge")
    if not len(setup.task.x_test):
        raise NotApplicable(
            f"study=ridge has no test rows at n={len(setup.task.x)} and n_test={setup.n_test}: "
            "lower n to leave some, and keep n_test above 0."
        )
    report = Report("ridge", ("train_error", "test_error", "test_accuracy", "kernel_test_error"))
    scorer, references = Scorer(setup), setup.model.references(setup, test=True)
    is_two_layer = isinstance(setup.model, TwoLayer)
    predicted: dict[int, Scoreboard] = defaultdict(dict)
    limit: Scoreboard = _limits(setup, report) if is_two_layer else {}
    if setup.model.is_dense:
        infinite = _kernel_regression(report, setup, scorer, references(setup.width), limit)
        if is_two_layer:
            predicted = _forecasts(setup, scorer, infinite)
        else:
            limit = infinite

    def margin(kernel: str, width: int) -> float:
        return min(setup.ridges) + (setup.theory.margin(kernel, width) if is_two_layer else 0)

    with report.measuring():
        draws = setup.model.draws(setup, setup.ladder, test=True, margin=margin)
        for trial, drawn in draws.kernels:
            width = drawn.width
            if trial == 0 and not setup.model.is_dense:
                _kernel_regression(report, setup, scorer, references(width), {})
            for kernel in setup.kernels:
                square = getattr(drawn, kernel)
                resolution = draws.resolution(kernel, width, float(square.norm()), len(square))
                for penalty, (scores,) in scorer.regress(
                    drawn, kernel, [trial], resolution
                ).items():
                    theory = predicted[width], limit
                    _add(report, kernel, penalty, trial, scores, *theory, width=width)
                if (
                    setup.precision in ("float32", "half")
                    and resolution > margin(kernel, width) / 100
                ):
                    report.note(
                        f"At precision={setup.precision}, rounding may exceed 1% of λ_min + λ and "
                        "move the ridge errors: compare with precision=auto."
                    )

    report.figures["ridge"] = _figure(report, setup)
    report.precision = draws.precision
    report.note(*setup.model.notes(setup, setup.ladder))
    return report


def _add(
    report: Report,
    kernel: str,
    penalty: float,
    trial: int,
    scores: Scores,
    predicted: Scoreboard,
    limit: Scoreboard,
    prefix: str = "",
    **where: Any,
) -> None:
    key = kernel, penalty
    theory = [board[key][trial] if key in board else {} for board in (predicted, limit)]
    for quantity, value in scores.items():
        beside = (each.get(quantity, math.nan) for each in theory)
        report.add(kernel, prefix + quantity, value, *beside, ridge=penalty, trial=trial, **where)


def _kernel_regression(
    report: Report, setup: Setup, scorer: Scorer, reference: Reference, limit: Scoreboard
) -> Scoreboard:
    """Add the rows of the regression on the expected kernel, and return its scores."""
    trials, width = range(setup.trials), reference.kernels.width if reference.parts else None
    board: Scoreboard = {}
    for kernel in setup.kernels:
        path = scorer.regress(reference.kernels, kernel, trials)
        board |= {(kernel, penalty): scores for penalty, scores in path.items()}
        for penalty, trial in itertools.product(path, trials):
            _add(
                report,
                kernel,
                penalty,
                trial,
                path[penalty][trial],
                {},
                limit,
                "kernel_",
                width=width,
            )
        if reference.parts:
            replicas = [scorer.regress(rest, kernel, trials) for rest in reference.jackknife()]
            for penalty, trial in itertools.product(path, trials):
                errors = _jackknife([replica[penalty][trial] for replica in replicas])
                _add(report, kernel, penalty, trial, errors, {}, {}, "kernel_", width=width)
    return board


def _jackknife(replicas: list[Scores]) -> Scores:
    def error(quantity: str) -> float:
        return float(np.std([each[quantity] for each in replicas])) * math.sqrt(len(replicas) - 1)

    return {f"{quantity}_standard_error": error(quantity) for quantity in replicas[0]}


def _forecasts(setup: Setup, scorer: Scorer, infinite: Scoreboard) -> dict[int, Scoreboard]:
    """Ψ alone has so many features that its forecast is the regression on its mean."""
    boards = {width: dict(infinite) for width in setup.ladder}
    for kernel in (kernel for kernel in setup.kernels if kernel != "psi"):
        square, cross = setup.theory.square, setup.theory.cross
        if kernel == "ck":
            square, cross = square._replace(psi=None), cross._replace(psi=None)
        equivalent = FiniteWidthRidge(square, cross)
        for penalty in setup.ridges:
            for width, forecast in equivalent.forecasts(scorer.y, penalty, setup.ladder).items():
                boards[width][kernel, penalty] = scorer.expect(forecast)
    return boards


def _limits(setup: Setup, report: Report) -> Scoreboard:
    teacher, source, (n, dim) = setup.task.teacher, setup.data.source, setup.task.x.shape
    is_isotropic = (
        isinstance(source, Synthetic) and source.is_isotropic and not setup.data.preprocess
    )
    if not is_isotropic or setup.weights.variance != 1 or teacher is None or teacher.link:
        report.note(
            "The ridge errors' `limit` does not apply, and is left empty: it needs isotropic "
            "synthetic rows with no preprocessing, weights of variance 1 and a linear target."
        )
        return {}
    spectrum, signal, noise = setup.theory.geometry.spectrum, teacher.signal, teacher.noise
    errors = partial(ridge_limit, setup.activation, n / dim, signal=signal, noise=noise)
    board: Scoreboard = {}
    for kernel, penalty in itertools.product(setup.kernels, setup.ridges):
        train, test = errors(penalty, kernel=kernel, spectrum=spectrum)
        board[kernel, penalty] = [{"train_error": train, "test_error": test}] * setup.trials
    return board


def _figure(report: Report, setup: Setup) -> Figure:
    table = report.table()
    quantities = ["test_error", "train_error"]
    if setup.task.is_classification:
        quantities.append("test_accuracy")
    panels = [
        trend_panel(
            table[table.kernel == kernel],
            quantity,
            series=["ridge"],
            title=describe({"kernel": kernel}),
            log_y=quantity != "test_accuracy",
        )
        for kernel in setup.kernels
        for quantity in quantities
    ]
    return Figure(panels, columns=len(quantities))
