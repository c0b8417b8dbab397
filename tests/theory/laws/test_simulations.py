"""Sampled matrices follow the right law, and a nearby wrong law fails the same test."""

import numpy as np
import pytest
from scipy import stats

from nnrmt import (
    DeformedMarchenkoPastur,
    DeformedSemicircle,
    InputError,
    MarchenkoPastur,
    TwoLayerNet,
    expected_ck,
    ks_distance,
)

N = 400
# DiscretePopulation are rigid: their count below any point strays by the order of log n, not √n.
TOLERANCE = np.log(N) / N
POPULATIONS = {
    "two clusters": np.repeat([1.0, 10.0], N // 2),
    "zeros": np.r_[np.zeros(N // 4), np.linspace(1, 2, N - N // 4)],
    "eleven decades": np.geomspace(1e-8, 1e3, N),
}


def sample_covariance(population, width, seed=0):
    y = np.sqrt(population)[:, None] * np.random.default_rng(seed).normal(size=(N, width))
    return y @ y.T / width


@pytest.mark.parametrize("ratio", [0.25, 1, 2, 8])
@pytest.mark.parametrize("name", POPULATIONS)
def test_raw_and_centred_covariance(name, ratio):
    population = POPULATIONS[name]
    matrix = sample_covariance(population, int(N / ratio))
    raw = np.linalg.eigvalsh(matrix)
    centred = np.linalg.eigvalsh(matrix - np.diag(population)) / np.sqrt(ratio)
    for spectrum, law in [(raw, DeformedMarchenkoPastur), (centred, DeformedSemicircle)]:
        assert ks_distance(spectrum, law(population, ratio)) < TOLERANCE
        assert ks_distance(spectrum, law(population, 2 * ratio)) > TOLERANCE


def test_a_nested_law():
    inner = np.linalg.eigvalsh(sample_covariance(np.ones(N), N // 2, seed=1)).clip(0)
    spectrum = np.linalg.eigvalsh(sample_covariance(0.3 + 0.7 * inner, 2 * N))
    population = MarchenkoPastur(2).affine(0.7, 0.3)
    assert ks_distance(spectrum, DeformedMarchenkoPastur(population, 0.5)) < TOLERANCE
    assert ks_distance(spectrum, DeformedMarchenkoPastur(population, 0.35)) > TOLERANCE


@pytest.mark.parametrize(("activation", "dim"), [("relu", N), ("linear", N // 2)])
def test_a_network_follows_its_prediction_and_not_yet_the_limit(activation, dim):
    x = np.random.default_rng(0).normal(size=(N, dim)) / np.sqrt(dim)
    phi = expected_ck(activation, x).numpy()
    spectrum = np.linalg.eigvalsh(2 * (TwoLayerNet(dim, 4 * N, activation).ck(x).numpy() - phi))
    population = np.linalg.eigvalsh(phi)
    assert ks_distance(spectrum, DeformedSemicircle(population, 0.25)) < TOLERANCE
    assert ks_distance(spectrum, DeformedSemicircle(population)) > TOLERANCE


def test_the_distance_is_scipys_where_there_is_no_atom():
    values, law = np.random.default_rng(0).uniform(-3, 2, 50), DeformedSemicircle([1])
    expected = stats.kstest(values, stats.semicircular(scale=2).cdf).statistic
    assert ks_distance(values, law) == pytest.approx(expected, abs=1e-10)


def test_a_resolution_blurs_the_law_as_it_does_the_spectrum():
    population = POPULATIONS["zeros"]
    spectrum = 2 * np.linalg.eigvalsh(sample_covariance(population, 4 * N) - np.diag(population))
    spectrum += 1e-4 * np.random.default_rng(1).normal(size=N)
    law = DeformedSemicircle(population, 0.25)
    assert ks_distance(spectrum, law) > 0.1
    assert ks_distance(spectrum, law, resolution=0.3) < TOLERANCE


def test_no_eigenvalues_are_refused():
    with pytest.raises(InputError, match="at least one"):
        ks_distance([], MarchenkoPastur(1))
