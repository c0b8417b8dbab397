"""What `trials=0` costs for a user's model, in measured draws of that model and in its builds."""

import time
from collections.abc import Iterator
from functools import partial

from torch import nn

import nnrmt
from benchmarks.harness import Row
from nnrmt.running.api import request_of
from nnrmt.running.execute import execute

MOST_DRAWS, MOST_BUILDS = 10, 12
TRIALS = 3


def run(n: int = 200, dim: int = 100, widths: tuple[int, ...] = (100, 400, 1600)) -> Iterator[Row]:
    """Three dense layers with ReLUs. A draw is one trial: both kernels at each of the widths."""
    builds: list[int] = []

    def build(dim: int, width: int, is_kaiming: bool) -> nn.Module:
        builds.append(width)
        layers = nn.Linear(dim, width), nn.Linear(width, width), nn.Linear(width, 1)
        for layer in layers if is_kaiming else ():
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
        return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])

    for name, is_kaiming in {"PyTorch's default": False, "Kaiming's": True}.items():
        keys = {"model": partial(build, is_kaiming=is_kaiming), "progress": False, "device": "cpu"}
        nnrmt.run("ridge", n=8, n_test=8, dim=4, widths=[16], trials=1, **keys)  # for the imports
        keys |= {"n": n, "n_test": n, "dim": dim, "widths": list(widths)}
        for study in ("ridge", "concentration"):
            builds.clear()
            start = time.perf_counter()
            nnrmt.run(study, trials=0, **keys)
            seconds, count = time.perf_counter() - start, len(builds)
            measured = execute(request_of({"study": study, "trials": TRIALS, **keys}))
            draws = seconds / (measured.record["timings"][study]["measuring"] / TRIALS)
            yield Row(
                f"`study={study} trials=0`, {name} weights, n = {n}, {len(widths)} widths",
                f"{draws:.1f} draws ({seconds:.2f} s), {count} builds",
                f"under {MOST_DRAWS} draws and {MOST_BUILDS} builds",
                draws < MOST_DRAWS and count < MOST_BUILDS,
            )
