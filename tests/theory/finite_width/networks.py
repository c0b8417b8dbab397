"""Rows, chains, and plain simulations of them that share no code with the theory."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_digits

from nnrmt.activations import as_activation
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dense import DenseTheory
from nnrmt.theory.finite_width.kernel import Kernel
from nnrmt.theory.finite_width.old_moments import Moments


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
    sigma, fans = as_activation(activation), [dim, *[1] * (depth - 1)]
    hidden = tuple(Dense(width, fan, bias, fan, bias, sigma) for fan in fans)
    return Chain(hidden, Dense(1, 1.0, bias, 1.0, bias), 1.0)


def kernel_of(name, chain, x, x_test):
    return Kernel.named(name, chain, Moments(chain, x, x_test))


@dataclass(eq=False)
class ChainTheory(DenseTheory):
    chains: object

    def chain(self, width):
        return self.chains(width)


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
