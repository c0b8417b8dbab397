"""What every benchmark shares: a row of the table, fair timing, and peak memory."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Row:
    """One line of the table. `met` is None where there is no target or no measurement."""

    what: str
    measured: str
    target: str
    met: bool | None
    error: str = ""


def seconds(job: Callable[[], object]) -> float:
    """The wall-clock time of one call, with whatever it left queued on the GPU."""
    start = time.perf_counter()
    job()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(repeats: int, **jobs: Callable[[], object]) -> dict[str, float]:
    """The median time of each job, after a warm-up. Jobs take turns, so that drift hits all."""
    for job in jobs.values():
        seconds(job)
    rounds = [{name: seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in jobs}


def peak_gigabytes(code: str) -> float:
    """The peak resident memory of a fresh Python that runs `code`. Linux only."""
    # VmHWM starts afresh in the child, whereas ru_maxrss inherits the parent's peak.
    report = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\n{report}"], check=True, stdout=subprocess.PIPE, text=True
    )
    return int(done.stdout.split()[-1]) * 1024 / 1e9
