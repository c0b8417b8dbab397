import numpy as np
import pytest
import torch
from scipy import special

from nnrmt import Activation, InputError, expected_ntk
from nnrmt.numerics.quadrature import (
    Piecewise,
    find_breaks,
    gaussian_means,
    gaussian_radius,
    hermite_coefficients,
)
from tests.activations.oracle import bell


@pytest.mark.parametrize("seed", range(5))
def test_planted_kinks_and_jumps_are_found(seed):
    kink, jump = np.random.default_rng(seed).uniform(-15, 15, 2)
    breaks, spans, error = find_breaks(lambda z: (z - kink).abs() + (z > jump), 16, [], "f")
    assert error < 1e-11
    sharp = breaks[spans < 1e-6].numpy()
    distances = np.abs(sharp[:, None] - [kink, jump])
    assert distances.min(axis=0).max() < 1e-9


def test_a_polynomial_is_one_piece():
    assert not len(find_breaks(lambda z: z**3 - z, 16, [0.5], "f")[0])


def test_the_radius_follows_the_mass():
    assert gaussian_radius(torch.tanh, 1, "f") == pytest.approx(8.6, abs=0.2)
    assert gaussian_radius(torch.exp, 5, "f") == pytest.approx(10 + 8.6, abs=0.2)


def test_too_rough_a_function_is_refused():
    with pytest.raises(InputError, match="too rough"):
        find_breaks(lambda z: torch.sin(1e6 * z), 16, [], "f")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reach", [2**70, 1e141])
def test_a_kink_is_found_beyond_the_range_of_integers(reach):
    kink = reach / 7
    breaks, spans, _ = find_breaks(lambda z: (z - kink).abs(), reach, [], "f")
    assert (breaks[spans < 1e-6 * kink] / kink - 1).abs().min() < 1e-9


@pytest.mark.parametrize("scale", [1e150, np.inf])
def test_inputs_whose_squares_overflow_are_refused(scale):
    with pytest.raises(InputError, match="fewer layers"):
        gaussian_radius(torch.relu, scale, "f")


def test_the_expected_ntk_of_a_row_beyond_the_range_of_integers():
    x = torch.tensor([[2.0**70]], dtype=torch.float64)
    # Each of a raw ReLU's two layers gives ‖x‖²/2.
    assert float(expected_ntk(Activation("relu", normalize=False), x)) == pytest.approx(2.0**140)


def piecewise(function):
    breaks, spans, error = find_breaks(function, 128, [], "f")
    return Piecewise(function, breaks, spans, 12, error)  # far enough for high-order polynomials


def test_means_of_a_ramp():
    rng = np.random.default_rng(0)
    mean, std = rng.uniform(-5, 5, 200), 10 ** rng.uniform(-6, 1, 200)
    ramp = piecewise(lambda z: (z - 0.3).relu())
    found = gaussian_means(ramp, torch.from_numpy(mean), torch.from_numpy(std))
    d = (mean - 0.3) / std
    np.testing.assert_allclose(found, std * (d * special.ndtr(d) + bell(d)), rtol=0, atol=1e-12)


def test_hermite_coefficients_of_a_step_to_a_high_order():
    scales, k = np.array([0.2, 1, 10]), np.arange(1, 200)[:, None]
    step = piecewise(lambda z: (z > 0.3).double())
    found, squares = hermite_coefficients(step, torch.from_numpy(scales), 200)
    cut = 0.3 / scales
    exact = bell(cut) * special.eval_hermitenorm(k - 1, cut) * np.exp(-special.gammaln(k + 1) / 2)
    np.testing.assert_allclose(found[1:], exact, rtol=0, atol=1e-11)
    np.testing.assert_allclose(squares, special.ndtr(-cut), rtol=0, atol=1e-12)
