"""Ridge regression's errors, against cases with an answer of their own and against plain draws."""

from functools import partial

import pytest
import torch

import nnrmt
from nnrmt.errors import AccuracyError
from nnrmt.theory.answers import Refusal
from nnrmt.theory.finite_width import equations, ridge
from nnrmt.theory.finite_width.equations import MeanResolvent, fixed_point
from nnrmt.theory.limits import Limit
from tests.theory.finite_width.networks import (
    chain_of,
    is_near,
    kernel_of,
    ladder_of,
    linear_layers,
    rows,
    simulate,
)

N = 100
X, X_TEST, Y, TARGET = rows("gaussian", 40, 15, dim=30)
TWO_DEEP = partial(chain_of, 30, depth=2, bias=0.2)
THREE_DEEP = partial(chain_of, 64, depth=3, bias=0.1)


def predicted_errors(ladder, name, width, y, penalty, target):
    case = ladder, name, width, y, penalty
    return ridge.train_errors(*case).item(), ridge.test_outputs(*case, target).test_error(target)


def errors_of(fit, target):
    return fit.train_errors.item(), fit.forecast.test_error(target)


def closed_fit(kernel, y, penalty):
    return ridge.SampleCovarianceRidge(kernel.limit, y, penalty).fit(kernel)[0]


def general_fit(kernel, y, penalty):
    return ridge.general_fit(kernel, MeanResolvent(kernel, penalty), y, penalty)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ntk", [False, True])
def test_the_closed_form_is_the_formula_with_plain_inverses(seed, ntk):
    x, x_test, y, target = rows("gaussian", 30, 9, dim=12, seed=seed)
    penalty, width = 10.0 ** -(seed + 0.5), [10, 30, 45, 300][seed]
    both = torch.cat([x, x_test])
    whole, identity = nnrmt.expected_ck("relu", both), torch.eye(30, dtype=torch.float64)
    psi = ntk * (nnrmt.expected_ntk("relu", both) - whole)
    phi, k, fixed, k_fixed = whole[:30, :30], whole[:30, 30:], psi[:30, :30], psi[:30, 30:]
    kappa = 1.0
    for _ in range(3000):
        q = torch.linalg.inv(phi + kappa * (fixed + penalty * identity))
        kappa = 1 + kappa * float((phi @ q).trace()) / width
    v = float(y.T @ q @ phi @ q @ y) / (width - float((phi @ q @ phi @ q).trace()))
    train = (penalty * kappa) ** 2 * float(y.T @ q @ q @ y + v * (q @ phi @ q).trace()) / 30
    gains = q @ (k + kappa * k_fixed)
    spread = whole.diagonal()[30:] - ((2 * k - phi @ gains) * gains).sum(0)
    test = float((gains.T @ y - target).square().mean() + v * spread.mean())

    fit = closed_fit(kernel_of("ntk" if ntk else "ck", chain_of(12, width), x, x_test), y, penalty)
    assert errors_of(fit, target) == pytest.approx((train, test), rel=1e-7)
    assert fit.dimension == pytest.approx(30 - penalty * kappa * float(q.trace()))


@pytest.mark.parametrize("name", ["ck", "ntk"])
def test_a_very_wide_network_is_the_regression_on_its_limit(name):
    limit = Limit.of_chain(TWO_DEEP(1), X, X_TEST)
    square, cross = limit.square()[name], limit.cross()[name]
    fit = torch.linalg.solve(square + 0.1 * torch.eye(40), Y)
    expected = [float(e.square().mean()) for e in (square @ fit - Y, cross.T @ fit - TARGET)]
    found = predicted_errors(ladder_of(TWO_DEEP, X, X_TEST), name, 10**7, Y, 0.1, TARGET)
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("width", "penalty"), [(20, 0.0), (40, 0.01), (80, 0.0), (80, 0.3)])
def test_on_nearly_gaussian_features_the_equations_are_the_closed_form(width, penalty):
    x, x_test, y, target = rows("gaussian", 40, 15, dim=300)
    kernel = kernel_of("ck", chain_of(300, width, activation="tanh"), x, x_test)
    full, closed = general_fit(kernel, y, penalty), closed_fit(kernel, y, penalty)
    assert errors_of(full, target) == pytest.approx(errors_of(closed, target), 0.03)
    assert full.sensitivity == pytest.approx(closed.sensitivity, abs=0.03)
    assert full.dimension_slope == pytest.approx(closed.dimension_slope, abs=0.01)
    assert full.dimension == pytest.approx(closed.dimension, rel=0.005)


@pytest.mark.parametrize("name", ["ck", "ntk"])
def test_the_training_error_is_the_derivative_of_the_form_in_the_ridge(name):
    kernel = kernel_of(name, TWO_DEEP(30), X, X_TEST)
    low, high = (
        float(Y.T @ MeanResolvent(kernel, r, None, 1e-9).matrix @ Y) for r in (0.099, 0.101)
    )
    train = general_fit(kernel, Y, 0.1).train_errors.item()
    assert train == pytest.approx(0.1**2 * (low - high) / 0.002 / 40, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "name", "chains", "width", "penalty"),
    [
        ("digits", "ck", THREE_DEEP, N // 2, 0.01),
        ("digits", "ck", THREE_DEEP, N, 0.01),
        ("gaussian", "ck", partial(chain_of, 64, depth=2, activation="tanh"), N, 0.01),
        ("digits", "ntk", THREE_DEEP, N // 2, 0.01),
        ("digits", "ntk", partial(chain_of, 64), N // 4, 0.01),
        ("digits", "ck", partial(linear_layers, 64), N, 0.001),
        ("digits", "ntk", partial(linear_layers, 64), 4 * N, 0.0001),
    ],
)
def test_the_errors_hold_where_the_infinite_width_does_not(kind, name, chains, width, penalty):
    x, x_test, y, target = rows(kind, N, 60)
    case = ladder_of(chains, x, x_test), name, width, y, penalty
    forecast = ridge.test_outputs(*case, target)
    seen = simulate(chains(width), name, x, x_test, y, target, penalty, 60)
    assert is_near(forecast.test_error(target), seen["test"], 0.05)
    assert is_near(ridge.effective_dimension(*case), seen["dimension"], 0.02)
    assert 0.65 < forecast.test_error_std(target) / seen["test"].std() < 1.5
    assert not is_near(float((forecast.mean - target).square().mean()), seen["test"], 0.05)


@pytest.mark.parametrize(("name", "width"), [("ck", N // 2), ("ck", 4 * N), ("ntk", 2 * N)])
def test_the_training_error_holds(name, width):
    x, x_test, y, target = rows("digits", N, 5)
    chains = partial(chain_of, 64, depth=2, activation="tanh", bias=0.1)
    found = ridge.train_errors(ladder_of(chains, x, x_test), name, width, y, 0.01)
    seen = simulate(chains(width), name, x, x_test, y, target, 0.01, 40)
    assert is_near(found.item(), seen["train"], 0.05)


def test_the_three_quantities_share_one_solve_and_have_their_own_checks():
    ladder = ladder_of(TWO_DEEP, X, X_TEST)
    case = ladder, "ntk", 16, Y, 0.003
    assert ridge.test_outputs(*case, TARGET).variance > 0
    spent = ladder.spent
    assert 0 < ridge.effective_dimension(*case) < 40
    with pytest.raises(Refusal, match="an effect of"):
        ridge.train_errors(*case)
    assert ladder.spent == spent


def test_other_labels_get_a_solve_of_their_own():
    ladder = ladder_of(partial(chain_of, 30, activation="tanh"), X, X_TEST)
    once, twice = (ridge.train_errors(ladder, "ck", 400, k * Y, 0.1).item() for k in (1, 2))
    assert twice == pytest.approx(4 * once)


def test_a_solve_that_does_not_converge_gives_no_number(monkeypatch):
    monkeypatch.setattr(equations, "fixed_point", partial(fixed_point, most_steps=1))
    ladder = ladder_of(TWO_DEEP, X, X_TEST)
    forecast = partial(ridge.test_outputs, target=TARGET)
    for formula in (forecast, ridge.train_errors, ridge.effective_dimension):
        with pytest.raises(AccuracyError, match="did not settle"):
            formula(ladder, "ck", 40, Y, 0.01)


@pytest.mark.parametrize("chains", [TWO_DEEP, partial(chain_of, 30, activation="tanh")])
def test_without_a_ridge_only_the_peaks_test_error_is_refused(chains):
    ladder = ladder_of(chains, X, X_TEST)
    wide_train, wide_test = predicted_errors(ladder, "ck", 400, Y, 0.0, TARGET)
    with pytest.raises((Refusal, AccuracyError)):
        ridge.test_outputs(ladder, "ck", 40, Y, 0.0, TARGET)
    narrow_train, narrow_test = predicted_errors(ladder, "ck", 20, Y, 0.0, TARGET)
    assert narrow_train > 0.1 and wide_train == 0 and narrow_test > wide_test > 0


def test_a_network_too_narrow_for_its_depth_is_refused():
    with pytest.raises(Refusal, match="varies too much"):
        ridge.test_outputs(
            ladder_of(partial(chain_of, 30, depth=20), X, X_TEST), "ntk", 16, Y, 0.1, TARGET
        )
