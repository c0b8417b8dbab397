import math

import numpy as np
import pytest
import torch

from nnrmt import Activation, InputError
from nnrmt.activations import as_activation
from nnrmt.activations.activation import BUILTIN
from tests.activations.oracle import FORMULAS, leaky

# The raw mean, the raw standard deviation and a; then ζ_0 to ζ_4.
REFERENCE = {
    "relu": (
        [0.3989422804, 0.5838193701, 1.4669422069],
        [0, 0.85642927522, 0.48318847613, 0, -0.13948449838],
    ),
    "tanh": ([0, 0.62792873035, 1.1778072323], [0, 0.96460868937, 0, -0.23639178081, 0]),
    "arctan": ([0, 0.67059743247, 1.1118500802], [0, 0.97775432871, 0, -0.18955010555, 0]),
    "sigmoid": ([0.5, 0.20827634493, 1.03359239], [0, 0.99205199808, 0, -0.12230509382, 0]),
    "cos": (
        [0.60653065971, 0.44697673368, 2.1639534137],
        [0, 0, -0.95951737567, 0, 0.27698880757],
    ),
}


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_constants(name):
    act, (constants, zeta) = as_activation(name), REFERENCE[name]
    assert [act.raw_mean, act.raw_std, act.a] == pytest.approx(constants, abs=1e-8)
    assert act.hermite(4).tolist() == pytest.approx(zeta, abs=1e-8)


@pytest.mark.parametrize("name", BUILTIN)
def test_constants_match_adaptive_quadrature(name):
    act, formula = as_activation(name), FORMULAS[name].normalised()
    assert (act.raw_mean, act.raw_std) == pytest.approx(FORMULAS[name].mean_and_std(), abs=1e-8)
    assert act.hermite(5).tolist() == pytest.approx([formula.zeta(k) for k in range(6)], abs=1e-8)
    assert act.a == pytest.approx(formula.mean(lambda z: formula.slope(z) ** 2), abs=1e-8)
    assert act.b == pytest.approx(formula.mean(formula.slope), abs=1e-8)


@pytest.mark.parametrize("name", BUILTIN)
def test_values_and_derivative(name):
    act, formula = as_activation(name), FORMULAS[name].normalised()
    z = torch.linspace(-30, 30, 200, dtype=torch.float64)
    np.testing.assert_allclose(act(z), formula.value(z.numpy()), atol=1e-9)
    with torch.inference_mode():
        np.testing.assert_allclose(act.derivative(z.clone()), formula.slope(z.numpy()), atol=1e-9)


def test_high_orders_lose_nothing_to_the_tails():
    assert as_activation("quadratic").hermite(200)[3:].abs().max() < 1e-8


def test_without_normalisation():
    act = Activation("relu", normalize=False)
    assert act(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]
    assert [act.second_moment, act.a, act.b] == pytest.approx([0.5, 0.5, 0.5])
    assert float(act.hermite(0)) == pytest.approx(1 / math.sqrt(2 * math.pi))


def test_arguments():
    act = Activation("leaky_relu", negative_slope=0.3)
    assert (act.raw_mean, act.raw_std) == pytest.approx(leaky(0.3).mean_and_std(), abs=1e-8)
    assert Activation("cos", frequency=2).raw_mean == pytest.approx(math.exp(-2), abs=1e-8)


def test_lipschitz_constant():
    assert as_activation("relu").lipschitz == pytest.approx(1 / 0.5838193701)
    assert as_activation("quadratic").lipschitz == math.inf
    assert Activation(torch.sign).lipschitz == math.inf


@pytest.mark.parametrize(
    ("name", "keywords", "message"),
    [
        ("rellu", {}, "did you mean relu. Choose from relu"),
        ("relu", {"slope": 2}, "slope"),
        ("relu", {"normalize": "no"}, "normalize"),
        ("relu", {"kinks": [math.nan]}, "kinks"),
    ],
)
def test_bad_input(name, keywords, message):
    with pytest.raises(InputError, match=message):
        Activation(name, **keywords)


@pytest.mark.parametrize("function", ["tanh", "gelu", "linear", torch.sin])
def test_the_gradient_flows_through_the_derivative(function):
    act, z = Activation(function), torch.linspace(-2, 2, 6, dtype=torch.float64)
    tracked = z.clone().requires_grad_()
    torch.testing.assert_close(act.derivative(tracked), act.derivative(z))
    assert torch.autograd.gradcheck(lambda t: t + act.derivative(t), tracked)
