"""How often `predicted` is right, empty or wrong, over activations, data, depths and widths."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from torch import nn

import nnrmt
from benchmarks.harness import Row

N, TRIALS, RIDGE = 100, 10, 0.01
WIDTHS = [N // 2, N, 4 * N, 16 * N]
ACTIVATIONS: dict[str, dict[str, Any]] = {
    "relu": {"activation": "relu"},
    "tanh": {"activation": "tanh"},
    "gelu": {"activation": "gelu"},
    "cos": {"activation": "cos"},
    "plain sigmoid": {"activation": "sigmoid", "normalize": False},
}
# A user's own networks: `nn.Linear` layers with their default initialisation.
MODULES = {"nn.ReLU": nn.ReLU, "nn.Tanh": nn.Tanh}
# The tables that scikit-learn ships, with their preprocessing. Wine's rows share one direction.
TABLES = {
    "digits": ["centre", "unit_norm"],
    "breast_cancer": ["centre", "standardise"],
    "diabetes": ["centre", "standardise"],
    "wine": ["standardise", "unit_norm"],
}
DATA = ("Gaussian, dim 100", "Gaussian, dim 20", *TABLES)

# The quantities that the theory has a formula for, at any depth and for the two-layer network.
AT_ANY_DEPTH = ["train_error", "test_error", "test_accuracy", "effective_dimension", "lambda_min"]
AT_DEPTH_1 = ["spectral_error", "frobenius_error", "left_edge", "right_edge", "effective_rank"]
VERDICTS = ("within 5%", "within 15%", "further", "wrong", "empty")


def run() -> Iterator[Row]:
    cells = pd.concat(itertools.starmap(cells_of, cases()), ignore_index=True)
    for key in ("quantity", "kernel", "data", "activation", "depth", "width"):
        for value, group in cells.groupby(key, sort=False):
            yield Row(f"{key} {value}", _counts(group), "", None)
    wrong, filled = cells[cells.verdict == "wrong"], (cells.verdict != "empty").mean()
    yield Row("all", _counts(cells), "80% filled, none wrong", bool(filled >= 0.8 and wrong.empty))
    for cell in wrong.itertuples():
        what = f"wrong: {cell.kernel} {cell.quantity}, {cell.data}, {cell.activation}"
        numbers = f"{cell.measured:.3g} measured, {cell.predicted:.3g} predicted"
        yield Row(f"{what}, depth {cell.depth}, width {cell.width:g}", numbers, "", None)


def cases() -> Iterator[tuple[str, str, int]]:
    """Every pair of data and activation, at a depth that rotates: three in five are at depth 1."""
    activations = enumerate([*ACTIVATIONS, *MODULES])
    for (i, data), (j, activation) in itertools.product(enumerate(DATA), activations):
        yield data, activation, (1, 2, 1, 3, 1)[(i + j) % 5]


def cells_of(data: str, activation: str, depth: int) -> pd.DataFrame:
    """A row for each kernel, quantity and width, with its verdict."""
    keys = {"n": N, "trials": TRIALS, "ridges": [RIDGE], "progress": False, "device": "cpu"}
    keys |= _data(data) | _network(activation, depth) | {"widths": WIDTHS, "width": 4 * N}
    if "model" not in keys:
        studies = ["concentration", "ridge", "spectrum", "kernels"]
        table = nnrmt.run(studies, precision="float64", **keys).table
        is_claimed = table.quantity.isin(AT_ANY_DEPTH + AT_DEPTH_1)
        table = table[is_claimed | (table.quantity == "lambda_max") & (table.kernel == "ck")]
        table = table[(table.study != "kernels") | (table.quantity != "lambda_min")]
        curve = nnrmt.run("learning_curve", sizes=[N // 4, N // 2], **keys | {"trials": 3}).table
        table = pd.concat([table, curve.assign(quantity="learning curve")])
    else:
        keys |= {"widths": WIDTHS[:3]}
        table = nnrmt.run(["concentration", "ridge"], **keys).table
        table = table[table.quantity.isin(AT_ANY_DEPTH)]
    return verdicts(table).assign(data=data, activation=activation, depth=depth)


def verdicts(table: pd.DataFrame) -> pd.DataFrame:
    """A cell is wrong if its mean is over 25% and four standard errors from the prediction."""
    keys = [key for key in ("kernel", "quantity", "width", "size") if key in table]
    trials = table.assign(gap=table.measured - table.predicted).groupby(keys, dropna=False)
    cells = trials[["measured", "predicted", "predicted_std", "gap"]].mean()
    error = np.fmax(trials.gap.sem(), cells.predicted_std / np.sqrt(trials.size()))
    gap = cells.gap.abs().mask(cells.gap.abs() < 1e-11, 0)  # the rounding of a zero eigenvalue
    size = cells.measured.abs()
    is_near = (gap <= 0.25 * size) | (gap <= 4 * error)
    tests = [gap <= 0.05 * size, gap <= 0.15 * size, is_near, cells.predicted.notna()]
    return cells.assign(verdict=np.select(tests, VERDICTS[:-1], "empty")).reset_index()


def _network(activation: str, depth: int) -> dict[str, Any]:
    def build(dim: int, width: int) -> nn.Module:
        fans = [dim, *[width] * (depth - 1)]
        hidden = [m for fan in fans for m in (nn.Linear(fan, width), MODULES[activation]())]
        return nn.Sequential(*hidden, nn.Linear(width, 1))

    if activation in MODULES:
        return {"model": build}
    return ACTIVATIONS[activation] | ({"model": "mlp", "depth": depth} if depth > 1 else {})


def _data(name: str) -> dict[str, Any]:
    if name not in TABLES:
        return {"data": "gaussian", "dim": int(name.split()[-1]), "n_test": N}
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return {"data": (x, y), "preprocess": TABLES[name], "n_test": min(N, len(x) - N)}


def _counts(cells: pd.DataFrame) -> str:
    """The share within 15% includes that within 5%."""
    close, near, _, wrong, empty = (int((cells.verdict == each).sum()) for each in VERDICTS)
    count = len(cells)
    return (
        f"{count} cells: {close / count:.0%} within 5%, {(close + near) / count:.0%} within 15%, "
        f"{empty / count:.0%} empty, {wrong} wrong"
    )
