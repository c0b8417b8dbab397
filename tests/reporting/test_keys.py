"""The key columns `rank` and `layer`, which only some studies add."""

import numpy as np
import pytest
from matplotlib.figure import Figure as Canvas

from nnrmt.reporting.events import _series
from nnrmt.reporting.figures import draw
from nnrmt.reporting.report import _headline_rows
from nnrmt.reporting.results import as_stored, to_csv
from nnrmt.running.presets import Trend
from nnrmt.studies.charts import HeatMap, Panel
from nnrmt.studies.findings import Findings
from nnrmt.sweeps.summary import _panel
from nnrmt.theory.answers import Question, Refusal

LAYERS = ["1.9", "1.10", "1.1", "0"]


@pytest.fixture
def table():
    findings = Findings("study", ())
    for rank in (1, 2, 3):
        findings.add("ck", "eigenvalue", 1 / rank, width=8, trial=0, rank=rank)
    for index, layer in enumerate(LAYERS):
        findings.add("ck", "size", index + 1, width=8, trial=0, layer=layer)
    return as_stored(findings.table())


def test_ranks_are_stored_as_whole_numbers_and_layers_as_text(table):
    assert list(table.layer.dropna()) == LAYERS and to_csv(table).splitlines()[1].endswith(",1,")


def test_a_summary_has_the_first_rank_and_every_layer(table):
    names, *rows = _headline_rows(table, {"study": ["eigenvalue", "size"]})
    assert [row[names.index("rank")] + row[names.index("layer")] for row in rows] == ["1", *LAYERS]


def test_tensorboard_steps_through_the_ranks_and_the_layers(table):
    (tag, means), (_, by_layer) = _series(table)
    assert tag[2:] == ["eigenvalue", "width=8"] and list(means.index) == [1, 2, 3]
    assert by_layer.measured.to_dict() == {1: 1, 2: 2, 3: 3, 4: 4}


def test_figures_keep_the_layers_in_their_order(table):
    heat = Panel("", "", "", [HeatMap(np.eye(4), LAYERS, "CKA")])
    for panel in (_panel(table[table.quantity == "size"], "size"), heat):
        draw(axes := Canvas().add_subplot(), panel)
        assert [label.get_text() for label in axes.get_xticklabels()] == LAYERS


def test_ranks_that_are_refused_for_one_cause_share_a_note():
    findings = Findings("study", ())
    for rank in (1, 3, 4, 5):
        findings.record(Question("ck", "eigenvalue", rank=rank), 8, Refusal("why", str(rank)))
    expected = "No prediction of the CK's eigenvalue at rank 1 and 3 to 5, at width 8: why."
    assert findings.notes == [expected]


def test_a_presets_trend_keeps_the_rows_that_it_names(table):
    trend = Trend.of({"quantity": "eigenvalue", "where": {"rank": [1, 2], "kernel": "ck"}})
    assert list(trend.panels(table)[0].items[0].y) == [0.75]
