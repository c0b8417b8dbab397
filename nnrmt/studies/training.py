"""Full-batch gradient descent, beside the prediction from the NTK at initialisation."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.empirical.modules import empirical_ntk
from nnrmt.empirical.monitor import KernelMonitor
from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive, whole
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.tensors import require_memory
from nnrmt.studies.charts import Figure, trend_panel
from nnrmt.studies.models import Custom
from nnrmt.studies.models.base import module_dtype
from nnrmt.studies.report import Report
from nnrmt.studies.setup import NotApplicable, Setup
from nnrmt.theory.training import LinearisedDescent

_SHARE_OF_CRITICAL = 0.1
_DIVERGED = 1e6  # times the initial loss


def training(
    setup: Setup, *, steps: int = 100, every: int = 10, learning_rate: float | None = None
) -> Report:
    """Descends half the mean squared error; `loss` is the whole of it.

    The kernels are measured `every` so many steps. The learning rate is by default a tenth of
    the largest that is stable for each network's own NTK.
    """
    steps, every = whole("study.steps", steps), whole("study.every", every)
    rate = None if learning_rate is None else positive("study.learning_rate", learning_rate)
    if "psi" in setup.kernels or setup.precision == "half":
        raise NotApplicable("study=training has neither kernels=[psi] nor precision=half: drop it.")
    widths = [setup.width] if setup.model.fixed_by else setup.ladder
    report = Report("training", ("loss", "loss_gap", "drift"))
    cases = list(itertools.product(widths, range(setup.trials)))
    with (
        report.measuring(),
        progress_bar(len(cases), "training", "networks", setup.progress) as bar,
    ):
        for width, trial in cases:
            _train(report, setup, width, trial, steps, every, rate)
            bar.update()

    table = report.table()
    last = table[table.step == steps]
    some = table[
        table.width.isin([widths[0], widths[len(widths) // 2], widths[-1]]) | table.width.isna()
    ]
    loss = trend_panel(some, "loss", "step", ["width"], log_x=False)
    panels = [replace(loss, names={"predicted": "initial NTK"})]
    if len(widths) > 1:
        panels += [trend_panel(table, "loss_gap"), trend_panel(last, "drift")]
    report.figures["training"] = Figure(panels)
    report.precision = str(module_dtype(setup)).removeprefix("torch.")
    if isinstance(setup.model, Custom):
        report.note(
            "The initial NTK predicts a wide network's loss only if it is scaled to be lazy."
        )
    return report


def _train(
    report: Report, setup: Setup, width: int, trial: int, steps: int, every: int, rate: float | None
) -> None:
    net = setup.model.build(setup, width, setup.weight_seed(trial))
    x = setup.model.inputs(setup, net, setup.task.x)
    y = setup.task.labels(setup.seed, trial)[0].to(setup.device, module_dtype(setup))
    descent = _linearised(net, x, y)
    rate = rate or _SHARE_OF_CRITICAL * descent.critical_rate
    if rate >= descent.critical_rate:
        raise InputError(
            f"study.learning_rate={rate:g} diverges at width {width}: "
            f"give less than {descent.critical_rate:.3g}, or null."
        )
    layer = setup.model.layer if isinstance(setup.model, Custom) else None
    monitor = KernelMonitor(net, x, y, kernels=setup.kernels, layer=layer, task="regression")
    optimiser, losses = torch.optim.SGD(net.parameters(), rate), np.full(steps + 1, np.inf)
    for step in range(steps + 1):
        loss = (net(x).reshape(y.shape) - y).square().mean()
        if not loss.item() <= _DIVERGED * losses[0]:
            report.note(f"Training diverged at width {width}, whose loss is inf from there on.")
            break
        losses[step] = loss.item()
        if step % every == 0 or step == steps:
            monitor.log(step)
        optimiser.zero_grad()
        (loss / 2).backward()
        optimiser.step()

    add = partial(report.add, width=width if setup.model.takes_width else None, trial=trial)
    predicted = descent.losses(rate, steps)
    for step, pair in enumerate(zip(losses, predicted, strict=True)):
        add("ntk", "loss", *pair, step=step)
    add("ntk", "loss_gap", np.abs(losses - predicted).max() / losses[0], limit=0)
    add("ntk", "learning_rate", rate)
    for step, numbers in monitor.history.items():
        for tag, value in numbers.items():
            kernel, quantity = tag.split("/")
            # At infinite width the kernels do not move.
            add(kernel, quantity, value, limit=monitor.history[0][tag], step=step)


def _linearised(net: nn.Module, x: Tensor, y: Tensor) -> LinearisedDescent:
    with torch.no_grad():
        outputs = net(x).reshape(len(x), -1)
    if outputs.shape != y.shape:
        raise NotApplicable(
            f"study=training needs an output for each column of labels, but there are "
            f"{outputs.shape[1]} and {y.shape[1]}: for one output, use two classes, "
            "as by data.classes=[a,b]."
        )
    require_memory(40 * y.numel() ** 2, f"n={len(y)} with {y.shape[1]} outputs", y.device)
    ntk = empirical_ntk(net, x, outputs="full").transpose(1, 2).reshape(y.numel(), y.numel())
    return LinearisedDescent(ntk, (outputs - y).flatten())
