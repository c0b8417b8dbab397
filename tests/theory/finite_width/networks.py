"""Rows, chains, and plain simulations of them that share no code with the theory."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn

import nnrmt
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width.ladder import Ladder

RELU = nnrmt.Activation("relu")
_activation = cache(nnrmt.Activation)  # widths share their moments only if they share this


def rows(kind, n, n_test, dim=64, seed=0):
    """x, x_test, y and the targets, with rows of norm about 1."""
    rng = np.random.default_rng(seed)
    if kind == "gaussian":
        x = rng.normal(size=(n + n_test, dim))
        y = x @ rng.normal(size=dim) / dim**0.5 + 0.5 * rng.normal(size=len(x))
    else:
        x, digits = load_digits(return_X_y=True)
        chosen = rng.permutation(len(x))[: n + n_test]
        x, y = x[chosen] - x.mean(0), np.where(digits[chosen] % 2, 1.0, -1.0)
    x, y = torch.tensor(x / np.sqrt((x**2).sum(1).mean())), torch.tensor(y[:, None])
    return x[:n], x[n:], y[:n], y[n:]


def chain_of(dim, width, depth=1, activation="relu", bias=0.0):
    return Chain.mlp(dim, [width] * depth, _activation(activation), bias_std=bias**0.5)


def linear_layers(dim, width):
    """What `nn.Linear` makes of two hidden layers and three outputs."""
    tanh = _activation("tanh", normalize=False)
    sizes = [(dim, width, tanh), (width, width // 2, tanh), (width // 2, 3, None)]
    *hidden, top = (Dense(out, 1 / 3, 1 / (3 * fan), fan, 1, f) for fan, out, f in sizes)
    return Chain((replace(hidden[0], gain=dim / 3), hidden[1]), top, width // 2)


def ladder_of(chains, x, x_test=None, is_thorough=True, warn=pytest.fail):
    return Ladder(chains, x, x[:0] if x_test is None else x_test, is_thorough, warn)


def kernel_of(name, chain, x, x_test):
    return ladder_of(lambda width: chain, x, x_test).kernel(name, 1, test=True)


def gaussian_rows(n, dim):
    return torch.from_numpy(np.random.default_rng(0).normal(size=(n, dim)) / dim**0.5)


def unit_digits(n):
    x = torch.from_numpy(load_digits().data[:: 1797 // n][:n])
    return nn.functional.normalize(x - x.mean(0))


class OneLayer:
    """A network with one hidden layer on fixed rows: its ladder, and many draws of it at once."""

    def __init__(self, x, activation=RELU, weights="gaussian", chains=None):
        def two_layer(width):
            return Chain.two_layer(x.shape[1], width, activation, nnrmt.Entries(weights))

        self.x, self.chains = x.double(), chains or two_layer
        self.ladder = ladder_of(self.chains, self.x)

    def drawn(self, name, width, draws):
        rng, x, chain = np.random.default_rng(1), self.x, self.chains(width)
        (layer,), top, dim = chain.hidden, chain.read_out, x.shape[1]

        def entries(variance, kurtosis, *shape):
            shape = draws, width, *shape
            laws = {3: rng.normal, 1.8: lambda size: rng.uniform(-(3**0.5), 3**0.5, size)}
            return torch.from_numpy(laws[kurtosis](size=shape)) * variance**0.5

        u = entries(layer.gain / dim, layer.kurtosis, dim) @ x.T
        if layer.bias:
            u += entries(layer.bias, layer.kurtosis, 1)
        y = layer.activation(u)
        if name == "ck":
            return (chain.ck_scale * y.mT @ y / width).numpy()
        a = entries(top.gain, top.kurtosis, top.width).norm(dim=2, keepdim=True)
        s = layer.activation.derivative(u) * a
        psi = s.mT @ s / width * (layer.weight_rate * x @ x.T / dim + layer.bias_rate)
        read_out = top.width * (top.weight_rate * y.mT @ y / width + top.bias_rate)
        return (psi + read_out * (name == "ntk")).numpy()

    def spectra(self, name, width, draws):
        return np.linalg.eigvalsh(self.drawn(name, width, draws))

    def noises(self, name, width, draws):
        """The spectra of K − EK."""
        mean = self.ladder.kernel(name, width).limit.training.numpy()
        return np.linalg.eigvalsh(self.drawn(name, width, draws) - mean)


def as_users_write_them(kind, dim=60):
    """One hidden layer with biases, several outputs, or an activation that is not centred."""
    name, gain, bias, kurtosis, outputs = {
        "default": ("relu", 1 / 3, 1 / (3 * dim), 1.8, 3),
        "kaiming": ("gelu", 2.0, 0.0, 3, 1),
        "biased": ("tanh", 1.0, 0.1, 3, 2),
    }[kind]
    sigma = nnrmt.Activation(name, normalize=False)

    def chains(width):
        hidden = Dense(width, gain, bias, dim, 1, sigma, kurtosis, (kurtosis - 3) * bias**2)
        return Chain((hidden,), Dense(outputs, gain, 0, width, 1, None, kurtosis), width)

    return OneLayer(gaussian_rows(40, dim) * dim**0.5, chains=chains)


def with_large_biases(name, outputs):
    """One hidden layer whose biases make a third of its pre-activations' variance."""
    sigma, top = nnrmt.Activation(name, normalize=False), Dense(outputs, 1, 0.5, 1, 0.5)
    x = 8 * gaussian_rows(60, 64)
    return OneLayer(x, chains=lambda width: Chain((Dense(width, 1, 0.5, 1, 0.5, sigma),), top, 1))


def is_near(predicted, trials, share):
    """Whether a prediction is within a share of the trials' mean, and three standard errors."""
    error = trials.std() / len(trials) ** 0.5
    return abs(predicted - trials.mean()) <= share * abs(trials.mean()) + 3 * error


def assert_describes(prediction, trials, share, spread=0.25):
    assert is_near(prediction.mean, trials, share)
    assert prediction.std == pytest.approx(trials.std(), rel=spread)


def draw(chain, name, x, n, generator):
    """The first n rows of one network's CK or summed NTK, by backpropagation by hand."""

    def normal(variance, *shape):
        return variance**0.5 * torch.randn(*shape, generator=generator).double()

    def products(a):
        return a[:n] @ a.T

    h, kept = x, []
    for layer in chain.hidden:
        weight = normal(layer.gain / h.shape[1], h.shape[1], layer.width)
        u = h @ weight + normal(layer.bias, layer.width)
        kept.append((layer, h, weight, u))
        h = layer.activation(u)
    top, last = chain.read_out, products(h) / h.shape[1]
    if name == "ck":
        return chain.ck_scale * last
    ntk = top.width * (top.weight_rate * last + top.bias_rate)
    for gradient in normal(top.gain / h.shape[1], top.width, 1, h.shape[1]):
        for layer, h, weight, u in reversed(kept):
            below, slopes = products(h) / h.shape[1], layer.sigma.slope(u)
            ntk += products(gradient * slopes) * (layer.weight_rate * below + layer.bias_rate)
            gradient = (gradient * slopes) @ weight.T
    return ntk


def simulate(chain, name, x, x_test, y, target, ridge, trials):
    """Each trial's training error, test error, effective dimension and λ_min."""
    n, generator, found = len(x), torch.Generator().manual_seed(0), []
    for _ in range(trials):
        kernel = draw(chain, name, torch.cat([x, x_test]), n, generator)
        values = torch.linalg.eigvalsh(kernel[:, :n])
        outputs = kernel.T @ torch.linalg.solve(kernel[:, :n] + ridge * torch.eye(n), y)
        errors = (outputs[:n] - y).square().mean(), (outputs[n:] - target).square().mean()
        found.append([*errors, (values / (values + ridge)).sum(), values[0]])
    return dict(zip(("train", "test", "dimension", "least"), np.array(found).T, strict=True))
