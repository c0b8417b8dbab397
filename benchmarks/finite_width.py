"""The cost of the finite-width equations, in eigendecompositions of the same size."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.harness import Row, medians, seconds
from nnrmt.activations import Activation
from nnrmt.numerics.seeds import gaussian
from nnrmt.theory.mlp import MlpTheory

TARGETS = {"ck": 60, "ntk": 300}


def run(n: int = 1000, depth: int = 3) -> Iterator[Row]:
    """One width at one ridge from a cold start, with the layers' moments and all the checks.

    The CK is solved at its peak, where that is hardest. There are n/2 test rows.
    """
    rows = gaussian((n + n // 2, 65), 0, "benchmark data")
    x, x_test, y = rows[:n, 1:] / 8, rows[n:, 1:] / 8, rows[:n, :1]
    matrix = gaussian((n, n), 0, "benchmark matrix")
    eigh = medians(3, eigh=partial(torch.linalg.eigh, matrix + matrix.T))["eigh"]
    for kernel, target in TARGETS.items():
        theory = MlpTheory(x, x_test, (kernel,), True, Activation("relu"), depth, bias_std=0.3)
        time = seconds(partial(theory.forecasts, kernel, y, 1e-3, [n]))
        is_solved = bool(theory.effective_dimensions(kernel, 1e-3, [n]))
        yield Row(
            f"ridge errors of the {kernel.upper()}, ReLU, depth {depth}, n = width = {n}",
            f"{time / eigh:.0f} `eigh`: {time:.3g} s" if is_solved else "refused",
            f"{target} `eigh`",
            is_solved and time <= target * eigh,
        )
