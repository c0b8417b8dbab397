"""Training, beside the prediction from the NTK at initialisation."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnrmt.architectures import Network, NotApplicable
from nnrmt.empirical.monitor import KernelMonitor
from nnrmt.empirical.ntk import empirical_ntk
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import one_of, positive, whole
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.randomness import generator
from nnrmt.studies.charts import Figure, trend_panel
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Peak, Setup, study
from nnrmt.theory.answers import Prediction, Question
from nnrmt.theory.dynamics import Descent, LinearisedLoss
from nnrmt.tracing.function import plain_autograd
from nnrmt.tracing.guard import BatchStatistics

_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}
_SHARE_OF_CRITICAL, _ADAMS_RATE = 0.1, 1e-3
_DIVERGED = 1e6  # times the initial loss


@dataclass(frozen=True)
class _Schedule:
    steps: int
    every: int
    optimizer: str
    rate: float | None
    batch_size: int | None  # None for all the rows

    @property
    def is_gradient_descent(self) -> bool:
        return self.optimizer == "sgd" and self.batch_size is None


@study(
    Peak(9, parameters=5, features=6, is_one_batch=True),
    climbs_widths=True,
    limits={"steps": 1e7},
    labels={"loss_gap": "largest gap in loss / initial loss", "drift": "drift of the kernel"},
)
def training(
    setup: Setup,
    *,
    steps: int,
    every: int,
    learning_rate: float | None,
    optimizer: str,
    batch_size: int | None,
) -> Findings:
    """Train networks of each width. Follow the loss and, `every` so many steps, the kernels.

    Descent is on half the mean squared error, and `loss` is the whole of it, on all the rows.
    """
    setup.require_trials("training")
    if "psi" in setup.compute.kernels or setup.compute.precision == "half":
        raise NotApplicable("study=training has neither kernels=[psi] nor precision=half: drop it.")
    n = len(setup.task.x)
    size = n if batch_size is None else whole("study.batch_size", batch_size)
    schedule = _Schedule(
        whole("study.steps", steps),
        whole("study.every", every),
        one_of("study.optimizer", optimizer, _OPTIMIZERS),
        None if learning_rate is None else positive("study.learning_rate", learning_rate),
        size if size < n else None,
    )
    architecture = setup.architecture
    findings = Findings("training", ("loss", "loss_gap", "drift"), has_width=architecture.has_width)
    cases = list(itertools.product(setup.ladder, enumerate(setup.seeds)))
    bar = progress_bar(len(cases), "training", "networks", setup.compute.progress)
    with findings.measuring(), bar:
        for width, (trial, seed) in cases:
            with (
                architecture.build(setup.task, width, seed) as network,
                plain_autograd(setup.compute.device),
            ):
                _follow(setup, findings, schedule, network, width, trial)
            bar.update()

    findings.figures["training"] = _figure(findings, setup.ladder, schedule)
    findings.precision = str(setup.compute.dtype).removeprefix("torch.")
    if schedule.is_gradient_descent and not architecture.is_lazy:
        findings.note(
            "The initial NTK predicts a wide network's loss only if it is scaled to be lazy."
        )
    return findings


def _follow(
    setup: Setup, findings: Findings, schedule: _Schedule, network: Network, width: int, trial: int
) -> None:
    net, x = network.module, network.x
    y = setup.task.labels(setup.seed, trial)[0].to(setup.compute.device, setup.compute.dtype)
    residuals = _residuals(network, y)
    descent = _linearised(network, residuals) if schedule.optimizer == "sgd" else None
    rate = _rate(schedule, descent, width)
    how: dict[str, Any] = {"layer": network.layer, "batch_statistics": network.batch_statistics}
    monitor = KernelMonitor(net, x, y, kernels=setup.compute.kernels, task="regression", **how)
    optimiser = _OPTIMIZERS[schedule.optimizer](net.parameters(), rate)
    batches = _batches(len(x), schedule.batch_size, generator(setup.seed, "batches", trial))
    losses = np.full(schedule.steps + 1, np.inf)
    for step, rows in zip(range(schedule.steps + 1), batches, strict=False):
        loss = (_outputs(network, x).reshape(y.shape) - y).square().mean()
        if not loss.item() <= _DIVERGED * losses[0]:
            findings.note(f"Training diverged at width {width}, whose loss is inf from there on.")
            break
        losses[step] = loss.item()
        if step % schedule.every == 0 or step == schedule.steps:
            monitor.log(step)
        if rows is not None:
            loss = (_outputs(network, x[rows]).reshape(y[rows].shape) - y[rows]).square().mean()
        optimiser.zero_grad()
        (loss / 2).backward()
        optimiser.step()

    add = partial(findings.add, width=width, trial=trial)
    order = None if schedule.batch_size is None else lambda: iter(())
    course = Descent(y, y[:0], (schedule.steps,), rate, batches=order, start=descent)
    followed = [tag.split("/") for tag in monitor.history.get(0, ())]
    questions = [
        Question(kernel, name, descent=course) for kernel, name in [("ntk", "loss"), *followed]
    ]
    answers = findings.ask(setup.theory, questions, [width])[questions[0]]
    predicted = answers.get(width, np.full_like(losses, np.nan))
    if answers:
        add("ntk", "loss_gap", np.abs(losses - predicted).max() / losses[0], Prediction(limit=0))
    for step, (value, expected) in enumerate(zip(losses, predicted, strict=True)):
        add("ntk", "loss", value, Prediction(expected), resolution=1e-12 * losses[0], step=step)
    add("ntk", "learning_rate", rate)
    for step, numbers in monitor.history.items():
        for tag, value in numbers.items():
            # At infinite width the kernels do not move, unless steps are rescaled as Adam's are.
            limit = monitor.history[0][tag] if descent else math.nan
            kernel, quantity = tag.split("/")
            add(kernel, quantity, value, Prediction(limit=limit), step=step)


def _batches(n: int, size: int | None, source: torch.Generator) -> Iterator[Tensor | None]:
    """Each epoch is a new shuffle, less the rows that do not fill a batch."""
    while True:
        if size is None:
            yield None
        else:
            yield from torch.randperm(n, generator=source, device="cpu").split(size)[: n // size]


def _outputs(network: Network, x: Tensor) -> Tensor:
    with BatchStatistics() if network.batch_statistics else contextlib.nullcontext():
        return network.module(x)


def _residuals(network: Network, y: Tensor) -> Tensor:
    outputs = _outputs(network, network.x).detach().reshape(len(y), -1)
    if outputs.shape != y.shape:
        raise NotApplicable(
            f"study=training needs an output for each column of labels, but there are "
            f"{outputs.shape[1]} and {y.shape[1]}: for one output, use two classes, "
            "as by data.classes=[a,b]."
        )
    return outputs - y


def _linearised(network: Network, residuals: Tensor) -> LinearisedLoss:
    (n, outputs), size = residuals.shape, residuals.numel()
    require_memory(40 * size**2, f"n={n} with {outputs} outputs", residuals.device)
    ntk = empirical_ntk(
        network.module, network.x, outputs="full", batch_statistics=network.batch_statistics
    )
    return LinearisedLoss(ntk.transpose(1, 2).reshape(size, size), residuals.flatten())


def _rate(schedule: _Schedule, descent: LinearisedLoss | None, width: int) -> float:
    """For SGD the default is a tenth of the largest rate that is stable for the network's NTK."""
    if descent is None:
        return schedule.rate or _ADAMS_RATE
    if schedule.rate and schedule.rate >= descent.critical_rate:
        raise InputError(
            f"study.learning_rate={schedule.rate:g} diverges at width {width}: "
            f"give less than {descent.critical_rate:.3g}, or null."
        )
    return schedule.rate or _SHARE_OF_CRITICAL * descent.stable_rate(schedule.batch_size)


def _figure(findings: Findings, widths: list[int], schedule: _Schedule) -> Figure:
    table = findings.plotted()
    some = table.width.isin([widths[0], widths[len(widths) // 2], widths[-1]]) | table.width.isna()
    loss = trend_panel(table[some], "loss", "step", ["width"], log_x=False)
    panels = [replace(loss, names={"predicted": "initial NTK"})]
    if len(widths) > 1:
        panels += [trend_panel(table, "loss_gap")] * schedule.is_gradient_descent
        panels.append(trend_panel(table[table.step == schedule.steps], "drift"))
    return Figure(panels)
