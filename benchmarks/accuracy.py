"""How often `predicted` is right, empty or wrong, on a draw of the grid that tuned nothing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

import nnrmt
from benchmarks.grid import N_TEST, VERDICTS, Case, cases, verdicts
from benchmarks.harness import Row

SEED, CASES, TRIALS = 5, 63, 20  # after any change that this grid prompts, take a new seed
SIZES = 50, 128  # the range of n, up to what the wine table has
RANKS = [1, 2, 5, 20]

# The quantities that the theory has a formula for: with norms too, for the CK of a network without
# them, and for one hidden layer without them.
OF_ANY = ["train_error", "test_error", "test_accuracy", "effective_dimension", "lambda_min"]
OF_PLAIN_CK = ["eigenvalue", "label_share", "effective_rank"]
OF_ONE_LAYER = ["spectral_error", "frobenius_error"]
GROUPS = ("quantity", "kernel", "data", "initialisation", "norm", "activation", "depth", "widths")


def run(count: int = CASES) -> Iterator[Row]:
    yield from summary(pd.concat(map(cells_of, cases(SEED, count, SIZES)), ignore_index=True))


def summary(cells: pd.DataFrame) -> Iterator[Row]:
    for key in GROUPS:
        for value, group in cells.groupby(key):
            yield Row(f"{key} {value}", _counts(group), "", None)
    tests = cells[cells.quantity == "test_error"]
    low, middle, high = (tests.predicted_std / tests.deviation).quantile([0.05, 0.5, 0.95])
    ratios = f"median {middle:.2f}, and 90% from {low:.2f} to {high:.2f}"
    yield Row("the test error's `predicted_std` over the measured one", ratios, "", None)
    wrong, near = cells[cells.verdict == "wrong"], cells.verdict.isin(VERDICTS[:2]).mean()
    is_met = bool((cells.verdict != "empty").mean() >= 0.9 and near >= 0.85 and wrong.empty)
    yield Row("all", _counts(cells), "90% filled, 85% within 15%, none wrong", is_met)
    for cell in wrong.itertuples():
        network = (
            f"{cell.initialisation} {cell.activation}, depth {cell.depth}, width {cell.width:g}"
        )
        numbers = f"{cell.measured:.3g} measured, {cell.predicted:.3g} predicted"
        yield Row(
            f"wrong: {cell.kernel} {cell.quantity}, {cell.data}, {network}", numbers, "", None
        )


def cells_of(case: Case) -> pd.DataFrame:
    """A row for each kernel, quantity, width, ridge and rank, with its verdict."""
    keys: dict[str, Any] = {"model": case.build, "data": (case.x, case.y), "preprocess": []}
    keys |= {"n": case.n, "n_test": N_TEST, "ridges": case.ridges, "precision": "float64"}
    keys |= {"widths": case.widths, "width": case.widths[1], "progress": False, "device": "cpu"}
    table = nnrmt.run(["concentration", "ridge", "kernels"], trials=TRIALS, **keys).table
    is_plain, is_by_width = case.norm == "none", table.study != "kernels"
    is_claimed = is_by_width & table.quantity.isin(OF_ANY)
    is_claimed |= is_plain & (table.kernel == "ck") & table.quantity.isin(OF_PLAIN_CK)
    is_claimed |= is_plain & (case.depth == 1) & table.quantity.isin(OF_ONE_LAYER)
    table = table[is_claimed & (table["rank"].isna() | table["rank"].isin(RANKS))]
    curve = nnrmt.run("learning_curve", sizes=[case.n // 4, case.n // 2], trials=8, **keys).table
    cells = judged(pd.concat([table, curve.assign(quantity="learning curve")]))
    ratios = pd.cut(cells.width / case.n, [0, 1.2, 3, 7], labels=["to 1.2n", "to 3n", "to 6n"])
    return cells.assign(widths=ratios.astype(str), **case.labels)


def judged(table: pd.DataFrame) -> pd.DataFrame:
    """The mean of each cell's trials, with its verdict. A label share is judged beside 1/2."""
    keys = [key for key in ("kernel", "quantity", "width", "ridge", "size", "rank") if key in table]
    trials = table.assign(gap=table.measured - table.predicted).groupby(keys, dropna=False)
    cells = trials[["measured", "predicted", "predicted_std"]].mean()
    cells["deviation"] = trials.gap.std()
    error = np.fmax(cells.deviation, cells.predicted_std) / np.sqrt(trials.size())
    offset = (cells.index.get_level_values("quantity") == "label_share") * (0.5 - cells.measured)
    verdict = verdicts(cells.measured + offset, cells.predicted + offset, error)
    return cells.assign(verdict=verdict).reset_index()


def _counts(cells: pd.DataFrame) -> str:
    """The share within 15% includes that within 5%."""
    close, near, _, wrong, empty = (int((cells.verdict == each).sum()) for each in VERDICTS)
    count = len(cells)
    return (
        f"{count} cells: {close / count:.0%} within 5%, {(close + near) / count:.0%} within 15%, "
        f"{empty / count:.0%} empty, {wrong} wrong"
    )
