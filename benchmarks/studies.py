"""What whole commands cost beyond their kernels: one study, and a long sweep."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import ROOT, Row, peak_gigabytes
from nnrmt.cli import main

FULL_SIZE = "n=2000 dim=2000 width=200000 activation=tanh device=cpu"
SWEEP = "-m n=50 dim=50 n_test=50 width=200 trials=1 seed=range(200)"
SETTLED = 20  # the jobs after which imports and caches are all in place


def run() -> list[Row]:
    studies = [_overhead(study) for study in ("spectrum", "concentration", "ridge")]
    return [_default_run(), *studies, _outliers_memory(), *_sweep()]


def _default_run() -> Row:
    with tempfile.TemporaryDirectory() as folder:
        seconds = _in_new_process(f"hydra.run.dir={folder}")
    return Row("`nnrmt` with no arguments", f"{seconds:.1f} s", "under 30 s", seconds < 30)


def _overhead(study: str) -> Row:
    """All but the networks' kernels, eigenvalues and solves, in a run with the default trials."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        start = time.perf_counter()
        main([*f"study={study} {FULL_SIZE} progress=false".split(), f"hydra.run.dir={folder}"])
        total = time.perf_counter() - start
        timings = json.loads(Path(folder, "run.json").read_bytes())["timings"]
    share = 1 - timings[study]["measuring"] / total
    what = f"theory, figures and logging in `study={study}`"
    return Row(what, f"{share:.0%} of {total:.0f} s", "under 20%", share < 0.2)


def _outliers_memory() -> Row:
    with tempfile.TemporaryDirectory() as folder:
        line = f"study=outliers n=30000 dim=2000 width=2000 trials=1 hydra.run.dir={folder}"
        peak = peak_gigabytes(f"from nnrmt.cli import main; assert main({line.split()}) == 0")
    what = "`study=outliers`, n = 30,000, dim = width = 2000"
    return Row(what, f"{peak:.2f} GB at peak", "under 1.5 GB", peak < 1.5)


def _sweep() -> list[Row]:
    """The sweep prints a line after each job, and its resident memory is read at each line."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "nnrmt", *SWEEP.split(), f"hydra.sweep.dir={folder}"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as sweep:
            assert sweep.stdout is not None
            memory = [_resident_megabytes(sweep.pid) for line in sweep.stdout if line[0] == "["]
        total = time.perf_counter() - start
        records = [json.loads(path.read_bytes()) for path in Path(folder).glob("*/run.json")]
    assert sweep.returncode == 0 and len(records) == len(memory)
    studies = [record["timings"][study] for record in records for study in record["headlines"]]
    beyond = (total - sum(timing["total"] for timing in studies)) / len(records)
    growth = (memory[-1] - memory[SETTLED]) / (len(memory) - 1 - SETTLED)
    sizes = f"{memory[SETTLED]:.0f} MB at job {SETTLED + 1}, {memory[-1]:.0f} MB at the last"
    what = f"a sweep of {len(records)} small jobs"
    return [
        Row(what, f"{beyond:.2f} s a job beyond its studies", "under 1 s", beyond < 1),
        Row(f"{what}: memory", sizes, "no growth (under 0.1 MB a job)", growth < 0.1),
    ]


def _in_new_process(line: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "nnrmt", *line.split()]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=ROOT)
    return time.perf_counter() - start


def _resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024 / 1e6
