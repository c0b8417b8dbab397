"""Derives the corrections and the cut-offs in `theory/thresholds.py` from one draw of the grid.

Run it as `python -m benchmarks.cutoffs`, and copy what it prints. `benchmarks.accuracy` counts on
another draw, which this script never sees.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
import torch
from scipy.optimize import least_squares
from torch import Tensor, nn

from benchmarks.grid import TABLES, Case, cases, kernels, verdicts
from nnrmt.errors import AccuracyError
from nnrmt.numerics.randomness import seeded_globals
from nnrmt.theory.answers import Refusal
from nnrmt.theory.chain import Chain
from nnrmt.theory.finite_width import lambda_min, omissions, ridge
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.learning_curve import Resampling
from nnrmt.theory.limits import Limit

SEED = 1
DEEP, SHALLOW, AT_PEAK, WIDE, LARGE, TIGHT = 140, 28, 14, 10, 42, 16  # cases of each sort
TRIALS, SPLITS = (48, 32, 14), 60  # the trials are for each of the three widths
EFFECTS = list(omissions.Omissions._fields)
ROUND = np.outer([0.01, 0.1, 1], [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8]).ravel().round(3)
# What a filled cell is worth. One that is over 25% off costs as if wrong, unless that is noise.
WORTH = {"within 5%": 1, "within 15%": 1, "further": -0.5, "wrong": -12}
# λ_min has light tails, so a miss there is seldom noise.
WORTH_OF_LAMBDA_MIN = WORTH | {"further": -5, "wrong": -25}

_PLAIN: dict[str, Any] = {
    "activation": nn.ReLU,
    "initialisation": "NTK",
    "norm": "none",
    "depth": 1,
}

Cell = dict[str, Any]
Trials = dict[tuple[str, str, int, float], list[float]]  # by kernel, quantity, width and ridge


def main() -> None:
    cells: list[Cell] = []
    for index, case in enumerate(grid()):
        with seeded_globals(index):
            trials = measured(case)
        with seeded_globals(index):
            cells += [*cells_of(case, trials), *curve_cells(case)]
    report(pd.DataFrame(cells))


def grid() -> Iterator[Case]:
    """The random grid, and more with one layer: at the NTK's peak, on clusters, on more rows."""
    for index, case in enumerate(cases(SEED, DEEP + SHALLOW + AT_PEAK)):
        if index >= DEEP:
            case = replace(case, depth=1, norm="none")
        if index >= DEEP + SHALLOW:
            x = case.x @ np.random.default_rng(index).normal(size=(case.x.shape[1], 4 + index % 5))
            widths = [round(ratio * case.n / x.shape[1]) for ratio in (0.7, 1.1, 2.5)]
            case = replace(case, x=x / x.std(), initialisation="NTK", widths=widths)
        yield case
    for case in cases(SEED + 100, WIDE * len(TABLES)):
        if case.data == "clusters":
            linear = case.x.sum(1) / case.x.shape[1] ** 0.5 + case.y
            yield replace(case, y=linear, widths=[4 * width for width in case.widths], **_PLAIN)
    for index, case in enumerate(cases(SEED + 200, LARGE, (100, 200))):
        widths = [width // (1 + index % 2) for width in case.widths]
        initialisation = case.initialisation if index % 3 else "NTK"
        yield replace(case, depth=1, norm="none", widths=widths, initialisation=initialisation)
    for index, case in enumerate(cases(SEED + 300, TIGHT, (60, 120))):
        yield replace(_tight(case, np.random.default_rng(index)), **_PLAIN)


def _tight(case: Case, rng: np.random.Generator) -> Case:
    """Tight clusters, whose test labels are exact. The test error is then the fit's own noise."""
    rows, dim = len(case.x), rng.integers(50, 400)
    centres = rng.normal(size=(rng.integers(2, 5), dim))
    x = centres[rng.integers(len(centres), size=rows)]
    x += 10 ** rng.uniform(-1.2, -0.3) * rng.normal(size=(rows, dim))
    y = 2 * x @ rng.normal(size=dim) / dim**0.5
    y[: case.n] += rng.normal(size=case.n)
    return replace(case, x=x, y=y, outputs=1, widths=[3 * width for width in case.widths])


def measured(case: Case) -> Trials:
    """Each quantity in each trial, by plain linear algebra."""
    (x, y), n, found = _tensors(case), case.n, defaultdict(list)
    for width, trials in zip(case.widths, TRIALS, strict=True):
        draws = (kernels(case.build(x.shape[1], width).double(), x) for _ in range(trials))
        for name, kernel in (pair for draw in draws for pair in draw.items()):
            values, vectors = torch.linalg.eigh(kernel[:n, :n])
            found[name, "lambda_min", width, 0].append(float(values[0]))
            for penalty in case.ridges:
                fit = vectors @ (vectors.T @ y[:n] / (values + penalty)[:, None])
                for quantity, value in {
                    "train_error": (penalty * fit).square().mean(),
                    "test_error": (kernel[n:, :n] @ fit - y[n:]).square().mean(),
                    "effective_dimension": (values / (values + penalty)).sum(),
                }.items():
                    found[name, quantity, width, penalty].append(float(value))
    return found


def cells_of(case: Case, trials: Trials) -> Iterator[Cell]:
    """Each prediction that asks for a correction, as it is without one, beside the measurement."""
    (x, y), n = _tensors(case), case.n
    ladder = Ladder(cache(partial(chain_of, case)), x[:n], x[n:], True, lambda warning: None)
    for key in sorted(trials, key=lambda key: (-key[2], key[1] == "lambda_min")):
        recorder = mock.Mock(return_value=1.0)
        with (
            mock.patch.object(omissions, "correction", recorder),
            contextlib.suppress(Refusal, AccuracyError),
        ):
            predicted = _predicted(ladder, *key, y[:n], y[n:])
            if recorder.called and predicted > 0:
                quantity, family, effects = recorder.call_args.args
                yield _cell(family, quantity, predicted, trials[key]) | effects._asdict()


def chain_of(case: Case, width: int) -> Chain:
    model, *others = (case.build(case.x.shape[1], width).double() for _ in range(8))
    chain = Limit(model, torch.tensor(case.x[:8]), draws=others).chain()
    assert chain is not None
    return chain


def curve_cells(case: Case) -> Iterator[Cell]:
    """The learning curves of one network's kernels."""
    x, y = _tensors(case)
    sizes, orders = [len(x) // k for k in (10, 3, 2)], torch.rand(SPLITS, len(x)).argsort(1)
    drawn = kernels(case.build(x.shape[1], case.widths[0]).double(), x)
    for kernel, penalty in itertools.product(drawn.values(), case.ridges):
        for size, point in Resampling(kernel).curve(y, sizes, penalty).items():
            if not isinstance(point, AccuracyError):
                train, test = orders[:, :size], orders[:, size:]
                square, cross = (kernel[rows[:, :, None], train[:, None]] for rows in (train, test))
                fit = torch.linalg.solve(square + penalty * torch.eye(size), y[train])
                errors = (cross @ fit - y[test]).square().mean((1, 2)).tolist()
                cell = _cell("any", "learning curve", float(point.errors.mean()), errors)
                yield cell | {"scatter": point.fluctuation}


def report(cells: pd.DataFrame) -> None:
    for key, group in cells.groupby(["quantity", "kernel"]):
        effects = group[EFFECTS[: {"any": 1, "deep ntk": 3}.get(key[1], 2)]].to_numpy()
        worth = WORTH_OF_LAMBDA_MIN if key[0] == "lambda_min" else WORTH
        slopes, cutoffs, verdict = derive(group, effects, key[1] != "any", worth)
        shares = pd.Series(verdict).value_counts(normalize=True).round(3).to_dict()
        print(f"{key}: ({tuple(slopes.tolist())}, {tuple(cutoffs.tolist())}),  # {shares}")


def derive(
    cells: pd.DataFrame, effects: np.ndarray, is_corrected: bool, worth: dict[str, float] = WORTH
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slopes, the cut-offs and each cell's verdict. The first two are found in turn."""
    misses, noise = np.log(cells.measured / cells.predicted), cells.error / cells.measured
    slopes, is_kept = np.zeros(effects.shape[1]), (np.abs(effects) < 0.3).all(1)
    for _ in range(3):
        if is_corrected:
            scales = (0.05 + noise.to_numpy())[is_kept]
            slopes = _robust_fit(effects[is_kept] / scales[:, None], misses[is_kept] / scales)
        corrected = cells.predicted * np.exp((effects @ slopes).clip(-20, 20))
        verdict = verdicts(cells.measured, corrected, cells.error / 2)
        cutoffs = _best_cutoffs(np.abs(effects), np.array([worth[each] for each in verdict]))
        is_kept = (np.abs(effects) <= cutoffs).all(1)
    verdict = verdicts(cells.measured, corrected, cells.error)
    return slopes, cutoffs, np.where(is_kept, verdict, "empty")


def _robust_fit(x: np.ndarray, y: pd.Series) -> np.ndarray:
    """The slopes, drawn slightly towards 0 so that the cells must bear them out."""

    def misfits(slopes: np.ndarray) -> np.ndarray:
        return np.r_[x @ slopes - y.to_numpy(), 2 * slopes]

    return least_squares(misfits, np.zeros(x.shape[1]), loss="soft_l1").x.round(1) + 0.0


def _best_cutoffs(sizes: np.ndarray, worth: np.ndarray) -> np.ndarray:
    """The round cut-offs whose filled cells are worth most, and of those the smallest."""
    bins = np.searchsorted(ROUND, sizes)
    totals = np.zeros([len(ROUND) + 1] * sizes.shape[1])
    np.add.at(totals, tuple(bins.T), worth)
    for axis in range(totals.ndim):
        totals = totals.cumsum(axis).take(range(len(ROUND)), axis)
    totals -= 1e-3 * sum(np.indices(totals.shape))
    return ROUND[list(np.unravel_index(totals.argmax(), totals.shape))]


def _predicted(
    ladder: Ladder, name: str, quantity: str, width: int, penalty: float, y: Tensor, target: Tensor
) -> float:
    case = ladder, name, width
    if quantity == "lambda_min":
        with contextlib.suppress(Refusal):
            return lambda_min.closed_form(*case).mean
        return lambda_min.general(*case).mean
    if quantity == "train_error":
        return float(ridge.train_errors(*case, y, penalty).mean())
    if quantity == "test_error":
        return ridge.test_outputs(*case, y, penalty, target).test_error(target)
    return ridge.effective_dimension(*case, y, penalty)


def _cell(kernel: str, quantity: str, predicted: float, trials: list[float]) -> Cell:
    error = np.std(trials, ddof=1) / len(trials) ** 0.5
    cell = {"kernel": kernel, "quantity": quantity, "predicted": predicted}
    return cell | {"measured": np.mean(trials), "error": error}


def _tensors(case: Case) -> tuple[Tensor, Tensor]:
    """The rows and the labels, of which classes are one-hot."""
    y = torch.tensor(case.y)
    y = y[:, None] if y.is_floating_point() else nn.functional.one_hot(y).double()
    return torch.tensor(case.x), y


if __name__ == "__main__":
    main()
