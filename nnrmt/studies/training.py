"""Training, from lazy to rich, beside the linearised network and the mean-field limit."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from nnrmt.architectures import NotApplicable
from nnrmt.empirical.training import (
    LOSSES,
    OPTIMIZERS,
    Method,
)
from nnrmt.errors import InputError
from nnrmt.numerics.checks import non_negative, one_of, positive, whole
from nnrmt.numerics.progress import progress_bar
from nnrmt.studies.charts import Curve, Figure, trend_panel
from nnrmt.studies.course import LOSS, Course, Curves, Plan, Run, Series
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Answer, Prediction, Question, Refusal
from nnrmt.theory.dynamics import Descent
from nnrmt.tracing.function import plain_autograd

_ADAMS_MOMENTUM = 0.9
_LINEARISED = "linearised network (Lee et al., 2019)"
_SHARES, _NOISE_OF_A_SHARE = ("label_share", "train_accuracy", "test_accuracy"), 0.07
_OF_THE_OUTPUTS = ("loss", "test_error", "train_accuracy", "test_accuracy")


@study(
    Peak(9, cross=2, parameters=6, features=6, is_one_batch=True),
    climbs_widths=True,
    fits_ridges=True,
    takes_test_rows=True,
    spares_training_rows=True,
    limits={"steps": 1e7},
    labels={
        "loss_gap": "largest gap in loss / initial loss",
        "drift": "drift of the kernel",
        "ridge_test_error": "test error of ridge on the CK",
    },
)
def training(
    setup: Setup,
    *,
    steps: int,
    every: int,
    learning_rate: float | None,
    richness: float | None,
    loss: str,
    optimizer: str,
    momentum: float | None,
    weight_decay: float,
    batch_size: int | None,
    rate_factors: Mapping[str, float] | None,
    ranks: int,
) -> Findings:
    """Train networks of each width. Follow the loss and, `every` so many steps, the kernels.

    Descent is on half the mean squared error, and `loss` is the whole of it, on all the rows.
    """
    setup.require_trials("training")
    if momentum is None:
        momentum = _ADAMS_MOMENTUM if optimizer == "adam" else 0.0
    method = Method(
        one_of("study.loss", loss, LOSSES),
        one_of("study.optimizer", optimizer, OPTIMIZERS),
        non_negative("study.momentum", momentum),
        non_negative("study.weight_decay", weight_decay),
        None if richness is None else positive("study.richness", richness),
    )
    _require_sense(setup, method)
    if not isinstance(rate_factors, Mapping | None):
        raise InputError(
            f"study.rate_factors={rate_factors} is not allowed: give a factor for each pattern of "
            "parameters, as in {'*.bias':0}."
        )
    n, steps = len(setup.task.x), whole("study.steps", steps)
    size = n if batch_size is None else whole("study.batch_size", batch_size)
    plan = Plan(
        method,
        (*range(0, steps, whole("study.every", every)), steps),
        None if learning_rate is None else positive("study.learning_rate", learning_rate),
        size if size < n else None,
        {
            str(k): non_negative(f"study.rate_factors.{k}", v)
            for k, v in (rate_factors or {}).items()
        },
        whole("study.ranks", ranks),
    )
    headline = "loss", "test_error", "test_accuracy", "loss_gap", "drift", "ridge_test_error"
    findings = Findings("training", headline, has_width=setup.architecture.has_width)
    courses: dict[tuple[int, int], Course] = {}
    cases = list(itertools.product(setup.ladder[::-1], enumerate(setup.seeds)))
    bar = progress_bar(len(cases), "training", "networks", setup.compute.progress)
    with findings.measuring(), bar:
        for width, (trial, seed) in cases:
            with (
                setup.architecture.build(setup.task, width, seed) as network,
                plain_autograd(setup.compute.device),
            ):
                run = Run(setup, findings, plan, network, width, trial)
                courses[width, trial] = course = run.course()
            if method.richness:  # all widths share a limit, and so the widest network's rate
                plan = replace(plan, rate=course.rate)
            bar.update()

    predicted = _predictions(setup, findings, plan, courses)
    for (width, trial), course in sorted(courses.items()):
        _report(findings, course, predicted[width, trial], width, trial)
    findings.note(*_notes(setup, courses))
    findings.figures["training"] = _figure(findings, setup.ladder, steps)
    findings.precision = str(setup.compute.dtype).removeprefix("torch.")
    return findings


def _require_sense(setup: Setup, method: Method) -> None:
    if "psi" in setup.compute.kernels or setup.compute.precision == "half":
        raise NotApplicable("study=training has neither kernels=[psi] nor precision=half: drop it.")
    if method.momentum >= 1:
        raise InputError(f"study.momentum={method.momentum:g} never decays: give less than 1.")
    if method.loss == "cross_entropy" and not setup.task.is_classification:
        setup.task.labels(setup.seed, 0)  # which says so if they can be read in two ways
        raise InputError(
            "study.loss=cross_entropy needs classes, and the labels are numbers: use other data, "
            "or data.task=classification."
        )
    if method.richness and not setup.architecture.is_lazy:
        raise InputError(
            "study.richness is for the built-in networks, whose parametrisation is known: leave it "
            "out, and scale your model's outputs and study.learning_rate yourself."
        )
    if method.richness and method.richness < (least := 1e4 * torch.finfo(setup.compute.dtype).eps):
        raise InputError(
            f"study.richness={method.richness:g} moves the weights by too little for this "
            f"precision: give at least {least:.0e}, or use precision=float64."
        )


def _predictions(
    setup: Setup, findings: Findings, plan: Plan, courses: Mapping[tuple[int, int], Course]
) -> dict[tuple[int, int], dict[str, Curves]]:
    """Each network's curves by column. Networks that train alike share a `Descent`, in turn."""
    descents: dict[object, Descent] = {}
    found: dict[tuple[int, int], dict[str, Curves]] = {}
    for width, trial in sorted(courses, key=lambda case: case[::-1]):
        course, found[width, trial] = courses[width, trial], {"predicted": {}, "limit": {}}
        how = asdict(course.method)
        how |= {"batches": plan.batches(setup, trial), "ranks": plan.ranks}
        how |= {"rates": how.pop("factors"), "parameters": course.parameters}
        key = trial if setup.task.teacher or plan.batch_size else 0, course.rate
        descent = descents.setdefault(
            key, Descent(*course.labels, plan.measured, course.rate, **how)
        )
        for series in course.real:
            asked = Question(series.kernel, series.quantity, ridge=series.ridge, descent=descent)
            for question in (asked, asked.of_limit):
                answer = _of_the_mean_field(setup, course, series, question, width)
                if isinstance(answer, Refusal):
                    answer = _of_a_lazy_network(course, series, question.column) or answer
                if isinstance(answer, Answer):
                    found[width, trial][question.column][series] = answer.value
                    if course.doubt and question is asked and answer.method == _LINEARISED:
                        findings.record(question, width, course.doubt)
                if isinstance(answer, Answer) or question is asked:
                    findings.record(question, width, answer)
    return found


def _of_the_mean_field(
    setup: Setup, course: Course, series: Series, question: Question, width: int
) -> Answer | Refusal:
    """The theory's curve by step. The `limit` of the outputs is kept for the lazy one."""
    is_lazy = setup.architecture.is_lazy and not course.method.richness
    if is_lazy or (question.column == "limit" and series.quantity in _OF_THE_OUTPUTS):
        return Refusal("without study.richness, only the outputs are predicted")
    if isinstance(answer := setup.theory.answer(question, width), Refusal):
        return Refusal(answer.cause, answer.evidence)  # of these cells, and never of the whole run
    assert question.descent is not None
    values = answer.value if series.rank is None else answer.value[:, series.rank - 1]
    steps = range(len(values)) if series == LOSS else question.descent.measured
    return Answer(dict(zip(steps, values, strict=True)), answer.method)


def _of_a_lazy_network(course: Course, series: Series, column: str) -> Answer | None:
    """Its outputs are the linearised network's, and its kernels stay as they start."""
    if series.quantity in _OF_THE_OUTPUTS and (column == "limit" or not course.method.richness):
        curve = course.linear.get(series, {})
        last = math.inf if column == "limit" else course.lazy_until
        return Answer({step: curve[step] for step in curve if step <= last}, _LINEARISED)
    real, is_still = course.real[series], course.keeps_its_kernels
    is_still &= series.quantity != "sharpness" or course.method.loss == "squared_error"
    if column == "limit" and is_still and 0 in real:
        return Answer(dict.fromkeys(real, real[0]), "kernel at initialisation")
    return None


def _report(
    findings: Findings, course: Course, theory: dict[str, Curves], width: int, trial: int
) -> None:
    add, losses = partial(findings.add, width=width, trial=trial), course.real[LOSS]
    if (linear := course.linear.get(LOSS)) and losses[0]:
        gap = max(abs(loss - linear.get(step, math.inf)) for step, loss in losses.items())
        lazy = Prediction(limit=0 if course.keeps_its_kernels else math.nan)
        add("ntk", "loss_gap", gap / losses[0], lazy)
    add("ntk", "learning_rate", course.rate)
    if course.method.optimizer == "sgd":
        add("ntk", "edge_of_stability", 2 * (1 + course.method.momentum) / course.rate)
    for series, curve in course.real.items():
        keys = {key: getattr(series, key) for key in ("ridge", "rank")}
        keys = {key: value for key, value in keys.items() if value is not None}
        predicted, limit = (theory[column].get(series, {}) for column in ("predicted", "limit"))
        rounding = _NOISE_OF_A_SHARE if series.quantity in _SHARES else 1e-12 * abs(curve.get(0, 0))
        for step, value in curve.items():
            both = Prediction(predicted.get(step, math.nan), limit=limit.get(step, math.nan))
            add(series.kernel, series.quantity, value, both, resolution=rounding, step=step, **keys)


def _notes(setup: Setup, courses: Mapping[tuple[int, int], Course]) -> list[str]:
    widths = defaultdict(set)
    for (width, _), course in courses.items():
        first, *_, last = course.real[LOSS].values()
        if last == math.inf:
            widths["Training diverged{}, and its errors are inf from there on."].add(width)
        elif last > 2 * first:
            widths[
                "The loss ends far above its start{}: training is diverging, or is not yet back "
                "from a catapult."
            ].add(width)
        elif course.rate >= course.critical_rate:
            widths[
                "The rate is above the largest that is stable at initialisation{}, so the loss "
                "falls only once `sharpness` has come down to `edge_of_stability`."
            ].add(width)
    notes = [
        note.format(f" at width {', '.join(map(str, sorted(at)))}" * setup.architecture.has_width)
        for note, at in widths.items()
    ]
    if not len(setup.task.x_test):
        notes.append("No rows are left for a test: give n_test, a smaller n, or test_data.")
    return notes


def _figure(findings: Findings, widths: list[int], steps: int) -> Figure:
    """Errors at three widths, the widest network's kernels, and how laziness grows with width."""
    table = findings.plotted()
    some = table[
        table.width.isin([widths[0], widths[len(widths) // 2], widths[-1]]) | table.width.isna()
    ]
    widest = table[(table.width == widths[-1]) | table.width.isna()]
    ck = widest[widest.kernel == "ck"]
    title = f"width {widths[-1]}" * findings.has_width
    by_step = partial(trend_panel, x="step", log_x=False)
    lazy: Any = {"limit": "linearised"}
    panels = [
        replace(by_step(some, "loss", series=["width"]), names=lazy),
        replace(by_step(some, "test_error", series=["width"]), names=lazy),
        replace(by_step(some, "test_accuracy", series=["width"], log_y=False), names=lazy),
        by_step(ck, "ridge_test_error", series=["ridge"], title=title),
        by_step(widest, "drift", title=title, log_y=False),
        by_step(widest, "centred_alignment", title=title, log_y=False),
    ]
    if "rank" in table:
        panels += [
            replace(by_step(rows, "eigenvalue", series=["rank"], title=title), y_label=label)
            for rows, label in [
                (ck, "top eigenvalues of the CK"),
                (widest[widest.kernel == "weights"], "top eigenvalues of WᵀW / width"),
            ]
        ]
    edges = table[table.quantity == "edge_of_stability"].set_index(["width", "trial"]).measured
    sharp = some[some.quantity == "sharpness"].join(edges.rename("edge"), ["width", "trial"])
    sharp = sharp.assign(measured=sharp.measured / sharp.edge, predicted=np.nan, limit=np.nan)
    panel = by_step(sharp, "sharpness", series=["width"], log_y=False)
    edge = [Curve(np.array([0, steps]), np.ones(2), "limit")] * bool(panel.items)
    panel = replace(panel, items=panel.items + edge, y_label="sharpness / edge of stability")
    panels.append(replace(panel, names={"limit": "edge of stability"}))
    if len(widths) > 1:
        panels += [trend_panel(table, "loss_gap"), trend_panel(table[table.step == steps], "drift")]
    panels = [panel for panel in panels if panel.items]
    return Figure(panels, columns=4 if len(panels) > 9 else 3)
