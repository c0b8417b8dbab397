import numpy as np
import pytest
import torch

from nnrmt.empirical.measures import ranked
from nnrmt.numerics.operators import DenseOperator


@pytest.mark.parametrize("wrap", [torch.clone, DenseOperator, torch.linalg.eigh])
def test_a_share_counts_all_the_columns_and_is_empty_between_equal_eigenvalues(wrap):
    kernel = torch.tensor([1.0, 5, 1, 0.5]).double().diag()
    y = torch.tensor([[1.0, 0], [1, 2], [0, 1], [0, 3]])
    found = ranked(wrap(kernel), y, ranks=9)
    assert found["eigenvalue"] == pytest.approx([5, 1, 1, 0.5])
    assert found["label_share"] == pytest.approx([5 / 16, np.nan, 7 / 16, 1], nan_ok=True)
