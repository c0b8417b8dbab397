import numpy as np
import pytest
import torch

import nnrmt
from nnrmt.numerics.spectra import population_of
from nnrmt.theory.chain import Chain
from nnrmt.theory.fan_wang import layer_laws


def test_each_layer_follows_its_own_law_and_not_the_one_before():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(800, 600)) / 600**0.5)
    widths = [1600, 1000, 2400]
    net, laws = nnrmt.MLP(600, widths, "tanh"), nnrmt.deep_ck_laws("tanh", x, widths)
    spectra = [torch.linalg.eigvalsh(net.ck(x, layer=layer)) for layer in (1, 2, 3)]
    assert max(map(nnrmt.ks_distance, spectra, laws)) < 0.01
    assert min(map(nnrmt.ks_distance, spectra[1:], laws)) > 0.03


def test_an_even_activation_forgets_the_layers_below():
    law = nnrmt.deep_ck_laws("cos", np.eye(20), [200, 80])[-1]
    assert law.support() == pytest.approx(nnrmt.MarchenkoPastur(0.25).support())


def test_an_unnormalised_activation_is_refused():
    with pytest.raises(nnrmt.InputError, match="normalize=True"):
        nnrmt.deep_ck_laws(nnrmt.Activation("relu", normalize=False), np.eye(3), [4])


def gaussian_rows(n, dim):
    return torch.from_numpy(np.random.default_rng(0).normal(size=(n, dim)) / dim**0.5)


def distances(activation, x, widths, laws):
    net = nnrmt.MLP(x.shape[1], widths, activation).double()
    spectra = (torch.linalg.eigvalsh(net.ck(x, layer=k + 1)) for k in range(len(widths)))
    return list(map(nnrmt.ks_distance, spectra, laws))


def checked_laws(activation, x, widths):
    def expected(depth):
        return population_of(nnrmt.expected_ck(activation, x, depth=depth))

    dim = x.shape[1]
    return layer_laws(Chain.mlp(dim, widths, activation), population_of(x @ x.T) / dim, expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norm", [0.3, 15])
def test_rows_of_another_norm_have_their_own_law(norm):
    x, widths = gaussian_rows(200, 200), [400, 400]
    own, unit = (nnrmt.deep_ck_laws("tanh", scale * x, widths) for scale in (norm, 1))
    assert max(distances("tanh", norm * x, widths, own)) < 0.025
    assert min(distances("tanh", norm * x, widths, unit)) > 0.1


def test_rows_that_are_far_from_orthogonal_get_a_warning_with_the_true_error():
    x, widths = gaussian_rows(200, 15), [400, 400]
    with pytest.warns(nnrmt.AccuracyWarning, match="layer 1 is off by about 0.[23]"):
        nnrmt.deep_ck_laws("relu", x, widths)
    laws, errors = zip(*checked_laws(nnrmt.Activation("relu"), x, widths), strict=True)
    assert errors == pytest.approx(distances("relu", x, widths, laws), abs=0.03)


def test_a_narrow_layer_spoils_the_law_above_it_unless_the_network_is_linear():
    x = gaussian_rows(150, 150)
    for name, is_spoiled in [("cos", True), ("linear", False)]:
        laws, errors = zip(*checked_laws(nnrmt.Activation(name), x, [20, 300]), strict=True)
        assert (errors[1] > 0.04) == (distances(name, x, [20, 300], laws)[1] > 0.04) == is_spoiled
