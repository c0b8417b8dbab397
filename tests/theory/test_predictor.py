"""A prediction depends on what a network is, and an empty cell has a cause."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import nnrmt
from nnrmt.theory.answers import Answer, NoTheory, Question, Refusal
from nnrmt.theory.formulas import LIMITS, PREDICTED
from tests.studies.helpers import run, says, setup_of

SIZES = {"n": 60, "n_test": 30, "dim": 120, "width": 240, "widths": [30, 240], "trials": 1}
STUDIES = ["spectrum", "concentration", "ridge", "kernels"]
KEYS = ["study", "kernel", "quantity", "width", "ridge"]


class Written(nn.Module):
    """The papers' network as a user would write it, with no class of ours."""

    def __init__(self, dim, width, depth=1):
        super().__init__()
        fans = [dim, *[width] * depth]
        self.layers = nn.ModuleList(map(self.unit, fans, [*fans[1:], 1]))

    @staticmethod
    def unit(fan_in, width):
        layer = nn.Linear(fan_in, width, bias=False)
        nn.init.normal_(layer.weight)
        return layer

    def forward(self, x):
        h = self.layers[0](x)
        for layer in self.layers[1:]:
            h = layer(torch.tanh(h)) / math.sqrt(layer.in_features)
        return h


def cells(studies, **keys):
    table = run(studies, activation="tanh", normalize=False, **SIZES | keys).table
    table = table.fillna({"rank": 0}).set_index([*KEYS, "rank"])
    return table[["predicted", "predicted_std", "limit"]].sort_index()


def test_three_routes_to_one_network_give_the_same_cells():
    streamed, built_in = cells(STUDIES), cells(STUDIES, model="mlp", depth=1)
    written = cells(STUDIES, model=Written)
    assert streamed.predicted.count() >= 38
    np.testing.assert_allclose(built_in, streamed, rtol=1e-9)

    # A factory's limit is read at each width.
    is_shared = ~streamed.index.get_level_values("quantity").str.startswith("kernel_")
    written = written.loc[streamed.index[is_shared]]
    assert written.isna().equals(streamed[is_shared].isna())
    np.testing.assert_allclose(written, streamed[is_shared], rtol=1e-4, atol=1e-8)


def test_two_routes_to_a_deep_network_give_the_same_cells():
    keys = {"kernels": ["ck"]}
    built_in = cells("kernels", model="mlp", depth=2, **keys)
    written = cells("kernels", model=lambda dim, width: Written(dim, width, 2), **keys)
    assert built_in.predicted.count() > 40
    np.testing.assert_allclose(written, built_in, rtol=1e-4)


def test_the_first_layer_of_a_deep_network_is_a_two_layer_networks():
    deep = cells("kernels", model="mlp", depth=2, kernels=["ck"]).query("kernel == 'ck_1'")
    np.testing.assert_allclose(deep, cells("kernels", kernels=["ck"]), rtol=1e-6)


def pooled(width):
    return nn.Sequential(nn.Linear(120, 2 * width), nn.MaxPool1d(2), nn.Linear(width, 1))


@pytest.mark.parametrize("keys", [{"model": "mlp"}, {"data": "digits", "dim": 64}])
def test_every_empty_prediction_is_named_in_a_note(keys):
    report = run(STUDIES[1:], **SIZES | keys, theory="cheap")
    empty = report.table[report.table.predicted.isna()]
    # The others are measurements of the theory itself, or come from a quantity that is named.
    quantities = set(empty.quantity[~empty.quantity.str.match("ks_distance|kernel_|rate")])
    withheld = " ".join(note for note in report.notes if note.startswith("No prediction"))
    assert quantities and all(quantity in withheld for quantity in quantities)


def test_a_model_outside_the_theory_has_one_note_for_all_its_cells():
    report = run("kernels", model=pooled(240), **SIZES)
    assert report.table[["predicted", "limit"]].isna().all(axis=None)
    (note,) = (note for note in report.notes if "empty" in note or "No " in note)
    assert note.startswith("`predicted` and `limit` are empty") and "max_pool" in note


def test_an_answer_names_its_method_and_a_refusal_its_cause():
    shallow, deep = (setup_of("kernels", **SIZES, **k).theory for k in ({}, {"model": "mlp"}))
    question = Question("ck", "lambda_min")
    assert "closed form" in shallow.answer(question, 240).method
    assert deep.answer(question, 240).method == "finite-width equations"
    refusal = deep.answer(Question("ntk", "spectral_error"), 240)
    assert type(refusal) is Refusal and "one hidden layer" in refusal.cause
    unknown = setup_of("kernels", **SIZES, model=pooled).theory
    assert isinstance(unknown.answer(question, 240), NoTheory)


def test_an_exact_limit_replaces_one_whose_assumptions_fail():
    question = Question("ck", "lambda_min", "limit", is_asymptotic=True)
    near = setup_of("concentration", **SIZES).theory.answer(question, 240)
    assert near == (pytest.approx(0.033057793076), "Wang and Zhu, Theorems 2.5 and 2.9")
    far = setup_of("concentration", n=60, data="digits")
    least = float(torch.linalg.eigvalsh(nnrmt.expected_ck("relu", far.task.x))[0])
    assert far.theory.answer(question, 240) == Answer(pytest.approx(least), "infinite-width kernel")


def test_the_rows_geometry_is_told_only_where_it_empties_a_cell():
    keys = {"n": 60, "data": "digits", "width": 240, "widths": [240], "trials": 1}
    assert says(run("concentration", **keys), "nε⁴") and not says(run("kernels", **keys), "nε⁴")


def test_no_row_of_the_table_is_hidden_by_its_twin():
    for table in PREDICTED, LIMITS:
        rows = [(name, row.applies) for row in table for name in row.quantities.split()]
        assert len(set(rows)) == len(rows)
