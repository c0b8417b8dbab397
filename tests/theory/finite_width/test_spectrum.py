"""The law of the eigenvalues and their norm, against plain draws."""

import numpy as np
import pytest
import torch

import nnrmt
from nnrmt.theory.finite_width import spectrum
from nnrmt.theory.tracy_widom import outer_edge
from tests.theory.finite_width.networks import (
    as_users_write_them,
    chain_of,
    draw,
    is_near,
    ladder_of,
    rows,
)


def test_the_bare_right_edge_is_that_of_the_law():
    population = np.linspace(1, 3, 50)
    right = nnrmt.DeformedMarchenkoPastur(population, 0.25).support()[1]
    assert outer_edge(population, 200, lambda g: 1 + g, side=1).bare == pytest.approx(right)


@pytest.mark.parametrize("kind", ["default", "kaiming", "biased"])
def test_any_network_with_one_hidden_layer_is_served(kind):
    net = as_users_write_them(kind)
    spectra = {name: net.spectra(name, 80, 100) for name in ("ck", "ntk")}
    law, pooled = spectrum.sample_covariance_law(net.ladder, "ck", 80), spectra["ck"].ravel()
    assert nnrmt.ks_distance(pooled, law) < 0.025 < nnrmt.ks_distance(1.2 * pooled, law)
    for name, values in spectra.items():
        ranks = values.sum(1) ** 2 / (values**2).sum(1)
        limit = net.ladder.kernel(name, 80).limit.training
        assert is_near(spectrum.effective_rank(net.ladder, name, 80), ranks, 0.02)
        assert not is_near(float(limit.trace() ** 2 / limit.square().sum()), ranks, 0.02)


@pytest.mark.parametrize(("name", "depth", "width"), [("ck", 3, 50), ("ntk", 1, 200)])
def test_the_general_law_holds_on_digits(name, depth, width):
    x, *_ = rows("digits", 100, 0)
    chain, generator = chain_of(64, width, depth, "tanh", 0.1), torch.Generator().manual_seed(0)
    law = spectrum.general_law(ladder_of(lambda width: chain, x), name, width)
    kernels = [draw(chain, name, x, 100, generator) for _ in range(20)]
    pooled = np.concatenate([np.linalg.eigvalsh(kernel) for kernel in kernels])
    assert nnrmt.ks_distance(pooled, law) < 0.025
    assert nnrmt.ks_distance(np.linalg.eigvalsh(sum(kernels) / 20), law) > 0.04
