import pytest
import torch
from sklearn.datasets import load_breast_cancer, load_digits
from torch import nn

from nnrmt import AccuracyError, InputError, KernelRegression, empirical_ntk, ntk_operator
from tests.numerics.operators.contract import draw
from tests.numerics.operators.planted import MatrixFree, N, planted, ranks

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def problem():
    """The training kernel, the cross kernel, the test kernel, and labels with a column of zeros."""
    whole = planted(100 * ranks(N + 5) ** -1.5) + 0.1
    return (
        whole[:N, :N],
        whole[N:, :N],
        whole[N:, N:],
        (draw(N, 3) + 1) * torch.tensor([1, 1e-6, 0]),
    )


@pytest.mark.parametrize(
    ("dtype", "device", "intercept", "tolerance"),
    [
        (torch.float64, "cpu", False, 1e-8),
        (torch.float64, "cpu", True, 1e-8),
        (torch.float32, "cpu", True, 1e-3),
        pytest.param(torch.float32, "cuda", True, 1e-3, marks=pytest.mark.cuda),
    ],
)
def test_an_operator_gives_the_dense_fit(problem, dtype, device, intercept, tolerance):
    kernel, cross, prior, y = problem
    dense = KernelRegression(kernel, y, 0.01, intercept=intercept)
    free = KernelRegression(MatrixFree(kernel.to(device, dtype)), y, 0.01, intercept=intercept)
    found = free.predict(MatrixFree(cross.to(device, dtype), symmetric=False)).cpu()
    exact = dense.predict(cross)
    assert ((found - exact).norm(dim=0) <= tolerance * exact.norm(dim=0)).all()
    assert free.train_error == pytest.approx(dense.train_error, rel=tolerance)
    variances = free.variance(cross, MatrixFree(prior)).cpu()
    torch.testing.assert_close(variances, dense.variance(cross, prior), rtol=tolerance, atol=0)


def test_the_preconditioner_takes_in_a_kernel_of_low_rank():
    kernel = MatrixFree(planted(1e4 * ranks() ** -2 * (ranks() <= 40)))
    KernelRegression(kernel, draw(N), 0.01, max_iterations=3)
    assert kernel.products < 70


@pytest.mark.parametrize(
    ("dtype", "options", "remedy"),
    [
        (torch.float64, {"max_iterations": 2}, "raise max_iterations"),
        (torch.float32, {"tolerance": 1e-9}, "dtype=torch.float64.*raise tolerance"),
    ],
)
def test_a_solve_that_falls_short_is_refused(problem, dtype, options, remedy):
    with pytest.raises(AccuracyError, match=f"not converged.*{remedy}"):
        KernelRegression(MatrixFree(problem[0].to(dtype)), problem[3], **options)


def test_a_singular_kernel_without_a_ridge_is_refused():
    with pytest.raises(AccuracyError, match="not converged"):
        KernelRegression(MatrixFree(planted(1.0 * (ranks() < 9))), draw(N), 0, max_iterations=30)


def test_the_training_error_is_that_of_the_coefficients(problem):
    kernel, y = problem[0], problem[3][:, 0]
    fit = KernelRegression(MatrixFree(kernel), y, 1e-4, tolerance=0.2)
    true = float((y - kernel @ fit.coefficients).square().mean())
    assert fit.train_error == pytest.approx(true)
    assert true > 2 * (1e-4 * fit.coefficients).square().mean()


def test_an_unscaled_table_is_refused_in_float32_and_fitted_in_float64():
    x, y = (torch.from_numpy(part).double() for part in load_breast_cancer(return_X_y=True))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(30, 8), nn.ReLU(), nn.Linear(8, 1))
    with pytest.raises(AccuracyError, match=r"not converged.*dtype=torch.float64"):
        KernelRegression(ntk_operator(model, x.float()), y, max_iterations=100)
    free, dense = (KernelRegression(of(model, x), y) for of in (ntk_operator, empirical_ntk))
    assert free.train_error == pytest.approx(dense.train_error, rel=1e-4)


def test_rounding_that_moves_no_prediction_is_accepted():
    x, y = (torch.from_numpy(part) for part in load_digits(return_X_y=True))
    x, tests, y = x[:680] / 16, x[680:700] / 16, y[:680]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 1))
    kernel, cross = ntk_operator(model, x.float()), empirical_ntk(model, tests, x)
    exact = KernelRegression(empirical_ntk(model, x), y).scores(cross)
    assert (KernelRegression(kernel, y).scores(cross) - exact).norm() < 0.01 * exact.norm()
    with pytest.raises(AccuracyError, match="raise tolerance"):
        KernelRegression(kernel, y, tolerance=1e-5)


def test_what_products_cannot_give_is_refused(problem):
    kernel, cross, _, y = problem
    fit = KernelRegression(MatrixFree(kernel), y, 10)
    for call in (
        lambda: fit.loo_error,
        lambda: fit.predict(cross, time=1),
        lambda: KernelRegression(MatrixFree(kernel), y, "loo"),
    ):
        with pytest.raises(InputError, match="gives only products"):
            call()


def test_a_small_operator_gives_everything(problem):
    kernel, y = problem[0][:30, :30], problem[3][:30]
    exact = KernelRegression(kernel, y, "loo").loo_error
    assert KernelRegression(MatrixFree(kernel), y, "loo").loo_error == pytest.approx(exact)
