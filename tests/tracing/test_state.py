"""No call leaves a trace on the model."""

import copy
from collections import deque
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from nnrmt import (
    InputError,
    empirical_ck,
    empirical_ntk,
    ntk_operator,
)
from nnrmt.tracing.state import lent
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, chain, mlp, randomised, samples
from tests.tracing.models import around, gram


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


class Helper:
    is_installed = False


@pytest.mark.parametrize("holder", [None, Helper, SimpleNamespace])
def test_a_hook_that_is_installed_lazily_goes_with_its_flag(holder):
    def forward(m, x):
        flags = m.helper or m
        if not getattr(flags, "is_installed", False):
            m.f[0].register_forward_hook(lambda module, inputs, output: 2 * output)
            flags.is_installed = True
        return m.f(x)

    model, x = randomised(Net(forward, f=mlp(), helper=holder and holder())), samples(5, 4)
    twin = copy.deepcopy(model)
    exact, operator = summed(looped_ntk(twin, x)), ntk_operator(model, x)
    assert_matches(empirical_ntk(model, x), exact)
    assert torch.equal(model(x), twin(x))
    assert_matches(empirical_ntk(model, x), exact)
    if holder is None:
        assert_matches(operator @ torch.eye(5), exact)


def test_a_hook_that_removes_itself_comes_back():
    def once(module, inputs):
        module.gain = 2
        handle.remove()

    model, x = randomised(Net(lambda m, x: m.f(m.gain * x), f=mlp())), samples(5, 4)
    handle = model.register_forward_pre_hook(once)
    assert_matches(empirical_ck(model, x), gram(model.f[:4](2 * x)))
    assert torch.equal(model(x), model.f(2 * x))


def test_sets_and_queues_are_restored():
    def forward(m, x):
        m.sizes.add(x.ndim)
        m.latest.append(x)
        return m.f(x)

    model = randomised(Net(forward, f=mlp(), sizes={7}, latest=deque([1], maxlen=1)))
    empirical_ntk(model, samples(5, 4))
    assert (model.sizes, list(model.latest)) == ({7}, [1])


def test_a_loop_over_the_modules_goes_on():
    model, x = randomised(chain(mlp(), nn.Tanh())), samples(5, 4)
    kernels = [empirical_ck(model, x, layer=name) for name, _ in model.named_modules()]
    assert len(kernels) == 8


def test_the_hidden_states_of_a_fresh_transformer():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=11, num_hidden_layers=3, output_hidden_states=True, **sizes
    )
    model, ids = randomised(transformers.BertModel(config)), samples(5, 3, tokens=11)
    kernel = empirical_ck(model, ids, select=lambda out: out.hidden_states[3][:, 0])
    output = model(ids)
    assert len(output.hidden_states) == 4
    assert_matches(kernel, gram(output.last_hidden_state[:, 0]))


def test_a_lent_model_is_cast_and_trained_and_comes_back():
    parts = {"calls": 0, "seen": [], "count": nn.Buffer(torch.zeros(()))}
    model, x = Net(meddle, f=around(nn.BatchNorm1d(4)), **parts).float(), samples(8, 4)
    before = state(model)
    with lent(model, x.device, torch.float64):
        start = model(x.clone()).square().sum()
        model.f[0].register_forward_hook(lambda *_: None)
        start.backward()
        torch.optim.SGD(model.parameters(), 1e-3).step()
        assert model(x.clone()).square().sum() < start
        assert not any(module.training for module in model.modules())
    modules, _, *values = state(model)
    assert (modules, values) == (before[0], [*before[2:]])
    assert all(parameter.grad is None for parameter in model.parameters())
    assert (model.calls, model.seen, model.f[0].weight.dtype) == (0, [], torch.float32)


def test_a_lent_lazy_layer_keeps_what_it_drew():
    model, x = chain(nn.LazyLinear(2), nn.Linear(2, 1)), samples(3, 4)
    with lent(model, x.device, torch.float64):
        hidden = model[0](x)
    assert torch.equal(model[0](x), hidden)
    assert model[0].training
