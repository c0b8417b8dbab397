import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from tests.reporting.browser import tensorboard_page

SMALL = "n=20 dim=20 n_test=20 widths=[10,40] width=40 trials=2"


def events_of(folder):
    return EventAccumulator(str(folder), size_guidance={"histograms": 0}).Reload()


def test_the_events_hold_the_table_the_figures_and_the_card(command):
    outcome = command(SMALL, figures=True)
    events = events_of(outcome.folder)
    rows = outcome.table.query("quantity == 'test_error' and kernel == 'ntk' and ridge == 0.1")
    tags = [f"ridge/ntk/test_error/ridge=0.1/{role}" for role in ("measured", "predicted", "limit")]
    for tag in tags:
        expected = rows.groupby("width")[tag.split("/")[-1]].mean().to_dict()
        assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx(expected)

    layout = Layout.FromString(
        events.Tensors("custom_scalars__config__")[0].tensor_proto.string_val[0]
    )
    charts = [chart.multiline.tag for category in layout.category for chart in category.chart]
    runs = {"measured": events} | {r: events_of(outcome.folder / r) for r in ("predicted", "limit")}
    (chart,) = (chart for chart in charts if re.match(chart[0], tags[0]))
    for role, run in runs.items():  # a run has one colour, so it must give the chart one curve
        (tag,) = (t for t in run.Tags()["scalars"] if any(re.match(p, t) for p in chart))
        expected = rows.groupby("width")[role].mean().to_dict()
        assert {event.step: event.value for event in run.Scalars(tag)} == pytest.approx(expected)

    histograms = events.Histograms("concentration/ck/eigenvalues")
    assert [(each.step, each.histogram_value.num) for each in histograms] == [(10, 40), (40, 40)]
    image = events.Images("figures/ridge")[0].encoded_image_string
    assert image == (outcome.folder / "figures/ridge.png").read_bytes()
    card = events.Tensors("run/text_summary")[0].tensor_proto.string_val[0].decode()
    assert "### Notes" in card and "test_error" in card and "\n    n_test: 20\n" in card


def test_a_sweep_has_one_run_and_one_hparams_row_for_each_job(command):
    for _ in range(2):  # resuming adds nothing
        sweep = command(f"-m study=spectrum {SMALL} activation=relu,tanh").folder
    files = sorted(sweep.glob("*/*tfevents*"))
    assert [file.parent.name.split("-")[0] for file in files] == [
        "activation=relu",
        "activation=tanh",
    ]
    events = events_of(files[1].parent)
    content = events.PluginTagToContent("hparams")
    start = HParamsPluginData.FromString(content["_hparams_/session_start_info"])
    assert start.session_start_info.hparams["activation"].string_value == "tanh"
    assert "_hparams_/session_end_info" in content
    assert len(events.Scalars("brief/spectrum/ck/ks_distance")) == 1


@pytest.mark.browser
def test_each_tab_shows_a_real_sweep(command, here):
    sweep = command(f"-m {SMALL} activation=relu,tanh", figures=True).folder
    tabs = {
        "timeseries": ["activation=tanh", "brief/concentration/ck/lambda_min"],
        "custom_scalars": ["concentration/ck", "spectral_error"],
        "images": ["figures/ridge"],
        "histograms": ["concentration/ck/eigenvalues"],
        "text": ["Notes", "test_error"],
        "hparams": ["Trial ID", "relu", "tanh", "brief/concentration/ck/lambda_min"],
    }
    with tensorboard_page(sweep, here / "profile") as page:
        for tab, words in tabs.items():
            page.open(tab)
            assert page.shows(*words)
            page.screenshot(here / f"{tab}.png")
