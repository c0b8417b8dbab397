import pytest
import torch

from nnrmt import AccuracyWarning, InputError, KernelRegression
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
        (torch.float32, {"tolerance": 1e-9}, "use float64"),
    ],
)
def test_a_solve_that_falls_short_warns(problem, dtype, options, remedy):
    with pytest.warns(AccuracyWarning, match=f"not converged.*{remedy}"):
        KernelRegression(MatrixFree(problem[0].to(dtype)), problem[3], **options)


def test_a_singular_kernel_without_a_ridge_warns():
    with pytest.warns(AccuracyWarning, match="not converged"):
        KernelRegression(MatrixFree(planted(1.0 * (ranks() < 9))), draw(N), 0, max_iterations=30)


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
