"""A first layer's real law, against Gauss–Legendre's product rule and closed forms."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import AccuracyWarning, limit_kernels
from nnrmt.numerics.randomness import gaussian
from nnrmt.theory.entries import cubature
from nnrmt.theory.limits import Limit
from tests.theory.limits.zoo import Net

WIDTH = 256


def network(first, *others, positions=1):
    torch.manual_seed(0)
    model = nn.Sequential(first(), *others, nn.Flatten(), nn.Linear(positions * WIDTH, 1))
    return model.double()


def bounds(layer):
    """Those of the uniform laws that have the variances of the weight and of the bias."""
    return [math.sqrt(3 * float(p.detach().square().mean())) for p in (layer.weight, layer.bias)]


def by_the_product_rule(layer, patches, sigma):
    """E σ(u)σ(u′) for patches (positions, samples, 2), at each pair of positions."""
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(24))
    points, masses = (torch.cartesian_prod(part, part, part) for part in (nodes, weights / 2))
    w, b = bounds(layer)
    h = sigma(patches @ (w * points[:, :2].T) + b * points[:, 2])
    return torch.einsum("pim,qjm->pqij", h * masses.prod(1), h)


def assert_eigenvalues_agree(found, exact, tolerance=0.03):
    ratios = torch.linalg.eigvalsh(found) / torch.linalg.eigvalsh(exact)
    assert (ratios - 1).abs().max() < tolerance


def test_each_eigenvalue_is_right_where_the_gaussian_one_is_far_too_high(monkeypatch):
    model, x = network(lambda: nn.Linear(2, WIDTH), nn.Tanh()), gaussian((20, 2), 0)
    found, top = limit_kernels(model, x), model[-1].weight.detach().square().mean()
    ck, slopes = (
        by_the_product_rule(model[0], x[None], f)[0, 0]
        for f in (torch.tanh, lambda u: u.cosh() ** -2)
    )
    assert_eigenvalues_agree(found.ck, ck)
    assert_eigenvalues_agree(found.ntk, WIDTH * (ck + top * slopes * (x @ x.T + 1)) + 1)
    monkeypatch.setattr("nnrmt.theory.limits.propagation.choose_laws", lambda nodes, data: None)
    wrong = limit_kernels(model, x).ck
    assert torch.linalg.eigvalsh(wrong)[0] > 10 * torch.linalg.eigvalsh(ck)[0]


@pytest.mark.parametrize("is_pooled", [False, True])
def test_so_is_a_convolution_s(is_pooled):
    layers = [nn.Tanh(), nn.AvgPool1d(9 if is_pooled else 1)]
    model = network(lambda: nn.Conv1d(1, WIDTH, 2), *layers, positions=1 if is_pooled else 9)
    x = gaussian((6, 1, 10), 0)
    pairs = by_the_product_rule(model[0], x[:, 0].unfold(1, 2, 1).transpose(0, 1), torch.tanh)
    exact = pairs.mean((0, 1)) if is_pooled else pairs.diagonal().mean(2)
    assert_eigenvalues_agree(limit_kernels(model, x, kernels=["ck"]).ck, exact)


@pytest.mark.parametrize("sigma", [torch.tanh, torch.relu])
def test_a_residual_sum_keeps_the_first_layer_s_law(sigma, monkeypatch):
    block = Net(lambda m, h: sigma(h + m.a(sigma(h))), a=nn.Linear(WIDTH, WIDTH, bias=False))
    model, x = network(lambda: nn.Linear(2, WIDTH), block), gaussian((20, 2), 0)
    (w, b), count = bounds(model[0]), 2**17
    weights = 2 * torch.rand(3, count, dtype=torch.float64) - 1
    first = w * x @ weights[:2] + b * weights[2]
    gain = WIDTH * block.a.weight.detach().square().mean()
    root = torch.linalg.cholesky(gain * sigma(first) @ sigma(first).T / count)
    h = sigma(first + root @ gaussian((20, count), 1))
    least = torch.linalg.eigvalsh(h @ h.T / count)[0]
    assert abs(torch.linalg.eigvalsh(limit_kernels(model, x).ck)[0] / least - 1) < 0.1
    monkeypatch.setattr("nnrmt.theory.limits.propagation.choose_laws", lambda nodes, data: None)
    if sigma is torch.tanh:  # ReLU is homogeneous, and feels the law far less
        assert torch.linalg.eigvalsh(limit_kernels(model, x).ck)[0] > 1.5 * least


def test_a_step_keeps_its_cusp_and_its_gradient():
    model = network(lambda: nn.Linear(1, WIDTH), Net(lambda m, u: (u > 0).double()))
    (w, b), x = bounds(model[0]), torch.tensor([[-0.6], [0.1], [0.11], [0.5]], dtype=torch.float64)
    x.requires_grad_()
    # The signs of wx + b differ on a wedge of the rectangle of weights and biases.
    exact = 0.5 - (x - x.T).abs() * w / (8 * b)
    found = limit_kernels(model, x, kernels=["ck"], differentiable=True).ck
    assert_eigenvalues_agree(found, exact, 0.1)
    gradients = (torch.autograd.grad(kernel[0].sum(), x)[0] for kernel in (found, exact))
    torch.testing.assert_close(*gradients, rtol=0.1, atol=0)


def test_the_gradient_through_kinks_is_that_of_the_kernel():
    model = network(
        lambda: nn.Linear(3, WIDTH), nn.Hardsigmoid(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
    )
    x = (3 * gaussian((3, 3), 0)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: limit_kernels(model, x, differentiable=True).ntk.sum(), x, fast_mode=True
    )


def test_a_norm_before_the_activation_is_followed():
    model = network(lambda: nn.Linear(2, WIDTH), nn.LayerNorm(WIDTH, 0.0), nn.Tanh())
    (w, b), x = bounds(model[0]), gaussian((8, 2), 0)
    stds = ((w**2 * x.square().sum(1, keepdim=True) + b**2) / 3).sqrt()
    exact = by_the_product_rule(model[0], x[None], lambda u: (u / stds).tanh())[0, 0]
    assert_eigenvalues_agree(limit_kernels(model, x, kernels=["ck"]).ck, exact)


def test_the_kernel_is_one_function_of_two_samples():
    model = network(lambda: nn.Linear(5, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
    x = gaussian((4, 5), 0)
    x[2] = x[0]
    whole = limit_kernels(model, x).ntk
    torch.testing.assert_close(limit_kernels(model, x[:1], x[1:]).ntk, whole[:1, 1:])
    torch.testing.assert_close(limit_kernels(model, x, memory=500).ntk, whole)
    assert abs(torch.linalg.eigvalsh(whole)[0]) < 1e-9 * whole.max()


@pytest.mark.parametrize(
    ("x", "init", "is_gaussian"),
    [
        (gaussian((8, 16), 0), None, False),
        (gaussian((8, 64), 0), None, True),
        (gaussian((8, 400), 0) / 20, None, True),
        (torch.eye(8, 64), None, False),
        (gaussian((8, 4), 0), nn.init.kaiming_normal_, True),
    ],
)
def test_only_few_effective_inputs_of_another_law_take_the_slower_route(x, init, is_gaussian):
    model = network(lambda: nn.Linear(x.shape[1], WIDTH), nn.ReLU())
    if init:
        init(model[0].weight)
    assert (Limit(model, x).seconds() < 1e-5) == is_gaussian


def test_more_samples_than_the_neurons_resolve_get_a_warning(monkeypatch):
    monkeypatch.setattr("nnrmt.theory.limits.first_layer.FirstLayer.neurons", 64)
    with pytest.warns(AccuracyWarning, match="smallest of 20 eigenvalues"):
        limit_kernels(network(lambda: nn.Linear(2, WIDTH), nn.Tanh()), gaussian((20, 2), 0))


def test_the_points_have_their_laws_moments():
    kurtoses = 1.0, 1.8, 2.4, 3.0, 4.0
    points = cubature(kurtoses, 2**12)
    torch.testing.assert_close(points.T @ points / 2**12, torch.eye(5, dtype=torch.float64))
    assert points.pow(4).mean(0).tolist() == pytest.approx(kurtoses, rel=0.03)
