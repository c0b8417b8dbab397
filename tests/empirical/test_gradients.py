"""Every route against looped autograd: on the zoo, and on random compositions of layers."""

import random
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from nnrmt import empirical_ntk, empirical_ntk_by_layer
from nnrmt.empirical.gradients import Jacobians
from nnrmt.empirical.operators import ntk_operator
from tests.empirical.oracle import assert_matches, batch_ntk, looped_ntk, summed
from tests.empirical.zoo import CASES, Net, chain, mlp, randomised, samples


@cache
def expected(name):
    return looped_ntk(CASES[name].model, CASES[name].x)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
class TestTheZoo:
    def test_sum_is_exact_and_takes_jacobians_only_where_it_must(self, name, monkeypatch):
        case, asked, call = CASES[name], set(), Jacobians.__call__

        def spy(self, *args):
            asked.update(self.names)
            return call(self, *args)

        monkeypatch.setattr(Jacobians, "__call__", spy)
        kernel = empirical_ntk(case.model, case.x)
        assert_matches(kernel, summed(expected(name)))
        assert torch.equal(kernel, kernel.T)
        assert asked == case.by_jacobian

    def test_full(self, name):
        assert_matches(
            empirical_ntk(CASES[name].model, CASES[name].x, outputs="full"), expected(name)
        )

    def test_cross_kernel_one_sample_at_a_time(self, name):
        x = CASES[name].x
        kernel = empirical_ntk(CASES[name].model, x[:1], x[4:], "full", memory=1)
        assert_matches(kernel, expected(name)[:1, 4:])

    def test_diagonal(self, name):
        kernel = empirical_ntk(CASES[name].model, CASES[name].x, outputs="full", diagonal=True)
        assert_matches(kernel, expected(name).diagonal().movedim(-1, 0))

    def test_jacobian_route(self, name):
        kernel = empirical_ntk(CASES[name].model, CASES[name].x[:3], method="jacobian")
        assert_matches(kernel, summed(expected(name))[:3, :3])


REPARAMETRISATIONS = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "parametrised spectral norm": nn.utils.parametrizations.spectral_norm,
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", REPARAMETRISATIONS)
def test_a_weight_that_is_derived_anew_for_each_pass(name, training):
    model, x = randomised(mlp()).train(training), samples(5, 4)
    torch.manual_seed(0)
    for layer in model[0], model[4]:
        REPARAMETRISATIONS[name](layer)
    kernel = empirical_ntk(model, x)  # first, since a spectral norm that trains moves at each pass
    assert_matches(kernel, summed(batch_ntk(model, x)))


def test_a_graph_module_of_torch_fx():
    model, x = randomised(mlp()), samples(5, 4)
    assert_matches(empirical_ntk(torch.fx.symbolic_trace(model), x), summed(looped_ntk(model, x)))


SIZE = 4  # of every axis, the batch included, so that shapes give no hint of the layout


def linear():
    return nn.Linear(SIZE, SIZE)


def block(draw, shared, depth=0):
    """A random map (n, SIZE, SIZE) -> (n, SIZE, SIZE)."""
    mode = draw.choice(["zeros", "reflect", "circular", "replicate"])
    rnn = draw.choice([nn.GRU, nn.LSTM])
    makers = [
        linear,
        lambda: shared,
        lambda: chain(linear(), nn.LeakyReLU(inplace=True)),
        lambda: linear().requires_grad_(False),
        lambda: parametrizations.weight_norm(linear()),
        lambda: nn.Conv1d(SIZE, SIZE, 3, 1, 1, groups=draw.choice([1, 2]), padding_mode=mode),
        lambda: chain(nn.Conv1d(SIZE, SIZE, 2, stride=2), nn.Linear(2, SIZE)),
        lambda: nn.LayerNorm(SIZE),
        lambda: nn.GroupNorm(2, SIZE),
        lambda: nn.BatchNorm1d(SIZE),
        lambda: nn.TransformerEncoderLayer(SIZE, 2, 5, batch_first=True),
        lambda: Net(lambda m, x: m.f(x)[0], f=rnn(SIZE, SIZE, batch_first=True)),
        lambda: Net(lambda m, x: m.f(x.transpose(0, 1)).transpose(0, 1), f=linear()),
        lambda: Net(lambda m, x: x @ m.f.weight, f=shared),
        lambda: Net(lambda m, x: x * m.f.weight, f=shared),
        lambda: Net(lambda m, x: x + F.linear(m.p, m.w), p=(SIZE, SIZE), w=(SIZE, SIZE), idle=(2,)),
        lambda: Net(lambda m, x: x + m.f(x).sin(), f=block(draw, shared, depth + 1)),
    ]
    return draw.choice(makers if depth < 2 else makers[:-1])()


@pytest.mark.parametrize("seed", range(30))
def test_random_composition(seed):
    draw, shared = random.Random(seed), linear()
    tokens = draw.choice([None, SIZE])
    stem = nn.Embedding(SIZE, SIZE, padding_idx=draw.choice([None, 0])) if tokens else linear()
    if draw.random() < 0.3:
        stem.weight = shared.weight
    body = [block(draw, shared) for _ in range(draw.randint(1, 4))]
    head = nn.Flatten(), nn.Linear(SIZE * SIZE, draw.randint(1, 3))
    model = randomised(chain(stem, *body, *head), seed)
    shape = (SIZE,) if tokens else (SIZE, SIZE)
    x = samples(SIZE, *shape, tokens=tokens, seed=seed)
    kind = draw.choice(["square", "cross", "diagonal"])
    x2 = samples(3, *shape, tokens=tokens, seed=seed + 1) if kind == "cross" else None
    outputs, memory = draw.choice(["sum", "full"]), 10 ** draw.uniform(3, 7)

    kernels = empirical_ntk_by_layer(
        model, x, x2, outputs, diagonal=kind == "diagonal", memory=memory
    )

    expected = looped_ntk(model, x, x2)
    expected = torch.einsum("ii...->i...", expected) if kind == "diagonal" else expected
    assert_matches(sum(kernels.values()), expected if outputs == "full" else summed(expected))


def slope(f, x):
    x = x if x.requires_grad else x.requires_grad_()
    return torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)[0]


def on_some_rows(f, x, rows):
    return x.index_put((rows,), f(x[rows])) if rows.any() else x


class Branching(nn.Module):
    """Steps that apply one of two shared layers, each in its own way, to the rows it marks."""

    WAYS = (
        lambda f, x, rows: f(x).tanh(),
        lambda f, x, rows: x + f(x) * rows[:, None],
        lambda f, x, rows: torch.where(rows[:, None], slope(f, x), f(x)),
        lambda f, x, rows: x + torch.func.jvp(f, (x,), (x.cos(),))[1] * rows[:, None],
        lambda f, x, rows: x + torch.func.vjp(f, x)[1](x)[0] * rows[:, None],
        lambda f, x, rows: x + rows[:, None] * f[0].weight.sum(0) if rows.any() else x,
        lambda f, x, rows: x + rows[:, None] * checkpoint(f, x, use_reentrant=False),
        on_some_rows,
        lambda f, x, rows: on_some_rows(lambda some: slope(f, some), x, rows),
    )

    def __init__(self, draw, steps):
        super().__init__()
        self.stem, self.head = linear(), nn.Linear(SIZE, 2)
        self.layers = nn.ModuleList(chain(linear(), nn.Tanh()) for _ in range(2))
        self.steps = [(draw.choice(self.WAYS), draw.randrange(2)) for _ in range(steps)]

    def forward(self, x, marks, scale):
        x = self.stem(x)
        for (way, layer), rows in zip(self.steps, marks.T, strict=True):
            x = way(self.layers[layer], x, rows)
        return self.head(x) * scale


@pytest.mark.parametrize("seed", range(30))
def test_random_branches_by_every_route(seed):
    """Few rows take a branch, and some are faint, so that no chosen sample would show a fault."""
    draw, n = random.Random(seed), 7
    steps = draw.randint(1, 3)
    model = randomised(Branching(draw, steps), seed)
    scale = 10 ** (-3 * samples(n, 1, seed=seed).abs())
    x = samples(n, SIZE, seed=seed), samples(n, steps, seed=seed + 1) > 0.7, scale
    by_index = Net(lambda m, i: m.f(*(tensor[i] for tensor in x)), f=model)
    exact, memory = summed(looped_ntk(by_index, torch.arange(n))), 10 ** draw.uniform(3, 7)

    for kernel in (
        sum(empirical_ntk_by_layer(model, x, memory=memory).values()),
        sum(empirical_ntk_by_layer(model, x, method="jacobian").values()),
        ntk_operator(model, x, memory=100 * memory) @ torch.eye(n),
    ):
        assert_matches(kernel / scale / scale.T, exact / scale / scale.T)
