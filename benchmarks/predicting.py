"""What `trials=0` costs for a user's model, in measured draws of that model and in its builds."""

import itertools
import time
from collections.abc import Iterator

from torch import nn

import nnrmt
from benchmarks.harness import Row
from nnrmt.running.api import request_of
from nnrmt.running.execute import execute

MOST_DRAWS, MOST_BUILDS = 10, 12
TRIALS = 3
LADDERS = [100, 400, 1600], [100, 200, 400]


def run(n: int = 200, dim: int = 100) -> Iterator[Row]:
    """Three default dense layers with ReLUs. A draw is one trial: both kernels at each width."""
    builds: list[int] = []

    def build(dim: int, width: int) -> nn.Module:
        builds.append(width)
        hidden = nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(width, 1))

    keys = {"model": build, "progress": False, "device": "cpu"}
    nnrmt.run("ridge", n=8, n_test=8, dim=dim, widths=[16], trials=1, **keys)  # for the imports
    for widths, study in itertools.product(LADDERS, ("ridge", "concentration")):
        keys |= {"n": n, "n_test": n, "dim": dim, "widths": widths}
        builds.clear()
        start = time.perf_counter()
        nnrmt.run(study, trials=0, **keys)
        seconds, count = time.perf_counter() - start, len(builds)
        measured = execute(request_of({"study": study, "trials": TRIALS, **keys}))
        draws = seconds / (measured.record["timings"][study]["measuring"] / TRIALS)
        yield Row(
            f"`study={study} trials=0`, n = {n}, widths {', '.join(map(str, widths))}",
            f"{draws:.1f} draws ({seconds:.2f} s), {count} builds",
            f"under {MOST_DRAWS} draws and {MOST_BUILDS} builds",
            draws < MOST_DRAWS and count < MOST_BUILDS,
        )
