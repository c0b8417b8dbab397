import json

import matplotlib
import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from matplotlib import pyplot
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nnrmt
from tests.studies.helpers import means, says

SMALL = {"n": 20, "dim": 10, "n_test": 10, "widths": [10, 20, 80], "trials": 2, "kernels": ["ck"]}


@pytest.fixture(scope="module")
def report():
    return nnrmt.run("ridge", **SMALL)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def test_digits_from_python_give_the_command_lines_table_and_notes(command, here):
    keys = {"n": 60, "n_test": 100, "widths": [30, 60, 240], "preprocess": ["centre", "scale"]}
    report = nnrmt.run("ridge", data=load_digits(return_X_y=True), kernels=["ck"], **keys)
    assert not list(here.iterdir())
    outcome = command("study=ridge data=digits n=60 n_test=100 widths=[30,60,240] kernels=[ck]")
    pd.testing.assert_frame_equal(report.table, outcome.table, check_exact=True)
    assert report.notes == outcome.record["notes"] and str(report) in outcome.out
    assert means(report, "test_error").predicted.idxmax() == 60


def test_a_saved_report_loads_opens_in_tensorboard_and_repeats(report, command, here):
    folder = report.save("saved")
    pd.testing.assert_frame_equal(nnrmt.load_results(folder), report.table, check_exact=True)
    assert (folder / "figures/ridge.pdf").exists()
    scalars = (
        EventAccumulator(str(folder)).Reload().Scalars("ridge/ck/test_error/ridge=0.1/predicted")
    )
    assert [scalar.step for scalar in scalars] == SMALL["widths"]
    assert command("repeat saved again", folder=None).status == 0
    pd.testing.assert_frame_equal(nnrmt.load_results("again"), report.table, check_exact=True)


def test_a_run_on_python_objects_is_saved_without_them_and_cannot_be_repeated(command, here):
    report = nnrmt.run("kernels", data=np.eye(5), activation=abs, width=9, figures=False)
    record = json.loads((report.save("saved") / "run.json").read_bytes())
    assert record["config"]["data"]["_target_"] == "<ndarray>"
    assert set(np.load("saved/arrays.npz")) == set(report.arrays) != set()
    assert "activation, data from Python" in command("repeat saved", folder=None).err


def test_the_figure_draws_the_theory_between_the_widths():
    report = nnrmt.run("ridge", **SMALL | {"n": 100, "dim": 50, "widths": [50, 100, 400]})
    lines = report.plot().axes[0].get_lines()
    smooth = max(lines, key=lambda line: len(line.get_xdata()))
    at = dict(zip(smooth.get_xdata(), smooth.get_ydata(), strict=True))
    errors = report.table.query("quantity == 'test_error' and ridge == 0.001")
    assert at[100] == pytest.approx(errors[errors.width == 100].predicted.mean())
    assert sum(80 <= width <= 125 for width in at) > 6  # the peak is no triangle


def test_plot_takes_the_callers_axes_and_style(report):
    with matplotlib.rc_context({"axes.labelsize": 21}):
        canvas, ax = pyplot.subplots()
        assert report.plot(ax=ax) is canvas and ax.get_ylabel() == "test error"
        assert report.plot("ridge").axes[1].yaxis.label.get_fontsize() == 21


def test_the_views_are_short_and_keep_text_as_text(here):
    (here / "<i>.csv").write_text(",a,b\n" + "".join(f"{k},{k % 3},{k * k}\n" for k in range(9)))
    report = nnrmt.run("kernels", data="<i>.csv", width=5, trials=1, ridges=[1])
    assert says(report, "<i>.csv") and says(report, "ridges= has no effect")
    assert "<i>" not in report._repr_html_() and "lambda_min" in report._repr_html_()
    assert repr(report).startswith("<Report of kernels: ") and len(repr(report)) < 60


def test_without_trials_the_table_holds_the_theory_alone():
    alone, report = (nnrmt.run("ridge", **SMALL | {"trials": trials}) for trials in (0, 1))
    assert alone.table.measured.isna().all() and "test_error" in str(alone)
    first = report.table.query("quantity == 'test_error' and trial == 0")
    both = first.merge(alone.table, on=["quantity", "width", "ridge"], validate="one_to_one")
    assert len(both) == 6 and np.allclose(both.predicted_x, both.predicted_y, equal_nan=True)


def test_it_works_inside_the_users_own_hydra_application(report, here):
    (here / "mine.yaml").write_text(f"size: 20\nrun: {json.dumps(SMALL | {'n': '${size}'})}")
    with initialize_config_dir(str(here), version_base="1.3"):
        inside = nnrmt.run("ridge", **compose("mine", ["+run.activation={name:relu}"]).run)
        assert GlobalHydra.instance().is_initialized()
    pd.testing.assert_frame_equal(inside.table, report.table)
