"""What decides λ_min and a ridgeless fit lies far below the entries: it is right, or withheld."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import nnrmt
from nnrmt.theory.chain import Dense
from nnrmt.theory.finite_width import diagnostics
from nnrmt.theory.finite_width.neurons import weight_shift
from nnrmt.theory.limits import Limit
from tests.studies.helpers import agree, means, run, says

FEW_INPUTS = {"n": 100, "dim": 8, "width": 1600, "trials": 8, "precision": "float64"}


def network(dim, width, activation=nn.Tanh, depth=1, gaussian=False):
    fans = [dim, *[width] * (depth - 1)]
    hidden = [part for fan in fans for part in (nn.Linear(fan, width), activation())]
    if gaussian:
        for parameter in hidden[0].parameters():
            nn.init.normal_(parameter, std=(3 * dim) ** -0.5)
    return nn.Sequential(*hidden, nn.Linear(width, 1))


@pytest.mark.parametrize("derivative", [False, True])
def test_the_shift_is_that_of_all_the_sign_patterns(derivative):
    dim, gain, bias = 12, 1.0, 0.2
    x = torch.randn(5, dim, generator=torch.Generator().manual_seed(0)).double()
    rows = torch.cat([x * (gain / dim) ** 0.5, x.new_full((5, 1), bias**0.5)], 1)
    u = torch.tensor([*itertools.product([-1.0, 1.0], repeat=dim + 1)]).double() @ rows.T
    y = u.sin() if derivative else u.cos()
    covariance = rows @ rows.T
    damping = (-covariance.diag() / 2).exp()
    gaussian = damping.outer(damping) * (covariance.sinh() if derivative else covariance.cosh())
    exact = y.T @ y / len(y) - gaussian

    def error(**law):
        dense = Dense(1, gain, bias, 1, 1, nnrmt.Activation(torch.cos, normalize=False), **law)
        return (weight_shift(dense, x, derivative) - exact).norm() / exact.norm()

    assert error(kurtosis=1, bias_cumulant=-2 * bias**2) < 0.25 < error(kurtosis=1)


def test_the_law_of_a_bias_is_read_off_the_model():
    torch.manual_seed(0)
    uniform, gaussian = (
        Limit(network(8, 5000, gaussian=gaussian), torch.randn(4, 8)).chain().hidden[0]
        for gaussian in (False, True)
    )
    assert uniform.bias_cumulant == pytest.approx(-1.2 / 24**2, rel=0.1) and gaussian.is_gaussian


def test_uniform_weights_on_few_inputs_get_no_smallest_eigenvalue(monkeypatch):
    report = run("kernels", model=network, **FEW_INPUTS)
    assert report.table.query("quantity == 'lambda_min'").predicted.isna().all()
    assert says(report, "are not Gaussian") and says(report, "twice too high")

    monkeypatch.setattr(diagnostics, "relative_shift", lambda *_: 0.0)
    unchecked = means(run("kernels", model=network, **FEW_INPUTS), "lambda_min", "ntk")
    assert unchecked.predicted.item() > 1.25 * unchecked.measured.item()


def test_the_remedy_brings_the_prediction_back():
    report = run("kernels", model=partial(network, gaussian=True), **FEW_INPUTS)
    assert agree(means(report, "lambda_min", "ntk"), 0.05) and not says(report, "Gaussian")


def test_uniform_weights_on_many_inputs_keep_their_prediction():
    report = run("kernels", model=network, **FEW_INPUTS | {"dim": 200, "width": 400})
    assert agree(means(report, "lambda_min"), 0.05) and not says(report, "Gaussian")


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
