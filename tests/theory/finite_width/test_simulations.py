"""The predictions against plain draws of the networks, to the theory's accuracy and 3 errors."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import nnrmt
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width.old_equations import Equations
from tests.theory.finite_width.networks import ChainTheory, chain_of, draw, rows, simulate

N = 100


def is_near(predicted, trials, share):
    error = trials.std() / len(trials) ** 0.5
    return abs(predicted - trials.mean()) <= share * trials.mean() + 3 * error


def linear_layers(dim, width):
    """What `nn.Linear` makes of two hidden layers and three outputs."""
    tanh = nnrmt.Activation(nn.Tanh(), normalize=False)
    sizes = [(dim, width, tanh), (width, width // 2, tanh), (width // 2, 3, None)]
    *hidden, top = (Dense(out, 1 / 3, 1 / (3 * fan), fan, 1, f) for fan, out, f in sizes)
    return Chain((replace(hidden[0], gain=dim / 3), hidden[1]), top, width // 2)


DEEP = partial(chain_of, 64, depth=3, bias=0.1)


@pytest.mark.parametrize(
    ("kind", "name", "chains", "width", "ridge"),
    [
        ("digits", "ck", DEEP, N // 2, 0.01),
        ("digits", "ck", DEEP, N, 0.01),
        ("gaussian", "ck", partial(chain_of, 64, depth=2, activation="tanh"), N, 0.01),
        ("digits", "ntk", DEEP, N // 2, 0.01),
        ("digits", "ntk", partial(chain_of, 64), N // 4, 0.01),
        ("digits", "ck", partial(linear_layers, 64), N, 0.001),
        ("digits", "ntk", partial(linear_layers, 64), 4 * N, 0.0001),
    ],
)
def test_the_ridge_errors_hold_where_the_infinite_width_does_not(kind, name, chains, width, ridge):
    x, x_test, y, target = rows(kind, N, 60)
    theory = ChainTheory(x, x_test, (name,), True, chains)
    dimension = theory.effective_dimensions(name, ridge, [width])[width].value
    forecasts = theory.forecasts(name, y, ridge, [width])
    seen = simulate(chains(width), name, x, x_test, y, target, ridge, 60)
    assert is_near(forecasts[width].errors(target).test, seen["test"], 0.05)
    assert is_near(dimension, seen["dimension"], 0.02)
    without_noise = float((forecasts[width].mean - target).square().mean())
    assert not is_near(without_noise, seen["test"], 0.05)


def test_the_ntk_is_withheld_where_an_inner_layer_is_its_bottleneck(monkeypatch):
    x, x_test, y, target = rows("digits", N, 60)
    theory = ChainTheory(x, x_test, ("ntk",), True, partial(linear_layers, 64))
    assert not theory.forecasts("ntk", y, 1e-4, [N])
    assert math.isnan(theory.predict("ntk", "lambda_min", [N])[N].value)
    assert len(theory.notes) == 2 and all("a narrow inner layer" in n for n in theory.notes)

    monkeypatch.setattr(Equations, "guesswork", lambda *_: 0.0)
    seen = simulate(linear_layers(64, N), "ntk", x, x_test, y, target, 1e-4, 60)
    assert not is_near(theory.predict("ntk", "lambda_min", [N])[N].value, seen["least"], 0.2)
    test_error = theory.forecasts("ntk", y, 1e-4, [N])[N].errors(target).test
    assert not is_near(test_error, seen["test"], 0.1)


@pytest.mark.parametrize(("name", "width"), [("ck", N // 2), ("ck", 4 * N), ("ntk", 2 * N)])
def test_the_training_error_holds(name, width):
    x, x_test, y, target = rows("digits", N, 5)
    chains = partial(chain_of, 64, depth=2, activation="tanh", bias=0.1)
    found = ChainTheory(x, x_test, (name,), True, chains).forecasts(name, y, 0.01, [width])
    seen = simulate(chains(width), name, x, x_test, y, target, 0.01, 40)
    assert is_near(found[width].errors(target).train, seen["train"], 0.05)


@pytest.mark.parametrize(
    ("kind", "name", "chains", "width"),
    [
        ("gaussian", "ck", partial(chain_of, 64, depth=2, bias=0.1), 2 * N),
        ("gaussian", "ntk", partial(chain_of, 64), N // 2),
        ("gaussian", "ntk", partial(chain_of, N, depth=3, activation="tanh"), 2 * N),
        ("digits", "ntk", partial(chain_of, 64, depth=2, activation="tanh", bias=0.1), N),
    ],
)
def test_the_smallest_eigenvalue_holds_with_its_spread(kind, name, chains, width):
    x, x_test, y, target = rows(kind, N, 1, dim=chains(1).hidden[0].gain)
    found = ChainTheory(x, x_test, (name,), True, chains).predict(name, "lambda_min", [width])
    seen = simulate(chains(width), name, x, x_test, y, target, 1.0, 40)["least"]
    assert is_near(found[width].value, seen, 0.05) and found[width].value < 0.9 * seen.max()
    assert 0.5 < found[width].std / seen.std() < 2


@pytest.mark.parametrize(("name", "depth", "width"), [("ck", 3, N // 2), ("ntk", 1, 2 * N)])
def test_the_law_holds_on_digits(name, depth, width):
    x, x_test, *_ = rows("digits", N, 0)
    chain, generator = chain_of(64, width, depth, "tanh", 0.1), torch.Generator().manual_seed(0)
    law = ChainTheory(x, x_test, (name,), True, lambda width: chain).law(name, width)
    kernels = [draw(chain, name, x, N, generator) for _ in range(20)]
    pooled = np.concatenate([np.linalg.eigvalsh(kernel) for kernel in kernels])
    assert nnrmt.ks_distance(pooled, law) < 0.025
    assert nnrmt.ks_distance(np.linalg.eigvalsh(sum(kernels) / 20), law) > 0.04
