"""tests/fixtures holds real output of each format version. It must load for ever: never edit it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nnrmt

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXACT = "trials=1 precision=float64 backend=torch device=cpu"
FORMAT_1 = {
    "plain": "n=8 dim=6 n_test=5 width=16 widths=[4,16] ridges=[0.1] trials=1 seed=0,1",
    "file": "study=ridge data=file data.path=table.csv data.label_column=kind activation=custom "
    "activation._target_=my_activation.soft_threshold activation.level=0.2,0.4 widths=[8] "
    f"ridges=[0.1] kernels=[ck] {EXACT}",
    "models": f"study=training,kernels model=mlp,cnn n=6 dim=4 width=4 widths=[4] kernels=[ntk] "
    f"{EXACT}",
    "custom": "study=kernels model=custom model._target_=my_model.ResidualNet model.blocks=1 n=6 "
    f"dim=4 width=4 seed=0 {EXACT}",
    "preset": f"experiment=wz_fig2 scale=0.005 {EXACT}",
}
FORMAT_2 = {
    "plain": "n=8 dim=6 n_test=5 width=16 widths=[4,16] ridges=[0.1] kernels=[ck] seed=0,1",
    "file": "study=ridge data=table.csv data.label_column=kind widths=[8] ridges=[0.1] "
    "kernels=[ck] activation=relu,my_activation.soft_threshold activation.level=0.2",
    "models": "study=training,kernels model=mlp,cnn model.depth=1 study.steps=2 n=6 dim=4 width=4 "
    "widths=[4] kernels=[ntk]",
    "custom": "study=learning_curve model=my_model.ResidualNet model.blocks=1 study.sizes=[3] "
    "study.splits=2 n=6 dim=4 width=4 ridges=[0.1] seed=0",
    "preset": "experiment=wz_fig2 scale=0.005",
    "ratings": "study=ridge data=ratings.csv data.label_column=stars widths=[8] ridges=[0.1] "
    "kernels=[ck] seed=0",
}
COMMANDS = {f"1-{name}": line for name, line in FORMAT_1.items()}
COMMANDS |= {f"2-{name}": f"{line} {EXACT}" for name, line in FORMAT_2.items()}


@pytest.fixture(params=COMMANDS)
def sweep(request, here):
    """A copy of a stored sweep, beside the files that it read."""
    version, name = request.param.split("-")
    stored = FIXTURES / ("format_1_more" if version == "1" else "format_2")
    shutil.copytree(stored, here, dirs_exist_ok=True)
    if version == "1":
        shutil.copytree(FIXTURES / "format_1", here / "plain")
    return Path(name).rename(request.param)


@pytest.fixture(params=["single", "saved"])
def run(request, here):
    """A copy of a stored run: one of the command line, and one that Python saved."""
    return Path(shutil.copytree(FIXTURES / "format_2" / request.param, request.param))


def assert_whole(table, stored):
    assert set(table) - set(stored) <= {"predicted_std"}
    pd.testing.assert_frame_equal(table[list(stored)], stored, rtol=1e-14)


def test_a_stored_sweep_and_its_runs_load_whole(sweep):
    assert_whole(nnrmt.load_results(sweep), pd.read_csv(sweep / "results.csv"))
    for table in sweep.glob("*/results.csv"):
        assert_whole(nnrmt.load_results(table.parent), pd.read_csv(table))


def test_stored_arrays_belong_to_their_table():
    job = next(FIXTURES.glob("format_1/seed=0-*"))
    edge = nnrmt.load_results(job).query("quantity == 'right_edge' and kernel == 'ck'").measured
    assert np.load(job / "arrays.npz")["spectrum/ck/eigenvalues/16"][0, -1] == edge.item()


def test_a_stored_sweep_is_summarised(command, sweep, monkeypatch):
    monkeypatch.setattr("nnrmt.sweeps.summary._figures", lambda _: {})
    stored = pd.read_csv(sweep / "results.csv")
    (sweep / "results.csv").unlink()
    assert command(f"summarize {sweep}", folder=None).status == 0
    assert_whole(pd.read_csv(sweep / "results.csv"), stored)


def test_a_stored_sweep_resumes_without_running_a_job(command, sweep):
    stored, jobs = pd.read_csv(sweep / "results.csv"), sorted(sweep.glob("*/run.json"))
    outcome = command(f"-m {COMMANDS[sweep.name]}", folder=sweep)
    assert outcome.out.count(": kept") == len(jobs)
    assert sorted(sweep.glob("*/run.json")) == jobs
    assert_whole(outcome.table, stored)


def test_a_stored_job_repeats_with_the_same_networks(command, sweep):
    assert_repeats(command, max(sweep.glob("*/run.json")))


def test_a_stored_run_loads_whole_repeats_and_may_be_replaced(command, run):
    assert_whole(nnrmt.load_results(run), pd.read_csv(run / "results.csv"))
    assert_repeats(command, run / "run.json")
    new = command("study=kernels n=5 dim=4 width=6 trials=1 theory=cheap", folder=run)
    assert set(new.table.width) == {6} and not list(run.glob("figures/*"))


def assert_repeats(command, path):
    record = json.loads(path.read_bytes())
    del record["backend"]  # which not every machine has
    path.write_text(json.dumps(record))
    assert command(f"repeat {path.parent} again", folder=None).status == 0
    stored = pd.read_csv(path.with_name("results.csv"))
    stored = stored.drop(columns=["predicted", "predicted_std", "limit"], errors="ignore")
    stored = stored[~stored.quantity.str.startswith("ks_")]  # a distance to a predicted law
    keys = [key for key in stored if key != "measured"]
    again = nnrmt.load_results("again")
    again = again[again.quantity.isin(stored.quantity)]  # a later one may have further keys
    both = stored.merge(again, "left", keys, validate="one_to_one")
    assert list(both.measured_y) == pytest.approx(list(both.measured_x), rel=1e-3, abs=1e-9)


def test_a_later_format_is_refused(here):
    (here / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(nnrmt.InputError, match="upgrade"):
        nnrmt.load_results(here)


@pytest.mark.parametrize("sweep", ["1-plain", "2-plain"], indirect=True)
def test_a_stored_folder_does_not_vouch_for_a_table_of_the_users(command, sweep):
    job = shutil.copytree(next(sweep.glob("seed=0-*")), Path("run"))
    (job / "launch.json").unlink()
    for folder, line in (sweep, f"-m {COMMANDS[sweep.name]}"), (job, "n=5"):
        (folder / "results.csv").write_text("a,b\n")
        assert "did not write" in command(line, folder=folder).err
        assert (folder / "results.csv").read_text() == "a,b\n"


@pytest.mark.parametrize("sweep", ["2-ratings"], indirect=True)
def test_a_job_that_joins_a_stored_sweep_reads_the_labels_as_the_others_did(command, sweep):
    line = f"-m {COMMANDS[sweep.name]} seed=0,1"
    assert set(command(line, folder=sweep).table.query("quantity == 'test_accuracy'").seed) == {
        0,
        1,
    }
    assert "data.task" in command(line, folder="new").out  # where nothing says how, it asks
