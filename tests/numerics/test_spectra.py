import pytest
import torch

from nnrmt.numerics.spectra import power_iteration, rough_norm


def test_power_iteration_finds_the_eigenvalue_of_largest_size():
    matrix = torch.diag(torch.tensor([1.0, -3.0, 2.0], dtype=torch.float64))
    image = power_iteration(matrix.mv, torch.ones(3, dtype=torch.float64), 40)
    assert image.abs().tolist() == pytest.approx([0, 3, 0], abs=1e-5)
    assert 2.99 < rough_norm(matrix) <= 3
    assert rough_norm(0 * matrix) == 0
