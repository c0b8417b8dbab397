import numpy as np
import pytest
import torch

import nnrmt
from nnrmt.activations import as_activation
from nnrmt.theory.kernels import expected_kernels
from nnrmt.theory.ridge import FiniteWidthRidge


@pytest.mark.parametrize(
    ("c", "ridge", "train", "test"),
    [
        (0.5, 1e-3, 1.4111594165e-05, 2.885105758),
        (1, 1e-3, 0.00024411399498, 3.6086717042),
        (2, 1e-3, 0.0017675070027, 0.9385669033),
        (1, 1e-6, 2.6676790184e-10, 3.7188683281),
        (2, 1.0, 1.0038002134, 1.0525498054),
    ],
)
def test_limit_meets_the_reference_values(c, ridge, train, test):
    found = nnrmt.ridge_limit("sigmoid", c, ridge, signal=2, noise=1)
    assert found == pytest.approx((train, test), rel=1e-7)


def test_limit_of_a_linear_activation_without_ridge_is_least_squares():
    errors = {c: nnrmt.ridge_limit("linear", c, 0, signal=2, noise=1) for c in (0.5, 3)}
    assert errors[3] == pytest.approx((1 - 1 / 3, 1 / (3 - 1)))
    assert errors[0.5] == pytest.approx((0, 4 * (1 - 0.5) + 0.5 / (1 - 0.5)))


def test_an_even_activation_learns_nothing_of_a_linear_target():
    assert nnrmt.ridge_limit("cos", 2, 0.1, signal=2, noise=1).test == pytest.approx(4)


def problem(seed, ntk, n=30, dim=12):
    rng = np.random.default_rng(seed)
    x, x_test = (torch.from_numpy(rng.normal(size=(count, dim)) / dim**0.5) for count in (n, 9))
    y, target = (torch.from_numpy(rng.normal(size=(count, 1))) for count in (n, 9))
    sigma = as_activation("relu")
    square, cross = (expected_kernels(sigma, x, other, ntk=ntk) for other in (None, x_test))
    return square, cross, y, target


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ntk", [False, True])
def test_forecast_is_the_formula_with_plain_inverses(seed, ntk):
    square, cross, y, target = problem(seed, ntk)
    ridge, width = 10.0 ** -(seed + 0.5), [10, 30, 45, 300][seed]
    phi, k, identity = square.phi, cross.phi, torch.eye(30, dtype=torch.float64)
    fixed, k_fixed = (square.psi, cross.psi) if ntk else (0, 0)
    kappa = 1.0
    for _ in range(3000):
        q = torch.linalg.inv(phi + kappa * (fixed + ridge * identity))
        kappa = 1 + kappa * float((phi @ q).trace()) / width
    v = float(y.T @ q @ phi @ q @ y) / (width - float((phi @ q @ phi @ q).trace()))
    train = (ridge * kappa) ** 2 * (float(y.T @ q @ q @ y) + v * float((q @ phi @ q).trace())) / 30
    gains = q @ (k + kappa * k_fixed)
    spread = cross.phi_diagonal - ((2 * k - phi @ gains) * gains).sum(0)
    test = float((gains.T @ y - target).square().mean() + v * spread.mean())

    forecast = FiniteWidthRidge(square, cross).forecasts(y, ridge, [width])[width]
    assert forecast.errors(target) == pytest.approx((train, test), rel=1e-7)


def test_without_ridge_the_peak_is_infinite_and_nothing_is_nan():
    square, cross, y, target = problem(0, ntk=False)
    forecasts = FiniteWidthRidge(square, cross).forecasts(y, 0.0, [15, 30, 60])
    narrow, peak, wide = (forecast.errors(target) for forecast in forecasts.values())
    assert narrow.train > 0.1 and peak.train < 1e-28 and wide.train == 0
    assert peak.test == np.inf and np.isfinite([narrow.test, wide.test]).all()
