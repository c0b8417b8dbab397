"""The solver against cases that have an answer of their own, and what it refuses."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from nnrmt.errors import AccuracyError
from nnrmt.theory.finite_width import budget, regression
from nnrmt.theory.finite_width.closed_form import ClosedForm
from nnrmt.theory.finite_width.fixed_point import fixed_point
from nnrmt.theory.finite_width.regression import Solution
from nnrmt.theory.kernels import chain_kernels
from tests.theory.finite_width.networks import ChainTheory, chain_of, kernel_of, rows

X, X_TEST, Y, TARGET = rows("gaussian", 40, 15, dim=30)
DEEP = partial(chain_of, 30, depth=2, bias=0.2)


def theory_of(chains=DEEP, is_thorough=True):
    return ChainTheory(X, X_TEST, ("ck", "ntk"), is_thorough, chains)


def test_the_iteration_solves_an_affine_map_that_plain_steps_do_not():
    rng = np.random.default_rng(0)
    a, b = torch.tensor(rng.normal(size=(5, 5))), torch.tensor(rng.normal(size=5))
    assert torch.linalg.eigvals(a).abs().max() > 1
    found = fixed_point(lambda x: a @ x + b, 0 * b, 1e-9, reach=math.inf)
    assert found.numpy() == pytest.approx(np.linalg.solve(np.eye(5) - a.numpy(), b), abs=1e-7)
    with pytest.raises(AccuracyError, match="did not settle"):
        fixed_point(lambda x: x + 1, b, 1e-9)


@pytest.mark.parametrize("name", ["ck", "ntk"])
def test_a_very_wide_network_is_the_regression_on_its_limit(name):
    square, cross = (chain_kernels(DEEP(1), X, x2)[name] for x2 in (None, X_TEST))
    fit = torch.linalg.solve(square + 0.1 * torch.eye(40), Y)
    expected = [float(e.square().mean()) for e in (square @ fit - Y, cross.T @ fit - TARGET)]
    forecast = theory_of().forecasts(name, Y, 0.1, [10**7])[10**7]
    assert forecast.errors(TARGET) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("width", "ridge"), [(20, 0.0), (40, 0.01), (80, 0.0), (80, 0.3)])
def test_on_nearly_gaussian_features_the_equations_are_the_closed_form(width, ridge):
    x, x_test, y, target = rows("gaussian", 40, 15, dim=300)
    kernel = kernel_of("ck", chain_of(300, width, activation="tanh"), x, x_test)
    full, (closed, _) = (
        Solution(kernel, ridge).solved(y),
        ClosedForm(kernel, y, ridge).solved(kernel),
    )
    assert [*full.forecast.errors(target)] == pytest.approx([*closed.forecast.errors(target)], 0.03)
    assert full.sensitivity == pytest.approx(closed.sensitivity, abs=0.03)
    assert full.dimension == pytest.approx(closed.dimension, rel=0.005)


@pytest.mark.parametrize("name", ["ck", "ntk"])
def test_the_training_error_is_the_derivative_of_the_form_in_the_ridge(name):
    kernel = kernel_of(name, DEEP(30), X, X_TEST)
    low, high = (float(Y.T @ Solution(kernel, r, None, 1e-9).resolvent @ Y) for r in (0.099, 0.101))
    train = Solution(kernel, 0.1).solved(Y).forecast.train_errors.item()
    assert train == pytest.approx(0.1**2 * (low - high) / 0.002 / 40, rel=0.01)


def test_a_curve_gains_widths_where_it_bends_and_they_bring_no_notes():
    theory, between = theory_of(), range(24, 640, 4)
    found = theory.forecasts("ck", Y, 0.003, [20, 80, 320, 640], between)
    assert sum(30 <= width <= 53 for width in found) > 3 * sum(320 < w < 640 for w in found) + 2
    assert 36 <= max(found, key=lambda width: np.nan_to_num(found[width].variance)) <= 44
    assert len(theory.notes) == 1 and "train_error with ridge 0.003 at width 80:" in theory.notes[0]


def test_cheap_theory_keeps_the_closed_forms_and_names_what_it_skips():
    deep, shallow = theory_of(DEEP, False), theory_of(partial(chain_of, 30), False)
    assert not deep.forecasts("ck", Y, 0.1, [200]) and deep.law("ck", 200) is None
    assert math.isnan(deep.predict("ntk", "lambda_min", [200])[200].value)
    assert len(deep.notes) == 3 and all("theory=cheap skips" in note for note in deep.notes)
    assert list(shallow.forecasts("ntk", Y, 0.1, [10, 2000])) == [2000]


def test_a_long_solve_is_announced_once_and_before_it_starts(monkeypatch, caplog):
    theory = theory_of()
    theory.forecasts("ck", Y, 0.1, [400])
    assert not theory.notes and not caplog.messages
    monkeypatch.setattr(budget, "_LONG", 1e6)
    theory.forecasts("ck", Y, 0.1, [400, 800])
    assert theory.notes == caplog.messages and len(theory.notes) == 1
    assert "dominate this run: theory=cheap" in theory.notes[0]


def test_a_solve_that_does_not_converge_gives_no_number(monkeypatch):
    monkeypatch.setattr(regression, "fixed_point", partial(fixed_point, most_steps=1))
    theory = theory_of()
    assert not theory.forecasts("ck", Y, 0.01, [40]) and "did not converge" in theory.notes[0]
    assert not theory.effective_dimensions("ck", 0.01, [40])


@pytest.mark.parametrize("chains", [DEEP, partial(chain_of, 30, activation="tanh")])
def test_without_a_ridge_only_the_peaks_test_error_is_refused(chains):
    theory = theory_of(chains)
    found = theory.forecasts("ck", Y, 0.0, [20, 40, 400])
    narrow, wide = (found[width].errors(TARGET) for width in (20, 400))
    assert narrow.train > 0.1 and wide.train == 0 and narrow.test > wide.test > 0
    assert 40 not in found or math.isnan(found[40].variance)
    assert all("at width 40:" in note for note in theory.notes) and theory.notes


def test_a_network_too_narrow_for_its_depth_is_refused_and_a_short_rank_gives_zero():
    theory = theory_of(partial(chain_of, 30, depth=20))
    assert not theory.forecasts("ntk", Y, 0.1, [16]) and "varies too much" in theory.notes[0]
    assert theory.predict("ck", "lambda_min", [16])[16][:2] == (0, 0)
