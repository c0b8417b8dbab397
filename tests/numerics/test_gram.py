"""Triangular Gram products against whole ones in NumPy."""

import numpy as np
import pytest
import torch

from nnrmt.numerics.gram import GramSum, gram, lower_tiles, mirror_
from nnrmt.numerics.products import products_for

CPU = torch.device("cpu")


def features(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


@pytest.mark.parametrize("n", [1, 64, 65, 128, 129, 1001])
@pytest.mark.parametrize(("leaf", "panel"), [(64, 64), (128, 64), (1, 1), (19, 1)])
def test_tiles_cover_the_lower_triangle_once(n, leaf, panel):
    count = np.zeros((n, n), int)
    for rows, columns in lower_tiles(0, n, leaf, panel):
        count[rows, columns] += 1
    assert (count[np.tril_indices(n)] == 1).all()
    assert not np.triu(count, leaf).any()


@pytest.mark.parametrize("n", [1, 5, 301])
def test_mirror_ignores_what_was_above_the_diagonal(n):
    lower = np.tril(features(n, n).numpy())
    matrix = torch.from_numpy(lower + np.triu(np.full((n, n), np.nan), 1))
    assert np.array_equal(mirror_(matrix), lower + np.tril(lower, -1).T)


@pytest.mark.parametrize("n", [1, 17, 301])
def test_gram(n):
    f, others = features(n, 9), features(4, 9, seed=1)
    square = gram(f)
    assert torch.equal(square, square.T)
    np.testing.assert_allclose(square, f.numpy() @ f.numpy().T, rtol=0, atol=1e-13)
    np.testing.assert_allclose(gram(f, others), f.numpy() @ others.numpy().T, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("rows", "n"), [(1, 1), (301, 301), (320, 301), (200, 3)])
@pytest.mark.parametrize(
    ("precisions", "tolerance"),
    [(["float64"], 1e-14), (["float32"], 2e-6), (["float64", "float32", "half"], 2e-3)],
)
def test_a_sum_can_be_read_at_any_point(rows, n, precisions, tolerance):
    f, total = features(rows, 200), GramSum(rows, n, CPU)
    for index, block in enumerate(f.split(5, dim=1)):
        products = products_for(precisions[index % len(precisions)], CPU)
        total.add(products.operand(block), products)
        if (count := 5 * (index + 1)) in (5, 15, 200):
            seen = f.numpy()[:, :count]
            expected, mean = seen @ seen[:n].T / count, total.mean(count)
            assert mean.dtype == torch.float64 and torch.equal(mean[:n], mean[:n].T)
            np.testing.assert_allclose(mean, expected, rtol=0, atol=tolerance * expected.max())


def test_the_error_of_a_float32_sum_does_not_grow_with_its_length():
    """Summed in float32 alone, these equal terms would be off by 4e-5."""
    total, products = GramSum(1, 1, CPU), products_for("float32", CPU)
    block = products.operand(torch.tensor([[0.1]]))
    for _ in range(5000):
        total.add(block, products)
    assert float(total.mean(5000)) == pytest.approx(0.01, rel=16 * 2**-24)
