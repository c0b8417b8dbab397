"""The empirical kernels, the stream and the operators on several processes."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nnrmt
from nnrmt import InputError, empirical_ntk, ntk_operator
from tests.devices.pretend import pretend_gpu
from tests.distributed.harness import on_ranks
from tests.empirical.oracle import assert_matches, batch_ntk, jacobian, looped_ntk, summed
from tests.empirical.zoo import CASES, Net, chain, mlp, randomised, samples

assert_same = partial(assert_matches, tolerance=1e-12)


@on_ranks
def test_the_ntk_is_that_of_a_plain_loop(group):
    for name in "conv", "embedding, large", "mlp":
        model, x = CASES[name].model, CASES[name].x[:5]
        exact = looped_ntk(model, x)
        ntk = partial(empirical_ntk, model, group=group)
        assert_same(ntk(x, outputs="full"), exact)
    assert_same(
        ntk(
            x[:1],
            x[1:],
        ),
        summed(exact)[:1, 1:],
    )  # some rank has no row
    one = {"select": lambda out: out[:, 0], "memory": 1}  # a sample on each rank at a time
    assert_same(ntk(x, **one), exact[..., 0, 0])
    assert_same(ntk(x[:2], x, **one), exact[:2, :, 0, 0])
    assert_same(ntk(x, diagonal=True), summed(exact).diagonal())
    layers = nnrmt.empirical_ntk_by_layer(model, x[:2], group=group)
    assert_same(layers["0"], summed(looped_ntk(model, x[:2], None, [*model[0].parameters()])))


@on_ranks
def test_each_rank_makes_only_its_part_of_the_gradients(group):
    seen, model = [], randomised(mlp())
    model.register_forward_hook(lambda *call: seen.append(call[2]))
    for kernel in empirical_ntk, ntk_operator:
        kernel(model, samples(60, 4), group=group)
        assert sum(len(output) for output in seen if len(output) > 3) == 60 // group.size()
        seen.clear()


@on_ranks
def test_ranks_whose_samples_differ_in_length_or_leave_the_tape(group):
    def forward(m, x):  # the weight has a use without a rule, but only on the second sample
        h = m.f(x) + (m.f.weight.sum() if (x == 7).any() else 0)
        return h.tanh().mean((1, 2))

    convolution = Net(lambda m, x: m.f(x).tanh().mean((1, 2)), f=nn.Conv1d(2, 30, 3))
    for model in randomised(convolution), randomised(Net(forward, f=nn.Conv1d(2, 30, 3))):
        x = [samples(2, length, seed=length) for length in (4, 5, 3, 12, 13)]
        x[1][0, 0] = 7
        rows = torch.cat([jacobian(model, a[None], [*model.parameters()]) for a in x]).flatten(1)
        exact, loader = rows @ rows.T, DataLoader(x)
        assert_same(empirical_ntk(model, loader, group=group), exact)
        op = ntk_operator(model, loader, group=group)
        assert_same(op @ torch.eye(5), exact)
        assert_same(op.columns(torch.tensor([4, 0, 4])), exact[:, [4, 0, 4]])


@on_ranks
def test_batch_statistics_are_those_of_the_whole_batch(group):
    model = randomised(chain(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1)))
    for n in 4, 8:  # a pass for each sample, and then for each statistic
        x, options = samples(n, 4), {"batch_statistics": True, "group": group}
        exact = summed(batch_ntk(copy.deepcopy(model).train(), x))
        assert_same(empirical_ntk(model, x, **options), exact)
    assert_same(ntk_operator(model, x, **options) @ torch.eye(n), exact)


@on_ranks
def test_the_ck_is_that_of_the_features(group):
    model, x = randomised(mlp()), samples(7, 4)
    h = model[:4](x).detach()
    assert_same(nnrmt.empirical_ck(model, x, group=group), h @ h.T / 5)
    assert_same(nnrmt.ck_operator(model, x, group=group) @ torch.eye(7), h @ h.T / 5)
    assert_same(nnrmt.layer_kernels(model, x[:1], "3", x2=x, group=group)["3"], h[:1] @ h.T / 5)


@on_ranks
@mock.patch("nnrmt.numerics.operators.lanczos._USUAL_STEPS", 0)  # as if they were large
@mock.patch("nnrmt.numerics.operators.operator.SMALL", 0)
@mock.patch("nnrmt.ridge.kernels.SMALL", 20)
def test_an_operator_in_shards_gives_eigenpairs_a_spectrum_and_a_regression(group):
    model, x = randomised(chain(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1))), samples(40, 2)
    y, ck = x[:, 0].sin(), nnrmt.ck_operator
    for make, memory in (ntk_operator, 1e9), (ck, 1.2e3):
        dense = (nnrmt.empirical_ck if make is ck else empirical_ntk)(model, x)
        op, exact = make(model, x, memory=memory, group=group), torch.linalg.eigvalsh(dense)
        values, vectors = op.top(2)
        assert_matches(values, exact[[-1, -2]])
        assert_matches(dense @ vectors, vectors * values)
        shared, alone = (k.spectrum(tolerance=0.3) for k in (op, make(model, x, memory=memory)))
        assert shared.cdf(exact[-3:] / 2) == pytest.approx(alone.cdf(exact[-3:] / 2))
        fit = nnrmt.KernelRegression(op, y, ridge=0.1)
        found = fit.predict(make(model, x[:1], x, memory=memory, group=group))
        assert_matches(found, nnrmt.KernelRegression(dense, y, ridge=0.1).predict(dense[:1]), 1e-6)


@on_ranks
def test_the_stream_has_the_neurons_of_one_network(group):
    x, x2 = samples(5, 3), samples(2, 3, seed=2)
    for kernels in nnrmt.stream_kernels("relu", x, [1, 2, 50], 3, True, x2=x2, group=group):
        net = nnrmt.TwoLayerNet(3, kernels.width, "relu", seed=3)
        assert_same(kernels.ck, net.ck(x))
        assert torch.equal(kernels.ntk, kernels.ntk.T)
        assert_same(kernels.cross.ntk, net.ntk(x, x2))
    for odd in {"activation": "tanh"}, {"seed": 1}, {"x": x + 1}, {"widths": [-1]}:
        arguments = {"activation": "relu", "x": x, "widths": [9]} | (odd if group.rank() else {})
        with pytest.raises(InputError, match=r"Ranks 0 and 1 differ|widths=-1"):
            nnrmt.stream_kernels(**arguments, group=group)


@on_ranks
def test_ranks_that_differ_are_refused(group):
    model, x, rank = randomised(mlp()), samples(6, 4), group.rank()
    scaled = Net(lambda m, x: m.f(x * (1 + rank)), f=model)
    for kernel in empirical_ntk, ntk_operator, nnrmt.ck_operator:
        for arguments in (randomised(mlp(), rank), x), (model, x[rank:]), (scaled, x):
            with pytest.raises(InputError, match="Ranks 0 and 1 differ"):
                kernel(*arguments, group=group)
    with pytest.raises(InputError, match="differ in the vectors"):
        ntk_operator(model, x, group=group) @ (torch.ones(6) + rank)
    with pytest.raises(InputError, match="Gradients do not flow"):
        empirical_ntk(model, x, differentiable=True, group=group)


@on_ranks
def test_a_sample_that_fails_on_one_rank_ends_them_all(group):
    def forward(m, x):
        if (x == 7).any():
            raise ZeroDivisionError("a seven")
        return m.f(x)

    model, x = randomised(Net(forward, f=mlp())), samples(9, 4)
    x[1] = 7
    for kernel in empirical_ntk, ntk_operator:
        with pytest.raises((ZeroDivisionError, RuntimeError), match="a seven"):
            kernel(model, x, group=group)


@on_ranks
def test_without_a_group_one_rank_measures_a_wrapped_model_alone(group):
    model, x = randomised(chain(mlp(), nn.BatchNorm1d(3))), samples(4, 4)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    wrapped(x).sum().backward()
    if group.rank() == 0:
        assert_same(empirical_ntk(wrapped, x), empirical_ntk(model, x))
        synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model), group)
        ntk = partial(empirical_ntk, x=x, batch_statistics=True)
        assert_same(ntk(synchronised), ntk(model))
    wrapped(x).sum().backward()


@on_ranks
def test_under_nccl_every_message_is_on_the_gpu(group):
    def on_the_gpu(collective):
        def checked(*args, **kwargs):
            assert all(arg.is_cuda for arg in args if isinstance(arg, torch.Tensor))
            return collective(*args, **kwargs)

        return checked

    model, x = randomised(mlp()), samples(4, 4)
    exact, names = empirical_ntk(model, x), ("all_reduce", "all_to_all_single")
    collectives = {name: on_the_gpu(getattr(torch.distributed, name)) for name in names}
    nccl = {"get_backend_config": lambda group: "cuda:nccl", **collectives}
    with pretend_gpu(), mock.patch.multiple(torch.distributed, **nccl):
        assert_same(empirical_ntk(model, x, group=group), exact)
        op = ntk_operator(model.cuda(), x.cuda(), group=group)
        assert_same(op.columns(torch.arange(4).cuda()).cpu(), exact)
        assert_same((op @ torch.eye(4).cuda()).cpu(), exact)
