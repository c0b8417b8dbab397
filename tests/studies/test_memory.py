import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import nnrmt
from nnrmt import InputError
from nnrmt.empirical.ntk import BlockPlan
from nnrmt.numerics import capacity
from nnrmt.numerics.tensors import CPU
from nnrmt.studies.study import STUDIES
from tests.studies.helpers import run, setup_of

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@linux
def test_the_guard_counts_the_real_peak_and_not_much_more():
    command = [sys.executable, "-m", "tests.studies.peaks", "wide_mlp", "ridge"]
    printed = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    )
    shares = [float(line.split()[1]) for line in printed.splitlines()]
    assert len(shares) == 2 and all(0.6 < share < 1.05 for share in shares), shares


@pytest.mark.parametrize(
    ("study", "keys"),
    [
        ("kernels", {"model": "mlp", "width": 1e6}),
        ("concentration", {"model": "cnn", "widths": [4, 1e6]}),
        ("training", {"width": 1e10}),
        ("quadratic_form", {"width": 1e10}),
        ("spectrum", {"n": 1e6}),
    ],
)
def test_what_cannot_fit_is_refused_before_any_row_is_drawn(study, keys, monkeypatch):
    monkeypatch.delattr("nnrmt.data.task.Recipe.make")
    with pytest.raises(InputError, match=f"study={study} .* GB of memory"):
        run(study, **keys)


def test_a_streamed_width_costs_nothing():
    assert STUDIES["ridge"].dense_size(setup_of("ridge", width=1e10)) == STUDIES[
        "ridge"
    ].dense_size(setup_of("ridge"))


@linux
@pytest.mark.parametrize(
    ("line", "root", "file"),
    [
        ("0::/slurm/job/step", "", "memory.max"),
        ("4:memory:/slurm/job/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_a_limit_on_any_group_above_the_process_counts(tmp_path, monkeypatch, line, root, file):
    (tmp_path / "statm").write_text("5000 1000 0")
    (tmp_path / "cgroup").write_text(f"9:cpu,cpuacct:/other\n{line}\n")
    for group, limit in {
        "slurm": 3 * 10**8,
        "slurm/job": 10**8,
        "slurm/job/step": "max",
        "other": 1,
    }.items():
        (tmp_path / root / group).mkdir(parents=True)
        (tmp_path / root / group / file).write_text(f"{limit}\n")
    monkeypatch.setattr(capacity, "_PROCESS", tmp_path)
    monkeypatch.setattr(capacity, "_GROUPS", tmp_path)
    assert capacity.free_memory(CPU) == 10**8 - 1000 * os.sysconf("SC_PAGE_SIZE")


@linux
def test_ulimit_leaves_what_is_not_yet_mapped():
    import resource

    setup, before = setup_of("ridge", n=2500), resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 10**9, before[1]))
    try:
        assert capacity.free_memory(CPU) == pytest.approx(1e9, rel=0.05)
        assert not STUDIES["ridge"].fits_densely(setup)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_matrix_that_eigh_cannot_take_is_not_chosen_however_much_room_there_is(monkeypatch):
    monkeypatch.setattr(capacity, "free_memory", lambda device: 1e15)
    assert [setup_of("ridge", n=n).is_matrix_free for n in (32_766, 32_767)] == [False, True]
    with pytest.raises(nnrmt.InputError, match=r"eigenvectors.*matrix_free=true"):
        nnrmt.run("ridge", n=32_767, matrix_free=False)


def test_the_key_memory_bounds_a_kernels_work_and_changes_no_number(monkeypatch):
    budgets, plan = set(), BlockPlan.of
    monkeypatch.setattr(BlockPlan, "of", lambda *a: budgets.add(a[3]) or plan(*a))
    keys = {"model": "cnn", "depth": 1, "n": 6, "dim": 9, "width": 4, "trials": 1}
    ample, tight = (nnrmt.run("kernels", memory=size, **keys).table for size in (2e9, 1e4))
    pd.testing.assert_frame_equal(ample, tight, rtol=1e-8)
    assert budgets == {2e9, 1e4}


def test_a_gpu_has_what_is_free_and_what_torch_keeps_in_store(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2e9, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 5e9)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 4e9)
    assert capacity.free_memory(torch.device("cuda", 0)) == 3e9


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate\n9 GiB"), "the GPU ran out"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried"), "out of memory"),
    ],
)
def test_running_out_all_the_same_is_told_in_a_line(command, monkeypatch, fault, message):
    def execute(*_):
        raise fault

    monkeypatch.setattr("nnrmt.running.execute.execute", execute)
    outcome = command("")
    assert (outcome.status, outcome.err.count("\n")) == (1, 1) and message in outcome.err
    assert message in outcome.record["error"]
