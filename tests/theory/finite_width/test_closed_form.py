import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from nnrmt.activations import as_activation
from nnrmt.theory.finite_width.closed_form import ClosedForm
from nnrmt.theory.finite_width.pencil import Pencil
from nnrmt.theory.kernels import expected_kernels
from tests.theory.finite_width.networks import chain_of, kernel_of, rows


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ntk", [False, True])
def test_the_forecast_is_the_formula_with_plain_inverses(seed, ntk):
    x, x_test, y, target = rows("gaussian", 30, 9, dim=12, seed=seed)
    square, cross = (
        expected_kernels(as_activation("relu"), x, x2, ntk=ntk) for x2 in (None, x_test)
    )
    ridge, width = 10.0 ** -(seed + 0.5), [10, 30, 45, 300][seed]
    phi, k, identity = square.phi, cross.phi, torch.eye(30, dtype=torch.float64)
    fixed, k_fixed = (square.psi, cross.psi) if ntk else (0, 0)
    kappa = 1.0
    for _ in range(3000):
        q = torch.linalg.inv(phi + kappa * (fixed + ridge * identity))
        kappa = 1 + kappa * float((phi @ q).trace()) / width
    v = float(y.T @ q @ phi @ q @ y) / (width - float((phi @ q @ phi @ q).trace()))
    train = (ridge * kappa) ** 2 * (float(y.T @ q @ q @ y) + v * float((q @ phi @ q).trace())) / 30
    gains = q @ (k + kappa * k_fixed)
    spread = cross.phi_diagonal - ((2 * k - phi @ gains) * gains).sum(0)
    test = float((gains.T @ y - target).square().mean() + v * spread.mean())

    kernel = kernel_of("ntk" if ntk else "ck", chain_of(12, width), x, x_test)
    solved, _ = ClosedForm(kernel, y, ridge).solved(kernel)
    assert solved.forecast.errors(target) == pytest.approx((train, test), rel=1e-7)
    assert solved.dimension == pytest.approx(30 - ridge * kappa * float(q.trace()))


def test_a_white_population_gives_the_marchenko_pastur_edge():
    identity = torch.eye(50, dtype=torch.float64)
    assert Pencil(identity, 0.3 * identity).edge(200)[0] == pytest.approx(0.3 + 0.25)


def test_the_ntk_edge_is_that_of_an_eigendecomposition_at_every_t():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(40, 30)) / 30**0.5)
    phi, psi, _ = expected_kernels(as_activation("relu"), x, ntk=True)

    def z(t, width):
        a, u = np.linalg.eigh((t * phi + psi).numpy())
        weights = np.diag(u.T @ phi.numpy() @ u) / width
        return brentq(lambda z: (weights / (a - z)).sum() - (1 / t - 1), -1e5, a[0] - 1e-13)

    pencil = Pencil(phi, psi)
    for width in (640, 80, 20):
        assert pencil.edge(width)[0] == pytest.approx(
            max(z(t, width) for t in np.linspace(0.01, 0.99, 99)), rel=2e-3
        )
