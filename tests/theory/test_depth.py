import numpy as np
import pytest
import torch

import nnrmt


def test_each_layer_follows_its_own_law_and_not_the_one_before():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(800, 600)) / 600**0.5)
    widths = [1600, 1000, 2400]
    net, laws = nnrmt.MLP(600, widths, "tanh"), nnrmt.deep_ck_laws("tanh", x, widths)
    spectra = [torch.linalg.eigvalsh(net.ck(x, layer=layer)) for layer in (1, 2, 3)]
    assert max(map(nnrmt.ks_distance, spectra, laws)) < 0.01
    assert min(map(nnrmt.ks_distance, spectra[1:], laws)) > 0.03


def test_an_even_activation_forgets_the_layers_below():
    law = nnrmt.deep_ck_laws("cos", np.eye(20), [10, 80])[-1]
    assert law.support() == pytest.approx(nnrmt.MarchenkoPastur(0.25).support())


def test_an_unnormalised_activation_is_refused():
    with pytest.raises(nnrmt.InputError, match="normalize=True"):
        nnrmt.deep_ck_laws(nnrmt.Activation("relu", normalize=False), np.eye(3), [4])
