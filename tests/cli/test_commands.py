import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nnrmt
from nnrmt.cli.commands import new_stamp
from nnrmt.reporting.record import leaves
from nnrmt.running.config import CONF, options
from nnrmt.studies.charts import Figure
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import STUDIES, Peak, Study

SMALL = "n=24 dim=16 n_test=20 width=96 trials=2"
COLUMNS = [
    "study",
    "kernel",
    "quantity",
    "width",
    "ridge",
    "step",
    "trial",
    "measured",
    "predicted",
    "limit",
    "predicted_std",
]


def test_the_main_job_prints_a_table_and_leaves_every_file(command):
    outcome = command(SMALL, folder=None)
    (folder,) = outcome.folder.iterdir()
    assert (outcome.status, outcome.err) == (0, "")
    assert (
        "measured" in outcome.out
        and "The rows have ε" not in outcome.out
        and folder.name in outcome.out
    )

    table = pd.read_csv(folder / "results.csv")
    pd.testing.assert_frame_equal(table, nnrmt.load_results(folder))
    assert list(table) == COLUMNS and np.isfinite(table.measured).all()
    expected = {
        "spectrum": "ks_distance ks_distance_limit left_edge right_edge",
        "concentration": "spectral_error hermite_error lambda_min",
        "ridge": "train_error test_error kernel_train_error kernel_test_error",
    }
    for (study, _), rows in table.groupby(["study", "kernel"]):
        assert set(rows.quantity) >= set(expected[study].split())
        assert (folder / f"figures/{study}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / f"figures/{study}.pdf").read_bytes().startswith(b"%PDF")
    edges = table.query("quantity == 'right_edge' and kernel == 'ntk'").measured
    assert np.array_equal(
        np.load(folder / "arrays.npz")["spectrum/ntk/eigenvalues/96"][:, -1], edges
    )

    record = outcome._replace(folder=folder).record
    assert (record["format_version"], record["status"], record["config"]["n"]) == (
        3,
        "complete",
        24,
    )
    assert record["data"]["epsilon"] > 0 and record["data"]["B"] > 1
    assert record["methods"]["concentration"]["ck/lambda_min/predicted"]
    assert set(record["precision"]) == set(expected) <= set(record["timings"])


@pytest.mark.parametrize(
    "study", ["outliers", "quadratic_form", "kernels", "training study.steps=5"]
)
def test_the_other_studies_run_and_draw(command, study):
    outcome = command(f"study={study} n=16 dim=8 width=3.2e1 trials=2", figures=True)
    name = study.split()[0]
    assert set(outcome.table.study) == {name} and (outcome.folder / f"figures/{name}.pdf").exists()


@pytest.mark.parametrize("preset", options("experiment"))
def test_each_preset_runs_small_and_draws_one_figure(command, preset):
    outcome = command(f"experiment={preset} scale=0.02 trials=1 theory=cheap", figures=True)
    has_diverged = any("diverged" in note for note in outcome.record["notes"])  # on three rows
    assert (pd.notna if has_diverged else np.isfinite)(outcome.table.measured).all()
    assert {path.stem for path in outcome.folder.glob("figures/*")} == {preset}
    panels = leaves(outcome.record["config"]["panels"] or {})
    assert all(outcome.table.panel.nunique() == len(values) for values in panels.values())


CHOICES = [
    f"{group}={name}"
    for group in ("activation", "weights", "model", "data")
    for name in options(group)
    if name not in ("custom", "file")
]


@pytest.mark.parametrize("choice", CHOICES)
def test_each_option_of_each_group_runs(command, choice):
    dim = "null" if "digits" in choice else 9
    table = command(f"{choice} study=kernels n=10 dim={dim} width=12 trials=1 theory=cheap").table
    assert (table.query("quantity == 'lambda_max'").measured > 0).all() and len(table) >= 8


def test_the_seed_fixes_everything_and_the_width_keeps_the_data(command):
    first, again, other, wider = (
        command(f"study=ridge {SMALL} {change}", folder=f"out{index}").table
        for index, change in enumerate(["", "seed=0", "seed=1", "width=192"])
    )
    pd.testing.assert_frame_equal(first, again, check_exact=True)
    assert not np.isclose(first.measured, other.measured).any()
    assert np.allclose(first.measured, wider[wider.width != 192].measured, rtol=1e-3)


def test_the_main_job_leaves_out_a_study_that_has_no_meaning(command):
    outcome = command(f"model=mlp model.depth=2 {SMALL}")
    assert set(outcome.table.study) == {"concentration", "ridge"}
    assert "Left out: study=spectrum" in outcome.out


def test_two_runs_in_one_second_have_folders_of_their_own():
    assert len({new_stamp() for _ in range(50)}) == 50


def test_a_second_run_replaces_the_first_and_a_refused_one_does_not(command):
    first = command(f"study=spectrum {SMALL}", figures=True)
    (first.folder / "mine.txt").write_text("kept")
    before = first.table
    assert command("n=0").status == 2
    pd.testing.assert_frame_equal(first.table, before)
    assert set(command(f"study=ridge {SMALL}").table.study) == {"ridge"}
    assert not list(first.folder.glob("figures/*")) and (first.folder / "mine.txt").exists()


def loaded_by(code):
    report = "import sys; print(*{name.split('.')[0] for name in sys.modules})"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}\n{report}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout, set(done.stdout.splitlines()[-1].split())


def test_help_lists_studies_and_presets_without_loading_torch():
    text, modules = loaded_by("from nnrmt.cli import main; main(['--help'])")
    assert all(f"\n  {name} " in text for name in [*STUDIES, *options("experiment")])
    assert not modules & {"torch", "hydra"}


def test_a_new_study_is_its_function_and_its_yaml(command, here, monkeypatch):
    conf = shutil.copytree(CONF, here / "conf")
    (conf / "study/novel.yaml").write_text("# the count of rows\nname: novel\npower: 2\n")
    monkeypatch.setattr("nnrmt.running.config.CONF", conf)

    def novel(setup, power):
        findings = Findings("novel", ("rows",))
        findings.add("ck", "rows", len(setup.task.x) ** power, trial=0)
        findings.figures["novel"] = Figure([])
        return findings

    monkeypatch.setitem(STUDIES, "novel", Study(novel, Peak(1)))
    assert "novel             the count of rows" in command("--help").out
    outcome = command("study=novel n=3 study.power=3 ridges=[1]")
    assert list(outcome.table.measured) == [27] and "ridges= has no effect" in outcome.out
    assert "smaller" in command("study=novel n=1e7").err


def test_the_version_is_ours(command):
    assert command("--version", folder=None)[:3] == (0, f"nnrmt {nnrmt.__version__}\n", "")


def test_the_library_loads_no_hydra_matplotlib_or_tensorboard():
    modules = loaded_by("from nnrmt import *; run('kernels', n=3, dim=3, width=3)")[1]
    assert "torch" in modules and not modules & {"hydra", "omegaconf", "matplotlib", "tensorboard"}


def test_a_list_of_studies_runs_them_all_and_an_idle_key_is_named(command):
    outcome = command(f"study=[spectrum,kernels] {SMALL} data.link=relu")
    assert set(outcome.table.study) == {"spectrum", "kernels"}
    assert "data.link= has no effect" in outcome.out
