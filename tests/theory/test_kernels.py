import math
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional

from nnrmt import MLP, Activation, InputError, expected_ck, expected_ntk, phi0, psi0
from tests.activations.oracle import FORMULAS, Formula, clipped
from tests.theory import oracle

# norm1, norm2 and ρ; then E f(u)f(v) and E f′(u)f′(v) at each.
PAIRS = [(1, 1, 0.03), (0.7, 1.3, 0.6), (1, 1, 0.999), (0.7, 1.3, 1), (2, 1, -0.98), (8, 5, 0.9)]
PAIR_MEANS = {
    torch.tanh: (
        [0.011006969933, 0.2072571044, 0.39383023742, 0.35999547709, -0.48042434072, 0.68522105601],
        [0.36693867093, 0.39535786085, 0.4641032156, 0.45334996457, 0.31396868927, 0.032852753823],
    ),
    torch.relu: (
        [0.16672656819, 0.30828414333, 0.49950474532, 0.455, 0.00084967793059, 18.190767977],
        [0.25477536478, 0.35241638235, 0.4928817813, 0.5, 0.031884280429, 0.42821685344],
    ),
    functional.hardtanh: (
        [0.013983002367, 0.2645079742, 0.51538161755, 0.45981218521, -0.58390353169, 0.70094108811],
        [0.466170364, 0.50856183875, 0.67405537614, 0.55824367258, 0.38268307503, 0.034819519669],
    ),
}
CUSTOM = {
    "clamp": (lambda z: z.clamp(-0.3, 2.1), clipped(-0.3, 2.1)),
    "relu6": (torch.nn.ReLU6(inplace=True), clipped(0, 6)),
    "squared relu": (
        lambda z: z.relu() ** 2,
        Formula(lambda z: np.maximum(z, 0) ** 2, lambda z: 2 * np.maximum(z, 0), (0,)),
    ),
    "undefined slope at 0": (
        lambda z: (z * z).sqrt() + z.tanh(),
        Formula(lambda z: abs(z) + np.tanh(z), lambda z: np.sign(z) + np.cosh(z) ** -2, (0,)),
    ),
}


def polar(*points):
    return np.array([[norm * math.cos(angle), norm * math.sin(angle)] for norm, angle in points])


LEFT = polar((0, 0), (1, 0), (10, 0))
RIGHT = polar((1, 0), (1, 1e-9), (10, 1e-4), (0.5, 0.1), (3, 1), (1e-3, 2), (2, 3.14), (10, np.pi))
CLOUD = np.random.default_rng(0).normal(size=(3, 5)) / 2


def assert_square_and_cross(kernel, activation, exact, tolerance):
    """To `tolerance`, relative to the diagonal where that exceeds 1."""
    n, square = len(LEFT), kernel(activation, np.r_[LEFT, RIGHT])
    assert torch.equal(square, square.T)
    size = square.diagonal().clamp_min(1).sqrt().numpy()
    for found in (square[:n, n:], kernel(activation, LEFT, RIGHT)):
        assert (abs(found.numpy() - exact) / np.outer(size[:n], size[n:])).max() < tolerance


@pytest.mark.parametrize("function", PAIR_MEANS, ids=lambda function: function.__name__)
def test_reference_pair_means(function):
    act = Activation(function, normalize=False)
    for (s, t, rho), value, slope in zip(PAIRS, *PAIR_MEANS[function], strict=True):
        x, x2 = polar((s, 0)), polar((t, math.acos(rho)))
        phi, theta = expected_ck(act, x, x2).item(), expected_ntk(act, x, x2).item()
        assert [phi, (theta - phi) / (s * t * rho)] == pytest.approx([value, slope], abs=1e-6)


@pytest.mark.parametrize("name", FORMULAS)
def test_built_ins_at_every_norm_and_angle(name):
    phi, theta = oracle.shallow_kernels(FORMULAS[name].normalised(), LEFT, RIGHT)
    assert_square_and_cross(expected_ck, name, phi, 1e-8)
    assert_square_and_cross(expected_ntk, name, theta, 1e-8)


@pytest.mark.parametrize("name", CUSTOM)
def test_custom_functions_at_every_norm_and_angle(name):
    act, formula = Activation(CUSTOM[name][0]), CUSTOM[name][1]
    phi, theta = oracle.shallow_kernels(formula.normalised(), LEFT, RIGHT)
    assert_square_and_cross(expected_ck, act, phi, 1e-5)
    assert_square_and_cross(expected_ntk, act, theta, 1e-5)


@pytest.mark.parametrize("at", [0, 0.37])
def test_jumps_at_every_norm_and_angle(at):
    def function(z):
        return (z > at) + z / 3 + abs(z) / 5

    phi = oracle.layer(function, [at], LEFT, RIGHT)
    assert_square_and_cross(expected_ck, Activation(function, normalize=False), phi, 1e-5)


@pytest.mark.parametrize(("dim", "offset"), [(3, 0), (50, 0), (20, 3)])
def test_a_whole_matrix_against_the_closed_form_for_erf(dim, offset):
    x = (np.random.default_rng(dim).normal(size=(700, dim)) + offset) / math.sqrt(dim)
    gram, act = x @ x.T, Activation("erf", normalize=False)
    spread = np.outer(1 + 2 * gram.diagonal(), 1 + 2 * gram.diagonal())
    phi = 2 / np.pi * np.arcsin(2 * gram / np.sqrt(spread))
    theta = phi + gram * 4 / np.pi / np.sqrt(spread - 4 * gram**2)
    np.testing.assert_allclose(expected_ntk(act, x), theta, rtol=0, atol=1e-8)
    np.testing.assert_allclose(expected_ck(act, x[:150], x), phi[:150], rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("activation", "formula"),
    [
        ("relu", FORMULAS["relu"]),
        ("tanh", FORMULAS["tanh"]),
        (Activation(CUSTOM["clamp"][0]), CUSTOM["clamp"][1]),
    ],
    ids=["relu", "tanh", "clamp"],
)
def test_depth_against_an_independent_recursion(activation, formula):
    x = np.r_[CLOUD, CLOUD[:1] + 1e-3]
    phi, theta = oracle.deep_kernels(formula.normalised(), x, 3)
    np.testing.assert_allclose(expected_ck(activation, x, depth=3), phi, atol=1e-5)
    np.testing.assert_allclose(expected_ntk(activation, x, depth=3), theta, atol=1e-5)
    np.testing.assert_allclose(expected_ntk(activation, x[:2], x, depth=3), theta[:2], atol=1e-5)


def test_a_duplicate_row_keeps_the_value_of_the_diagonal_at_depth():
    step = Activation(lambda z: z > 0.3)
    diagonal = expected_ck(step, CLOUD[:1], depth=4).item()
    phi = expected_ck(step, CLOUD, CLOUD[[0, 0]], depth=4)
    assert phi[0].tolist() == pytest.approx([diagonal, diagonal], abs=1e-9)


@pytest.mark.parametrize(("method", "kernel"), [(MLP.ck, expected_ck), (MLP.ntk, expected_ntk)])
def test_depth_against_wide_networks(method, kernel):
    x = torch.from_numpy(CLOUD)
    draws = torch.stack([method(MLP(5, [512, 512], "tanh", seed), x) for seed in range(24)])
    mean, standard_error = draws.mean(0), draws.std(0) / math.sqrt(len(draws))
    assert ((mean - kernel("tanh", x, depth=2)).abs() < 4 * standard_error).all()
    assert ((mean - kernel("tanh", x, depth=1)).abs() > 4 * standard_error).any()


@pytest.mark.parametrize("kernel", [expected_ck, expected_ntk])
def test_the_result_has_the_dtype_of_the_input(kernel):
    x = torch.from_numpy(CLOUD).float()
    torch.testing.assert_close(kernel("tanh", x), kernel("tanh", CLOUD).float())
    assert kernel("tanh", CLOUD, x).dtype == torch.float64


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("relu", CLOUD[0]), "shape"),
        (("relu", CLOUD * np.nan), "nan"),
        (("relu", CLOUD, CLOUD[:, :2]), "columns"),
        (("relu", CLOUD, None, 0), "depth=0"),
        ((Activation(lambda z: z.sin() / z), LEFT), "row of norm 0"),
        ((Activation(torch.exp), 1.35 * LEFT), "norm 13.5"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        expected_ck(*arguments)


@pytest.mark.parametrize("kernel", [expected_ck, expected_ntk])
def test_a_kernel_that_overflows_its_dtype_is_refused(kernel):
    x = torch.from_numpy(CLOUD)
    with pytest.raises(InputError, match=r"overflows torch\.float32.*pass x in float64"):
        kernel("relu", 1e20 * x.float())
    assert kernel("relu", 1e20 * x).isfinite().all()
    with pytest.raises(InputError, match="overflows float64"):
        kernel(Activation(lambda z: 1e5 * z.relu(), normalize=False), x, depth=40)


@pytest.mark.parametrize("kernel", [expected_ck, expected_ntk, phi0, psi0])
def test_a_bare_function_that_normalising_would_change_is_refused(kernel):
    spellings = r"Activation\(f, normalize=False\).*Activation\(f\)"
    for function in (torch.relu, torch.nn.Tanh(), lambda z: z + 0.001):
        with pytest.raises(InputError, match=spellings):
            kernel(function, CLOUD)
    bare = kernel(lambda z: (z * z - 1) / 2**0.5, CLOUD)
    torch.testing.assert_close(bare, kernel("quadratic", CLOUD))


def test_the_two_spellings_of_relu():
    plain, x = Activation(torch.relu, normalize=False), np.eye(2)
    assert expected_ck(plain, x)[0].tolist() == pytest.approx([1 / 2, 1 / (2 * math.pi)])
    assert expected_ck(Activation(torch.relu), x)[0].tolist() == pytest.approx([1, 0], abs=1e-9)


@pytest.mark.parametrize("kernel", [expected_ck, expected_ntk, phi0, psi0])
def test_a_gradient_is_not_dropped_in_silence(kernel):
    x = torch.tensor(CLOUD, requires_grad=True)
    with pytest.warns(UserWarning, match="x requires grad"):
        assert not kernel("tanh", x).requires_grad
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        kernel("tanh", x)


def test_a_deep_relu_network_keeps_its_exact_diagonal():
    relu = Activation(lambda z: 2**0.5 * z.relu(), normalize=False)
    diagonal = expected_ntk(relu, CLOUD, depth=400).diag()
    np.testing.assert_allclose(diagonal, 401 * np.square(CLOUD).sum(1), rtol=1e-11)
