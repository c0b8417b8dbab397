"""Real processes: the launchers, and runs that are killed."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import nnrmt
from nnrmt.running.options import EXPERIMENTS

SWEEP = "-m study=spectrum n=20 dim=8 width=50 trials=1 figures=false activation=custom"
SCRIPT = str(Path(sys.executable).with_name("nnrmt"))


def run(line):
    return subprocess.run([SCRIPT, *line.split()], capture_output=True, text=True, timeout=280)


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_a_launcher_gives_the_serial_numbers_with_a_plug_in(command, here, launcher, monkeypatch):
    if launcher == "joblib":  # which shares the cores out by itself
        monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    shutil.copy(EXPERIMENTS / "my_activation.py", here)
    line = f"{SWEEP} activation._target_=my_activation.soft_threshold seed=0,1"
    parallel = run(f"{line} hydra/launcher={launcher} hydra.sweep.dir=parallel")
    assert parallel.returncode == 0, parallel.stderr
    tables = nnrmt.load_results("parallel"), command(line).table
    ordered = (table.sort_values("seed", kind="stable", ignore_index=True) for table in tables)
    pd.testing.assert_frame_equal(*ordered, rtol=1e-5)
    if launcher == "joblib":
        records = [pd.read_json(path, typ="series") for path in here.glob("parallel/*/run.json")]
        assert [record.threads for record in records] == [1, 1]


def test_the_slurm_config_submits_an_array_with_its_limits(command, here, monkeypatch):
    """There is no cluster here: a stand-in for sbatch keeps the script and turns it down."""
    for name in ("sbatch", "srun"):
        (here / name).write_text(f'#!/bin/sh\ncp "$1" {here}/script\nexit 1\n')
        (here / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{here}{os.pathsep}{os.environ['PATH']}")
    outcome = command("-m hydra/launcher=slurm hydra.launcher.partition=gpu seed=0,1,2")
    assert outcome.status == 1 and "3 job(s) have not begun" in outcome.out
    options = "--array=0-2%3", "--time=240", "--partition=gpu", "--cpus-per-task=4"
    assert all(f"#SBATCH {option}" in (here / "script").read_text() for option in options)


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_a_sweep_that_is_stopped_while_it_writes_resumes(command, here, name, status):
    (here / "mine.py").write_text(
        "import os, signal, torch\n"
        "from torch import tanh\n"
        "if os.path.exists('armed'):\n"
        "    signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "    def replace(draft, path, real=os.replace):\n"
        "        real(draft, path)\n"
        "        if 'seed=1' in str(path) and str(path).endswith('results.csv'):\n"
        f"            signal.raise_signal(signal.{name})\n"
        "    os.replace = replace\n"
    )
    line = f"{SWEEP} activation._target_=mine.tanh seed=0,1,2"
    (here / "armed").touch()
    stopped = run(f"{line} hydra.sweep.dir=out")
    assert stopped.returncode == status and "Traceback" not in stopped.stderr
    assert not (here / "out/results.csv").exists()
    with pytest.warns(UserWarning, match="not complete"):
        assert set(nnrmt.load_results("out").seed) == {0}
    (here / "armed").unlink()
    resumed = command(line)
    assert resumed.out.count("kept") == 1 and list(resumed.table.seed.unique()) == [0, 1, 2]


@pytest.mark.parametrize("writes", range(6))
def test_a_disk_that_fills_at_any_write_leaves_no_result(command, monkeypatch, writes):
    room = iter(range(writes))

    def fsync(descriptor):
        if next(room, None) is None:
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    outcome = command("study=spectrum n=6 dim=6 width=9 trials=1")
    assert outcome.status == 1 and outcome.err == "nnrmt: [Errno 28] No space left on device\n"
    with pytest.warns(UserWarning, match="not complete"):
        assert nnrmt.load_results(outcome.folder).empty
    assert all(path.stat().st_size > 10 for path in outcome.folder.glob("*.*") if path.suffix)
