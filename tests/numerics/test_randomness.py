"""The laws of the entries against their exact moments, and the seeded sequence of neurons."""

import numpy as np
import pytest
import torch
from scipy import stats

from nnrmt.errors import InputError
from nnrmt.numerics.randomness import ENTRY_LAWS, Entries, Neurons

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("entries", "kurtosis"),
    [
        (Entries("gaussian"), 3),
        (Entries("gaussian", variance=4), 3),
        (Entries("rademacher", variance=0.25), 1),
        (Entries("uniform", variance=2), 9 / 5),
        (Entries("gaussian_rademacher", variance=3), 2),
        (Entries("gaussian_rademacher", gaussian_share=0.75), 2.5),
        (Entries("gaussian_rademacher", gaussian_share=0), 1),
    ],
    ids=str,
)
def test_moments_of_both_layers(entries, kurtosis, device):
    assert entries.kurtosis == pytest.approx(kurtosis)
    for layer in Neurons(3, 0, entries, torch.device(device)).draw(0, 50_000):
        values = layer.cpu().double().numpy().ravel() / entries.variance**0.5
        for power, moment in enumerate([0, 1, 0, kurtosis], start=1):
            powers = values**power
            assert abs(powers.mean() - moment) <= 4 * stats.sem(powers)


def test_gaussian_entries_are_gaussian():
    values = Neurons(100, 0).draw(0, 2000)[0].numpy().ravel()
    assert stats.kstest(values, stats.norm.cdf).pvalue > 1e-3
    assert stats.kstest(values, stats.norm(scale=1.03).cdf).pvalue < 1e-3


@pytest.mark.parametrize("name", ENTRY_LAWS)
@pytest.mark.parametrize(  # the largest is drawn by several threads
    ("dim", "device"), [(1, "cpu"), (1500, "cpu"), pytest.param(30, "cuda", marks=pytest.mark.cuda)]
)
def test_a_neuron_does_not_depend_on_the_stretch_it_is_drawn_in(dim, name, device):
    neurons = Neurons(dim, 7, Entries(name), torch.device(device))
    w, a = neurons.draw(0, 1100)
    assert w.shape == (1100, dim) and a.shape == (1100,) and w.device.type == device
    for start, stop in [(0, 1), (255, 257), (256, 512), (1000, 1100)]:
        part_w, part_a = neurons.draw(start, stop)
        assert torch.equal(part_w, w[start:stop]) and torch.equal(part_a, a[start:stop])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("start", "stop", "size"), [(0, 1, 64), (5, 40, 1), (1023, 1025, 2), (700, 9000, 300)]
)
def test_blocks_are_the_same_neurons(start, stop, size, device):
    neurons = Neurons(3, 7, device=torch.device(device))
    w, a = neurons.draw(0, stop)
    for block_w, block_a in neurons.blocks(start, stop, size):
        end = min(stop, (start // size + 1) * size)
        assert torch.equal(block_w, w[start:end]) and torch.equal(block_a, a[start:end])
        start = end
    assert start == stop


def test_neurons_larger_than_a_page_and_of_odd_dimension():
    w, a = Neurons(2**19 + 1, 0).draw(0, 3)
    assert a.unique().numel() == 3
    assert (w.double().square().mean(1) - 1).abs().max() < 4 * (2 / 2**19) ** 0.5


def test_the_two_gaussians_of_a_pair_are_independent():
    """They share a radius, and lie half a page apart. A wrong radius would tie their squares."""
    left, right = Neurons(512, 0).draw(0, 1024)[0].double().numpy().reshape(2, -1)
    for f in (np.positive, np.square):
        assert abs(np.corrcoef(f(left), f(right))[0, 1]) < 4 / len(left) ** 0.5


def test_no_two_neurons_or_seeds_are_correlated():
    seeds = 0, 1, 2**32  # torch's own CPU generator would take the last for the first
    w = torch.cat([Neurons(2000, seed).draw(0, 520)[0] for seed in seeds])
    assert (w @ w.T / 2000).fill_diagonal_(0).abs().max() < 6.5 / 2000**0.5


def test_the_threads_follow_inference_mode_and_spare_the_global_generator():
    state, (w, _) = torch.get_rng_state(), Neurons(1500, 0).draw(0, 600)
    with torch.inference_mode():
        assert np.array_equal(Neurons(1500, 0).draw(0, 600)[0], w)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "normal"}, "normal.*gaussian, rademacher"),
        ({"variance": 0}, "variance=0"),
        ({"gaussian_share": 1.5}, "gaussian_share=1.5"),
        ({"gaussian_share": -0.5}, "gaussian_share=-0.5"),
    ],
)
def test_bad_laws_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Entries(**arguments)
