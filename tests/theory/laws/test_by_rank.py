"""Eigenvalues by rank and population spikes, against closed forms and plain draws."""

import numpy as np
import pytest

import nnrmt
from nnrmt.theory.laws.by_rank import SampleSpectrum

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("ratio", [0.25, 1, 4])
def test_a_spike_over_white_noise_follows_pauls_formulas(ratio):
    t = np.array([[1.0, 1.4], [3.5, 80.0]])
    eigenvalue, overlap = nnrmt.MarchenkoPastur(ratio).spike(t)
    edge, far = (1 + ratio**0.5) ** 2, t[1]
    assert eigenvalue == pytest.approx(np.array([[edge, edge], far + ratio * far / (far - 1)]))
    expected = (1 - ratio / (far - 1) ** 2) / (1 + ratio / (far - 1))
    assert overlap == pytest.approx(np.array([[0, 0], expected]))


def test_a_spike_may_lie_below_the_bulk_in_a_gap_or_in_the_list():
    law = nnrmt.MarchenkoPastur(0.25)
    assert law.spike([0.1, 0.6])[0] == pytest.approx([0.1 - 0.025 / 0.9, 0.25])
    split = nnrmt.DeformedMarchenkoPastur([1, 1, 10, 10], 0.05)
    (low, high), (eigenvalue, overlap) = split.gaps()[0], split.spike([1.05, 5, 9.5])
    assert eigenvalue == pytest.approx([low, 5 * (1 + 0.025 * (1 / 4 - 2)), high])
    assert (overlap > 0).tolist() == [False, True, False]
    listed = nnrmt.DeformedMarchenkoPastur([1] * 99 + [8], 0.5)
    assert listed.spike(8) == pytest.approx(nnrmt.MarchenkoPastur(0.495).spike(8))
    with pytest.raises(nnrmt.InputError, match="above 0"):
        law.spike([2, -1])


def test_a_spike_over_a_law_is_that_over_the_laws_eigenvalues():
    inner = nnrmt.MarchenkoPastur(0.5)
    values = SampleSpectrum(np.ones(200), 400).eigenvalues
    nested, listed = (nnrmt.DeformedMarchenkoPastur(p, 0.5).spike(6) for p in (inner, values))
    assert nested == pytest.approx(listed, rel=1e-4)


@pytest.mark.parametrize("width", [30, 60, 500])
def test_each_rank_has_its_eigenvalue_and_its_share_of_a_vector(width):
    t, rng = np.r_[40, 4, np.arange(1, 54.0) ** -1.5, np.zeros(5)], np.random.default_rng(0)
    y = rng.normal(size=(60, 2)) + 3 * np.eye(60)[:, 1:3]
    outputs = np.sqrt(t)[:, None] * rng.normal(size=(200, 60, width))
    values, vectors = np.linalg.eigh(outputs @ outputs.mT / width)
    spectrum = SampleSpectrum(t, width)
    top = spectrum.rank * 3 // 4
    assert spectrum.eigenvalues[:top] == pytest.approx(values.mean(0)[::-1][:top], rel=0.05)
    assert spectrum.eigenvalues.sum() == pytest.approx(t.sum(), rel=1e-3)
    assert np.count_nonzero(spectrum.eigenvalues) == min(width, 55)
    drawn = ((vectors.mT @ y) ** 2).mean(0)[::-1].cumsum(0) / (y**2).sum(0)
    shares = spectrum.powers(y**2).cumsum(0) / (y**2).sum(0)
    assert shares[: spectrum.rank] == pytest.approx(drawn[: spectrum.rank], abs=0.015)
    assert shares[-1] == pytest.approx(1, abs=1e-3)
    assert width == 500 or t[:top] != pytest.approx(values.mean(0)[::-1][:top], rel=0.2)
