"""The solver of the self-consistent equations."""

import math

import numpy as np
import pytest
import torch

from nnrmt.errors import AccuracyError
from nnrmt.theory.finite_width.equations import MeanResolvent, fixed_point
from tests.theory.finite_width.networks import chain_of, draw, kernel_of, rows


def test_the_iteration_solves_an_affine_map_that_plain_steps_do_not():
    rng = np.random.default_rng(0)
    a, b = torch.tensor(rng.normal(size=(5, 5))), torch.tensor(rng.normal(size=5))
    assert torch.linalg.eigvals(a).abs().max() > 1
    found = fixed_point(lambda x: a @ x + b, 0 * b, 1e-9, reach=math.inf)
    assert found.numpy() == pytest.approx(np.linalg.solve(np.eye(5) - a.numpy(), b), abs=1e-7)
    with pytest.raises(AccuracyError, match="did not settle"):
        fixed_point(lambda x: x + 1, b, 1e-9)


@pytest.mark.parametrize("name", ["ck", "ntk"])
def test_the_solution_is_the_mean_resolvent_and_the_limits_resolvent_is_not(name):
    (x, x_test, *_), chain = rows("gaussian", 40, 0, dim=30), chain_of(30, 40, 2, "tanh", 0.2)
    kernel, generator = kernel_of(name, chain, x, x_test), torch.Generator().manual_seed(0)
    draws = torch.stack([draw(chain, name, x, 40, generator) for _ in range(400)])
    mean, limit = ((k + 0.1 * torch.eye(40)).inverse() for k in (draws, kernel.limit.training))
    mean = mean.mean(0)
    assert (MeanResolvent(kernel, 0.1).matrix - mean).norm() < 0.1 * mean.norm()
    assert (limit - mean).norm() > 0.15 * mean.norm()
