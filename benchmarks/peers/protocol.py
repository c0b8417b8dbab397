"""What the peers' scripts share. They run in the peers' environments, where nnrmt is missing.

Each is called as `python SCRIPT PROBLEM.npz...`, and answers in PROBLEM.result.npz.
"""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def serve(solve: Callable[[dict[str, np.ndarray]], dict[str, Any]]) -> None:
    for path in map(Path, sys.argv[1:]):
        np.savez(path.with_suffix(".result.npz"), **solve(dict(np.load(path))))


def timed(job: Callable[[], Any]) -> tuple[float, np.ndarray]:
    """The median of up to 15 calls, or of as many as begin within five seconds, and the result.

    The first call counts only if it is the only one.
    """
    times: list[float] = []
    while len(times) < 15 and sum(times) < 5:
        start = time.perf_counter()
        result = np.asarray(job())  # this waits for JAX to finish
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times), result
