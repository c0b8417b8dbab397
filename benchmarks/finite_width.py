"""The cost of the finite-width equations, in eigendecompositions of the same size."""

import contextlib
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness import Row, medians, seconds
from nnrmt.activations import Activation
from nnrmt.errors import AccuracyError
from nnrmt.numerics.randomness import gaussian
from nnrmt.theory.answers import Refusal
from nnrmt.theory.chain import Chain
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.finite_width.ridge import effective_dimension

TARGETS = {"ck": 60, "ntk": 300}


def run(n: int = 1000, depth: int = 3) -> Iterator[Row]:
    """One width at one ridge from a cold start, with the layers' moments and all the checks.

    The CK is solved at its peak, where that is hardest. There are n/2 test rows.
    """
    rows = gaussian((n + n // 2, 65), 0, "benchmark data")
    x, x_test, y = rows[:n, 1:] / 8, rows[n:, 1:] / 8, rows[:n, :1]
    matrix = gaussian((n, n), 0, "benchmark matrix")
    eigh = medians(3, eigh=partial(torch.linalg.eigh, matrix + matrix.T))["eigh"]
    chain = Chain.mlp(64, [n] * depth, Activation("relu"), bias_std=0.3)
    for kernel, target in TARGETS.items():
        ladder = Ladder(lambda width: chain, x, x_test, is_thorough=True, warn=lambda text: None)
        time = seconds(partial(_solves, ladder, kernel, y))
        is_solved = _solves(ladder, kernel, y)  # the ladder has kept the solve
        yield Row(
            f"ridge errors of the {kernel.upper()}, ReLU, depth {depth}, n = width = {n}",
            f"{time / eigh:.0f} `eigh`: {time:.3g} s" if is_solved else "refused",
            f"{target} `eigh`",
            is_solved and time <= target * eigh,
        )


def _solves(ladder: Ladder, kernel: str, y: Tensor) -> bool:
    """Whether the solve that gives the errors and the effective dimension passes its checks."""
    with contextlib.suppress(Refusal, AccuracyError):
        return effective_dimension(ladder, kernel, len(y), y, 1e-3) > 0
    return False
