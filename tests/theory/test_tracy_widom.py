import numpy as np
import pytest

from nnrmt.theory.tracy_widom import Extreme, at_edge, larger


@pytest.mark.parametrize("side", [-1, 1])
def test_a_wigner_matrix_ends_inside_the_semicircle(side):
    n, draws = 40, 1000
    entries = np.random.default_rng(0).normal(size=(draws, n, n))
    spectra = np.linalg.eigvalsh((entries + entries.mT) / np.sqrt(2 * n))
    ends = spectra[:, 0 if side < 0 else -1]
    predicted = at_edge(2 * side, 1.0, n, side)
    assert predicted.mean == pytest.approx(ends.mean(), rel=0.01)
    assert predicted.std == pytest.approx(ends.std(), rel=0.1)
    assert 2 * side != pytest.approx(ends.mean(), rel=0.04)


@pytest.mark.parametrize("covariance", [-0.15, 0.0, 0.1])
def test_the_larger_of_two_gaussians(covariance):
    law = [1.0, 1.2], [[0.25, covariance], [covariance, 0.16]]
    sample = np.random.default_rng(0).multivariate_normal(*law, 200_000).max(axis=1)
    found = larger(Extreme(1.0, 0.5), Extreme(1.2, 0.4), covariance)
    assert found == pytest.approx((sample.mean(), sample.std()), rel=0.01)
