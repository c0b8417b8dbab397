"""The test error of ridge regression on a model's kernel, against the number of training rows."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nnrmt.architectures import NotApplicable
from nnrmt.errors import AccuracyError
from nnrmt.numerics.checks import whole
from nnrmt.numerics.randomness import generator
from nnrmt.studies.charts import Figure, trend_panel
from nnrmt.studies.findings import Findings, Fits, describe
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Answer, Prediction, Question, Refusal
from nnrmt.theory.learning_curve import DOUBT, Resampling, checked_sizes
from nnrmt.theory.predictor import Theory
from nnrmt.theory.sampled import UNSTEADY

Curves = dict[tuple[float, int], list[float]]  # each trial's error, by ridge and size


@study(Peak(14), streamed=Peak(20), fits_ridges=True, limits={"splits": 1e5})
def learning_curve(setup: Setup, *, sizes: Sequence[int] | None, splits: int) -> Findings:
    """Fit `size` random rows of the n, test on the others, and average over `splits` such draws.

    `predicted` comes from each trial's kernel on all the rows, with no fit. `limit` is the same
    prediction for the expected kernel.
    """
    task, width, splits = setup.task, setup.width, whole("study.splits", splits)
    n, trials = len(task.x), range(max(setup.trials, 1))
    sizes = sorted(
        set(checked_sizes("study.sizes", _usual(n, width) if sizes is None else sizes, n))
    )
    findings = Findings("learning_curve", ("test_error",), has_width=setup.architecture.has_width)
    labels = [task.labels(setup.seed, trial)[0] for trial in trials]
    for kernel in setup.compute.kernels:
        question = Question(kernel, "test_error", "limit")
        try:
            curves = _limits(setup, findings, question, labels, sizes)
        except Refusal as refusal:
            if not setup.trials:
                raise NotApplicable(
                    "study=learning_curve has nothing to say at trials=0 for a model whose "
                    "infinite-width kernel is unknown: give at least 1."
                ) from None
            findings.record(question, width, refusal)
            continue
        for ((ridge, size), errors), trial in itertools.product(curves.items(), trials):
            where = {"width": width, "ridge": ridge, "size": size, "trial": trial}
            findings.expect(kernel, "test_error", Prediction(limit=errors[trial]), **where)
    if setup.trials:
        _measure(setup, findings, labels, sizes, splits)
    else:
        findings.note("At trials=0 there is only `limit`: `predicted` needs a network's kernel.")

    table = findings.plotted()
    panels = [
        trend_panel(rows, "test_error", "size", ["ridge"], title=describe({"kernel": kernel}))
        for kernel, rows in table.groupby("kernel", sort=False)
    ]
    findings.figures["learning_curve"] = Figure(panels, columns=2)
    if task.teacher is not None:
        findings.note(
            "The learning curve tests against the noisy labels, so it includes the noise."
        )
    return findings


def _usual(n: int, width: int) -> list[int]:
    """From a twentieth to four fifths of the rows, and closer around the CK's peak."""
    low, high = max(n // 20, 1), max(4 * n // 5, 1)
    near = [round(share * width) for share in (0.8, 0.9, 1, 1.1, 1.25)]
    return sorted({*map(round, np.geomspace(low, high, 8)), *(s for s in near if low < s < high)})


def _limits(
    setup: Setup, findings: Findings, question: Question, labels: list[Tensor], sizes: list[int]
) -> Curves:
    """The curves of the expected kernel, or NaN where a sampled mean leaves them uncertain."""

    def errors(theory: Theory) -> list[list[float]]:
        resampling = Resampling(theory.mean(question.kernel, setup.width))
        return [*_curves(setup, findings, question, resampling, labels, sizes).values()]

    found = setup.theory.of_expected(setup.width, errors).tolist()
    curves = dict(zip(itertools.product(setup.ridges, sizes), found, strict=True))
    for (ridge, _), values in curves.items() if setup.theory.is_sampled(setup.width) else ():
        if any(map(math.isnan, values)):
            findings.record(question._replace(ridge=ridge), setup.width, Refusal(UNSTEADY))
    return curves


def _curves(
    setup: Setup,
    findings: Findings,
    question: Question,
    resampling: Resampling,
    labels: list[Tensor],
    sizes: list[int],
) -> Curves:
    """The predicted errors for each set of labels, or NaN where the method does not hold."""
    curves = {case: [math.nan] * len(labels) for case in itertools.product(setup.ridges, sizes)}
    for ridge in setup.ridges:
        points = resampling.curve(torch.cat(labels, dim=1), sizes, ridge)
        for size, point in points.items():
            answer: Answer | Refusal = Answer(None, "cavity method (Malzahn and Opper)")
            if isinstance(point, AccuracyError):
                answer = Refusal(str(point).rstrip("."))
            elif not point.holds:
                answer = Refusal(f"at some sizes {DOUBT}")
            else:
                curves[ridge, size] = point.errors.view(len(labels), -1).mean(1).tolist()
            findings.record(question._replace(ridge=ridge), setup.width, answer)
    return curves


def _measure(
    setup: Setup, findings: Findings, labels: list[Tensor], sizes: list[int], splits: int
) -> None:
    draws = setup.architecture.draws(setup.task, [setup.width], setup.seeds, margin=setup.margin)
    for trial, width, squares, _ in draws:
        y, source = labels[trial], generator(setup.seed, "splits", trial)
        orders = [torch.randperm(len(y), generator=source, device="cpu") for _ in range(splits)]
        negligible = 1e-12 * float(y.square().mean())
        for kernel, square in squares.items():
            rounding = {"eps": draws.eps, "error": draws.errors.get((kernel, width), 0.0)}
            resampling, question = Resampling(square, **rounding), Question(kernel, "test_error")
            predicted = _curves(setup, findings, question, resampling, [y], sizes)
            fit = partial(findings.fits, kernel, setup.ridges, rounding)
            with findings.measuring():
                fits = [_errors(square, y, orders, size, fit) for size in sizes]
            for size, errors in zip(sizes, fits, strict=True):
                for ridge, error in zip(setup.ridges, errors, strict=True):
                    where = {"width": width, "ridge": ridge, "size": size, "trial": trial}
                    limit = findings.expected(kernel, "test_error", **where).limit
                    both = Prediction(predicted[ridge, size][0], limit=limit)
                    findings.add(kernel, "test_error", error, both, resolution=negligible, **where)
    findings.precision = draws.precision


def _errors(
    kernel: Tensor, y: Tensor, orders: list[Tensor], size: int, fit: Callable[..., Fits]
) -> np.ndarray:
    """The test error at each ridge, as a mean over fits to the first `size` rows of each order."""
    y, errors = y.to(kernel.device), []
    for order in orders:
        train, test = order.to(kernel.device).tensor_split([size])
        columns = kernel[:, train]
        fits = fit(columns[train], y[train]).values()
        misses = (columns[test] @ each.coefficients - y[test] if each else None for each in fits)
        errors.append([math.nan if m is None else float(m.square().mean()) for m in misses])
    return np.mean(errors, axis=0)
