"""Models that have no kernel are refused by name, and no call leaves a trace."""

import copy
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from nnrmt.empirical.modules import empirical_ck, empirical_ntk
from nnrmt.errors import InputError
from tests.empirical.modules.oracle import assert_matches, looped_ntk, summed
from tests.empirical.modules.zoo import Net, chain, mlp, randomised, samples


def applying(function):
    return Net(lambda m, x: function(x))


def around(layer):
    return randomised(chain(nn.Linear(4, 4), layer, nn.Tanh(), nn.Linear(4, 2))).train()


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


@pytest.mark.parametrize("option", [{"max_norm": 1.0}, {"scale_grad_by_freq": True}])
def test_embeddings_that_depend_on_the_batch(option):
    model = chain(nn.Embedding(5, 4, **option), mlp())
    with pytest.raises(InputError, match=f"'0' .Embedding. has {next(iter(option))}"):
        empirical_ntk(model, samples(8, tokens=5))


def test_derivatives_that_cannot_be_followed():
    x, layer = samples(8, 4), nn.Linear(4, 4).double()
    with pytest.raises(InputError, match=r"derived from 'f\.weight'"):
        empirical_ntk(Net(lambda m, x: x @ m.cached, f=layer, cached=layer.weight.T), x)
    reentrant = Net(lambda m, x: checkpoint(m.f, x, use_reentrant=True), f=layer)
    for parameters in None, "1":
        with pytest.raises(InputError, match="use_reentrant=False"):
            empirical_ntk(around(reentrant), x, parameters=parameters)


def meddle(m, x):
    m.calls += 1
    m.seen.append(x)
    m.count.add_(1)
    m.f[0].bias.data.mul_(0)
    return m.f(x.mul_(2))


def state(model):
    modules = [
        (m.training, sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]
    parameters = [(id(p), p.requires_grad, p._version, p.grad) for p in model.parameters()]
    values = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    return modules, parameters, values, torch.get_rng_state().tolist()


@pytest.mark.parametrize("kernel", [empirical_ntk, empirical_ck])
@pytest.mark.parametrize(
    ("layer", "error"),
    [
        (parametrizations.spectral_norm(nn.Linear(4, 4)), None),
        (nn.BatchNorm1d(4), InputError),
        (nn.Dropout(), InputError),
        (nn.Linear(5, 5), RuntimeError),
    ],
)
def test_the_model_comes_back_untouched(kernel, layer, error):
    model = Net(meddle, f=around(layer), calls=0, seen=[], count=nn.Buffer(torch.zeros(())))
    x = samples(8, 4)
    before = state(model)
    with pytest.raises(error) if error else nullcontext():
        kernel(model, x)
    assert state(model) == before
    assert (model.calls, model.seen) == (0, [])
    assert torch.equal(x, samples(8, 4))


def test_between_the_forward_and_backward_passes_of_training():
    model, x = randomised(Net(lambda m, x: m.f(x * m.s), s=(4,), f=mlp())).train(), samples(8, 4)
    twin = copy.deepcopy(model)
    for network in model, twin:
        network.s.register_hook(lambda gradient: gradient * 0)
    loss = model(x).square().sum()
    kernel = empirical_ntk(model, x)
    loss.backward()
    twin(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    assert_matches(kernel, summed(looped_ntk(copy.deepcopy(model), x)))  # a copy has no hooks
