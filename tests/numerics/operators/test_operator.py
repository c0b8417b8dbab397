import pytest
import torch

from nnrmt.numerics.operators import DenseOperator, FactorOperator
from tests.numerics.operators.contract import OperatorContract, ProductContract, draw
from tests.numerics.operators.planted import MatrixFree, N, ranks

KINDS = {
    "dense": lambda factor: DenseOperator(factor @ factor.T),
    "factor": FactorOperator,
    "free": lambda factor: MatrixFree(factor @ factor.T),
}
CASES = [
    ("dense", 40, 60, torch.float64, "cpu"),
    ("factor", 40, 3, torch.float64, "cpu"),
    ("factor", N, 50, torch.float32, "cpu"),
    ("factor", 40, 60, torch.float64, "cpu"),
    ("free", 40, 60, torch.float32, "cpu"),
    ("free", N, 2 * N, torch.float64, "cpu"),
    ("free", N, 200, torch.float32, "cpu"),
    pytest.param(("factor", 40, 9, torch.float32, "cuda"), marks=pytest.mark.cuda),
    pytest.param(("free", N, 50, torch.float32, "cuda"), marks=pytest.mark.cuda),
]


def test_the_spectrum_is_exact_where_that_takes_fewer_products():
    op = MatrixFree(torch.diag(1 + ranks() / N))
    assert op.spectrum(0.1).eigenvalues is None and op.products < N
    assert op.spectrum().eigenvalues == pytest.approx(1 + ranks().numpy() / N)


@pytest.mark.usefixtures("always_estimating")
class TestSymmetric(OperatorContract):
    @pytest.fixture(params=CASES, ids=str)
    def pair(self, request):
        kind, n, width, dtype, device = request.param
        factor = (draw(n, width) + 0.3) / ranks(width).sqrt()
        return KINDS[kind](factor.to(device, dtype)), factor @ factor.T


class TestRectangular(ProductContract):
    @pytest.fixture(params=["dense", "factor", "free"])
    def pair(self, request):
        left, right = draw(12, 4).split([7, 5])
        operators = {
            "dense": DenseOperator(left @ right.T, symmetric=False),
            "factor": FactorOperator(left, right),
            "free": MatrixFree(left @ right.T, symmetric=False),
        }
        return operators[request.param], left @ right.T
