"""Models that differentiate in their forward pass, which the tape must leave to Jacobians."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from nnrmt import empirical_ck, empirical_ntk, empirical_ntk_by_layer, ntk_operator
from tests.empirical.oracle import (
    assert_matches,
    assert_same_gradients,
    jacobian,
    looped_ntk,
    summed,
)
from tests.empirical.zoo import Net, chain, randomised, samples

INTERIOR = torch.linspace(0.05, 0.95, 10, dtype=torch.float64)
POINTS = torch.cat([INTERIOR, torch.arange(10.0) % 2])[:, None]


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def by_autograd(f, x):
    x = x if x.requires_grad else x.requires_grad_()
    return slope(slope(f(x), x), x)


def by_dual_numbers(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


DERIVATIVES = {
    "autograd.grad": by_autograd,
    "autograd.functional": lambda f, x: torch.autograd.functional.vjp(
        f, x, torch.ones_like(x), create_graph=True
    )[1],
    "func.grad": lambda f, x: torch.vmap(torch.func.grad(lambda t: f(t)[0]))(x),
    "func.hessian": lambda f, x: torch.vmap(torch.func.hessian(f))(x)[:, 0, 0],
    "func.jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "forward_ad": by_dual_numbers,
}


def pinn(derivative):
    def residual(m, x):
        return torch.where((x > 0) & (x < 1), DERIVATIVES[derivative](m.u, x), m.u(x))

    u = chain(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))
    return randomised(Net(residual, u=u))


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_residual_that_only_the_interior_rows_take(derivative):
    model = pinn(derivative)
    exact = summed(looped_ntk(model, POINTS))
    assert_matches(empirical_ntk(model, POINTS), exact)
    assert_matches(empirical_ntk(model, POINTS.flip(0), diagonal=True), exact.diagonal().flip(0))
    assert_matches(ntk_operator(model, POINTS) @ POINTS, exact @ POINTS)
    assert_matches(empirical_ntk(model.float(), POINTS.float()), exact, 1e-5)


@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_the_ck_of_a_model_that_differentiates(derivative):
    model = pinn(derivative)
    h = model.u[:4](POINTS).detach()
    assert_matches(empirical_ck(model, POINTS), h @ h.T / 6)
    alone = Net(lambda m, x: DERIVATIVES[derivative](m.u, x), u=model.u)
    assert_matches(empirical_ck(alone, POINTS), h @ h.T / 6)


def test_a_derivative_that_only_one_batch_takes():
    def forward(m, x):
        rare = x > 0.9
        return m.u(x) + (rare * by_autograd(m.u, x) if rare.any() else 0)

    model, x = Net(forward, u=pinn("forward_ad").u), INTERIOR.roll(3)[:, None]
    assert_matches(empirical_ntk(model, x, memory=1), summed(looped_ntk(model, x)))


def test_a_step_of_descent_inside_the_model():
    def forward(m, x):
        def adapted(row):
            step = torch.autograd.grad(m.f(row).square().sum(), m.f.weight, create_graph=True)[0]
            return (m.f.weight - 0.1 * step) @ row

        return torch.stack([adapted(row) for row in x])

    model, x = randomised(Net(forward, f=nn.Linear(4, 2))), samples(5, 4)
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(model, x)))


@pytest.mark.parametrize("kind", ["cross", "diagonal"])
def test_the_other_forms_of_a_differentiable_ntk(kind):
    model, x = pinn("autograd.grad"), POINTS[7:12].clone().requires_grad_()
    parameters = list(model.parameters())
    rows = jacobian(model, x, parameters, create_graph=True)
    if kind == "cross":
        found = empirical_ntk(model, x, x[:2], "full", differentiable=True)
        exact = torch.einsum("icp,jep->ijce", rows, rows[:2])
    else:
        found = sum(empirical_ntk_by_layer(model, x, diagonal=True, differentiable=True).values())
        exact = rows.square().sum((1, 2))
    assert_same_gradients(found, exact, [x, *parameters])
