"""What every operator owes. Inherit a class, and supply the fixture `pair`.

`pair` is the operator and its matrix, found independently. Beyond 512 rows the iterations run.
"""

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import aslinearoperator, cg, eigsh

from nnrmt import InputError, ks_distance


def assert_near(op, found, exact, slack=1):
    found, exact = (torch.as_tensor(part, dtype=torch.float64).cpu() for part in (found, exact))
    assert found.shape == exact.shape
    tolerance = slack * (1e-10 if op.torch_dtype == torch.float64 else 2e-5)
    assert (found - exact).norm() <= tolerance * exact.norm()


def draw(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def cosine(a, b):
    return float((a * b).sum() / a.norm() / b.norm())


class ProductContract:
    """For every operator, those between two sets of samples included."""

    @pytest.fixture
    def op(self, pair):
        return pair[0]

    @pytest.fixture
    def matrix(self, pair):
        return pair[1].cpu().double()

    @pytest.mark.parametrize("columns", [(), (1,), (3,)])
    def test_products(self, op, matrix, columns):
        v = draw(matrix.shape[1], *columns)
        product = op @ v
        assert op.shape == matrix.shape
        assert (product.dtype, product.device) == (op.torch_dtype, op.device)
        assert_near(op, product, matrix @ v)
        assert isinstance(op @ v.numpy(), np.ndarray)
        assert_near(op, op @ v.numpy(), matrix @ v)
        assert_near(op, aslinearoperator(op).dot(v.numpy()), matrix @ v)

    def test_columns(self, op, matrix):
        indices = [matrix.shape[1] - 1, 0, 2]
        assert_near(op, op.columns(torch.tensor(indices, device=op.device)), matrix[:, indices])

    def test_a_wrong_length_is_refused(self, op):
        with pytest.raises(InputError, match="has shape"):
            op @ torch.ones(op.shape[1] + 1)


class OperatorContract(ProductContract):
    """For the kernel of a set of samples with itself."""

    def test_diagonal_and_trace(self, op, matrix):
        assert_near(op, op.diagonal(), matrix.diagonal())
        assert_near(op, op.trace(), matrix.trace())

    def test_top(self, op, matrix):
        values, vectors = (part.cpu().double() for part in op.top(4))
        assert_near(op, values, torch.linalg.eigvalsh(matrix).flip(0)[:4])
        assert_near(op, matrix @ vectors, vectors * values, slack=10)
        assert_near(op, vectors.T @ vectors, torch.eye(4))

    def test_spectrum(self, op, matrix):
        exact, spectrum = torch.linalg.eigvalsh(matrix).numpy(), op.spectrum(0.05)
        assert spectrum.error <= 0.05
        distance = ks_distance(exact, spectrum, spectrum.resolution)
        assert distance <= max(spectrum.error, 1.01 / len(exact))
        assert ks_distance(3 * exact, spectrum, spectrum.resolution) > distance
        t = np.geomspace(spectrum.resolution, 2 * exact[-1], 200_000)
        mass = np.trapezoid(spectrum.pdf(t), t) + sum(mass for _, mass in spectrum.atoms)
        assert mass == pytest.approx(1, abs=0.01)

    def test_effective_rank_and_alignment(self, op, matrix):
        y = matrix @ draw(len(matrix), 2) + 1
        centring = torch.eye(len(y)).double() - 1 / len(y)
        centred = centring @ matrix @ centring, centring @ y @ y.T @ centring
        rank = float(matrix.trace() / matrix.norm()) ** 2
        # Four standard errors of the norm's estimate.
        assert op.effective_rank() == pytest.approx(rank, rel=0.02)
        assert op.alignment(y) == pytest.approx(cosine(matrix, y @ y.T), rel=0.01)
        assert op.alignment(y, centred=True) == pytest.approx(cosine(*centred), rel=0.01)

    def test_scipy_solvers(self, op, matrix):
        n, largest = len(matrix), torch.linalg.eigvalsh(matrix)[-1:]
        assert_near(op, eigsh(op, 1, v0=np.ones(n), return_eigenvectors=False), largest)
        shift, y = float(largest) * np.eye(n), draw(n).numpy()
        solution, failed = cg(op + aslinearoperator(shift), y, rtol=1e-11)
        assert not failed
        assert_near(op, solution, np.linalg.solve(matrix.numpy() + shift, y))
