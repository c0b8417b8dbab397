import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from nnrmt import AccuracyError, InputError, KernelRegression, learning_curve, ridge_path
from nnrmt.numerics.operators import FactorOperator
from tests.ridge import oracle
from tests.ridge.oracle import kernel_of

pytestmark = pytest.mark.filterwarnings("error")

# The width, the outputs, the shape of a label, and whether the kernel is given by its factor.
FORMS = {
    "wide": (40, 1, (), False),
    "narrow": (5, 1, (2,), False),
    "factor": (5, 1, (2,), True),
    "wide factor": (40, 1, (), True),
    "full": (60, 3, (3,), False),
    "narrow full": (9, 3, (3,), False),
}


def problem(width=40, outputs=1, label=(), as_factor=False, n=14):
    rng = np.random.default_rng(0)
    features, tests = np.split((rng.normal(size=(n + 4, outputs, width)) + 0.5) / width**0.5, [n])
    kernel = kernel_of(features, features)
    if as_factor:
        kernel = FactorOperator(torch.from_numpy(features[:, 0]))
    return kernel, features, rng.normal(size=(n, *label)) + 2, tests


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("form", FORMS)
class TestAgainstTheWeightSpace:
    @pytest.mark.parametrize("ridge", [0, 0.3])
    def test_predictions_and_leave_one_out(self, form, intercept, ridge):
        kernel, features, y, tests = problem(*FORMS[form])
        fit = KernelRegression(kernel, y, ridge, intercept=intercept)
        case = features, y, ridge, intercept
        cross, residuals = kernel_of(tests, features), oracle.loo_residuals(*case)
        assert_allclose(fit.predict(cross), oracle.predict(*case, tests), atol=1e-9)
        assert_allclose(fit.predict(cross, 0.7), oracle.predict(*case, tests, 0.7), atol=1e-9)
        assert_allclose(fit.loo_residuals, residuals, atol=1e-8)
        assert fit.loo_error == pytest.approx(np.mean(residuals**2))
        assert fit.train_error == pytest.approx(np.mean((y - oracle.predict(*case, features)) ** 2))

    def test_variance(self, form, intercept):
        kernel, features, y, tests = problem(*FORMS[form])
        fit, prior = KernelRegression(kernel, y, 0.3, intercept=intercept), kernel_of(tests, tests)
        for given in (prior, prior[range(4), range(4)]):
            found = fit.variance(kernel_of(tests, features), given)
            assert_allclose(found, oracle.variance(features, 0.3, intercept, tests), atol=1e-10)

    def test_covariance(self, form, intercept):
        kernel, features, y, tests = problem(*FORMS[form])
        fit, prior = KernelRegression(kernel, y, 0.3, intercept=intercept), kernel_of(tests, tests)
        found = fit.covariance(cross := kernel_of(tests, features), prior)
        assert_allclose(found, oracle.covariance(features, 0.3, intercept, tests), atol=1e-10)
        with pytest.raises(InputError, match="whole kernel"):
            fit.covariance(cross, prior[range(4), range(4)])

    @pytest.mark.parametrize("ridge", [0.3, [0.3, 1e9]], ids=["Cholesky", "eigenbasis"])
    def test_log_marginal_likelihood(self, form, intercept, ridge):
        kernel, features, y, _ = problem(*FORMS[form])
        fit = KernelRegression(kernel, y, ridge, intercept=intercept)
        expected = oracle.log_likelihood(features, y, fit.ridge, intercept, 1e6 * fit.ridge)
        assert fit.log_marginal_likelihood == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("as_factor", [False, True])
def test_a_singular_kernel_has_no_likelihood_without_a_ridge(as_factor):
    kernel, _, y, _ = problem(5, as_factor=as_factor)
    with pytest.raises(AccuracyError, match="singular"):
        print(KernelRegression(kernel, y, 0).log_marginal_likelihood)


@pytest.mark.parametrize("intercept", [False, True])
def test_leave_one_out_where_only_some_rows_are_interpolated(intercept):
    _, features, y, _ = problem()
    features[1:3] = features[0]
    fit = KernelRegression(kernel_of(features, features), y, 0, intercept=intercept)
    assert_allclose(fit.loo_residuals, oracle.loo_residuals(features, y, 0, intercept), atol=1e-8)


def test_the_attributes_make_the_predictor():
    kernel, features, y, tests = problem(label=(2,))
    fit, cross = KernelRegression(kernel, y, intercept=True), kernel_of(tests, features)
    assert_allclose(cross @ fit.coefficients.numpy() + fit.intercept.numpy(), fit.predict(cross))
    assert repr(fit) == "KernelRegression(n=14, ridge=0.001)"


@pytest.mark.parametrize("as_factor", [False, True])
def test_the_chosen_ridge_has_the_least_leave_one_out_error(as_factor):
    kernel, features, noise, _ = problem(20, as_factor=as_factor, n=40)
    y, ridges = 4 * features[:, 0, 0] + noise - 2, np.geomspace(1e-3, 1e3, 61)
    errors = [KernelRegression(kernel, y, ridge).loo_error for ridge in ridges]
    fit = KernelRegression(kernel, y, "loo")
    assert 0.99 * min(errors) < fit.loo_error <= min(errors) < 0.99 * min(errors[0], errors[-1])
    assert fit.loo_error == pytest.approx(KernelRegression(kernel, y, fit.ridge).loo_error)
    assert KernelRegression(kernel, y, ridges).ridge == ridges[np.argmin(errors)]


@pytest.mark.parametrize(
    "names",
    [np.array(["a", "b", "c"]), torch.tensor([3, 7, 50]), np.array([False, True])],
    ids=["text", "tensor", "two"],
)
def test_classes(names):
    kernel, features, _, tests = problem()
    index = np.arange(14) % len(names)
    fit, codes = KernelRegression(kernel, names[index], 0.1), np.eye(len(names))[index]
    found = fit.predict(kernel_of(tests, features))
    assert type(found) is type(names)
    assert (found == names[oracle.predict(features, codes, 0.1, False, tests).argmax(1)]).all()
    guesses = codes - oracle.loo_residuals(features, codes, 0.1, False)
    assert fit.loo_accuracy == np.mean(guesses.argmax(1) == index)


def test_integers_name_the_outputs_of_a_full_kernel():
    kernel, features, _, tests = problem(*FORMS["full"])
    y = np.arange(14) % 2 * 2
    exact = oracle.predict(features, np.eye(3)[y], 0.1, False, tests)
    assert_allclose(KernelRegression(kernel, y, 0.1).scores(kernel_of(tests, features)), exact)


def test_the_task_overrules_the_type():
    assert KernelRegression(np.eye(2), [1, 5], 3, task="regression").predict([[1.0, 1.0]]) == 1.5
    assert KernelRegression(np.eye(2), [1.0, 5.0], task="classification").predict([[0.0, 1]]) == 5


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_narrow_dtype_is_solved_in_float64(dtype, device):
    kernel, _, y, _ = problem()
    kernel = torch.from_numpy(kernel).to(device, dtype)
    fit = KernelRegression(kernel, y, 0.5, intercept=True)
    exact = KernelRegression(kernel.cpu().double(), y, 0.5, intercept=True)
    assert_allclose(fit.predict(kernel, 3).cpu(), exact.predict(kernel, 3))
    assert_allclose(fit.variance(kernel, kernel).cpu(), exact.variance(kernel, kernel))
    assert fit.loo_error == pytest.approx(exact.loo_error)


def test_an_input_that_requires_grad_is_told_that_it_gets_none():
    plain, tracked = torch.eye(3), torch.eye(3, requires_grad=True)
    fit = KernelRegression(plain, plain)
    calls = [
        lambda: KernelRegression(tracked, plain),
        lambda: KernelRegression(plain, tracked),
        lambda: fit.predict(tracked),
        lambda: fit.scores(tracked),
        lambda: fit.variance(plain, tracked),
        lambda: ridge_path(tracked, plain, [1]),
        lambda: learning_curve(tracked, plain, [1]),
    ]
    for call in calls:
        with pytest.warns(UserWarning, match="requires grad, but .* is detached") as caught:
            call()
        assert [warning.filename for warning in caught] == [__file__]
        with torch.no_grad():
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: KernelRegression(np.ones((2, 3)), [1.0, 2]), r"shape \(2, 3\)"),
        (lambda: KernelRegression(np.eye(2), [1.0]), "2 samples"),
        (lambda: KernelRegression(np.eye(2), [1, np.nan]), "nan"),
        (lambda: KernelRegression(np.eye(2), [1, None]), "label is missing"),
        (lambda: KernelRegression(np.eye(2), [1, 2], "gcv"), "choose from loo"),
        (lambda: KernelRegression(np.eye(2), [1, 2], -1), "ridge=-1"),
        (lambda: KernelRegression(np.ones((2, 2, 3, 3)), np.eye(2)), "3 outputs"),
        (lambda: KernelRegression(np.eye(2), [1, 2]).predict(np.ones((2, 3))), r"\(n_test, 2\)"),
        (lambda: KernelRegression(np.eye(2), [1, 2]).predict(np.eye(2), -1), "time=-1"),
        (lambda: KernelRegression(np.eye(2), [1, 2]).variance(np.eye(2), [1]), "prior has shape"),
        (lambda: KernelRegression([[1.0]], [0.5]).variance([[2.0]], [1.0]), "one Gram matrix"),
        (lambda: KernelRegression(np.eye(2), [1.0, 2]).loo_accuracy, "needs classes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
