"""What decides λ_min and a ridgeless fit lies far below the entries: it is right, or withheld."""

from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.grid import Sine
from nnrmt.theory.limits import Limit
from tests.studies.helpers import agree, means, run, says

SILU = {"ridges": [1e-4], "preprocess": ["scale"], "activation": "silu"}
FEW_INPUTS = {"n": 100, "dim": 8, "width": 1600, "trials": 8, "precision": "float64"}


def network(dim, width, activation=nn.Tanh, depth=1, gaussian=False):
    fans = [dim, *[width] * (depth - 1)]
    hidden = [part for fan in fans for part in (nn.Linear(fan, width), activation())]
    if gaussian:
        for parameter in hidden[0].parameters():
            nn.init.normal_(parameter, std=(3 * dim) ** -0.5)
    return nn.Sequential(*hidden, nn.Linear(width, 1))


def test_the_law_of_a_bias_is_read_off_the_model():
    torch.manual_seed(0)
    uniform, gaussian = (
        Limit(network(8, 5000, gaussian=gaussian), torch.randn(4, 8)).chain().hidden[0]
        for gaussian in (False, True)
    )
    assert uniform.bias_cumulant == pytest.approx(-1.2 / 24**2, rel=0.1) and gaussian.is_gaussian


def test_uniform_weights_on_few_inputs_have_a_smallest_eigenvalue_of_their_own():
    uniform, gaussian = (
        means(run("kernels", model=model, **FEW_INPUTS | {"trials": trials}), "lambda_min", "ntk")
        for model, trials in [(network, 8), (partial(network, gaussian=True), 1)]
    )
    assert agree(uniform, 0.05) and gaussian.predicted.item() > 1.25 * uniform.measured.item()


def test_uniform_weights_on_many_inputs_keep_their_prediction():
    report = run("kernels", model=network, **FEW_INPUTS | {"dim": 200, "width": 400})
    assert agree(means(report, "lambda_min"), 0.05) and not says(report, "Gaussian")


def kaiming(dim, width, activation):
    layers = nn.Linear(dim, width), nn.Linear(width, 1)
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], activation(), layers[1])


def of_gaussian_rows(dim, width, module=None, **keys):
    x = torch.randn(200, dim, generator=torch.Generator().manual_seed(0))
    keys |= {"data": (x, x[:, 0].sin() + x[:, 1] * x[:, 2]), "widths": [width]}
    if module:
        keys |= {"model": partial(kaiming, activation=module), "preprocess": []}
    return keys


@pytest.mark.parametrize(
    ("quantity", "kernel", "keys"),
    [
        ("lambda_min", "ck", of_gaussian_rows(12, 200, Sine)),
        ("lambda_min", "ntk", of_gaussian_rows(8, 600, Sine)),
        ("train_error", "ck", of_gaussian_rows(20, 128, nn.ELU, ridges=[1e-5])),
        ("train_error", "ck", of_gaussian_rows(10, 900, **SILU)),
    ],
)
def test_neurons_of_unequal_norms_on_a_few_columns(quantity, kernel, keys):
    study = "concentration" if quantity == "lambda_min" else "ridge"
    report = run(study, n=100, trials=30, kernels=[kernel], precision="float64", **keys)
    found = means(report, quantity, kernel)
    assert agree(found, 0.1, errors=2) and not agree(found.assign(predicted=found.limit), 0.1)


@pytest.mark.parametrize(
    ("study", "quantity", "kernel", "keys"),
    [
        ("concentration", "lambda_min", "ntk", of_gaussian_rows(8, 100, Sine)),
        ("ridge", "train_error", "ck", of_gaussian_rows(10, 300, **SILU)),
    ],
)
def test_narrower_ones_are_withheld(study, quantity, kernel, keys):
    report = run(study, n=100, trials=0, kernels=[kernel], **keys)
    assert means(report, quantity, kernel).predicted.isna().all()
    assert says(report, "a wider network")


@pytest.mark.parametrize("separation", [30, 100, 1000])
def test_the_test_error_on_tight_clusters_is_right_or_withheld(separation):
    data = {"data": "gaussian_mixture", "data.separation": separation, "data.target": "linear"}
    keys = {"preprocess": ["scale"], "kernels": ["ntk"], "n": 100, "n_test": 100, "widths": [1000]}
    report = run("ridge", trials=10, **data | keys)
    found = means(report, "test_error", "ntk")
    assert agree(found, 0.1) or (found.predicted.isna().all() and says(report, "a wider network"))


def test_a_smallest_eigenvalue_below_the_error_of_the_integrals_is_left_empty():
    deep = partial(network, activation=nn.Sigmoid, depth=2, gaussian=True)
    report = run("kernels", model=deep, kernels=["ck"], **FEW_INPUTS | {"dim": 30, "width": 400})
    least = means(report, "lambda_min")
    assert least.measured.item() > 0 and least[["predicted", "limit"]].isna().all(axis=None)
    assert says(report, "no longer resolve it") and says(report, "do not resolve")


@pytest.mark.parametrize("ridge", [1e-10, 1e-12])
def test_the_training_error_falls_with_a_ridge_too_small_to_solve_at(ridge):
    keys = {"n": 100, "dim": 20, "widths": [400], "kernels": ["ntk"], "precision": "float64"}
    model = partial(network, gaussian=True)
    found = means(
        run("ridge", model=model, ridges=[ridge], trials=40, **keys), "train_error", "ntk"
    )
    assert agree(found, 0.25) and not agree(found.assign(predicted=3 * found.predicted), 0.25)
