import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from nnrmt.activations import as_activation
from nnrmt.theory.extremes import smallest_of_ntk
from nnrmt.theory.kernels import expected_kernels


def test_a_white_population_gives_the_marchenko_pastur_edge():
    identity = torch.eye(50, dtype=torch.float64)
    assert smallest_of_ntk(identity, 0.3 * identity, [200])[200] == pytest.approx(0.3 + 0.25)


def test_the_ntk_edge_is_that_of_an_eigendecomposition_at_every_t():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(40, 30)) / 30**0.5)
    phi, psi, _ = expected_kernels(as_activation("relu"), x, ntk=True)

    def z(t, width):
        a, u = np.linalg.eigh((t * phi + psi).numpy())
        weights = np.diag(u.T @ phi.numpy() @ u) / width
        return brentq(lambda z: (weights / (a - z)).sum() - (1 / t - 1), -1e5, a[0] - 1e-13)

    for width, edge in smallest_of_ntk(phi, psi, [20, 80, 640]).items():
        assert edge == pytest.approx(
            max(z(t, width) for t in np.linspace(0.01, 0.99, 99)), rel=2e-3
        )
