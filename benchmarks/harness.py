"""What every benchmark shares: a row of the table, fair timing, peak memory, and the peers."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnrmt.numerics.randomness import gaussian

ROOT = Path(__file__).parents[1]
NO_GPU = "not measured on a GPU"
NO_PEER = "the peer is not installed"

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Row:
    """One line of the table. `met` is None where there is no target or no measurement."""

    what: str
    measured: str
    target: str
    met: bool | None
    error: str = ""


def gaussian_data(n: int, device: str = "cpu") -> Tensor:
    """n rows of dimension n and of norm about 1, in float64."""
    return (gaussian((n, n), 0, "benchmark data") / n**0.5).to(device)


def seconds(job: Callable[[], object]) -> float:
    """The wall-clock time of one call, with whatever it left queued on the GPU."""
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(repeats: int, **jobs: Callable[[], object]) -> dict[str, float]:
    """The median time of each job, after a warm-up."""
    for job in jobs.values():
        seconds(job)
    return warm_medians(repeats, **jobs)


def warm_medians(repeats: int, **jobs: Callable[[], object]) -> dict[str, float]:
    """The median time of each job. Jobs take turns, so that drift hits all."""
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in jobs}


def peak_gigabytes(code: str) -> float:
    """The peak resident memory of a fresh Python that runs `code` in the checkout. Linux only."""
    # VmHWM starts afresh in the child, whereas ru_maxrss inherits the parent's peak.
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    command = [sys.executable, "-c", f"{code}\n{report}"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, cwd=ROOT)
    return int(done.stdout.split()[-1]) * 1024 / 1e9


def ask_peer(python: str, script: str, problems: Sequence[dict[str, Any]]) -> list[Arrays]:
    """The answers of a script from peers/, run by the interpreter of that peer's environment."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.npz") for index in range(len(problems))]
        for problem, path in zip(problems, paths, strict=True):
            np.savez(path, allow_pickle=False, **problem)
        quiet = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu"}
        command = [python, "-W", "ignore", *map(str, [ROOT / "benchmarks/peers" / script, *paths])]
        subprocess.run(command, check=True, env=quiet, stdout=subprocess.DEVNULL)
        return [dict(np.load(path.with_suffix(".result.npz"))) for path in paths]
