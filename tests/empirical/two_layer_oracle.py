"""The kernels of a two-layer network from their formulas, in NumPy and in one piece."""

import numpy as np
import torch

from nnrmt import Activation, TwoLayerNet

# σ and σ′, before any normalisation.
FUNCTIONS = {
    "tanh": (np.tanh, lambda z: np.cosh(z) ** -2),
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0),
    "cos": (np.cos, lambda z: -np.sin(z)),
    "quadratic": (np.square, lambda z: 2 * z),
}


def data(n, dim, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((n, dim)) / dim**0.5)


def plain_kernels(name, x, width, seed=0, x2=None, weights="gaussian", normalize=True):
    """K and H of the `TwoLayerNet` with these arguments, in float64 on the CPU."""
    net = TwoLayerNet(x.shape[1], width, name, seed, weights=weights, device=x.device)
    w, a, x, x2 = (t.detach().cpu().double().numpy() for t in (net.W, net.a, x, _or(x2, x)))
    (f, slope), sigma = FUNCTIONS[name], Activation(name)
    mean, std = (sigma.raw_mean, sigma.raw_std) if normalize else (0, 1)
    y, y2 = ((f(rows @ w.T) - mean) / std for rows in (x, x2))
    s, s2 = (slope(rows @ w.T) * a / std for rows in (x, x2))
    ck = y @ y2.T / width
    return torch.from_numpy(ck), torch.from_numpy(ck + (s @ s2.T) * (x @ x2.T) / width)


def norm(matrix):
    return float(np.linalg.norm(matrix.cpu().double().numpy(), 2))


def assert_close(actual, expected, tolerance=1e-12):
    assert actual.shape == expected.shape
    assert (actual.cpu() - expected.cpu()).abs().max() <= tolerance * expected.abs().max()


def _or(value, default):
    return default if value is None else value
