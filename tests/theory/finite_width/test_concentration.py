"""The law, the ends and the norms of K − EK, against networks that NumPy draws."""

from functools import partial

import numpy as np
import pytest
import torch

import nnrmt
from nnrmt.activations.activation import cos
from nnrmt.errors import InputError
from nnrmt.numerics import capacity
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Refusal
from nnrmt.theory.finite_width import concentration, spectrum
from nnrmt.theory.tracy_widom import outer_edge
from tests.theory.finite_width.networks import (
    OneLayer,
    as_users_write_them,
    assert_describes,
    chain_of,
    gaussian_rows,
    is_near,
    ladder_of,
    with_large_biases,
)


@pytest.mark.parametrize("side", [-1, 1])
def test_the_bare_edges_are_those_of_the_centred_law(side):
    population = np.linspace(1, 3, 50)
    ends = nnrmt.DeformedSemicircle(population, 0.25).affine(0.5).support()
    found = outer_edge(population, 200, partial(concentration.centred_factor, side=side), side)
    assert found.bare == pytest.approx(ends[side > 0])


@pytest.mark.parametrize("name", ["ck", "psi", "ntk"])
def test_the_frobenius_error_is_exact_where_the_laws_second_moment_is_not(name):
    net = OneLayer(gaussian_rows(12, 4), nnrmt.Activation(partial(cos, frequency=2)))
    sample = np.linalg.norm(net.noises(name, 100, 2000), axis=1)
    term = net.ladder.kernel(name, 100).limit.term
    assert term.noise / 100 == pytest.approx(np.mean(sample**2), rel=0.04)
    assert_describes(concentration.frobenius_error(net.ladder, name, 100), sample, 0.01)
    assert term.noise != pytest.approx(term.outputs.gaussian_noise, rel=0.1)


def assert_ends_hold(net, name, width, share, spread=0.4):
    spectra, case = net.noises(name, width, 100), (net.ladder, name, width)
    assert_describes(concentration.edge(*case, -1), spectra[:, 0], share, spread)
    assert_describes(concentration.edge(*case, 1), spectra[:, -1], share, spread)
    assert_describes(concentration.spectral_error(*case), np.abs(spectra).max(1), share, spread)
    return spectra


@pytest.mark.parametrize("name", ["ck", "ntk"])
@pytest.mark.parametrize("sigma", ["relu", "plain sigmoid", "plain relu"])
def test_the_ends_of_the_noise_with_and_without_a_mean(sigma, name):
    activation = nnrmt.Activation(sigma.split()[-1], normalize=sigma == "relu")
    assert_ends_hold(OneLayer(gaussian_rows(60, 60), activation), name, 400, 0.05)


@pytest.mark.parametrize("name", ["ck", "ntk"])
@pytest.mark.parametrize("kind", ["default", "kaiming", "biased"])
def test_any_network_with_one_hidden_layer_is_served(kind, name):
    net = as_users_write_them(kind)
    # A bias makes a spike, beside which an end's spread is only known to a factor of 2.
    spectra = assert_ends_hold(net, name, 200, 0.05, spread=1 if kind == "biased" else 0.4)
    case = net.ladder, name, 200
    norms, predicted = np.linalg.norm(spectra, axis=1), concentration.frobenius_error(*case)
    assert_describes(predicted, norms, 0.01)
    assert not is_near(1.15 * predicted.mean, norms, 0.01)
    pooled, law = spectra.ravel() * (200 / 40) ** 0.5, concentration.centred_law(*case)
    assert nnrmt.ks_distance(pooled, law) < 0.04 < nnrmt.ks_distance(1.5 * pooled, law)


def test_an_end_is_withheld_if_one_direction_shapes_it_and_is_not_gaussian(monkeypatch):
    net = with_large_biases("tanh", outputs=10)
    with pytest.raises(Refusal, match="the strongest direction varies"):
        concentration.spectral_error(net.ladder, "ntk", 200)
    monkeypatch.setattr(thresholds, "FEW_DIRECTIONS", 0)
    norms = np.abs(net.noises("ntk", 200, 300)).max(1)
    assert not is_near(concentration.spectral_error(net.ladder, "ntk", 200).mean, norms, 0.1)


def test_the_first_layer_of_a_deep_network_is_served_and_no_other():
    x = gaussian_rows(20, 30)
    shallow, deep = (ladder_of(partial(chain_of, 30, depth=d, bias=0.02), x) for d in (1, 3))
    for formula in (concentration.spectral_error, spectrum.effective_rank):
        assert formula(deep, "ck_1", 200) == pytest.approx(formula(shallow, "ck", 200))
        with pytest.raises(Refusal, match="one hidden layer"):
            formula(deep, "ck_2", 200)


def test_the_norm_of_a_noise_with_one_direction_is_that_of_one_gaussian():
    ladder = OneLayer(torch.ones(5, 1), nnrmt.Activation("linear")).ladder
    exact = 5 * (2 / 10_000) ** 0.5 * (2 / np.pi) ** 0.5
    assert concentration.spectral_error(ladder, "ck", 10_000).mean == pytest.approx(exact, rel=0.1)
    with pytest.raises(Refusal, match="too few directions"):
        concentration.edge(ladder, "ck", 10_000, 1)


def test_a_function_with_no_fourth_moment_has_no_noise_to_predict():
    ladder = OneLayer(torch.eye(5), nnrmt.Activation(lambda z: (z * z / 7).exp())).ladder
    assert ladder.kernel("ck", 1000).limit.term.noise == np.inf
    formulas = concentration.frobenius_error, concentration.spectral_error, spectrum.frobenius_norm
    for formula in formulas:
        with pytest.raises(Refusal):
            formula(ladder, "ck", 1000)


def test_edgeworths_term_is_the_bias_of_rademacher_weights():
    x = gaussian_rows(30, 60)
    net = OneLayer(x, nnrmt.Activation(torch.cos, normalize=False), "rademacher")
    limit = net.ladder.kernel("ck", 20).limit
    exact = sum((x[:, None] + sign * x).cos().prod(2) for sign in (1, -1)) / 2 - limit.training
    assert (limit.term.outputs.shift - exact).norm() < 0.3 * exact.norm()


@pytest.mark.parametrize("dim", [8, 60])
def test_the_noise_is_withheld_once_it_is_below_the_error_of_a_mean_that_is_not_gaussian(dim):
    net = OneLayer(gaussian_rows(20, dim), weights="uniform")
    sample = np.linalg.norm(net.noises("ck", 100, 400), axis=1)
    assert_describes(concentration.frobenius_error(net.ladder, "ck", 100), sample, 0.03)
    with pytest.raises(Refusal, match="than that mean is known"):
        concentration.frobenius_error(net.ladder, "ck", 10**6)


def test_a_noise_that_is_tiny_beside_the_mean_is_still_exact_until_it_is_rounding():
    sigmoid = nnrmt.Activation("sigmoid", normalize=False)
    net, tinier = (OneLayer(size * gaussian_rows(12, 4), sigmoid) for size in (1e-3, 1e-12))
    sample = np.linalg.norm(net.noises("ck", 50, 1000), axis=1)
    assert_describes(concentration.frobenius_error(net.ladder, "ck", 50), sample, 0.01)
    with pytest.raises(Refusal, match="only rounding"):
        concentration.frobenius_error(tinier.ladder, "ck", 50)


def test_the_one_layer_formulas_guard_their_memory(monkeypatch):
    monkeypatch.setattr(capacity, "fits_in_memory", lambda size, device: size < 1e6)
    with pytest.raises(InputError, match="GB of memory"):
        concentration.spectral_error(OneLayer(gaussian_rows(20, 20)).ladder, "ck", 100)
