"""The trainer's step against a plain loop's, and trained networks against their prediction."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, repeat
from typing import Any

import pandas as pd
import torch
from torch.nn import functional

import nnrmt
from benchmarks.harness import Row, gaussian_data, medians
from nnrmt.architectures import Network
from nnrmt.empirical.training import Method, Trainer, shuffled_batches
from nnrmt.numerics.randomness import gaussian

# After one large step, a spike at width n scatters by 15% from trial to trial.
COURSES = {
    "one step at γη = 50": {"steps": 1, "richness": 50, "learning_rate": 1, "trials": 40},
    "60 steps at γ = 1": {"steps": 60, "richness": 1, "learning_rate": 0.5, "trials": 8},
    "60 steps at γ = 4": {"steps": 60, "richness": 4, "learning_rate": 0.25, "trials": 8},
}
# Each quantity's name, and the largest gap that is allowed. That of the share is a difference.
TARGETS = {
    ("ck", "eigenvalue"): ("the CK's top five eigenvalues", 0.10),
    ("weights", "eigenvalue"): ("the weights' top five eigenvalues", 0.10),
    ("ck", "label_share"): ("the labels' share", 0.07),
    ("ck", "ridge_test_error"): ("the test error of ridge on the CK", 0.12),
    ("ntk", "test_error"): ("the network's test error", 0.12),
}


def run() -> Iterator[Row]:
    for n, width, optimizer, richness, size in [
        (200, 1600, "sgd", None, None),
        (200, 1600, "adam", 1.0, None),
        (50, 100, "sgd", 1.0, None),
        (200, 1600, "sgd", None, 50),
    ]:
        yield step(n, width, Method(optimizer=optimizer, momentum=0.9, richness=richness), size)
    yield many_classes()
    yield from agreement()


def step(n: int, width: int, method: Method, size: int | None) -> Row:
    """Both loops take the loss on all the rows at each step, as the study reports it."""
    x, net = gaussian_data(n), nnrmt.TwoLayerNet(n, width, "tanh").double()
    y, parameters, steps = x[:, :1].sign(), dict(net.named_parameters()), max(16_000 // width, 2)

    def batches() -> Iterator[Any]:
        return shuffled_batches(n, size, 0, 0) if size else repeat(None)

    def ours() -> None:
        trainer = Trainer(Network(net, x, x).outputs, parameters, y, method, 0.01, width)
        list(trainer.descend(steps, batches() if size else None))

    def plain() -> None:
        kinds = {"sgd": partial(torch.optim.SGD, momentum=0.9), "adam": torch.optim.Adam}
        optimiser, start = kinds[method.optimizer](net.parameters(), 0.01), None
        for step, rows in enumerate(islice(batches(), steps + 1)):
            with torch.set_grad_enabled(not size):
                f = net(x)
                if method.richness:
                    start = f.detach() if start is None else start
                    f = (f - start) / (method.richness * width**0.5)
                (loss := functional.mse_loss(f, y[:, 0])).item()
            if step < steps:
                optimiser.zero_grad()
                ((functional.mse_loss(net(x[rows]), y[rows, 0]) if size else loss) / 2).backward()
                optimiser.step()

    times = medians(9, ours=ours, plain=plain)
    what = f"a step of {method.optimizer}, n = dim = {n}, width {width}"
    what += ", with a richness" * bool(method.richness) + f", batches of {size}" * bool(size)
    ratio = times["ours"] / times["plain"]
    measured = f"{1e3 * times['ours'] / steps:.2g} ms, {ratio:.2f}× a plain loop"
    return Row(what, measured, "at most 1.2×", ratio <= 1.2)


def many_classes(n: int = 1000) -> Row:
    kernel = (x := gaussian_data(n)) @ x.T

    def fit(classes: int) -> object:
        return nnrmt.KernelRegression(
            kernel, torch.arange(n) % classes, "loo", task="classification"
        )

    times = medians(1, many=lambda: fit(n), few=lambda: fit(n // 10))
    ratio, what = times["many"] / times["few"], f'`ridge="loo"` at n = {n}, with {n} classes'
    measured = f"{times['many']:.1f} s, {ratio:.1f}× that with {n // 10}"
    return Row(what, measured, "at most 10×", ratio <= 10)


def agreement(n: int = 150) -> Iterator[Row]:
    """The largest gap between the trials' mean and the prediction, at the last step."""
    x = gaussian((n + 400, 30), 0, "single index")
    y = x[:, 0].tanh() + (x[:, 0].abs() - 0.8) / 2 + 0.2 * gaussian((len(x),), 0, "noise")
    rows = x / 30**0.5
    tasks: dict[str, dict[str, Any]] = {
        "digits": {"data": "digits", "classes": [5, 8], "n": n},
        "single index": {"data": (rows[:n], y[:n]), "test_data": (rows[n:], y[n:])},
    }
    tasks["single index"]["activation"] = "tanh"
    shared = {"widths": [n, 4 * n], "kernels": ["ck"], "ridges": [0.1]}
    for task, data in tasks.items():
        tables = [
            nnrmt.run("training", every=60, progress=False, **shared, **data, **keys)
            .table.query(f"step == {keys['steps']}")
            .assign(course=name)
            for name, keys in COURSES.items()
        ]
        cells = ["kernel", "quantity", "course", "width", "rank"]
        means = pd.concat(tables).groupby(cells, dropna=False)[["measured", "predicted"]].mean()
        for key, (name, most) in TARGETS.items():
            found, is_share = means.loc[key], key[1] == "label_share"
            gaps = ((found.measured - found.predicted) / (1 if is_share else found.predicted)).abs()
            form = "{:.3f}" if is_share else "{:.1%}"
            measured = f"within {form.format(gaps.max())}, in {gaps.count()} of {len(gaps)} cells"
            yield Row(f"{task}: {name}", measured, form.format(most), bool(gaps.max() <= most))
