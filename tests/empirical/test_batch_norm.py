"""The kernels under batch statistics, against looped autograd on a copy in train mode."""

import copy
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import nnrmt
from nnrmt import InputError, empirical_ck, empirical_ntk, empirical_ntk_by_layer
from nnrmt.empirical.batch_norm import Coupling
from tests.empirical.oracle import (
    assert_matches,
    assert_same_gradients,
    batch_jacobian,
    batch_ntk,
    looped_ntk,
    summed,
)
from tests.empirical.zoo import Net, chain, mlp, randomised, samples

BATCH = {"batch_statistics": True}


def dense(**options):
    first, second = nn.BatchNorm1d(3, **options), nn.BatchNorm1d(2, **options)
    layers = nn.Linear(4, 3), first, nn.ReLU(inplace=True), nn.Linear(3, 2), second
    return chain(*layers, nn.Tanh(), nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 3))


def resnet():
    def forward(m, x):
        h = m.stem(x).relu()
        h = (h + m.block(h)).relu()
        return m.head(h.mean((2, 3)))

    def unit(channels):
        return chain(nn.Conv2d(channels, 2, 3, padding=1, bias=False), nn.BatchNorm2d(2))

    block = chain(unit(2), nn.ReLU(inplace=True), unit(2))
    return Net(forward, stem=unit(1), block=block, head=nn.Linear(2, 3))


def builtin(m, x):
    return torch.batch_norm(x @ m.w, m.g, None, None, None, True, 0.1, 1e-5, False).tanh() @ m.w


def recurrent(m, x):
    return m.norm(m.gru(x)[0][:, -1])


MODELS = {
    "mlp": (dense(), (4,)),
    "no affine part or running statistics": (dense(affine=False, track_running_stats=False), (4,)),
    "resnet": (resnet(), (1, 4, 4)),
    "norm of the inputs": (chain(nn.BatchNorm1d(4, momentum=None), mlp()), (4,)),
    "one norm twice": (
        Net(lambda m, x: m.n(m.f(m.n(m.f(x)).tanh())), f=nn.Linear(3, 3), n=nn.BatchNorm1d(3)),
        (3,),
    ),
    "torch.batch_norm and a tied weight": (Net(builtin, w=(3, 3), g=(3,)), (3,)),
    "parametrised": (
        chain(parametrizations.weight_norm(nn.Linear(4, 2)), nn.BatchNorm1d(2), nn.Tanh()),
        (4,),
    ),
    "GRU": (Net(recurrent, gru=nn.GRU(2, 2, batch_first=True), norm=nn.BatchNorm1d(2)), (3, 2)),
    "instance norm": (
        chain(nn.Conv1d(2, 2, 1), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()),
        (2, 3),
    ),
    "none": (mlp(), (4,)),
}


@cache
def problem(name, n=8):
    """The model in eval mode, a batch, and a copy of the model that trains."""
    model = randomised(MODELS[name][0])
    return model, samples(n, *MODELS[name][1]), copy.deepcopy(model).train()


def normalising_by_the_first(n, model):
    """A copy whose batch norms, written by hand, take their statistics from the first n rows."""

    def by_hand(norm, inputs, output):
        z = inputs[0].movedim(1, -1)
        rows = z[:n].flatten(0, -2)
        z = (z - rows.mean(0)) / (rows.var(0, correction=0) + norm.eps).sqrt()
        return (z * norm.weight + norm.bias).movedim(-1, 1)

    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.register_forward_hook(by_hand)
    return model


@pytest.mark.parametrize("n", [3, 8])  # with fewer outputs than statistics, and with more
@pytest.mark.parametrize("name", MODELS)
def test_the_ntk_is_that_of_the_network_that_trains(name, n):
    model, x, trains = problem(name, n)
    exact, before = batch_ntk(trains, x), copy.deepcopy(trains.state_dict())
    assert_matches(empirical_ntk(model, x, outputs="full", **BATCH), exact)
    assert_matches(empirical_ntk(trains, x, **BATCH), summed(exact))
    assert not any(module.training for module in model.modules())
    assert all(map(torch.equal, trains.state_dict().values(), before.values()))


@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_the_options(name):
    model, x, trains = problem(name)
    full = batch_ntk(trains, x)
    exact = summed(full)
    assert (empirical_ntk(model, x) - exact).norm() > 0.1 * exact.norm()
    assert_matches(empirical_ntk(model, x, method="jacobian", **BATCH), exact)
    assert_matches(empirical_ntk(model, x, memory=1e4, **BATCH), exact)
    assert_matches(empirical_ntk(model, x, diagonal=True, **BATCH), exact.diagonal())
    first = empirical_ntk(model, x, select=lambda out: out[:, 0], **BATCH)
    assert_matches(first, full[..., 0, 0])
    for layer, term in empirical_ntk_by_layer(model, x, **BATCH).items():
        own = list(trains.get_submodule(layer).parameters())
        assert_matches(term, summed(batch_ntk(trains, x, own)))
        assert_matches(empirical_ntk(model, x, parameters=layer, **BATCH), term)
    narrow = copy.deepcopy(model).float()
    assert_matches(empirical_ntk(narrow, x.float(), **BATCH), exact, 1e-4)


def test_with_no_room_to_spare():
    model, x, trains = problem("one norm twice", 3)
    assert_matches(empirical_ntk(model, x, outputs="full", memory=1, **BATCH), batch_ntk(trains, x))


@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_other_samples_are_normalised_by_the_statistics_of_the_batch(name):
    model, x, _ = problem(name)
    x2 = 1 + samples(3, *x.shape[1:], seed=2)
    by_hand, both, features = normalising_by_the_first(8, model), torch.cat([x, x2]), []
    exact = batch_ntk(by_hand, both)[:8, 8:]
    assert_matches(empirical_ntk(model, x, x2, "full", **BATCH), exact)
    assert_matches(empirical_ntk(model, x, x2[1:2], **BATCH), summed(exact)[:, 1:2])
    assert_matches(nnrmt.ntk_operator(model, x, x2, **BATCH) @ torch.eye(3), summed(exact))

    list(by_hand.children())[-1].register_forward_pre_hook(lambda _, h: features.extend(h))
    by_hand(both)
    ck = (features[0] @ features[0].T / features[0].shape[1]).detach()
    assert_matches(empirical_ck(model, x, **BATCH), ck[:8, :8])
    assert_matches(empirical_ck(model, x, x2[:1], **BATCH), ck[:8, 8:9])
    assert_matches(nnrmt.ck_operator(model, x, x2, memory=1, **BATCH) @ torch.eye(3), ck[:8, 8:])


def test_gradients_flow_through_the_statistics_of_a_differentiable_kernel():
    _, x, model = problem("mlp")
    x = x.clone().requires_grad_()
    rows, h = batch_jacobian(model, x, create_graph=True).flatten(1), model[:6](x)
    for found, exact in (
        (empirical_ntk(model, x, differentiable=True, **BATCH), rows @ rows.T),
        (empirical_ck(model, x, layer="5", differentiable=True, **BATCH), h @ h.T / 2),
    ):
        assert_same_gradients(found, exact, [x, *model.parameters()])


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu():
    model, x, _ = problem("resnet")
    for kernel in empirical_ntk, empirical_ck:
        on_gpu = kernel(copy.deepcopy(model).cuda(), x.cuda(), x[:2].cuda() + 1, **BATCH)
        assert_matches(on_gpu.cpu(), kernel(model, x, x[:2] + 1, **BATCH))


def test_a_norm_that_is_frozen_while_others_train_stays_frozen():
    _, x, trains = problem("mlp")
    model = copy.deepcopy(trains)
    model[1].eval()
    assert_matches(empirical_ntk(model, x, **BATCH), summed(batch_ntk(model, x)))


def test_a_graph_normalises_over_all_its_nodes():
    def forward(m, nodes):
        return m.head(m.norm(m.a @ m.f(m.x)).tanh()[nodes])

    parts = {"f": nn.Linear(4, 3), "norm": nn.BatchNorm1d(3), "head": nn.Linear(3, 2)}
    model = randomised(Net(forward, a=samples(7, 7), x=samples(7, 4), **parts)).train()
    nodes = torch.arange(5)
    assert_matches(empirical_ntk(model, nodes, **BATCH), summed(looped_ntk(model, nodes)))


@pytest.mark.parametrize(("n", "passes"), [(2, 2 * 3), (50, 2 * (3 + 2))])
def test_it_takes_a_pass_for_each_output_or_each_statistic_whichever_are_fewer(
    n, passes, monkeypatch
):
    counts, gradients = [], Coupling._gradients
    monkeypatch.setattr(
        Coupling, "_gradients", lambda *a: counts.append(len(a[2])) or gradients(*a)
    )
    empirical_ntk(*problem("mlp", n)[:2], **BATCH)
    assert sum(counts) == passes


def ghost(m, x):
    return torch.cat([m.norm(part) for part in m.f(x).split(4)])


@pytest.mark.parametrize("kernel", [empirical_ntk, empirical_ck])
@pytest.mark.parametrize(
    ("forward", "n", "message"),
    [
        (lambda m, x: m.norm(m.f(x)), 1, "one value in each channel"),
        (lambda m, x: m.norm(m.f(x - x.mean(0))), 8, "couples"),
        (lambda m, x: m.norm(F.dropout(m.f(x))), 8, "'0' .Net. draws random"),
        (ghost, 8, "other batch norms on a part"),
    ],
)
def test_refusals(kernel, forward, n, message):
    body = Net(forward, f=nn.Linear(4, 4), norm=nn.BatchNorm1d(4))
    with pytest.raises(InputError, match=message):
        kernel(randomised(chain(body, nn.Tanh(), nn.Linear(4, 1))), samples(n, 4), **BATCH)


def test_samples_of_several_shapes_are_no_batch():
    loader = torch.utils.data.DataLoader([samples(2, 3), samples(2, 4)])
    with pytest.raises(InputError, match="Pad them"):
        empirical_ntk(nn.BatchNorm1d(2), loader, **BATCH)
