"""A folder that is written again: the earlier run stays until the new one is whole."""

import errno
import io
import os
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import nnrmt
from nnrmt.cli import main
from nnrmt.reporting.folders import _write_together
from nnrmt.reporting.locks import is_locked, locked
from nnrmt.reporting.results import from_csv, to_csv

TINY = "study=kernels kernels=ck n=5 dim=4 width=6 trials=1 theory=cheap"


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".nnrmt_lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def failing(function, calls, error):
    """It does its work, and then raises at the call with that number."""
    count = iter(range(10**6))

    def once(*arguments):
        function(*arguments)
        if next(count) == calls:
            raise error

    return once


@pytest.mark.parametrize(
    ("name", "calls"), [*(("fsync", k) for k in range(3)), *(("replace", k) for k in range(6))]
)
def test_files_change_together_or_not_at_all(here, monkeypatch, name, calls):
    _write_together({here / "a": b"1", here / "gone": b"2", here / "seal": b"3"})
    before, new = content(here), {"gone": None, "a": b"4", "in/b": b"5", "seal": b"6"}
    monkeypatch.setattr(os, name, failing(getattr(os, name), calls, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        _write_together({here / path: text for path, text in new.items()})
    assert content(here) == before
    _write_together({here / path: text for path, text in new.items()})
    assert content(here) == {Path("a"): b"4", Path("in/b"): b"5", Path("seal"): b"6"}


def test_a_rerun_that_fails_or_is_refused_changes_no_file(command, monkeypatch):
    folder = command(TINY).folder
    before = content(folder)
    assert b"n=5" in before[Path(".hydra/overrides.yaml")]
    assert command("n=0").status == 2 and content(folder) == before

    monkeypatch.setattr(os, "fsync", failing(os.fsync, 2, OSError(errno.EFBIG, "File too large")))
    assert command(f"{TINY} seed=1").status == 1 and content(folder) == before

    monkeypatch.setattr(
        "nnrmt.reporting.figures.render", failing(lambda *_: None, 0, KeyboardInterrupt)
    )
    assert command(f"{TINY} seed=1", figures=True).status == 130 and content(folder) == before

    assert command(f"{TINY} seed=1").status == 0
    assert "seed: 1" in (folder / ".hydra/config.yaml").read_text()


@pytest.fixture(scope="module")
def report():
    return nnrmt.run("kernels", kernels="ck", n=5, dim=4, width=7, trials=1, figures=False)


def test_a_saved_report_removes_the_earlier_runs_config_and_no_one_elses(command, here, report):
    assert not list(report.save(command(TINY).folder).glob(".hydra/*"))
    (here / "out/.hydra/hydra.yaml").write_text("hydra: {job: {name: mine}}")
    assert list(report.save("out").glob(".hydra/*"))


def test_a_second_writer_waits_for_the_first(here, report):
    with locked(here):
        (second := threading.Thread(target=report.save, args=[here])).start()
        second.join(0.5)
        assert second.is_alive() and is_locked(here) and not content(here)
    second.join()
    assert len(nnrmt.load_results(here)) == len(report.table) and not is_locked(here)


def test_a_running_tensorboard_shows_the_new_run_alone(command):
    def shown():
        events = board.Reload().Tensors("kernels/ck/lambda_max/measured")
        return {event.step: event.tensor_proto.float_val[0] for event in events}

    board = EventAccumulator(str(command(TINY).folder))
    assert list(shown()) == [6]
    second = command(f"{TINY} width=9")
    measured = second.table.query("quantity == 'lambda_max'").measured.item()
    assert shown() == {9: pytest.approx(measured)}
    board = EventAccumulator(str(second.folder))  # and so does one that starts afterwards
    assert list(shown()) == [9]


def test_text_is_inert_in_the_file_and_itself_again_when_loaded():
    texts = ["=1+1", "'=1", "''@a", "'tis", "-", "+x", "a=b"]
    stored = to_csv(pd.DataFrame({"+key": texts, "measured": -1.0}))
    assert not any(line.startswith(("=", "+", "-", "@")) for line in stored.splitlines())
    assert list(from_csv(io.StringIO(stored))["+key"]) == texts


def test_windows_has_no_greek_in_a_pipe_and_no_path_between_drives(here, monkeypatch):
    def relpath(path, start):
        raise ValueError("path is on mount 'C:', start on mount 'D:'")

    (here / "x.csv").write_text("1,0.5\n2.5,7\n0.5,1\n")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    monkeypatch.setattr("nnrmt.reporting.record.relpath", relpath)
    line = "study=kernels data=x.csv width=6 trials=1 figures=false hydra.run.dir=outε"
    assert main(line.split()) == main(["repeat", "outε", "again"]) == 0
    sys.stdout.flush()
    assert b"out\\u03b5" in sys.stdout.buffer.getvalue()
    assert f'"{here / "x.csv"}"' in (here / "again/run.json").read_text("utf-8")


OF_A_RUN = ["results.csv", "run.json", "arrays.npz", "figures/kernels.pdf", "figures", "limit"]
OF_A_SWEEP = ["results.csv", "summary.txt", "multirun.yaml", "launch.json", "run.json", "figures"]
MINE = b"a,b\n1,2.5\n3,0.5\n4,7\n"


def plant(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(MINE)


@pytest.fixture
def assert_refused(command, here, monkeypatch):
    """The command names the file and the remedy, starts no work, and changes nothing."""

    def check(line, name, **keys):
        before = content(here), set(here.rglob("*"))
        with monkeypatch.context() as patch:
            patch.setattr("nnrmt.running.execute.cases_of", lambda *_: pytest.fail("work began"))
            outcome = command(line, **keys)
        assert outcome.status == 2 and name in outcome.err and "another folder" in outcome.err
        assert (content(here), set(here.rglob("*"))) == before

    return check


@pytest.mark.parametrize("name", [*OF_A_RUN, ".hydra/config.yaml"])
def test_a_run_never_replaces_a_file_of_the_users(assert_refused, name):
    plant(name)
    assert_refused(TINY, name, folder=".", figures=True)


@pytest.mark.parametrize("name", [*OF_A_SWEEP, "figures/summary_kernels_lambda_min.png"])
def test_a_sweep_never_replaces_a_file_of_the_users(assert_refused, name):
    plant(name)
    assert_refused(f"-m {TINY} seed=0,1", name, folder=".", figures=True)


def test_nor_does_a_presets_figure_a_panels_or_a_repeat(command, assert_refused):
    plant("figures/wz_fig2.png"), plant("figures/kernels_panel_1.png"), plant("new/results.csv")
    assert_refused("experiment=wz_fig2", "wz_fig2.png", folder=".", figures=True)
    assert_refused("study=kernels panels.n=[4,5]", "kernels_panel_1.png", folder=".", figures=True)
    command(TINY)
    assert_refused("repeat out new", "results.csv", folder=None)


@pytest.mark.parametrize("name", ["results.csv", "run.json", "arrays.npz"])
def test_saving_never_replaces_a_file_of_the_users(here, report, name):
    plant(name)
    with pytest.raises(nnrmt.InputError, match=f"{name} would be replaced.*another folder"):
        report.save(".")
    assert content(here) == {Path(name): MINE}


@pytest.mark.parametrize("mode", ["", "-m seed=0,1"])
def test_what_the_user_has_changed_since_is_the_users(command, assert_refused, here, mode):
    command(f"{mode} {TINY}")
    (here / "out/results.csv").write_text((here / "out/results.csv").read_text() + "a remark\n")
    assert_refused(f"{mode} {TINY}", "results.csv")
    if mode:
        assert_refused("summarize out", "results.csv", folder=None)


def test_a_folder_of_runs_is_summarised_but_not_over_a_file_of_the_users(command, assert_refused):
    command(TINY, folder="runs/a"), plant("runs/summary.txt")
    assert_refused("summarize runs", "summary.txt", folder=None)


@pytest.mark.parametrize("mode", ["", "-m"])
def test_a_runs_input_is_kept_even_if_a_run_wrote_it(command, assert_refused, mode):
    command(f"{mode} {TINY}")
    assert_refused(f"{mode} {TINY} data=out/results.csv", "results.csv is an input")


def test_a_file_that_appears_while_the_run_works_is_kept(command, here):
    (here / "mine.py").write_text("from torch import tanh\nopen('out/results.csv', 'w').close()")
    assert command(f"{TINY} activation=mine.tanh").status == 2
    assert (here / "out/results.csv").read_bytes() == b""


def test_a_job_whose_folder_the_user_names_keeps_the_files_there(command, here):
    plant("out/0/results.csv")
    outcome = command(f"-m {TINY} seed=0,1 hydra.sweep.subdir=${{seed}}")
    assert outcome.status == 2 and content(here / "out/0") == {Path("results.csv"): MINE}
    assert len(nnrmt.load_results("out/1")) > 0


@pytest.mark.parametrize("mode", ["", "-m seed=0,1"])
def test_all_other_files_stay_through_a_run_and_the_next(command, here, mode):
    others = [".lock", "figures/mine.png", "figures/summary_mine.png", "events.out.tfevents.1.host"]
    others += [".hydra/mine.yaml", ".vscode/launch.json", "other/run.json", "other/results.csv"]
    for name in others:
        plant(name)
    for study in "kernels", "spectrum":
        assert command(f"{mode} {TINY} study={study}", folder=".").table.study.iloc[-1] == study
    assert all(Path(name).read_bytes() == MINE for name in others)


def test_an_earlier_figure_goes_unless_the_user_has_redrawn_it(command, here):
    command(TINY, figures=True), plant("out/figures/kernels.pdf")
    assert command(TINY).status == 0
    assert content(here / "out/figures") == {Path("kernels.pdf"): MINE}
