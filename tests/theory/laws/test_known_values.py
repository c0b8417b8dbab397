"""The laws against closed forms, reference values and the moments of free probability."""

import numpy as np
import pytest

from nnrmt import AccuracyError, DeformedMarchenkoPastur, DeformedSemicircle, MarchenkoPastur

pytestmark = pytest.mark.filterwarnings("error")

ARCTAN, RELU = 0.97775432871**2, 0.85642927522**2  # b²


def limit_population(b2, n_over_dim):
    return MarchenkoPastur(n_over_dim).affine(b2, 1 - b2)


@pytest.mark.parametrize("ratio", [1e-5, 0.25, 0.999, 1, 1.001, 4, 64])
def test_marchenko_pastur(ratio):
    left, right = (1 - np.sqrt(ratio)) ** 2, (1 + np.sqrt(ratio)) ** 2
    t = np.linspace(left, right, 41)[1:-1]
    density = np.sqrt((right - t) * (t - left)) / (2 * np.pi * ratio * t)
    for law in (MarchenkoPastur(ratio), DeformedMarchenkoPastur([1, 1], ratio)):
        assert law.support() == pytest.approx((left, right), rel=1e-9, abs=0)
        assert law.atoms == ([(0, 1 - 1 / ratio)] if ratio > 1 else [])
        np.testing.assert_allclose(law.pdf(t), density, rtol=1e-8)
    centred = DeformedSemicircle([1], ratio)
    np.testing.assert_allclose(
        centred.pdf((t - 1) / np.sqrt(ratio)), density * np.sqrt(ratio), rtol=1e-8
    )


@pytest.mark.parametrize("ridge", [1e-14, 1e-8, 1])
def test_quadrature_resolves_a_pole_beside_the_hard_edge(ridge):
    nodes, weights = MarchenkoPastur(1).quadrature()
    exact = 1 / (ridge**2 * np.sqrt(1 + 4 / ridge))
    assert weights @ (nodes + ridge) ** -2 == pytest.approx(exact, rel=1e-8)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_semicircle(scale):
    law, t = DeformedSemicircle([scale]), np.linspace(-2, 2, 41)[1:-1]
    assert np.array(law.support()) / scale == pytest.approx([-2, 2], abs=1e-12)
    root = np.sqrt(4 - t**2)
    np.testing.assert_allclose(scale * law.pdf(scale * t), root / (2 * np.pi), atol=1e-10)
    cdf = 0.5 + (t * root / 4 + np.arcsin(t / 2)) / np.pi
    np.testing.assert_allclose(law.cdf(scale * t), cdf, atol=1e-10)


@pytest.mark.parametrize(
    ("b2", "n_over_dim", "ratio", "edges", "densities"),
    [
        (ARCTAN, 1, 0, [-3.0199352006, 3.0199352006], [1.3944940617, 0.14386275, 0.064448217]),
        (ARCTAN, 1.5, 0, [-3.3594653737, 3.3594653737], [2.7695237873, 0.114121183, 0.055049081]),
        (RELU, 1, 0, [-2.7212309397, 2.7212309397], [0.53492501222, 0.18464967, 0.071806765]),
        (RELU, 1, 0.25, [-2.2964021902, 3.172033992], [0.51793891595, 0.156678746, 0.068705447]),
    ],
)
def test_reference_centred_laws(b2, n_over_dim, ratio, edges, densities):
    law = DeformedSemicircle(limit_population(b2, n_over_dim), ratio)
    assert law.support() == pytest.approx(edges, abs=1e-8)
    assert law.pdf([0, 1, 2]) == pytest.approx(densities, abs=1e-8)


def test_reference_raw_edges():
    law = DeformedMarchenkoPastur(limit_population(RELU, 1), 0.25)
    assert law.support() == pytest.approx([0.11105453336, 3.9945366321], abs=1e-8)


@pytest.mark.parametrize(
    ("population", "ratio", "spike", "edge", "outlier"),
    [
        ([4], 0.1, 4, 6.9298221281, 8.8),
        ([1], 0.7 / 1.5, 2 / 3, 2.8329267688, None),
        (limit_population(0.09, 1), 0.1, 0.91, 1.7876929019, 2.1329376859),
        (limit_population(0.09, 5), 2, 4.55, 6.045221628, 8.0279214753),
    ],
)
def test_reference_outliers(population, ratio, spike, edge, outlier):
    law = DeformedMarchenkoPastur(population, ratio)
    assert (law.support()[1], law.outlier(spike)) == pytest.approx((edge, outlier), abs=1e-8)


def test_fuss_catalan():
    law = DeformedMarchenkoPastur(MarchenkoPastur(1), 1)
    assert law.support() == (0, pytest.approx(27 / 4))
    assert [law.moment(k) for k in range(1, 5)] == pytest.approx([1, 3, 12, 55])


def test_the_order_of_two_free_factors_does_not_matter():
    one = DeformedMarchenkoPastur(MarchenkoPastur(2), 0.5)
    other = DeformedMarchenkoPastur(MarchenkoPastur(0.5), 2)
    assert one.extremes()[0] == 0 < one.support()[0]
    assert one.support() == pytest.approx(other.support(), rel=1e-10)
    assert one.atoms == other.atoms == [(0, 0.5)]


def test_a_shifted_semicircle_is_a_population():
    shifted = DeformedMarchenkoPastur(DeformedSemicircle([1], 0.25).affine(0.5, 1), 0.01)
    plain = DeformedMarchenkoPastur(MarchenkoPastur(0.25), 0.01)
    assert shifted.support() == pytest.approx(plain.support(), rel=1e-8)
    assert shifted.pdf([0.5, 2]) == pytest.approx(plain.pdf([0.5, 2]), rel=1e-8)


def test_zeros_scattered_by_rounding_are_an_atom():
    x = np.random.default_rng(0).normal(size=(40, 10))
    for gram in (x @ x.T, (x @ x.T).astype(np.float32)):
        assert DeformedSemicircle(np.linalg.eigvalsh(gram)).atoms == [(0, 0.75)]


@pytest.mark.parametrize("ratio", [1e-5, 0.3, 1, 2, 64])
@pytest.mark.parametrize(("n", "zeros", "decades"), [(2, 0, 1), (90, 0, 11), (90, 60, 7)])
def test_moments_and_mass_for_awkward_populations(n, zeros, decades, ratio):
    population = 1e3 * 10 ** np.random.default_rng(n + zeros).uniform(-decades, 0, n)
    population[:zeros] = 0
    m1, m2, m3 = (np.mean(population**k) for k in (1, 2, 3))
    raw, centred = DeformedMarchenkoPastur(population, ratio), DeformedSemicircle(population, ratio)
    moments = [m1, m2 + ratio * m1**2, m3 + 3 * ratio * m1 * m2 + ratio**2 * m1**3]
    assert [raw.moment(k) for k in (1, 2, 3)] == pytest.approx(moments, rel=1e-9)
    assert centred.moment(2) == pytest.approx(m1**2, rel=1e-9)
    # Each piece of the raw law holds a whole number of eigenvalues, if there is no excess of rows.
    if ratio <= 1:
        counts = n * raw.cdf([right for _, right in raw.pieces()])
        np.testing.assert_allclose(counts, counts.round(), atol=1e-3)
        assert (np.diff(counts, prepend=zeros) > 0.5).all()


def test_a_density_that_misses_some_mass_is_refused(monkeypatch):
    law = DeformedMarchenkoPastur([1, 2], 0.5)
    monkeypatch.setattr(law, "_pieces_from", lambda _: [(0.5, 2.0)])
    with pytest.raises(AccuracyError, match="has mass"):
        law.pdf(1.5)
