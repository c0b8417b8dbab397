"""The mean-field limit, and a trained network's predictions, against PyTorch's own optimisers."""

import itertools
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import nnrmt
from nnrmt.theory.answers import Question, Refusal
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.dynamics import Descent
from nnrmt.theory.limits import Limit
from nnrmt.theory.mean_field import MeanField, Neuron
from nnrmt.theory.predictor import Description, Theory
from tests.theory.finite_width.networks import is_near, rows

TANH = nnrmt.Activation("tanh")
X, X_TEST, Y, Y_TEST = rows("digits", 40, 40)


def train(forward, parameters, descent, width):
    """The outputs on all the rows after PyTorch has trained them, as `Descent` says."""
    x, gamma = torch.cat([X, X_TEST]), descent.richness
    start = forward(x).detach() * bool(gamma)
    gain = gamma**2 * width if gamma else 1
    rate = descent.rate * (gamma if gamma and descent.optimizer == "adam" else 1)
    groups = [{"params": [p], "lr": rate * descent.rates.get(k, 1)} for k, p in parameters.items()]
    if descent.optimizer == "adam":
        betas = descent.momentum, 0.999
        optimiser = torch.optim.Adam(groups, betas=betas, weight_decay=descent.weight_decay)
    else:
        optimiser = torch.optim.SGD(groups, 1, descent.momentum, 0, descent.weight_decay)
    batches = descent.batches() if descent.batches else itertools.repeat(slice(len(X)))
    for batch in itertools.islice(batches, descent.steps):
        f, y = (forward(x[batch]) - start[..., batch, :]) / gain**0.5, descent.labels[batch]
        if descent.loss == "squared_error":
            objective = (f - y).square().sum() / y.numel() / 2
        else:
            objective = nn.functional.cross_entropy(f, y)
        optimiser.zero_grad()
        (gain * objective).backward()
        optimiser.step()
    return (forward(x).detach() - start) / gain**0.5


CLASSES = nn.functional.one_hot(torch.arange(80) % 3).double()
PLAIN = Descent(CLASSES[:40], CLASSES[40:], (0, 6), 0.5, richness=2.0)
NAMES = {"0.weight": 12 * 64, "0.bias": 12, "2.weight": 3 * 12, "2.bias": 3}


@pytest.mark.parametrize(
    "changes",
    [
        {"momentum": 0.8, "weight_decay": 0.05, "rates": {"a": 3.0}},
        {"loss": "cross_entropy", "batches": lambda: itertools.cycle(torch.arange(40).split(10))},
        {"optimizer": "adam", "momentum": 0.9, "rate": 0.02, "weight_decay": 0.01},
        {"richness": None, "rates": {"0.weight": 30.0, "2.weight": 0.1}, "parameters": NAMES},
    ],
    ids=["momentum", "batches", "adam", "own"],
)
def test_a_system_of_neurons_is_the_network_that_pytorch_trains(changes):
    descent, width = replace(PLAIN, **changes), 12
    entries = torch.randn(width, 68, generator=torch.Generator().manual_seed(0)).double()
    if descent.richness:  # as `MLP`, with three outputs
        chain, names = Chain.mlp(64, [width], TANH, 1.3, 0.4), ("W.0", "b.0", "a", "b.1")
        stds, factors = (1, 1, 1), (1.3, 0.4, 1.3 / width**0.5, 0.4)
    else:
        hidden, top = Dense(width, 64 * 0.25, 0.09, 64, 1, TANH), Dense(3, 1 / width, 0, width, 1)
        chain, names = Chain((hidden,), top, width), NAMES
        stds, factors = (0.5, 0.3, 1 / width), (1, 1, 1, 1)
    thetas = [std * part for std, part in zip(stds, entries.split([64, 1, 3], 1), strict=True)]
    w, b, a, c = thetas = [theta.requires_grad_() for theta in (*thetas, X.new_zeros(3))]

    def forward(x):
        return factors[2] * TANH(factors[0] * x @ w.T + factors[1] * b.T) @ a + factors[3] * c

    expected = train(forward, dict(zip(names, thetas, strict=True)), descent, width)
    field = MeanField(Neuron.of(chain, 64, descent), descent, X, X_TEST)
    found = field._follow(entries, is_limit=False).outputs[6]
    assert expected.abs().max() > 0.1 and torch.allclose(found, expected, atol=2e-5)


def test_rates_are_not_given_to_layers_that_are_declared_out_of_order():
    chain = Chain((Dense(12, 16, 0.09, 64, 1, TANH),), Dense(3, 1 / 12, 0, 12, 1), 1)
    descent = replace(PLAIN, richness=None, parameters=dict(reversed(NAMES.items())))
    with pytest.raises(Refusal, match="in that order"):
        Neuron.of(chain, 64, descent)


@cache
def theory(depth=1):
    def limit(width):
        return Limit.of_chain(Chain.mlp(64, [width] * depth, TANH), X, X_TEST, ["ck"])

    return Theory(Description(limit, 1), X, X_TEST)


def ask(descent, kernel, quantity, width=80, depth=1, **more):
    answer = theory(depth).answer(Question(kernel, quantity, descent=descent, **more), width)
    return answer if isinstance(answer, Refusal) else answer.value


def test_a_trained_network_is_a_sample_of_the_limits_neurons():
    descent, width = Descent(Y, Y_TEST, (0, 15), 1.0, richness=3.0, ranks=3), 80
    source = torch.Generator().manual_seed(0)
    w, a = (torch.randn(40, width, k, generator=source).double().requires_grad_() for k in (64, 1))
    f = train(lambda x: TANH(x @ w.mT) @ a / width**0.5, {"W": w, "a": a}, descent, width)
    h, w = TANH(torch.cat([X, X_TEST]) @ w.mT).detach(), w.detach()
    kernels = h @ h[:, :40].mT / width
    values, vectors = torch.linalg.eigh(kernels[:, :40])
    fits = kernels[:, 40:] @ torch.linalg.solve(kernels[:, :40] + 0.1 * torch.eye(40), Y[None])
    measured = {
        ("ntk", "loss"): (f[:, :40] - Y).square().mean((1, 2)),
        ("ntk", "test_error"): (f[:, 40:] - Y_TEST).square().mean((1, 2)),
        ("ck", "eigenvalue"): values[:, -1],
        ("ck", "label_share"): (vectors[:, :, -1] @ Y).square()[:, 0] / 40,
        ("ck", "ridge_test_error"): (fits - Y_TEST).square().mean((1, 2)),
        ("weights", "eigenvalue"): torch.linalg.matrix_norm(w, 2) ** 2 / width,
    }
    for (kernel, quantity), trials in measured.items():
        curve = ask(descent, kernel, quantity, ridge=0.1)
        end = np.ravel(curve[-1])[0]
        assert is_near(end, trials.numpy(), 0.07), quantity
        assert not is_near(1.25 * end, trials.numpy(), 0.07), quantity
    accuracy = (f[:, 40:].sign() == Y_TEST).double().mean().item()
    assert ask(descent, "ntk", "test_accuracy")[-1] == pytest.approx(accuracy, abs=0.03)
    exact = torch.linalg.eigvalsh(nnrmt.expected_ck("tanh", X)).flip(0)[:3]
    assert ask(descent, "ck", "eigenvalue", column="limit")[0] == pytest.approx(exact, rel=0.02)


def test_what_the_limit_cannot_say_is_withheld_with_its_cause():
    descent = Descent(Y, Y_TEST, (5,), 1.0, richness=1.0)
    assert "one hidden layer" in ask(descent, "ck", "eigenvalue", depth=2).cause
    assert "1/width" in ask(replace(descent, richness=None), "ck", "eigenvalue").cause
    assert "diverges" in ask(replace(descent, rate=1e3), "ntk", "test_error").cause
    # Weight decay undoes the start that a lazy network subtracts, and so leaves its noise.
    decaying = replace(descent, richness=0.02, weight_decay=0.05)
    assert "noise" in ask(decaying, "ck", "eigenvalue").cause
