"""Apple's mps has no float64, so that part of the work must move to the CPU."""

import pytest
import torch
from torch import nn

import nnrmt
from nnrmt.numerics.operators import FactorOperator
from tests.numerics.operators.contract import draw
from tests.numerics.operators.planted import MatrixFree, N

pytestmark = pytest.mark.mps
X, Y = draw(N, 7).float().split([6, 1], 1)


def assert_near(found, exact):
    assert (found.cpu() - exact.cpu()).norm() < 1e-3 * exact.cpu().norm()


@pytest.mark.parametrize("precision", ["auto", "float32", "float64"])
def test_streamed_kernels(precision):
    x = X[:9].to("mps")
    (found,) = nnrmt.stream_kernels("tanh", x, [50], ntk=True, precision=precision)
    assert found.ntk.device == x.device
    assert_near(found.ntk, nnrmt.TwoLayerNet(6, 50, "tanh", device="mps").ntk(x))


def test_regression_and_operators():
    x, y = X.to("mps"), Y.to("mps")
    (exact,) = nnrmt.ridge_path(X @ X.T, Y, [1])
    assert_near(nnrmt.ridge_path(x @ x.T, y, [1, 2])[0].coefficients, exact.coefficients)
    for kernel in (FactorOperator(x), MatrixFree(x @ x.T)):
        assert_near(nnrmt.KernelRegression(kernel, y, 1).predict(x @ x.T), Y - exact.residuals)
        assert_near(kernel.top(2)[0], torch.linalg.svdvals(X)[:2] ** 2)
        assert kernel.spectrum(0.1).cdf(1) == pytest.approx(1 - 6 / N, abs=0.01)


@pytest.mark.parametrize("matrix_free", [False, True])
def test_the_monitor(matrix_free):
    model, options = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1)), {"weights": True}
    exact = nnrmt.KernelMonitor(model, X[:6], Y[:6], **options).log(0)
    on_mps = model.to("mps"), X[:6].to("mps"), Y[:6].to("mps")
    found = nnrmt.KernelMonitor(*on_mps, matrix_free=matrix_free, **options).log(0)
    assert found == pytest.approx(exact, rel=1e-4, abs=1e-5, nan_ok=True)
