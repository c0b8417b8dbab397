"""Sweeps under Slurm: against stand-ins for its commands, and with --slurm against a real one."""

import json
import os
import re
import signal
from pathlib import Path

import pandas as pd
import pytest
from submitit.core.utils import UncompletedJobError

TINY = "-m study=kernels kernels=[ck] theory=cheap n=5 dim=4 width=6 trials=1"
SLURM = f"{TINY} hydra/launcher=slurm"
SMALL_JOBS = "hydra.launcher.cpus_per_task=1 hydra.launcher.mem_per_cpu=2G"


@pytest.fixture
def stand_ins(here, monkeypatch):
    """An sbatch that keeps its script and turns it down, on a cluster with arrays of four."""
    scripts = {
        "sbatch": f'cp "$1" {here}/script; exit 1',
        "srun": "exit 1",
        "scontrol": "echo 'MaxArraySize            = 4'",
    }
    for name, script in scripts.items():
        (here / name).write_text(f"#!/bin/sh\n{script}\n")
        (here / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{here}{os.pathsep}{os.environ['PATH']}")
    return lambda: set(re.findall("#SBATCH (.*)", (here / "script").read_text()))


def records(folder):
    return [json.loads(path.read_bytes()) for path in sorted(folder.glob("*/run.json"))]


def test_the_config_submits_an_array_with_its_limits(command, stand_ins):
    outcome = command(f"{SLURM} hydra.launcher.partition=gpu seed=0,1,2")
    assert outcome.status == 1 and "3 job(s) have not begun" in outcome.out
    options = {"--array=0-2%3", "--time=240", "--partition=gpu", "--cpus-per-task=4", "--mem=16GB"}
    assert options <= stand_ins()


def test_no_array_is_larger_than_the_cluster_allows(command, stand_ins):
    command(f"{SLURM} seed=range(9)")
    assert "--array=0-3%4" in stand_ins()


@pytest.mark.parametrize(
    ("key", "given", "dropped"),
    [
        ("hydra.launcher.mem_per_cpu=2G", "--mem-per-cpu=2G", "--mem=16GB"),
        ("+hydra.launcher.additional_parameters.mem-per-gpu=9G", "--mem-per-gpu=9G", "--mem=16GB"),
        ("hydra.launcher.mem_gb=2", "--mem=2GB", "--mem=16GB"),
    ],
)
def test_a_default_gives_way_to_an_option_that_excludes_it(command, stand_ins, key, given, dropped):
    command(f"{SLURM} {key}")
    assert given in stand_ins() and dropped not in stand_ins()


@pytest.mark.parametrize("group", ["activation", "model"])
def test_a_time_out_is_neither_blamed_on_a_plug_in_nor_swallowed(command, here, group):
    """The signal comes once, and a model is tried again in another shape after an error."""
    (here / "mine.py").write_text(
        "import signal, torch\n"
        "alarms = [signal.SIGUSR2]\n"
        "def activation(z):\n"
        "    alarms and signal.raise_signal(alarms.pop())\n"
        "    return z.tanh()\n"
        "def model(dim):\n"
        "    net = torch.nn.Linear(dim, 1)\n"
        "    net.register_forward_hook(lambda _, x, z: activation(z))\n"
        "    return net\n"
    )

    def time_out(*_):
        raise UncompletedJobError("Job not requeued because: timed-out too many times.")

    usual = signal.signal(signal.SIGUSR2, time_out)
    try:
        outcome = command(f"{TINY} {group}=mine.{group}")
        assert signal.getsignal(signal.SIGUSR2) is time_out
    finally:
        signal.signal(signal.SIGUSR2, usual)
    assert outcome.status == 1 and "unfinished" in outcome.out and "timeout_min" in outcome.out
    assert [record["status"] for record in records(outcome.folder)] == ["interrupted"]


@pytest.mark.slurm
def test_a_real_cluster_gives_the_serial_numbers(command):
    queued = command(f"{SLURM} {SMALL_JOBS} seed=0,1,2", folder="queued").table
    tables = queued, command(f"{TINY} seed=0,1,2").table
    ordered = (table.sort_values("seed", kind="stable", ignore_index=True) for table in tables)
    pd.testing.assert_frame_equal(*ordered, rtol=1e-5)


@pytest.mark.slurm
def test_a_real_cluster_requeues_a_preempted_job(command):
    Path("mine.py").write_text(
        "import os, time\n"
        "def f(z):\n"
        "    if not os.environ.get('SLURM_RESTART_COUNT'):\n"
        "        os.system('touch preempted; scancel --signal=USR2 $SLURM_JOB_ID')\n"
        "        time.sleep(600)\n"
        "    return z.tanh()\n"
    )
    assert len(command(f"{SLURM} {SMALL_JOBS} activation=mine.f").table)
    assert Path("preempted").exists()


@pytest.mark.slurm
def test_a_real_time_out_is_named(command):
    Path("mine.py").write_text("import time\ndef f(z):\n    time.sleep(600)\n")
    limits = "hydra.launcher.timeout_min=2 hydra.launcher.signal_delay_s=30"
    outcome = command(f"{SLURM} {SMALL_JOBS} {limits} activation=mine.f")
    assert outcome.status == 1 and "timeout_min" in outcome.out and "mine.f" not in outcome.err
