"""`differentiable=True`, against finite differences of the kernels themselves."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import nnrmt
from nnrmt.numerics.samples import map_tensors, tensors_in
from nnrmt.theory.limits import Limit
from tests.theory.limits.zoo import CASES, IMAGES, ROWS, Net, conv, dense, filled

pytestmark = pytest.mark.filterwarnings("ignore::nnrmt.AccuracyWarning")

X = ROWS.double()
ACTIVATIONS = {
    "relu": torch.relu,
    "a leaky ReLU with a level": lambda z: F.leaky_relu(z, 0.3) - 0.4,
    "tanh": torch.tanh,
    "selu, whose slope jumps": torch.selu,
    "a clamp, whose slope jumps away from 0": F.hardtanh,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def two_layers(sigma, inputs=6, bias=0.1):
    def body(m, x):
        return m.head(sigma(m.second(sigma(m.first(x)))))

    first, second = dense(inputs, 32, bias=bias), dense(32, 32, bias=bias)
    return Net(body, first=first, second=second, head=dense(32, 1, bias=None))


def assert_right(model, x, x2=None, step=1e-5, tolerance=1e-6, kernels=("ck", "ntk"), **options):
    """Holds a loss's derivative in a random direction against its central difference."""

    def along(t):
        noise = partial(torch.randn, generator=torch.Generator().manual_seed(1), dtype=X.dtype)
        moved = map_tensors(
            lambda v: v + t * noise(v.shape) if v.is_floating_point() else v, (x, x2)
        )
        found = nnrmt.limit_kernels(model, *moved, kernels=kernels, differentiable=True, **options)
        return torch.stack([getattr(found, name) for name in kernels])

    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    found = along(t)
    weights = torch.randn_like(found) / found.detach().abs().amax((1, 2), keepdim=True)
    (exact,) = torch.autograd.grad((weights * found).sum(), t)
    terms = weights * (along(step) - along(-step)) / (2 * step)
    assert terms.norm() > 100 * tolerance  # so a gradient of 0 would fail
    assert_close(exact, terms.sum(), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_every_rule(name):
    build, x, layer = CASES[name]
    if not any(tensor.is_floating_point() for tensor in tensors_in(x)):
        pytest.skip("indices have no gradient")
    x = map_tensors(lambda t: t.double() if t.is_floating_point() else t, x)
    assert_right(build(32), x, layer=layer)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_equal_opposite_and_close_rows(name):
    """At the tip of a cone, central differences err in proportion to their step."""
    x2 = torch.stack([X[0], -X[1], 2 * X[2], X[3] + 0.02 * X[4]])
    assert_right(two_layers(ACTIVATIONS[name], bias=None), X[:4], x2, tolerance=1e-3, step=1e-4)
    assert_right(
        two_layers(ACTIVATIONS[name]), torch.cat([X[3:], x2[3:]]), step=1e-6, tolerance=1e-5
    )


@pytest.mark.parametrize("sigma", [torch.tanh, lambda z: z.sigmoid() - 0.5])
def test_one_input_with_a_row_at_zero_and_one_next_to_it(sigma):
    x = torch.tensor([[-1.0], [0.0], [1e-17], [0.4]], dtype=torch.float64)
    assert_right(two_layers(sigma, 1, bias=None), x, tolerance=1e-5)


@pytest.mark.parametrize(
    "sigma", [torch.sign, lambda z: z * (z > 0) + (z > 0), lambda z: z.tanh() * (z > 0.5)]
)
def test_the_ck_of_an_activation_that_jumps(sigma):
    x = torch.cat([X[3:], X[3:4] + 0.02 * X[4:]])
    assert_right(two_layers(sigma), x, kernels=["ck"], step=1e-6, tolerance=1e-5)


def test_a_kink_after_a_pooled_series_is_exact_on_the_diagonal():
    pooled = conv(2, 32, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*pooled, dense(32, 32), nn.ReLU(), dense(32, 1))
    assert_right(model, IMAGES[:3, :, :2].double())


@pytest.mark.parametrize("sigma", [nn.Hardsigmoid(), nn.GELU()])
def test_a_first_layer_that_is_not_gaussian(sigma):
    """Its NTK's gradient needs σ″, which torch has for one of these."""
    assert_right(nn.Sequential(nn.Linear(2, 32), sigma, nn.Linear(32, 1)), 3 * X[:3, :2])


def test_gradcheck():
    model = two_layers(torch.relu)

    def kernels(*x):
        found = nnrmt.limit_kernels(model, *x, differentiable=True)
        return found.ck, found.ntk, found.nngp

    x, x2 = (rows.clone().requires_grad_() for rows in (X[:2], X[2:3]))
    assert torch.autograd.gradcheck(kernels, (x,))
    assert torch.autograd.gradcheck(kernels, (x, x2), fast_mode=True)


@pytest.mark.parametrize("sigma", [nn.ReLU(), nn.SELU()])
def test_a_blank_background_has_a_finite_gradient(sigma):
    """With a bias of 0 the NTK jumps there, and the jump counts for nothing, as in torch."""
    first = filled(conv(2, 32, 1), "bias", 0.0)
    model = nn.Sequential(first, sigma, nn.AdaptiveAvgPool2d(1), nn.Flatten(), dense(32, 1))
    x = (IMAGES * (torch.arange(3) > 0)).requires_grad_()
    (gradient,) = torch.autograd.grad(
        nnrmt.limit_kernels(model, x, differentiable=True).ntk.sum(), x
    )
    assert gradient.dtype == x.dtype
    assert gradient[..., 0].abs().max() < 3 * gradient[..., 1:].abs().max()


@pytest.mark.parametrize("cut", [None, 3])
def test_small_tiles_give_the_same_gradient_and_keep_to_the_memory(cut):
    model = CASES["average_pooling_and_a_group_norm"].build(32)
    x = torch.randn(7, 2, 4, 3, dtype=torch.float64, requires_grad=True)
    samples, weights, held = (x[:cut], x[cut:] if cut else None), torch.randn(7, 7), [0, 0]

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            held[0] += tensor.numel() * 8 if tensor.layout is torch.strided else 0
            held[1] = max(held)

        def __del__(self):
            held[0] -= self.tensor.numel() * 8 if self.tensor.layout is torch.strided else 0

    def gradient(memory):
        ntk = Limit(model, *samples, differentiable=True).cross(memory)["ntk"]
        loss, held[1] = (ntk * weights[: len(ntk), : ntk.shape[1]]).sum(), 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            return torch.autograd.grad(loss, x, retain_graph=True)[0], held[1]

    (whole, most), (tiled, least) = gradient(1e9), gradient(1e5)
    assert_close(tiled, whole, rtol=1e-10, atol=1e-10)
    assert least < min(1e5, most)
    with pytest.raises(nnrmt.InputError, match="Raise memory="):
        Limit(model, x, differentiable=True).cross(3e4)


def test_the_values_are_unchanged_and_only_the_samples_get_a_gradient():
    model, x = two_layers(torch.tanh), X.clone().requires_grad_()
    with pytest.warns(UserWarning, match="Pass differentiable=True"):
        plain = nnrmt.limit_kernels(model, x).ntk
    found = nnrmt.limit_kernels(model, x, differentiable=True).ntk
    assert found.equal(plain) and not plain.requires_grad
    found.diagonal().add_(1)  # as a ridge is often added
    found.logdet().backward()
    assert x.grad.all() and all(p.grad is None for p in model.parameters())
    with torch.no_grad():
        assert not nnrmt.limit_kernels(model, x, differentiable=True).ntk.requires_grad


def test_what_has_no_right_gradient_is_refused():
    model, x = two_layers(torch.relu), X.clone().requires_grad_()

    def loss(model, x):
        return nnrmt.limit_kernels(model, x, differentiable=True).ck.sum()

    with pytest.raises(nnrmt.InputError, match="first derivatives only"):
        torch.autograd.grad(loss(model, x), x, create_graph=True)
    with pytest.raises(nnrmt.InputError, match="not finite"):
        (loss(model, x) * torch.inf).backward()
    stale = loss(model, x)
    x.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
