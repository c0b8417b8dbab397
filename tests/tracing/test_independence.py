"""Models that are random, or couple their samples, are refused by name."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnrmt import (
    InputError,
    empirical_ck,
    empirical_ntk,
)
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, chain, mlp, randomised, samples
from tests.tracing.models import KERNELS, TORCHSCRIPT, applying, around

FAULTS = {
    "dropout": (nn.Dropout(1e-9), r"'1' \(Dropout\) draws random.*model\.eval"),
    "F.dropout": (Net(lambda m, x: m.f(F.dropout(x)), f=nn.Tanh()), "'1' .Net. draws random"),
    "Python's random": (applying(lambda x: x * random.random()), "'1' .Net. couples .* is random"),
    "batch norm": (nn.BatchNorm1d(4), r"'1' \(BatchNorm1d\) normalises.*model\.eval"),
    "untracked": (nn.BatchNorm1d(4, track_running_stats=False), "track_running_stats=False"),
    "centring": (applying(lambda x: x - x.mean(0)), "'1' .Net. couples"),
    "detached centring": (applying(lambda x: x - x.mean(0).detach()), "'1' .Net. couples"),
    "maximum": (applying(lambda x: x / x.abs().max()), "'1' .Net. couples"),
    "softmax over the batch": (nn.Softmax(0), "'1' .Softmax. couples"),
    "Gram matrix": (applying(lambda x: F.linear(F.linear(x, x), x.T)), "'1' .Net. couples"),
    "reordering": (applying(lambda x: x.roll(1, 0)), "couples"),
    "reversal": (applying(lambda x: x.flip(0)), "couples"),
    "batch size": (applying(lambda x: x / len(x)), "couples"),
    "batch as time": (Net(lambda m, x: m.f(x)[0], f=nn.GRU(4, 4)), "'1.f' .GRU.*batch_first"),
}


@pytest.mark.parametrize("options", [{}, {"method": "jacobian"}, {"memory": 1}])
@pytest.mark.parametrize("fault", FAULTS)
def test_random_or_coupled_models_are_refused(fault, options):
    layer, message = FAULTS[fault]
    with pytest.raises(InputError, match=message):
        empirical_ntk(around(layer).float(), samples(8, 4).float(), **options)


def test_coupling_is_found_behind_a_readout_of_zero():
    model = around(applying(lambda x: x - x.mean(0).detach()))
    nn.init.zeros_(model[-1].weight)
    with pytest.raises(InputError, match="couples"):
        empirical_ntk(model, samples(8, 4))


@pytest.mark.parametrize("kernel", [empirical_ntk, empirical_ck])
@pytest.mark.parametrize("rows", [slice(1, 11), slice(2, 39, 4), slice(25, 35)], ids=str)
def test_coupling_among_a_quarter_of_the_rows_is_found(kernel, rows):
    """Ten rows all fall into the same half of the batch once in 2,000 shuffles."""

    def forward(m, x):
        marked = x[:, :1] > 5
        return m.f(x + marked * (marked * x).sum(0))

    x = samples(40, 4)
    x[rows, 0] = 6
    with pytest.raises(InputError, match="couples"):
        kernel(randomised(Net(forward, f=mlp())), x)


def test_faint_coupling_is_found_in_float64():
    with pytest.raises(InputError, match="couples"):
        empirical_ntk(around(applying(lambda x: x - 1e-7 * x.mean(0))), samples(8, 4))


def graph_model(forward):
    adjacency = (samples(7, 7) > 0).double()
    return randomised(
        Net(forward, f=nn.Linear(4, 3), head=nn.Linear(3, 2), a=adjacency, x=samples(7, 4))
    )


@KERNELS
def test_a_graph_model_is_refused_with_the_recipe(kernel):
    model = graph_model(lambda m, x: m.head((m.a @ m.f(x)).tanh()))
    with pytest.raises(InputError, match=r"adjacency.*x = torch\.arange\(n\)"):
        kernel(model, model.x)


def test_the_recipe_for_a_graph():
    model, nodes = graph_model(lambda m, i: m.head((m.a @ m.f(m.x)).tanh()[i])), torch.arange(7)
    assert_matches(empirical_ntk(model, nodes), summed(looped_ntk(model, nodes)))
    h = (model.a @ model.f(model.x)).tanh().detach()
    assert_matches(empirical_ck(model, nodes), h @ h.T / 3)


@KERNELS
@TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_coupling_inside_a_torchscript_function_is_found(kernel):
    mean = torch.jit.trace(lambda x: x.mean(0), samples(8, 4))
    with pytest.raises(InputError, match="couples"):
        kernel(randomised(chain(applying(lambda x: x - mean(x)), mlp())), samples(8, 4))
