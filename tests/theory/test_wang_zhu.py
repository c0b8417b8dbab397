import math

import numpy as np
import pytest
import torch

import nnrmt
from nnrmt import Activation, expected_ck, expected_ntk, phi0, psi0
from nnrmt.activations import as_activation
from nnrmt.theory.answers import Refusal
from nnrmt.theory.chain import Chain
from nnrmt.theory.wang_zhu import HermiteKernel, Orthonormality, TailBound, TwoLayerKernel
from tests.activations.oracle import FORMULAS, Formula

X = np.random.default_rng(0).normal(size=(6, 9)) / 3
UNIT = torch.eye(4, dtype=torch.float64)


def two_layer(activation, kernel="ck", x=UNIT):
    chain = Chain.mlp(x.shape[1], [1], as_activation(activation))
    return TwoLayerKernel.of(chain, kernel, x, Orthonormality.of(x), mean=None)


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
    floors = [two_layer(name, kernel).floor for kernel in ("ck", "ntk")]
    assert floors == pytest.approx([ck, ntk], abs=1e-8)


def test_linearised_kernels():
    b2, a = 0.85642927522**2, 1.4669422069
    expected = {"ck": (b2, 1 - b2), "psi": (b2, a - b2), "ntk": (2 * b2, 1 + a - 2 * b2)}
    for kernel, pair in expected.items():
        assert HermiteKernel.of(
            as_activation("relu"), kernel != "psi", kernel != "ck"
        ).linearised() == pytest.approx(pair)


def test_the_result_has_the_dtype_of_the_input():
    x = X.astype(np.float32)
    assert phi0("relu", x).dtype == psi0("relu", x).dtype == torch.float32


def test_epsilon_and_b_of_rows_that_can_be_checked_by_hand():
    rows = Orthonormality.of(torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.0, 0.0]]).double())
    assert (rows.epsilon, rows.b, rows.n_epsilon4) == pytest.approx((1, 1.6**0.5, 3))
    for long in Orthonormality.of(3 * UNIT), Orthonormality.of(UNIT).stretched(3):
        assert (long.epsilon, long.b) == pytest.approx((2, math.sqrt(4 * 2**2)))


@pytest.mark.parametrize(
    ("activation", "x", "cause"),
    [
        ("relu", 3 * UNIT, "nearly orthonormal"),
        ("quadratic", UNIT, "not Lipschitz"),
        (Activation("relu", normalize=False), UNIT, "not centred"),
    ],
)
def test_what_is_outside_the_assumptions_is_named(activation, x, cause):
    two_layer("relu").require_assumptions()
    with pytest.raises(Refusal, match=cause):
        two_layer(activation, x=x).require_assumptions()


@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_the_smallest_constant_is_where_the_bound_begins_to_hold(offset):
    deviations = np.random.default_rng(0).laplace(size=500)
    t = np.abs(deviations)
    tail = (t[:, None] <= t).mean(1)

    def holds(constant):
        exponent = np.minimum(t**2 / (8 if offset else 4) / 0.4**2, t / 0.3)
        extra = 2 * np.exp(-(t**2) / offset) if offset else 0
        return (tail <= 2 * np.exp(-exponent / constant) + extra).all()

    least = TailBound(0.4, 0.3, offset).smallest_constant(deviations)
    assert holds(1.0001 * least) and not holds(0.9999 * least)


def test_the_mean_of_y_enters_only_off_the_unit_sphere():
    relu, identity = as_activation("relu"), torch.eye(4, dtype=torch.float64)
    lipschitz = 1 / 0.5838193701
    on, off = TailBound.of(relu, identity, 3 * identity), TailBound.of(relu, 2 * identity, identity)
    assert (on.scale, on.step, on.offset) == pytest.approx((6 * lipschitz**2, 3 * lipschitz**2, 0))
    assert off.offset == pytest.approx(32 * 4 * lipschitz**2 * 4 * (0.3989422804 * lipschitz) ** 2)


@pytest.mark.parametrize(
    ("c", "ridge", "train", "test"),
    [
        (0.5, 1e-3, 1.4111594165e-05, 2.885105758),
        (1, 1e-3, 0.00024411399498, 3.6086717042),
        (2, 1e-3, 0.0017675070027, 0.9385669033),
        (1, 1e-6, 2.6676790184e-10, 3.7188683281),
        (2, 1.0, 1.0038002134, 1.0525498054),
    ],
)
def test_limit_meets_the_reference_values(c, ridge, train, test):
    found = nnrmt.ridge_limit("sigmoid", c, ridge, signal=2, noise=1)
    assert found == pytest.approx((train, test), rel=1e-7)


def test_limit_of_a_linear_activation_without_ridge_is_least_squares():
    errors = {c: nnrmt.ridge_limit("linear", c, 0, signal=2, noise=1) for c in (0.5, 3)}
    assert errors[3] == pytest.approx((1 - 1 / 3, 1 / (3 - 1)))
    assert errors[0.5] == pytest.approx((0, 4 * (1 - 0.5) + 0.5 / (1 - 0.5)))


def test_an_even_activation_learns_nothing_of_a_linear_target():
    assert nnrmt.ridge_limit("cos", 2, 0.1, signal=2, noise=1).test == pytest.approx(4)
