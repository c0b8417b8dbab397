"""The widths that only smooth a figure are solved when it is drawn, and with no further build."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tests.studies.helpers import run

KEYS = {"n": 16, "n_test": 8, "dim": 16, "kernels": ["ck"], "trials": 0}


def curve(report):
    """The predicted training error by width, as the figure has it."""
    panel = report._outputs.finished_figures()["ridge"].panels[1]
    (item,) = (item for item in panel.items if item.role == "predicted")
    return {w: y for w, y in zip(item.x, item.y, strict=True) if not np.isnan(y)}


def test_the_curve_is_that_of_the_networks_in_between():
    def build(dim, width):
        builds.append(width)
        net = nn.Sequential(nn.Linear(dim, width), nn.Tanh(), nn.Linear(width, 1))
        nn.init.normal_(net[0].weight, std=width**-0.25), nn.init.zeros_(net[0].bias)
        return net

    builds, keys = [], KEYS | {"model": build, "ridges": [0.01]}
    report = run("ridge", widths=[20, 80, 1280], **keys)
    assert len(builds) == 8
    drawn = curve(pickle.loads(pickle.dumps(report)))
    assert len(builds) == 8 and len(drawn) > 3 and drawn == curve(report)
    table = run("ridge", widths=list(map(int, drawn)), **keys).table
    built = table.query("quantity == 'train_error'").set_index("width").predicted
    assert drawn == pytest.approx(built.to_dict(), rel=1e-3)


def test_an_activation_that_has_changed_since_the_run_draws_no_other_curve():
    scale, keys = (
        [1.0],
        KEYS | {"widths": [8, 400], "activation": lambda z: torch.tanh(scale[0] * z)},
    )
    first, second = run("ridge", **keys), run("ridge", **keys)
    assert len(curve(first)) > 2
    scale[0] = 3.0
    assert set(curve(second)) <= {8, 400}
