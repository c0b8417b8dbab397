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
from nnrmt.reporting.atomic import is_locked, locked, write_together
from nnrmt.reporting.table import from_csv, to_csv

TINY = "study=kernels kernels=ck n=5 dim=4 width=6 trials=1 theory=cheap"


def content(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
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
    write_together({here / "a": "1", here / "gone": "2", here / "seal": "3"})
    before, new = content(here), {"gone": None, "a": "4", "in/b": b"5", "seal": "6"}
    monkeypatch.setattr(os, name, failing(getattr(os, name), calls, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        write_together({here / path: text for path, text in new.items()})
    assert content(here) == before
    write_together({here / path: text for path, text in new.items()})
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
    line = "study=kernels data=x.csv width=6 trials=1 figures=false hydra.run.dir=out"
    assert main(line.split()) == main(["repeat", "out", "again"]) == 0
    sys.stdout.flush()
    assert b"n\\u03b5" in sys.stdout.buffer.getvalue()
    assert f'"{here / "x.csv"}"' in (here / "again/run.json").read_text("utf-8")
