"""A row of dense layers with norms has ridge errors and a λ_min at its real width."""

import pytest
from torch import nn

from tests.studies.helpers import agree, means, run, says

KEYS = {"data": "digits", "n": 50, "n_test": 50, "widths": [120], "precision": "float64"}


def before(dim, width):
    first = nn.Linear(dim, width), nn.LayerNorm(width), nn.ReLU()
    second = nn.Linear(width, width), nn.RMSNorm(width), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Linear(width, 1))


def after(dim, width):
    first = nn.Linear(dim, width), nn.ReLU(), nn.LayerNorm(width)
    second = nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width)
    return nn.Sequential(*first, *second, nn.Linear(width, 1))


@pytest.mark.parametrize("model", [before, after])
def test_the_predictions_hold_where_the_limit_does_not(model):
    report = run(["ridge", "concentration"], model=model, trials=16, **KEYS)
    for quantity in ("test_error", "lambda_min"):
        assert agree(means(report, quantity), 0.05) and agree(means(report, quantity, "ntk"), 0.05)
        found = means(report, quantity)
        assert not agree(found.assign(predicted=found.limit), 0.05)
    assert means(report, "spectral_error").predicted.isna().all() and says(report, "with norms")
