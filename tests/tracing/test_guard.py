"""Batch norm, embeddings, checkpoints and custom autograd functions."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from nnrmt import (
    InputError,
    empirical_ntk,
)
from nnrmt.tracing.function import has_unfitted_batch_norm
from nnrmt.tracing.guard import BatchStatistics
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, chain, mlp, randomised, samples
from tests.tracing.models import around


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


def checkpointed(block, reentrant, **parts):
    def forward(m, x):
        return m.head(checkpoint(block(m), x, use_reentrant=reentrant))

    return randomised(Net(forward, f=mlp(), head=nn.Linear(3, 2), **parts))


def with_derived_weight(m):
    weight = m.f[0].weight[:3].sin()
    return lambda x: x @ weight.T


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("method", ["auto", "jacobian"])
@pytest.mark.parametrize("block", [lambda m: m.f, with_derived_weight])
def test_a_reentrant_checkpoint_around_the_first_block_is_refused(block, method):
    with pytest.raises(InputError, match="use_reentrant=False"):
        empirical_ntk(checkpointed(block, True), samples(5, 4), method=method)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_around_frozen_layers_hides_nothing():
    model, x = checkpointed(lambda m: m.f, True), samples(5, 4)
    model.f.requires_grad_(False)
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(model, x)))


@pytest.mark.parametrize("method", ["auto", "jacobian"])
def test_a_checkpoint_in_a_wider_dtype_than_the_model(method):
    model, x = checkpointed(lambda m: lambda x: m.f(x.float()), False).float(), samples(5, 4)
    exact = looped_ntk(copy.deepcopy(chain(model.f, model.head)).double(), x)
    assert_matches(empirical_ntk(model, x, method=method), summed(exact))
    torch.func.grad(torch.sin)(x[0, 0])  # it fails if a hook on saved tensors was left behind


class Recomputing(torch.autograd.Function):
    """A reentrant checkpoint as other libraries write it, under a name of its own."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.x.detach().requires_grad_()
            ctx.block(x).backward(gradient)
        return None, x.grad


@pytest.mark.parametrize("method", ["auto", "jacobian"])
@pytest.mark.parametrize("first", [nn.Identity(), nn.Linear(4, 4)], ids=["first", "second"])
@pytest.mark.parametrize("block", [lambda m: m.f, with_derived_weight])
def test_a_reentrant_checkpoint_of_another_library_is_refused(block, first, method):
    hidden = Net(lambda m, x: Recomputing.apply(block(m), x), f=mlp())
    with pytest.raises(InputError, match=r"Layer '1.*hides its parameters"):
        empirical_ntk(randomised(chain(first, hidden)), samples(5, 4), method=method)


class Product(torch.autograd.Function):
    """x Wᵀ, by a forward that rebinds its argument and fills its result through a view."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        weight = weight.T.contiguous()
        result = x.new_empty(len(x), weight.shape[1])
        result.view(-1).copy_((x @ weight).flatten())
        return result

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.T @ x


def without_gradient(m, x):
    with torch.no_grad():
        teacher = Product.apply(x, m.V)
    return (x @ m.W.T) * teacher


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: Product.apply(x, m.W),
        lambda m, x: Product.apply(Product.apply(x, m.W), m.V).relu_(),
        lambda m, x: Product.apply(x, m.W.sin()) * Product.apply(x.tanh(), m.W),
        lambda m, x: [Product.apply(x, m.V), x @ m.W.T][1],
        without_gradient,
    ],
    ids=["alone", "in a row", "derived", "dropped", "no_grad"],
)
def test_a_function_that_is_given_its_parameters_hides_nothing(forward):
    model, x = randomised(Net(forward, W=(4, 4), V=(4, 4))), samples(5, 4)
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(model, x)))


def test_a_parameter_in_a_list_in_a_closure():
    model, x = randomised(Net(None, W=(2, 4), V=(3, 4))), samples(5, 4)
    weights = [model.W, model.V]
    model.function = lambda m, x: (x @ torch.cat(weights).T).tanh()
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(model, x)))


def functional_batch_norm():
    def forward(m, x):
        return F.batch_norm(x, m.mean, m.variance, training=m.training)

    return Net(forward, mean=nn.Buffer(torch.zeros(4)), variance=nn.Buffer(torch.ones(4)))


BATCH_NORMS = {
    "module": partial(nn.BatchNorm1d, 4),
    "untracked": partial(nn.BatchNorm1d, 4, track_running_stats=False),
    "function": functional_batch_norm,
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", BATCH_NORMS)
def test_batch_statistics_are_those_of_training_and_fit_nothing(kind, training):
    model, x = around(BATCH_NORMS[kind]()).train(training), samples(6, 4)
    twin = copy.deepcopy(model).train()
    buffers = [buffer.clone() for buffer in model.buffers() if buffer.is_floating_point()]
    with BatchStatistics():
        assert_matches(model(x), twin(x))
        with pytest.raises(InputError, match="at least two samples"):
            model(x[:1])
    assert all(map(torch.equal, buffers, model.buffers()))


@pytest.mark.parametrize("kind", BATCH_NORMS)
def test_running_statistics_are_unfitted_until_the_model_has_trained(kind):
    model, x = chain(BATCH_NORMS[kind](), mlp()).double(), samples(6, 4)
    assert has_unfitted_batch_norm(model.eval(), x)
    model.train()(x)
    assert has_unfitted_batch_norm(model.eval(), x) == (kind == "untracked")
    assert not has_unfitted_batch_norm(mlp(), x)


def test_eval_mode_is_never_the_only_advice_for_unfitted_batch_norm():
    x = samples(6, 4).float()
    with pytest.raises(InputError, match=r"batch_statistics=True.*model\.eval"):
        empirical_ntk(chain(nn.BatchNorm1d(4), mlp()), x)
    model = chain(nn.Dropout(), nn.BatchNorm1d(4), mlp())
    with pytest.raises(InputError, match=r"model\.eval.*never fitted.*batch_statistics=True"):
        empirical_ntk(model, x)
    model(x)
    with pytest.raises(InputError, match=r"model\.eval\(\)\. Give"):
        empirical_ntk(model, x)
