"""Every route against looped autograd, on each model of the zoo."""

from functools import cache

import pytest
import torch

from nnrmt.empirical.gradients import Jacobians
from nnrmt.empirical.ntk import empirical_ntk
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import CASES

pytestmark = [
    pytest.mark.parametrize("name", CASES),
    pytest.mark.filterwarnings("ignore:Using padding='same'"),
]


@cache
def expected(name):
    return looped_ntk(CASES[name].model, CASES[name].x)


def test_sum_is_exact_and_takes_jacobians_only_where_it_must(name, monkeypatch):
    case, asked, call = CASES[name], set(), Jacobians.__call__

    def spy(self, *args):
        asked.update(self.names)
        return call(self, *args)

    monkeypatch.setattr(Jacobians, "__call__", spy)
    kernel = empirical_ntk(case.model, case.x)
    assert_matches(kernel, summed(expected(name)))
    assert torch.equal(kernel, kernel.T)
    assert asked == case.by_jacobian


def test_full(name):
    assert_matches(empirical_ntk(CASES[name].model, CASES[name].x, outputs="full"), expected(name))


def test_cross_kernel_one_sample_at_a_time(name):
    x = CASES[name].x
    kernel = empirical_ntk(CASES[name].model, x[:1], x[4:], "full", memory=1)
    assert_matches(kernel, expected(name)[:1, 4:])


def test_diagonal(name):
    kernel = empirical_ntk(CASES[name].model, CASES[name].x, outputs="full", diagonal=True)
    assert_matches(kernel, expected(name).diagonal().movedim(-1, 0))


def test_jacobian_route(name):
    kernel = empirical_ntk(CASES[name].model, CASES[name].x[:3], method="jacobian")
    assert_matches(kernel, summed(expected(name))[:3, :3])
