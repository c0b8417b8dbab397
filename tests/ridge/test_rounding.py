"""A result from a float32 kernel is that of the float64 kernel, or it is refused."""

import functools
import re

import pytest
import torch
from torch import nn

import nnrmt
from nnrmt import AccuracyError, KernelRegression
from nnrmt.ridge import fits_by_ridge
from nnrmt.ridge.rounding import EPS32, EPS64, working_eps

pytestmark = pytest.mark.filterwarnings("error")
N = 250


@functools.cache
def network(dim, width, activation, rows=N + 50):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(dim, width), activation(), nn.Linear(width, 1))
        x = torch.rand(rows, dim)
        return model, x, (3 * x[:, 0]).sin().double() + 0.2 * torch.randn(rows)


@functools.cache
def kernels(*shape):
    model, x, y = network(*shape)
    return nnrmt.empirical_ntk(model, x), nnrmt.empirical_ntk(model, x.double()), y


SMOOTH, LINE, ROUGH = (5, 1024, nn.Sigmoid), (1, 256, nn.Tanh), (20, 64, nn.ReLU)


def fitted(kernel, y, ridge):
    return KernelRegression(kernel[:N, :N], y[:N], ridge)


def error_on_new_rows(predictions, y):
    return (predictions - y[N:]).square().mean()


RESULTS = {
    "test": lambda k, y, r: error_on_new_rows(fitted(k, y, r).predict(k[N:, :N]), y),
    "path": lambda k, y, r: nnrmt.ridge_path(k[:N, :N], y[:N], [r])[0].train_error,
    "loo": lambda k, y, r: fitted(k, y, r).loo_error,
    "variance": lambda k, y, r: fitted(k, y, r).variance(k[N:, :N], k[N:, N:]),
    "curve": lambda k, y, r: nnrmt.learning_curve(k, y, [200], r),
}


@pytest.mark.parametrize("shape", [SMOOTH, LINE], ids=["sigmoid", "line"])
@pytest.mark.parametrize("result", RESULTS)
def test_float32_is_right_or_refused(shape, result):
    single, double, y = kernels(*shape)
    refused = []
    for ridge in (1e-5, 1e-3, 1e-2, 1.0):
        exact = torch.as_tensor(RESULTS[result](double, y, ridge))
        try:
            found = torch.as_tensor(RESULTS[result](single, y, ridge))
        except AccuracyError as error:
            assert "dtype=torch.float64" in str(error)
            refused.append(ridge)
        else:
            torch.testing.assert_close(found, exact, rtol=0.15, atol=0)
    assert 1e-5 in refused and 1.0 not in refused


@pytest.mark.parametrize("ridge", [0, 1e-3, "loo", [0, 1e-9, 1]])
def test_a_kernel_that_float32_resolves_is_never_refused(ridge):
    single, double, y = kernels(*ROUGH)
    for result in ("test", "loo", "variance"):
        found, exact = (RESULTS[result](kernel, y, ridge) for kernel in (single, double))
        torch.testing.assert_close(found, exact, rtol=0.02, atol=0)


@pytest.mark.parametrize("scale", [1, 1 / 3])
@pytest.mark.parametrize("result", RESULTS)
def test_casting_to_float64_hides_nothing(result, scale):
    single, _, y = kernels(*SMOOTH)
    with pytest.raises(AccuracyError, match="rounding decides"):
        RESULTS[result](scale * single.double(), y, scale * 1e-3)


def test_exact_entries_are_not_taken_for_float32():
    counts = torch.randint(17, (50, 64), generator=torch.Generator().manual_seed(0)).double()
    assert working_eps(counts @ counts.T) == working_eps(kernels(*LINE)[1]) == EPS64
    assert working_eps(kernels(*LINE)[0].double()) == EPS32


def test_the_ridge_that_a_refusal_names_is_enough():
    single, double, y = kernels(*SMOOTH)
    with pytest.raises(AccuracyError) as refusal:
        fitted(single, y, 1e-6).predict(single[N:, :N])
    ridge = float(re.search(r"at least (\S+),", str(refusal.value))[1])
    assert fitted(single, y, ridge).loo_error == pytest.approx(
        fitted(double, y, ridge).loo_error, rel=0.05
    )


def test_a_search_that_rounding_stops_is_refused():
    single, double, _ = kernels(*SMOOTH)
    y = (3 * network(*SMOOTH)[1][:, 0]).sin()
    assert fitted(double, y, "loo").loo_error < 0.2 * fitted(double, y, 1e-2).loo_error
    for ridge in ("loo", [1e-6, 0.1, 1]):
        with pytest.raises(AccuracyError, match="decides the best ridge"):
            fitted(single, y, ridge)


def test_stopping_early_needs_no_ridge():
    single, double, y = kernels(*SMOOTH)
    found, exact = (fitted(k, y, 0).predict(k[N:, :N], time=1.0) for k in (single, double))
    # A prediction's deviation is σ‖α‖, with ‖α‖ ≤ time·‖y‖. The rounding σ depends on the back end.
    deviation = (single - double).square().mean().sqrt() * y[:N].norm()
    assert (found - exact).abs().max() < 3 * deviation < 0.01 * exact.abs().mean()
    with pytest.raises(AccuracyError, match="time=1e"):
        fitted(single, y, 0).predict(single[N:, :N], time=1e8)


def test_a_float32_cross_kernel_spoils_a_float64_fit():
    single, double, y = kernels(*SMOOTH)
    with pytest.raises(AccuracyError, match="cross is less precise"):
        fitted(double, y, 1e-6).predict(single[N:, :N])
    with pytest.raises(AccuracyError, match="decides the variance"):
        fitted(double, y, 1e-3).variance(double[N:, :N], single[N:, N:])


def test_the_variance_at_an_interpolated_row_is_zero():
    single, _, y = kernels(*ROUGH)
    assert not fitted(single, y, 0).variance(single[:N, :N], single[:N, :N]).any()


def test_a_gap_between_orders_of_a_series_is_no_null_space():
    x = 0.02 * network(*SMOOTH)[1].double()
    with pytest.raises(AccuracyError):
        nnrmt.ridge_path((x @ x.T).exp().float(), x[:, 0].square(), [0])


def test_a_study_loses_only_the_ridges_that_rounding_decides():
    single, double, y = kernels(*SMOOTH)
    fits = fits_by_ridge(single, y[:, None], [0, 1.0])
    assert isinstance(fits[0], AccuracyError)
    (exact,) = nnrmt.ridge_path(double, y, [1.0])
    assert fits[1.0].train_error == pytest.approx(exact.train_error, rel=1e-3)


@pytest.mark.parametrize(
    ("operator", "dense", "refused"),
    [
        (nnrmt.ntk_operator, nnrmt.empirical_ntk, [1e-3]),
        (nnrmt.ck_operator, nnrmt.empirical_ck, []),
    ],
    ids=["ntk", "ck"],
)
def test_the_variance_through_an_operator_is_right_or_refused(operator, dense, refused):
    model, x, _ = network(*LINE, 610)
    y, found = x[:600, 0].sin(), {}
    for ridge in (1e-3, 1.0):
        try:
            fit = KernelRegression(operator(model, x[:600]), y, ridge)
            found[ridge] = fit.variance(operator(model, x[600:], x[:600]), operator(model, x[600:]))
        except AccuracyError:
            assert ridge in refused
    kernel = dense(model, x.double())
    assert len(found) == 2 - len(refused)
    for ridge, variances in found.items():
        fit = KernelRegression(kernel[:600, :600], y, ridge)
        exact = fit.variance(kernel[600:, :600], kernel[600:, 600:])
        torch.testing.assert_close(variances, exact, rtol=0.1, atol=0)
