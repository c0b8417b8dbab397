"""The Monte Carlo neurons, against the exact moments of their law."""

from dataclasses import replace

import pytest
import torch

import nnrmt
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width import concentration, lambda_min, spectrum
from tests.theory.finite_width.networks import OneLayer, as_users_write_them


@pytest.mark.parametrize("kurtosis", [1.0, 1.8, 3.0, 4.0])
def test_the_first_layer_is_drawn_with_its_gain_and_its_kurtosis(kurtosis):
    hidden = Dense(1, 2 * 40, 0, 1, 0, nnrmt.Activation("linear"), kurtosis)
    net = OneLayer(torch.eye(40), chains=lambda width: Chain((hidden,), Dense(1, 1, 0, 1, 0), 1))
    w = net.ladder.kernel("ck", 1).limit.moments.samples[0].outputs
    assert float(w.square().mean()) == pytest.approx(2, rel=0.02)
    assert float(w.pow(4).mean() / w.square().mean() ** 2) == pytest.approx(kurtosis, rel=0.04)


@pytest.mark.parametrize("name", ["ck", "psi", "ntk"])
def test_the_sampled_noise_is_the_exact_one(name):
    term = as_users_write_them("biased").ladder.kernel(name, 3).limit.term
    error = (term.sampled_noise.variance / len(term.outputs.squares)) ** 0.5
    assert term.sampled_noise.mean == pytest.approx(term.noise, rel=3 * error) and error < 0.1


def test_an_estimate_of_the_kurtosis_gives_what_the_true_value_gives():
    exact = as_users_write_them("biased")

    def estimated(width):
        chain = exact.chains(width)
        hidden = replace(chain.hidden[0], kurtosis=3.001, bias_cumulant=-1e-5)
        return Chain((hidden,), replace(chain.read_out, kurtosis=2.999), chain.ck_scale)

    other = OneLayer(exact.x, chains=estimated)
    for formula, name in [
        (lambda_min.closed_form, "ck"),
        (lambda_min.closed_form, "ntk"),
        (spectrum.effective_rank, "ck"),
        (concentration.spectral_error, "ntk"),
        (concentration.frobenius_error, "psi"),
    ]:
        expected = formula(exact.ladder, name, 200)
        assert formula(other.ladder, name, 200) == pytest.approx(expected, rel=2e-3)
