import json

import numpy as np
import pandas as pd
import pytest

import nnrmt
from nnrmt.reporting.results import EXACT_ROUNDING, StoredSweep
from nnrmt.sweeps.summary import _figures

SWEEP = "-m study=spectrum kernels=ck dim=8 width=50 trials=1"


def outcomes(result):
    """What the progress lines say of each job."""
    return [line.split(": ")[1].split()[0] for line in result.out.splitlines() if line[:1] == "["]


def test_a_sweep_has_one_table_with_a_column_for_each_key(command):
    result = command(f"n=6,9 {SWEEP} activation=relu,tanh")
    table = pd.read_csv(result.folder / "results.csv", **EXACT_ROUNDING)
    pd.testing.assert_frame_equal(table, result.table, check_exact=True)
    assert list(table)[11:] == ["activation", "n"] and len(table) == 4 * 4
    single = command(f"{SWEEP[3:]} n=9 activation=tanh", folder="single").table
    assert np.array_equal(table.query("n == 9 and activation == 'tanh'").measured, single.measured)
    assert len(list(result.folder.glob("activation=tanh,n=9-*"))) == 1


def test_the_summary_is_rebuilt_from_the_disk_with_error_bars_over_seeds(command):
    result = command(
        f"{SWEEP} activation=tanh n=20 dim=30 width=50,100 seed=0,1 trials=2", figures=True
    )
    (result.folder / "results.csv").rename("before.csv")
    (picture := result.folder / "figures/summary_spectrum_right_edge.png").unlink()
    assert command("summarize out", folder=None).status == 0 and picture.exists()
    pd.testing.assert_frame_equal(pd.read_csv("before.csv"), pd.read_csv("out/results.csv"))

    figure = _figures(StoredSweep.read(result.folder))[picture.stem]
    measured, predicted, *_ = figure.panels[0].items
    rows = result.table.query("quantity == 'right_edge' and swept_width == 100")
    seeds = rows.groupby("seed").measured.mean()
    assert (measured.y[1], measured.error[1]) == pytest.approx((seeds.mean(), np.ptp(seeds) / 2))
    assert predicted.y[1] == pytest.approx(rows.predicted.mean())


def test_resuming_keeps_finished_jobs_and_redoes_damaged_ones(command):
    first = command(f"{SWEEP} n=5,6,7,8")
    before = first.table
    next(first.folder.glob("n=5-*/results.csv")).write_text("study,ker")
    next(first.folder.glob("n=6-*/run.json")).write_text('{"status": "comp')
    with pytest.warns(UserWarning, match="not complete"):
        assert set(nnrmt.load_results(first.folder).n) == {7, 8}

    again = command(f"seed=0,1 {SWEEP} n=8.0,7,6,5")
    assert outcomes(again) == ["kept"] * 2 + ["done"] * 6 and len(again.table) == 8 * 4
    kept = again.table.query("seed == 0").sort_values("n", kind="stable")
    assert np.array_equal(kept.measured, before.measured)


def test_a_setting_that_differs_between_commands_gets_a_column(command):
    command(f"{SWEEP} n=5,6")
    table = command(f"{SWEEP} n=5,6 data.variance=2").table
    assert table.groupby(["n", "data.variance"]).ngroups == 4


def test_a_failed_job_is_listed_loses_no_other_and_runs_again(command, here):
    (here / "mine.py").write_text(
        "import pathlib, torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, dim, width):\n"
        "        assert width != 3 or pathlib.Path('mended').exists(), 'no threes'\n"
        "        super().__init__(dim, width)\n"
    )
    line = "-m study=kernels model=custom model._target_=mine.Net n=5 dim=4 width=2,3,4"
    broken = command(line)
    assert (broken.status, outcomes(broken)) == (1, ["done", "failed", "done"])
    assert "AssertionError: no threes" in (broken.folder / "summary.txt").read_text()
    assert set(pd.read_csv(broken.folder / "results.csv").width) == {2, 4}
    (here / "mended").touch()
    mended = command(line)
    assert (mended.status, outcomes(mended)) == (0, ["kept", "kept", "done"])


def test_a_failure_that_is_no_longer_in_the_grid_no_longer_counts(command):
    assert command(f"{SWEEP} n=5,0").status == 1
    assert command(f"{SWEEP} n=5,6").status == 0


@pytest.mark.parametrize("changed", ["x.csv", "mine.py", "helper.py"])
def test_a_changed_file_makes_a_new_job_whose_rows_replace_the_old(command, here, changed):
    np.savetxt("x.csv", np.random.default_rng(0).normal(size=(9, 3)))
    (here / "mine.py").write_text("from helper import f\n")
    (here / "helper.py").write_text("from torch import tanh as f\n")
    plugin = "activation=custom activation._target_=mine.f data=file data.path=x.csv dim=null"
    command(f"{SWEEP} {plugin} seed=0,1")
    original = (here / changed).read_text()
    (here / changed).write_text(original + ("1.5 2.5 0.5\n" if changed == "x.csv" else "# new\n"))
    second = command(f"{SWEEP} {plugin} seed=0")
    assert outcomes(second) == ["done"] and len(second.table) == 4 and "left out" in second.out
    (here / changed).write_text(original)
    third = command(f"{SWEEP} {plugin} seed=0")
    assert outcomes(third) == ["kept"] and list(third.table.seed) == [0] * 4 + [1] * 4


def test_users_text_stays_text_in_folder_names_and_in_the_table(command, here):
    (here / "deep").mkdir()
    names = ["=cmd.npy", "deep/../" + "y" * 200 + ".npy"]
    for name in names:
        np.save(name, np.eye(4))
    result = command(f"{SWEEP} data=file dim=null", "data.path=" + ",".join(map(json.dumps, names)))
    assert set(result.table["data.path"]) == set(names)
    assert "'=cmd.npy" in set(pd.read_csv(result.folder / "results.csv")["data.path"])
    jobs = [path.parent for path in here.rglob("run.json")]
    assert [job.parent for job in jobs] == [result.folder] * 2


def test_a_plug_in_that_is_edited_during_a_sweep_is_loaded_again(command, here):
    (here / "mine.py").write_text("from torch import tanh as f\n")
    line = f"{SWEEP} n=6 activation=custom activation._target_=mine.f"
    command(line)
    (here / "mine.py").write_text("from torch import abs as f\n")  # and this process lives on
    edited, builtin = command(line), command(f"{SWEEP} n=6 activation=abs", folder="abs")
    assert np.allclose(edited.table.measured, builtin.table.measured)


def test_an_edit_to_a_users_preset_gets_a_column(command, here):
    (here / "mine/experiment").mkdir(parents=True)
    for noise in (1, 2):
        (here / "mine/experiment/e.yaml").write_text(
            f"# @package _global_\ndata:\n  noise: {noise}"
        )
        table = command(f"{SWEEP} --config-dir mine n=5 experiment=e").table
    assert list(table)[11:] == ["data.noise"] and set(table["data.noise"]) == {1, 2}


def test_a_plug_in_that_exits_fails_only_its_own_job(command, here):
    (here / "mine.py").write_text("import sys\ndef f(z, k): return z.tanh() if k else sys.exit()")
    result = command(f"{SWEEP} n=5 activation=custom activation._target_=mine.f activation.k=0,1")
    assert (result.status, outcomes(result)) == (1, ["failed", "done"])


def test_a_sweep_does_not_overwrite_a_run(command):
    run = command(f"{SWEEP[3:]} n=5")
    assert "holds a single run" in command(f"{SWEEP} n=5,6").err and len(run.table) == 4
