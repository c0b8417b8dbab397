import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import MLP, InputError, TwoLayerNet, empirical_ck, empirical_ntk
from nnrmt.models import CNN, POOLINGS

X, X2 = torch.from_numpy(np.random.default_rng(0).normal(size=(9, 4)) / 2).split([5, 4])
NETS = {
    "relu": lambda: TwoLayerNet(4, 7, "relu"),
    "several blocks": lambda: TwoLayerNet(4, 4100, "tanh", seed=1),
    "in place": lambda: TwoLayerNet(4, 7, nn.ELU(inplace=True), weights="rademacher"),
    "deep": lambda: MLP(4, [6, 3, 8], "gelu"),
    "deep with parameters": lambda: MLP(4, [6, 5], nn.PReLU()),
    "biases": lambda: MLP(4, [6, 5], "tanh", weight_std=1.3, bias_std=0.4),
}
assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-10)


@pytest.mark.parametrize("x2", [None, X2], ids=["square", "cross"])
@pytest.mark.parametrize("name", NETS)
def test_kernels_match_autograd(name, x2):
    net = NETS[name]().double()
    assert_close(net.ck(X, x2), empirical_ck(net, X, x2))
    assert_close(net.ntk(X, x2), empirical_ntk(net, X, x2))
    assert_close(net.ntk(X, x2), empirical_ntk(net, X, x2, method="jacobian"))


def test_forward_is_the_written_formula():
    net = MLP(4, [6, 3], "tanh").double()
    first = net.activation(X @ net.W[0].T) / math.sqrt(6)
    second = net.activation(first @ net.W[1].T) / math.sqrt(3)
    assert_close(net(X), second @ net.a)
    assert_close(net.ck(X, layer=1), first @ first.T)


def test_the_deviations_scale_every_layer():
    net = MLP(4, [6], "tanh", weight_std=1.5, bias_std=0.2).double()
    hidden = net.activation(1.5 * X @ net.W[0].T + 0.2 * net.b[0]) / math.sqrt(6)
    assert_close(net(X), 1.5 * hidden @ net.a + 0.2 * net.b[1])
    assert not net.ck(X).requires_grad and not net.ntk(X).requires_grad
    assert [name for name, _ in MLP(4, [6]).named_parameters()] == ["a", "W.0"]


def test_pooling():
    images = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 1, 2, 9)))
    plain, halved, pooled = (CNN((1, 2, 9), [5, 5], pooling=name).double() for name in POOLINGS)
    assert [len(net.a) for net in (plain, halved, pooled)] == [5 * 18, 5 * 2, 5]
    assert halved(images).shape == (3,)
    assert_close(pooled(images.roll(1, 3)), pooled(images))
    assert not torch.allclose(plain(images.roll(1, 3)), plain(images))


def test_one_hidden_layer_is_the_two_layer_net():
    net, mlp = TwoLayerNet(4, 7, seed=3), MLP(4, [7], seed=3)
    assert [name for name, _ in net.named_parameters()] == ["W", "a"]
    assert_close(net(X), mlp(X))
    assert_close(net.ntk(X), mlp.ntk(X))


def test_the_seed_alone_fixes_the_weights():
    state = torch.get_rng_state()
    narrow, wide, other = TwoLayerNet(4, 7), TwoLayerNet(4, 3000), TwoLayerNet(4, 7, seed=1)
    assert torch.equal(narrow.W, wide.W[:7]) and torch.equal(narrow.a, wide.a[:7])
    assert not torch.equal(narrow.W, other.W)
    assert not torch.equal(*MLP(4, [4, 4]).W)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["relu", "deep"])
def test_the_result_follows_the_input(name):
    net, whole = NETS[name](), torch.tensor([[1, 0, 2, -1]])
    assert net.ntk(X.float(), X2).dtype == torch.float32
    assert_close(net.ck(X.numpy()), net.ck(X))
    assert_close(net(whole), net(whole.float()))


def test_a_linear_cnn_keeps_the_norm_on_average():
    images = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 2, 4, 4)))
    images /= images.flatten(1).norm(dim=1)[:, None, None, None]
    net = CNN((2, 4, 4), [256, 256], "linear").double()
    assert net(images).shape == (3,)
    # Each layer's 256 channels add a relative variance of at most 2/256.
    assert empirical_ck(net, images).diagonal().tolist() == pytest.approx([1] * 3, abs=3 / 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TwoLayerNet(4, 0), "width=0"),
        (lambda: TwoLayerNet(4, 7, seed=-1), "seed=-1"),
        (lambda: TwoLayerNet(10**6, 10**9), "memory"),
        (lambda: MLP(4, []), "widths"),
        (lambda: MLP(4, [3], bias_std=-1), "bias_std=-1"),
        (lambda: CNN((1, 2, 2), [3], pooling="max"), "pooling=max"),
        (lambda: MLP(4, 7), "widths=7"),
        (lambda: MLP(4, [3]).ck(X, layer=2), "layer=2"),
        (lambda: TwoLayerNet(3, 7).ck(X), "4 columns"),
        (lambda: TwoLayerNet(4, 7).ck(X * math.nan), "nan"),
        (lambda: TwoLayerNet(4, 7, torch.sign).ntk(X), "no NTK"),
        (lambda: MLP(4, [7], torch.sign).ntk(X), "no NTK"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_networks_built_from_one_name_share_no_module():
    hooked, other = MLP(3, [4], "tanh"), MLP(3, [4], "tanh")
    x = torch.ones(2, 3)
    before = other(x)
    hooked.activation.register_forward_hook(lambda module, inputs, output: 0 * output)
    assert not hooked(x).any()
    assert before.any()
    assert other(x).equal(before)
