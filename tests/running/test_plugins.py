import shutil

import numpy as np
import pandas as pd
import pytest

from nnrmt.running.config import EXPERIMENTS

SMALL = "n=20 n_test=20 width=40 trials=1 theory=cheap"
MINE = """
import torch

def leaky(z, slope):
    return torch.where(z > 0, z, slope * z)

def make(slope):
    return lambda z: leaky(z, slope)

def noisy(z):
    return torch.tanh(z.half())
"""


@pytest.mark.parametrize(
    "target",
    [
        "mine.leaky activation.slope=0.2",
        "mine.make +activation.slope=0.2",
        "torch.nn.LeakyReLU activation.negative_slope=0.2 activation.inplace=true",
        "torch.nn.PReLU activation.init=0.2 activation.kinks=[0]",
    ],
)
def test_a_custom_activation_gives_the_numbers_of_the_built_in_one(command, here, target):
    (here / "mine.py").write_text(MINE)
    line = f"study=concentration dim=10 precision=float64 widths=[40] {SMALL}"
    custom = command(f"{line} activation=custom activation._target_={target}").table
    builtin = command(f"{line} activation=leaky_relu activation.negative_slope=0.2").table
    pd.testing.assert_frame_equal(custom, builtin, rtol=1e-5)


def test_a_warning_about_accuracy_stays_with_the_results(command, here):
    (here / "mine.py").write_text(MINE)
    line = (
        f"study=spectrum kernels=ck dim=50 {SMALL} activation=custom activation._target_=mine.noisy"
    )
    assert any("may err by" in note for note in command(line).record["notes"])


@pytest.mark.parametrize("example", sorted(EXPERIMENTS.glob("*.py")), ids=lambda path: path.stem)
def test_each_example_runs_from_another_folder_as_its_docstring_says(command, here, example):
    shutil.copy(example, here)
    line = example.read_text().split('"""')[1].removeprefix("nnrmt ")
    outcome = command(f"{line} {SMALL}")
    assert np.isfinite(outcome.table.measured).all()
    assert list(outcome.record["files"]) == [example.name]


def test_a_custom_model_ranges_over_widths_and_says_what_it_ignores(command, here):
    shutil.copy(EXPERIMENTS / "my_model.py", here)
    model = "model=custom model._target_=my_model.ResidualNet model.initialisations=4"
    outcome = command(f"study=ridge {model} activation=tanh dim=5 widths=[4,8] {SMALL}")
    assert set(outcome.table.width) == {4, 8} and "activation= has no effect" in outcome.out


def test_a_file_gives_the_same_numbers_in_any_format_and_under_any_name(command, here):
    x, y = np.random.default_rng(0).normal(size=(40, 5)), np.arange(40) % 3
    np.savez(here / "clean.npz", x=x, y=y)
    frame = pd.DataFrame(x, columns=list("abcde")).assign(label=y)
    frame.to_csv(here / "José's (1).csv", sep=";", decimal=",", encoding="utf-8-sig")
    line = f"study=ridge data=file {SMALL}"
    clean = command(line, "data.path=clean.npz").table
    saved = command(line, "data.path=José's (1).csv", "data.label_column=label")
    pd.testing.assert_frame_equal(saved.table, clean, check_exact=True)
    assert "test_accuracy" in set(clean.quantity) and "index" in saved.out


def test_a_run_repeats_from_its_folder_unless_its_files_changed(command, here, monkeypatch):
    (here / "mine.py").write_text(MINE)
    np.save(here / "x.npy", np.random.default_rng(0).normal(size=(40, 5)))
    plugin = "activation=custom activation._target_=mine.leaky activation.slope=0.1"
    first = command(f"study=ridge data=file data.path=x.npy {plugin} {SMALL}")
    monkeypatch.chdir(first.folder)
    assert command("repeat . ../again", folder=None).status == 0
    assert (here / "again/results.csv").read_bytes() == (here / "out/results.csv").read_bytes()
    np.save(here / "x.npy", np.ones((40, 5)))
    assert "x.npy changed" in command("repeat .", folder=None).err


def test_data_that_numpy_draws_is_the_same_in_every_run(command):
    line = f"study=kernels {SMALL} data=custom data._target_=sklearn.datasets.make_classification"
    assert command(line).table.equals(command(line).table)


SWEPT = "-m study=kernels n=8 width=10 trials=1 kernels=[ck] theory=cheap"


def test_a_dotted_name_is_an_option_beside_the_built_in_ones(command, here):
    (here / "mine.py").write_text(MINE)
    line = f"{SWEPT} dim=5 activation.slope=0.01"
    table = command(f"{line} activation=relu,leaky_relu,mine.leaky").table
    top = table.query("quantity == 'lambda_max'").set_index("activation").measured
    assert top["mine.leaky"] == pytest.approx(top["leaky_relu"], rel=1e-5)
    assert top["mine.leaky"] != pytest.approx(top["relu"], rel=1e-5)
    spelt_out = command(f"{line} activation=relu,custom activation._target_=mine.leaky")
    assert spelt_out.status == 0 and spelt_out.out.count(": kept") == 2


def test_models_and_data_are_swept_by_dotted_names_and_paths(command, here):
    for example in EXPERIMENTS.glob("*.py"):
        shutil.copy(example, here)
    (here / "my files").mkdir()
    np.save(here / "my files/x.npy", np.random.default_rng(0).normal(size=(9, 5)))
    data = "data=sphere,my_data.Stripes,'my files/x.npy'"
    outcome = command(f"{SWEPT} model=two_layer,my_model.ResidualNet model.blocks=1", data)
    jobs = outcome.table.groupby(["model", "data"]).measured.max()
    assert len(set(jobs)) == 6 and ("my_model.ResidualNet", "my_data.Stripes") in jobs


def test_an_argument_may_have_a_target_of_its_own(command, here):
    (here / "nets.py").write_text(
        "from torch import nn\n"
        "def net(dim, act):\n"
        "    return nn.Sequential(nn.Linear(dim, 4), act, nn.Linear(4, 1))"
    )
    line = "study=kernels n=5 dim=3 trials=1 model=nets.net model.act._target_=torch.nn."
    assert not command(f"{line}Tanh").table.equals(command(f"{line}ReLU").table)
