"""Models as people write them: any spelling is read, and a refusal gives the true cause."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.testing import assert_close

from nnrmt import InputError, limit_kernels
from tests.theory.limits.zoo import ROWS, Net, dense, normal
from tests.tracing.models import TORCHSCRIPT


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain():
    return nn.Sequential(dense(6, 32), nn.ReLU(), dense(32, 32), nn.ReLU(), dense(32, 1))


def by_position(m, x):
    h = torch.flatten(x, 1) @ (m.w * 0.5) + m.b
    h = torch.cat([torch.where(h > 0, h, 0.1 * h)], 1)
    return ((h * h.pow(2).mean(1, True).rsqrt()) @ m.v).relu() @ m.a


def by_keyword(m, x):
    h = torch.matmul(torch.flatten(input=x, start_dim=1), other=torch.mul(m.w, other=0.5))
    h = torch.add(input=h, other=m.b)
    h = torch.cat(tensors=[torch.where(condition=h > 0, input=h, other=0.1 * h)], dim=1)
    h = h.multiply(other=torch.pow(input=h, exponent=2).mean(dim=1, keepdim=True).rsqrt())
    return torch.mv(torch.relu_(input=torch.linalg.matmul(input=h, other=m.v)), vec=m.a)


def test_operands_may_come_by_keyword():
    parts = {"w": normal(6, 32), "b": normal(32), "v": normal(32, 32), "a": normal(32)}
    usual, other = (limit_kernels(Net(body, **parts), ROWS) for body in (by_position, by_keyword))
    assert_close([other.ck, other.ntk], [usual.ck, usual.ntk])


@pytest.mark.parametrize(
    "name",
    """CELU ELU GELU Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish ReLU ReLU6 RReLU SELU
    SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Hardshrink""".split(),  # noqa: SIM905
)
def test_every_activation_of_torch_is_read(name):
    activation, x = getattr(nn, name)().eval(), ROWS[:1].double()
    model = nn.Sequential(dense(6, 32, bias=None), activation, dense(32, 1)).double()
    scale = (model[0].weight.detach().square().mean() * x.square().sum()).sqrt()
    z = torch.linspace(-8, 8, 40001, dtype=torch.float64)
    exact = activation(scale * z).square() @ (-z.square() / 2).softmax(0)
    assert_close(limit_kernels(model, x, kernels=["ck"]).ck[0, 0], exact, rtol=1e-3, atol=0)


def test_a_model_may_keep_its_activations():
    def body(m, x):
        m.latest = m.inner[:2](x)
        m.history.append(m.latest)
        return m.inner[2:](m.latest)

    model = Net(body, inner=plain(), history=[])
    model(ROWS)
    assert_close(limit_kernels(model, ROWS).ntk, limit_kernels(model.inner, ROWS).ntk)


def test_a_weight_that_was_derived_before_the_pass_is_refused():
    model = Net(lambda m, x: m.head((x @ m.doubled).relu()), w=normal(6, 32), head=dense(32, 1))
    model.doubled = 2 * model.w
    with pytest.raises(InputError, match="before the forward pass"):
        limit_kernels(model, ROWS)


def test_a_pruned_model_is_refused_as_such():
    model = plain()
    prune.random_unstructured(model[2], "weight", 0.6)
    with pytest.raises(InputError, match=r"'2.weight_orig', as pruning"):
        limit_kernels(model, ROWS)
    prune.remove(model[2], "weight")
    with pytest.raises(InputError, match=r"'2'.*are 0, as after pruning"):
        limit_kernels(model, ROWS)


@TORCHSCRIPT
def test_a_scripted_model_is_refused_as_such():
    with warnings.catch_warnings(action="ignore"):
        scripted, gelu = torch.jit.script(plain()), torch.jit.trace(lambda z: F.gelu(z), ROWS)
    inner = plain()
    bodies = [
        lambda m, x: m.inner[2:](gelu(m.inner[0](x))),
        lambda m, x: m.inner(x * gelu(x)),
        lambda m, x: m.inner(gelu(x)),
    ]
    for model in (scripted, *(Net(body, inner=inner) for body in bodies)):
        with pytest.raises(InputError, match="TorchScript"):
            limit_kernels(model, ROWS)


def test_a_gradient_is_not_dropped_in_silence():
    x = ROWS.clone().requires_grad_()
    with pytest.warns(UserWarning, match="x2 requires grad"):
        assert not limit_kernels(plain(), ROWS, x).ntk.requires_grad
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        limit_kernels(plain(), x)
