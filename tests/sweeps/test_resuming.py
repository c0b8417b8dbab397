"""No job of a sweep is lost, stale, or run twice, unless its summary says so."""

import contextlib
import json
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hydra.core.plugins import Plugins

import nnrmt
from nnrmt.reporting.locks import locked
from nnrmt.sweeps import resuming
from tests.sweeps.test_summary import outcomes

SWEEP = "-m study=kernels kernels=ck theory=cheap n=5 dim=4 width=6 trials=1"


@pytest.fixture
def summarize(command, monkeypatch):
    monkeypatch.setattr("nnrmt.sweeps.summary._figures", lambda _: {})
    return lambda: command("summarize out", folder=None)


def edit(path, change):
    record = json.loads(path.read_bytes())
    change(record)
    path.write_text(json.dumps(record))


def test_damage_to_any_commands_job_is_told(command, here, summarize):
    command(f"{SWEEP} seed=0,1")
    assert command(f"{SWEEP} seed=2").status == summarize().status == 0
    job = next(here.glob("out/seed=0-*"))
    table, record = (job / "results.csv").read_bytes(), (job / "run.json").read_bytes()
    for name, damage in [
        ("results.csv", table[:50]),
        ("results.csv", table[:50].ljust(len(table), b"\0")),
        ("arrays.npz", b""),
        *(("run.json", text) for text in (record[:50], b"[1]", b'{"status": "complete"}', None)),
    ]:
        whole = (job / name).read_bytes()
        (job / name).unlink() if damage is None else (job / name).write_bytes(damage)
        told = summarize()
        assert told.status == 1 and f"2 job(s) complete, 1 not.\ndamaged: {job.name}" in told.out
        with pytest.warns(UserWarning, match="not complete"):
            assert set(nnrmt.load_results("out").seed) == {1, 2}
        (job / name).write_bytes(whole)


def test_a_damaged_launch_file_costs_nothing(command, here, summarize):
    assert command(f"{SWEEP} n=0,5").status == 1
    for path in here / "out/launch.json", next(here.glob("out/n=5-*/launch.json")):
        for damage in "", "[]", '{"stamp": 1}':
            path.write_text(damage)
            told = summarize()
            assert told.status == 1 and "1 job(s) complete, 1 not.\nfailed: n=0" in told.out
    assert outcomes(command(f"{SWEEP} n=5,6")) == ["kept", "done"]


def test_each_job_is_queued_once_and_a_finished_one_never(command, monkeypatch):
    queued, instantiate = [], Plugins.instantiate_launcher

    def counting(self, context, task, config):
        return instantiate(self, context, lambda job: (queued.append(job), task(job)), config)

    monkeypatch.setattr(Plugins, "instantiate_launcher", counting)
    line = f"{SWEEP} activation=relu,cos activation.frequency=1,2"  # relu has no frequency
    first = command(line)
    assert (first.status, len(queued)) == (0, 3) and "3 job(s) complete, 0 not" in first.out
    assert (command(line).status, command(f"{line},3").status, len(queued)) == (0, 0, 4)


def test_jobs_that_are_named_by_their_number_keep_it(command):
    line = f"{SWEEP} hydra.sweep.subdir=${{hydra.job.num}}"
    command(f"{line} seed=0")
    again = command(f"{line} seed=0,1")
    assert outcomes(again) == ["kept", "done"] and set(again.table.seed) == {0, 1}


def test_a_running_job_is_told_from_a_killed_one_and_is_not_run_twice(command, here, summarize):
    command(f"{SWEEP} seed=0")
    path = next(here.glob("out/*/run.json"))
    whole, (began, may_end) = path.read_bytes(), (threading.Event(), threading.Event())
    edit(path, lambda record: record.update(status="running"))
    assert "it was killed" in summarize().out

    def job():
        with locked(path.parent):
            began.set()
            may_end.wait()
            path.write_bytes(whole)

    threading.Thread(target=job, daemon=True).start()
    began.wait()
    assert f"running: {path.parent.name}" in summarize().out
    threading.Timer(1, may_end.set).start()
    assert outcomes(command(f"{SWEEP} seed=0")) == ["kept"] and path.read_bytes() == whole


def test_an_exit_at_a_signal_ends_the_process_so_that_the_job_can_be_requeued(command, here):
    (here / "mine.py").write_text(
        "import os, signal\n"
        "def f(z):\n"
        "    os.path.exists('requeued') or signal.raise_signal(signal.SIGTERM)\n"
        "    return z.tanh()\n"
    )
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(144))
    try:
        with pytest.raises(SystemExit, match="144"):
            command(f"{SWEEP} activation=mine.f")
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert json.loads(next(here.glob("out/*/run.json")).read_bytes())["status"] == "interrupted"
    (here / "requeued").touch()
    assert outcomes(command(f"{SWEEP} activation=mine.f")) == ["done"]


def test_a_plug_ins_name_may_be_a_file_which_format_1_did_not_know(command, here):
    (here / "mine.py").write_text("import numpy\ndef load(name): return numpy.load(name)")
    line = f"{SWEEP} data=mine.load data.name=x.npy seed=0"
    np.save("x.npy", np.eye(5, 4))
    first = command(line).table
    stored = next(here.glob("out/*/run.json"))
    edit(stored, lambda record: (record.update(format_version=1), record["files"].pop("x.npy")))
    assert command(f"repeat {stored.parent} again", folder=None).status == 0
    np.save("x.npy", np.tri(5, 4))
    second = command(line)
    assert outcomes(second) == ["done"] and "left out" in second.out
    before, after = (t.query("quantity == 'lambda_max'").measured for t in (first, second.table))
    assert len(after) == len(before) and not after.equals(before)


def test_a_plug_in_may_extend_the_path_and_what_it_finds_there_counts(command, here, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (here / "lib").mkdir()
    (here / "mine.py").write_text("import sys\nsys.path.append('lib')\nfrom far import f")
    (here / "lib/far.py").write_text("from torch import tanh as f")
    line = f"{SWEEP} activation=mine.f"
    assert [outcomes(command(line)) for _ in range(2)] == [["done"], ["kept"]]
    (here / "lib/far.py").write_text("from torch import abs as f")
    assert "far.py changed" in command(f"repeat {next(here.glob('out/job-*'))}", folder=None).err
    edited, builtin = command(line), command(f"{SWEEP} activation=abs", folder="abs")
    assert np.allclose(edited.table.measured, builtin.table.measured)


def test_a_mix_of_versions_is_told(command, here, summarize):
    assert "mixes" not in command(f"{SWEEP} seed=0,1").out
    edit(next(here.glob("out/*/run.json")), lambda record: record["versions"].update(nnrmt="0.0.9"))
    assert f"1 from nnrmt 0.0.9 (format 3) and 1 from nnrmt {nnrmt.__version__}" in summarize().out


def test_a_worker_keeps_its_gpu_and_a_new_one_takes_the_first_that_is_free(here, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    with contextlib.ExitStack() as stack:  # a lock is held by a thread, as by a process
        others = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(3)]
        held = [each.submit(resuming._hold_a_number.__wrapped__, here).result() for each in others]
        assert [number for number, _ in held] == [0, 1, 2]
        others[1].submit(held[1][1].release).result()
        assert [resuming.worker_number(here) for _ in range(2)] == [1, 1]
