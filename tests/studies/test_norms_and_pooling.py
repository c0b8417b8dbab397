"""Dense layers with norms, and a pooled convolution, are predicted at their real width."""

import pytest
from torch import nn

from benchmarks.grid import ScaledLinear
from tests.studies.helpers import agree, means, run, says

KEYS = {"data": "digits", "n": 50, "n_test": 50, "widths": [200], "precision": "float64"}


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
    report = run(["ridge", "concentration"], model=model, trials=10, **KEYS)
    for quantity in ("test_error", "lambda_min"):
        assert agree(means(report, quantity), 0.05) and agree(means(report, quantity, "ntk"), 0.05)
        found = means(report, quantity)
        assert not agree(found.assign(predicted=found.limit), 0.05)
    assert means(report, "spectral_error").predicted.isna().all() and says(report, "with norms")


def test_the_ntk_is_withheld_where_the_norms_parameters_make_much_of_it():
    def scaled(dim, width):
        layers = ScaledLinear(dim, width, bias=False), ScaledLinear(width, 1, bias=False)
        for layer in layers:
            nn.init.normal_(layer.weight)
        return nn.Sequential(layers[0], nn.LayerNorm(width), nn.Tanh(), layers[1])

    report = run("concentration", model=scaled, trials=0, **KEYS | {"widths": [50, 5000]})
    assert list(means(report, "lambda_min", "ntk").predicted.isna()) == [True, False]
    assert says(report, "the norms' gains and biases")


def pooled(width):
    layers = nn.Conv2d(1, width, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers, nn.Linear(width, 1))


def test_the_channels_of_a_pooled_convolution_are_the_neurons_of_its_ck():
    keys = KEYS | {"n": 40, "n_test": 20, "widths": [60], "ridges": [1e-5]}
    report = run("ridge", model=pooled, trials=16, **keys)
    for quantity in ("train_error", "test_error", "effective_dimension"):
        assert agree(means(report, quantity), 0.05)
    found = means(report, "effective_dimension")
    assert not agree(found.assign(predicted=found.limit), 0.05)
    assert means(report, "test_error", "ntk").predicted.isna().all() and says(report, "no formula")
