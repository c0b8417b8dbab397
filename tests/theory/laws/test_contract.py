"""What every law must satisfy."""

import functools

import numpy as np
import pytest

from nnrmt import DeformedMarchenkoPastur, DeformedSemicircle, InputError, MarchenkoPastur

pytestmark = pytest.mark.filterwarnings("error")

SPREAD = np.linspace(0.5, 2, 12)
LAWS = {
    "mp": lambda: MarchenkoPastur(0.3),
    "mp, hard edge": lambda: MarchenkoPastur(1),
    "mp, atom": lambda: MarchenkoPastur(64),
    "two pieces": lambda: DeformedMarchenkoPastur([1, 10], 0.1),
    "tiny ratio": lambda: DeformedMarchenkoPastur([1, 2, 3], 1e-5),
    "zeros": lambda: DeformedMarchenkoPastur([0, 0, 1, 2], 0.5),
    "zeros, hard edge": lambda: DeformedMarchenkoPastur([0, 0, 1, 2], 2),
    "many scales": lambda: DeformedMarchenkoPastur([1e-12, 1e-8, 1e-4, 1], 0.2),
    "nested": lambda: DeformedMarchenkoPastur(MarchenkoPastur(2).affine(0.7, 0.3), 1.5),
    "nested, atom": lambda: DeformedMarchenkoPastur(MarchenkoPastur(2), 0.5),
    "nested twice": lambda: DeformedMarchenkoPastur(law_named("nested, atom"), 3),
    "nested, reflected": lambda: DeformedMarchenkoPastur(MarchenkoPastur(2).affine(-1, 7), 0.01),
    "semicircle": lambda: DeformedSemicircle(SPREAD),
    "semicircle, finite width": lambda: DeformedSemicircle(SPREAD, 0.7),
    "semicircle, zeros": lambda: DeformedSemicircle([0, 1, 2], 0.25),
    "semicircle, two atoms": lambda: DeformedSemicircle([1, 3], 8),
    "semicircle, gap": lambda: DeformedSemicircle(SPREAD, 8),
    "semicircle, nested": lambda: DeformedSemicircle(MarchenkoPastur(2).affine(0.7, 0.3), 0.25),
    "affine": lambda: law_named("zeros").affine(3, -1),
    "reflected": lambda: law_named("semicircle, two atoms").affine(-0.3, 0.1),
}


@functools.cache
def law_named(name):
    return LAWS[name]()


@pytest.fixture(params=LAWS)
def law(request):
    return law_named(request.param)


@functools.cache
def rule(law):
    """Nodes and masses by the midpoint rule in θ, where t = −cos θ on each piece."""
    count = 1000
    theta = (np.arange(count) + 0.5) * np.pi / count
    left, right = np.array(law.pieces()).T[:, :, None]
    t = left + (right - left) * np.sin(theta / 2) ** 2
    return t, law.pdf(t) * (right - left) / 2 * np.sin(theta) * np.pi / count


def integral(law, function):
    t, masses = rule(law)
    return (function(t) * masses).sum() + sum(mass * function(x) for x, mass in law.atoms)


def test_mass_and_moments_are_those_of_the_density(law):
    size = max(np.abs(law.extremes()))
    for k in range(5):
        expected = integral(law, lambda t, k=k: t**k)
        assert law.moment(k) == pytest.approx(expected, abs=1e-7 * size**k)
    assert law.moment(0) == pytest.approx(1, abs=1e-12)


def test_cdf_is_the_integral_of_the_density(law):
    t, masses = (part.ravel() for part in rule(law))
    expected = masses.cumsum() - masses / 2 + sum(mass * (t >= x) for x, mass in law.atoms)
    np.testing.assert_allclose(law.cdf(t[::25]), expected[::25], atol=2e-5)


def test_cdf_jumps_at_the_atoms(law):
    low, high = law.extremes()
    assert law.cdf([-np.inf, low - 1, high, np.inf]) == pytest.approx([0, 0, 1, 1])
    for x, mass in law.atoms:
        assert law.cdf(x) - law.cdf(np.nextafter(x, -np.inf)) == pytest.approx(mass, abs=1e-6)


def test_stieltjes_transform(law):
    low, high = law.extremes()
    z = low + (high - low) * np.array([0.3 + 0.1j, 0.9 - 0.2j, -0.5, 1.5, 1e6j])
    expected = [integral(law, lambda t, z=point: 1 / (t - z)) for point in z]
    np.testing.assert_allclose(law.stieltjes(z), expected, rtol=1e-6)
    t = rule(law)[0][:, 400]
    np.testing.assert_allclose(law.stieltjes(t).imag / np.pi, law.pdf(t), rtol=1e-6)


def test_the_density_is_positive_on_the_pieces_and_zero_off_them(law):
    pieces = np.array(law.pieces())
    assert law.support() == pytest.approx((pieces[0, 0], pieces[-1, 1]), rel=1e-12, abs=0)
    step = 1e-6 * np.diff(pieces) * [1, -1]
    assert (law.pdf(pieces + step) > 0).all()
    assert not law.pdf(pieces - step).any()
    for left, right in law.gaps():
        assert not law.pdf(np.linspace(left, right, 12)[1:-1]).any()


def test_quadrature(law):
    nodes, weights = law.quadrature()
    assert weights @ nodes**2 == pytest.approx(law.moment(2), rel=1e-7)


@pytest.mark.parametrize("scale", [2.5, -2.5])
def test_affine(law, scale):
    moved, t = law.affine(scale, 1), rule(law)[0][-1, 100::200]
    assert moved.moment(1) == pytest.approx(scale * law.moment(1) + 1)
    assert moved.extremes() == pytest.approx(sorted(scale * np.array(law.extremes()) + 1))
    np.testing.assert_allclose(moved.pdf(scale * t + 1), law.pdf(t) / 2.5)
    below = law.cdf(t) if scale > 0 else 1 - law.cdf(t)
    np.testing.assert_allclose(moved.cdf(scale * t + 1), below, atol=1e-9)


def test_shapes_are_kept_and_nan_passes_through(law):
    for method in (law.pdf, law.cdf, law.stieltjes):
        assert np.shape(method(0.7)) == ()
        assert method([]).shape == (0,)
        assert np.isnan(method([[0.7, np.nan]])).tolist() == [[False, True]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MarchenkoPastur(0), "ratio=0"),
        (lambda: MarchenkoPastur(np.inf), "ratio=inf"),
        (lambda: DeformedSemicircle([1], -1), "ratio=-1"),
        (lambda: DeformedSemicircle([]), "list of eigenvalues"),
        (lambda: DeformedSemicircle([0, 0]), "above 0"),
        (lambda: DeformedSemicircle(np.eye(2)), "list of eigenvalues"),
        (lambda: DeformedSemicircle([1, np.nan]), "nan"),
        (lambda: DeformedSemicircle([1, -0.1]), "negative"),
        (lambda: DeformedSemicircle(DeformedSemicircle([1])), "reaches down"),
        (lambda: MarchenkoPastur(1).affine(0), "scale=0"),
        (lambda: MarchenkoPastur(1).moment(1.5), "k=1.5"),
        (lambda: MarchenkoPastur(1).outlier(np.nan), "spike=nan"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
