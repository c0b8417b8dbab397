import numpy as np
import pytest
import torch

from nnrmt import Activation, expected_ck, expected_ntk, phi0, psi0
from nnrmt.activations import as_activation
from nnrmt.theory.approximations import eigenvalue_floor, hermite_polynomial
from tests.activations.oracle import FORMULAS, Formula

X = np.random.default_rng(0).normal(size=(6, 9)) / 3


@pytest.mark.parametrize("name", ["relu", "tanh", "cos", "linear"])
def test_the_written_formulas(name):
    sigma, gram, identity = FORMULAS[name].normalised(), X @ X.T, np.eye(len(X))
    zeta = np.array([sigma.zeta(k) for k in range(4)])
    eta = np.array([Formula(sigma.slope, kinks=sigma.kinks).zeta(k) for k in range(3)])
    a = sigma.mean(lambda z: sigma.slope(z) ** 2)
    mu = np.sqrt(2) * zeta[2] * (np.linalg.norm(X, axis=1) - 1)
    phi = sum(zeta[k] ** 2 * gram**k for k in (1, 2, 3)) + (1 - zeta @ zeta) * identity
    psi = sum(eta[k] ** 2 * gram ** (k + 1) for k in range(3)) + (a - eta @ eta) * identity
    np.testing.assert_allclose(phi0(name, X), np.outer(mu, mu) + phi, atol=1e-9)
    np.testing.assert_allclose(psi0(name, X), psi, atol=1e-9)


@pytest.mark.parametrize("normalize", [True, False])
def test_they_are_exact_on_orthonormal_rows(normalize):
    act, x = Activation("gelu", normalize=normalize), torch.eye(4, dtype=torch.float64)
    torch.testing.assert_close(phi0(act, x), expected_ck(act, x), rtol=0, atol=1e-9)
    torch.testing.assert_close(phi0(act, x) + psi0(act, x), expected_ntk(act, x), rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "ck", "ntk"),
    [
        ("relu", 0.033057793076, 0.26652889654),
        ("tanh", 0.013649002351, 0.079694086589),
        ("arctan", 0.008067230176, 0.04805882534),
        ("sigmoid", 0.00087429713451, 0.0045496152259),
        ("cos", 0.079326405792, 0.32260622532),
        ("quadratic", 0, 0),
    ],
)
def test_reference_floors(name, ck, ntk):
    floors = [eigenvalue_floor(as_activation(name), kernel) for kernel in ("ck", "ntk")]
    assert floors == pytest.approx([ck, ntk], abs=1e-8)


def test_linearised_kernels():
    b2, a = 0.85642927522**2, 1.4669422069
    expected = {"ck": (b2, 1 - b2), "psi": (b2, a - b2), "ntk": (2 * b2, 1 + a - 2 * b2)}
    for kernel, pair in expected.items():
        assert hermite_polynomial(as_activation("relu"), kernel).linearised() == pytest.approx(pair)


def test_the_result_has_the_dtype_of_the_input():
    x = X.astype(np.float32)
    assert phi0("relu", x).dtype == psi0("relu", x).dtype == torch.float32
