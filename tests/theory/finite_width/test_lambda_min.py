"""The smallest eigenvalue, against edges that are known and against plain draws."""

from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import nnrmt
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Refusal
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width import lambda_min, spectrum
from nnrmt.theory.finite_width.equations import Equations
from tests.theory.finite_width.networks import (
    OneLayer,
    as_users_write_them,
    assert_describes,
    chain_of,
    gaussian_rows,
    is_near,
    ladder_of,
    linear_layers,
    rows,
    simulate,
    unit_digits,
    with_large_biases,
)

N = 100
LINEAR = nnrmt.Activation("linear")


def bare_edge(net, name, width):
    pencil = lambda_min.Pencil(net.ladder.kernel(name, width).limit)
    return pencil.at(pencil.turning_point(width), width)[0]


def test_a_white_population_gives_the_marchenko_pastur_edge():
    chain = Chain((Dense(200, 50, 0, 0.3 * 50, 0, LINEAR),), Dense(1, 1, 0, 1, 0), 1)
    net = OneLayer(torch.eye(50), chains=lambda width: chain)
    assert bare_edge(net, "ntk", 200) == pytest.approx(0.3 + 0.25)


def test_with_nothing_fixed_the_edge_is_that_of_the_law():
    population = np.linspace(1, 3, 50)
    net = OneLayer(torch.from_numpy(population).sqrt().diag(), LINEAR)
    left = nnrmt.DeformedMarchenkoPastur(population, 0.25).support()[0]
    assert bare_edge(net, "ck", 200) == pytest.approx(left)


def test_the_ntk_edge_is_that_of_an_eigendecomposition_at_every_t():
    net = OneLayer(gaussian_rows(40, 30))
    phi, ntk = (mean("relu", net.x).numpy() for mean in (nnrmt.expected_ck, nnrmt.expected_ntk))

    def z(t, width):
        a, u = np.linalg.eigh(ntk - (1 - t) * phi)
        weights = np.diag(u.T @ phi @ u) / width
        return brentq(lambda z: (weights / (a - z)).sum() - (1 / t - 1), -1e5, a[0] - 1e-13)

    for width in (640, 80, 20):
        expected = max(z(t, width) for t in np.linspace(0.01, 0.99, 99))
        assert bare_edge(net, "ntk", width) == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("width", [60, 61, 64, 120])
def test_a_wishart_matrix_has_its_smallest_eigenvalue_down_to_width_n(width):
    net = OneLayer(torch.eye(60), LINEAR)
    sample = net.spectra("ck", width, 400)[:, 0]
    assert_describes(lambda_min.closed_form(net.ladder, "ck", width), sample, 0.15)


@pytest.mark.parametrize("x", [gaussian_rows(N, N), unit_digits(N)], ids=["iid", "digits"])
def test_the_cks_smallest_eigenvalue_is_a_mean_and_not_a_bare_edge(x):
    net = OneLayer(x)
    sample, found = net.spectra("ck", 200, 150)[:, 0], lambda_min.closed_form(net.ladder, "ck", 200)
    assert_describes(found, sample, 0.015)
    assert found.mean == pytest.approx(sample.mean(), rel=0.03)
    assert spectrum.sample_covariance_law(net.ladder, "ck", 200).support()[0] < 0.95 * sample.mean()


def test_below_width_n_the_smallest_eigenvalue_is_the_laws_atom_and_not_its_edge():
    ladder = OneLayer(gaussian_rows(40, 40)).ladder
    assert lambda_min.closed_form(ladder, "ck", 39) == (0, 0)
    law = spectrum.sample_covariance_law(ladder, "ck", 20)
    assert law.extremes()[0] == 0 < law.support()[0]


@pytest.mark.parametrize("name", ["ck", "ntk"])
@pytest.mark.parametrize("kind", ["default", "kaiming", "biased"])
def test_the_closed_form_serves_any_network_with_one_hidden_layer(kind, name):
    net = as_users_write_them(kind)
    sample, found = net.spectra(name, 200, 100)[:, 0], lambda_min.closed_form(net.ladder, name, 200)
    limit = float(net.ladder.kernel(name, 200).limit.eigenpairs[0][0])
    assert is_near(found.mean, sample, 0.05) and not is_near(limit, sample, 0.05)


def test_the_closed_form_gives_way_where_a_bias_makes_the_neurons_unequal(monkeypatch):
    net = with_large_biases("relu", outputs=1)
    sample = net.spectra("ck", 120, 200)[:, 0]
    with pytest.raises(Refusal, match="too far from a Gaussian vector"):
        lambda_min.closed_form(net.ladder, "ck", 120)
    assert is_near(lambda_min.general(net.ladder, "ck", 120).mean, sample, 0.05)
    monkeypatch.setattr(thresholds, "CK_EDGE_LOAD_SPREAD", 1.0)
    assert not is_near(lambda_min.closed_form(net.ladder, "ck", 120).mean, sample, 0.1)


@pytest.mark.parametrize(
    ("kind", "name", "chains", "width"),
    [
        ("gaussian", "ck", partial(chain_of, 64, depth=2, bias=0.1), 2 * N),
        ("digits", "ntk", partial(chain_of, 64), N),
        ("gaussian", "ntk", partial(chain_of, N, depth=3, activation="tanh"), 2 * N),
        ("digits", "ntk", partial(chain_of, 64, depth=2, activation="tanh", bias=0.1), N),
    ],
)
def test_the_general_solver_holds_with_its_spread(kind, name, chains, width):
    x, x_test, y, target = rows(kind, N, 1, dim=int(chains(1).hidden[0].gain))
    ladder = ladder_of(chains, x)
    with pytest.raises(Refusal):
        lambda_min.closed_form(ladder, name, width)
    found = lambda_min.general(ladder, name, width)
    seen = simulate(chains(width), name, x, x_test, y, target, 1.0, 40)["least"]
    assert is_near(found.mean, seen, 0.05) and found.mean < 0.9 * seen.max()
    assert 0.5 < found.std / seen.std() < 2


def test_the_ntk_is_withheld_where_an_inner_layer_is_its_bottleneck(monkeypatch):
    x, x_test, y, target = rows("digits", N, 1)
    case = ladder_of(partial(linear_layers, 64), x), "ntk", N
    with pytest.raises(Refusal, match="a narrow inner layer"):
        lambda_min.general(*case)

    monkeypatch.setattr(Equations, "doubtful_loss", lambda *_: 0.0)
    seen = simulate(linear_layers(64, N), "ntk", x, x_test, y, target, 1e-4, 60)
    assert not is_near(lambda_min.general(*case).mean, seen["least"], 0.15)


def test_a_short_rank_gives_zero_at_any_depth():
    ladder = ladder_of(partial(chain_of, 30, depth=20), gaussian_rows(40, 30))
    assert lambda_min.general(ladder, "ck", 16) == (0, 0)
