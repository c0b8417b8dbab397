import numpy as np
import torch
from scipy import special

from nnrmt.numerics.piecewise import Piecewise, find_breaks
from nnrmt.numerics.quadrature import gaussian_means, hermite_coefficients
from tests.activations.oracle import bell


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
