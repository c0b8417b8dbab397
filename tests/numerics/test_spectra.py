import pytest
import torch

from nnrmt import InputError
from nnrmt.numerics.spectra import can_diagonalise, eigenpairs, power_iteration, rough_norm


def test_power_iteration_finds_the_eigenvalue_of_largest_size():
    matrix = torch.diag(torch.tensor([1.0, -3.0, 2.0], dtype=torch.float64))
    image = power_iteration(matrix.mv, torch.ones(3, dtype=torch.float64), 40)
    assert image.abs().tolist() == pytest.approx([0, 3, 0], abs=1e-5)
    assert 2.99 < rough_norm(matrix) <= 3
    assert rough_norm(0 * matrix) == 0


def test_eigenvectors_are_refused_where_their_workspace_overflows_32_bits():
    for n in (32_766, 32_767):
        assert can_diagonalise(n) == (2 * n**2 + 6 * n + 1 < 2**31)
    assert not can_diagonalise(30_000, torch.device("cuda"))
    with pytest.raises(InputError, match="32,767 rows"):
        eigenpairs(torch.zeros(1, 1).expand(32_767, 32_767))
