"""The closed forms of one layer, against networks that NumPy draws."""

import functools

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import nnrmt
from nnrmt.activations.builtin import cos
from nnrmt.theory.answers import Refusal, require
from nnrmt.theory.assumptions import Answers
from nnrmt.theory.one_layer import Neuron, OneLayer
from nnrmt.theory.one_layer.turning_points import centred_edge, raw_edge

RELU = nnrmt.Activation("relu")


def gaussian_rows(n, dim):
    return np.random.default_rng(0).normal(size=(n, dim)) / dim**0.5


def digits(n):
    x = load_digits().data[:: 1797 // n][:n]
    return (x - x.mean(0)) / np.linalg.norm(x - x.mean(0), axis=1, keepdims=True)


def layer_on(x, activation=RELU, weights="gaussian"):
    x = torch.from_numpy(x)
    phi, ntk = nnrmt.expected_ck(activation, x), nnrmt.expected_ntk(activation, x)
    means = {"ck": phi, "psi": ntk - phi, "ntk": ntk}
    return OneLayer(Neuron(activation, x, means, nnrmt.Entries(weights)))


def drawn(layer, kernel, width, draws):
    rng, (x, sigma) = np.random.default_rng(1), (layer.neuron.x, layer.neuron.activation)
    u = torch.from_numpy(rng.normal(size=(draws, width, x.shape[1]))) @ x.T
    total = sigma(u).mT @ sigma(u) * (kernel != "psi")
    if kernel != "ck":
        s = sigma.derivative(u) * torch.from_numpy(rng.normal(size=(draws, width, 1)))
        total += s.mT @ s * (x @ x.T)
    return total.numpy() / width


def noises(layer, kernel, width, draws):
    return np.linalg.eigvalsh(
        drawn(layer, kernel, width, draws) - layer.neuron.means[kernel].numpy()
    )


def assert_describes(prediction, sample, share, spread=0.25):
    error = 3 * sample.std() / len(sample) ** 0.5
    assert abs(prediction.mean - sample.mean()) < share * abs(sample.mean()) + error
    assert prediction.std == pytest.approx(sample.std(), rel=spread)


def test_the_bare_edges_are_those_of_the_laws():
    population = np.linspace(1, 3, 50)
    raw = nnrmt.DeformedMarchenkoPastur(population, 0.25).support()
    centred = nnrmt.DeformedSemicircle(population, 0.25).affine(0.5).support()
    for edge, ends in [(raw_edge, raw), (centred_edge, centred)]:
        assert [edge(population, 200, side).bare for side in (-1, 1)] == pytest.approx(ends)


@pytest.mark.parametrize("width", [60, 61, 64, 120])
def test_a_wishart_matrix_has_its_smallest_eigenvalue_down_to_width_n(width):
    layer = layer_on(np.eye(60), nnrmt.Activation("linear"))
    sample = np.linalg.eigvalsh(drawn(layer, "ck", width, 400))[:, 0]
    assert_describes(layer.smallest(width), sample, 0.15)


@pytest.mark.parametrize("rows", [gaussian_rows(100, 100), digits(100)], ids=["gaussian", "digits"])
def test_the_cks_extremes_are_means_and_not_bare_edges(rows):
    layer = layer_on(rows)
    spectra = np.linalg.eigvalsh(drawn(layer, "ck", 200, 150))
    assert_describes(layer.smallest(200), spectra[:, 0], 0.015)
    assert_describes(layer.largest("ck", 200), spectra[:, -1], 0.015)
    assert layer.smallest(200).mean == pytest.approx(spectra[:, 0].mean(), rel=0.03)
    assert layer.law(200).support()[0] < 0.95 * spectra[:, 0].mean()


def test_below_width_n_the_smallest_eigenvalue_is_the_laws_atom_and_not_its_edge():
    layer = layer_on(gaussian_rows(40, 40))
    assert layer.smallest(39) == (0, 0)
    assert layer.law(20).extremes()[0] == 0 < layer.law(20).support()[0]


@pytest.mark.parametrize("kernel", ["ck", "psi", "ntk"])
def test_the_frobenius_error_is_exact_where_the_laws_second_moment_is_not(kernel):
    layer = layer_on(gaussian_rows(12, 4), nnrmt.Activation(functools.partial(cos, frequency=2)))
    sample = np.linalg.norm(noises(layer, kernel, 100, 2000), axis=1)
    assert layer.neuron.noise(kernel) / 100 == pytest.approx(np.mean(sample**2), rel=0.04)
    assert_describes(layer.frobenius_error(kernel, 100), sample, 0.01)
    assert layer.neuron.noise(kernel) != pytest.approx(layer.neuron.gaussian_noise, rel=0.1)


@pytest.mark.parametrize("kernel", ["ck", "ntk"])
@pytest.mark.parametrize("name", ["relu", "plain sigmoid", "plain relu"])
def test_the_ends_of_the_noise_with_and_without_a_mean(name, kernel):
    activation = nnrmt.Activation(name.split()[-1], normalize=name == "relu")
    layer = layer_on(gaussian_rows(60, 60), activation)
    spectra = noises(layer, kernel, 400, 100)
    assert_describes(layer.end(kernel, 400, -1), spectra[:, 0], 0.05, spread=0.4)
    assert_describes(layer.end(kernel, 400, 1), spectra[:, -1], 0.05, spread=0.4)
    assert_describes(layer.spectral_error(kernel, 400), np.abs(spectra).max(1), 0.05, spread=0.4)


def test_the_norm_of_a_noise_with_one_direction_is_that_of_one_gaussian():
    layer = layer_on(np.ones((5, 1)), nnrmt.Activation("linear"))
    exact = 5 * (2 / 10_000) ** 0.5 * (2 / np.pi) ** 0.5
    assert layer.spectral_error("ck", 10_000).mean == pytest.approx(exact, rel=0.1)
    with pytest.raises(Refusal, match="too few directions"):
        layer.end("ck", 10_000, 1)


def test_a_function_with_no_fourth_moment_has_no_noise_to_predict():
    layer = layer_on(np.eye(5), nnrmt.Activation(lambda z: (z * z / 7).exp()))
    assert layer.neuron.noise("ck") == np.inf
    for formula in (layer.frobenius_error, layer.spectral_error, layer.square_norm):
        with pytest.raises(Refusal):
            formula("ck", 1000)


def test_edgeworths_term_is_the_bias_of_rademacher_weights():
    x = gaussian_rows(8, 14)
    layer = layer_on(x, nnrmt.Activation("cos"), "rademacher")
    signs = 1.0 - 2 * (np.arange(2**14)[:, None] >> np.arange(14) & 1)
    y = layer.neuron.activation(torch.from_numpy(signs @ x.T))
    exact = y.T @ y / len(y) - layer.neuron.means["ck"]
    assert (layer.neuron.bias("ck") - exact).norm() < 0.4 * exact.norm()
    layer.frobenius_error("ck", 20)
    with pytest.raises(Refusal, match="rademacher weights move"):
        layer.frobenius_error("ck", 10_000)


def test_objections_are_grouped_by_cause():
    def formula(width):
        require(width > 2, "it is narrow", f"only {width}")
        return -width

    answers = Answers(formula, [3, 2, 1, 0])
    assert answers.found == {3: -3}
    assert answers.notes("x", [1, 2, 3]) == [
        "No prediction of x at width 1, 2: it is narrow (only 2)."
    ]


def test_a_noise_that_is_tiny_beside_the_mean_is_still_exact_until_it_is_rounding():
    sigmoid = nnrmt.Activation("sigmoid", normalize=False)
    layer = layer_on(1e-3 * gaussian_rows(12, 4), sigmoid)
    sample = np.linalg.norm(noises(layer, "ck", 50, 1000), axis=1)
    assert_describes(layer.frobenius_error("ck", 50), sample, 0.01)
    with pytest.raises(Refusal, match="only rounding"):
        layer_on(1e-12 * gaussian_rows(12, 4), sigmoid).frobenius_error("ck", 50)
