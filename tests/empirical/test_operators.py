"""The operators of modules, against looped autograd and under the contract of all operators."""

import copy
from functools import cache

import pytest
import torch
from torch import nn

from nnrmt import InputError, ck_operator, ntk_operator
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import CASES, Net, chain, mlp, randomised, samples
from tests.numerics.operators.contract import OperatorContract, ProductContract


@cache
def shallow():
    """A network, its samples, and its two kernels from their closed forms."""
    n, width = 600, 40
    model = randomised(chain(nn.Linear(20, width, False), nn.Tanh(), nn.Linear(width, 1, False)))
    x = samples(n, 20) / 2
    h = model[:2](x).detach()
    slopes = (1 - h**2) * model[2].weight.detach()
    return model, x, h @ h.T + (x @ x.T) * (slopes @ slopes.T), h @ h.T / width


class TestNtk(OperatorContract):
    @pytest.fixture(scope="class", params=[torch.float64, torch.float32])
    @classmethod
    def pair(cls, request):
        model, x, ntk, _ = shallow()
        return ntk_operator(model, x, dtype=request.param), ntk


class TestCk(OperatorContract):
    @pytest.fixture(scope="class", params=[1e9, 2.4e5], ids=["kept", "made again"])
    @classmethod
    def pair(cls, request):
        model, x, _, ck = shallow()
        return ck_operator(model, x, memory=request.param), ck


class TestBetweenTwoSets(ProductContract):
    @pytest.fixture(
        params=[(k, memory) for k in (0, 1) for memory in (1e9, 1e5 / (1 + 2 * k))], ids=str
    )
    def pair(self, request):
        (which, memory), (model, x, *kernels) = request.param, shallow()
        operator = (ntk_operator, ck_operator)[which](model, x[:50], x[50:120], memory=memory)
        return operator, kernels[which][:50, 50:120]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CASES)
def test_every_model_of_the_zoo(name):
    model, x = CASES[name].model, CASES[name].x
    op, exact = ntk_operator(model, x), summed(looped_ntk(model, x))
    assert_matches(op @ torch.eye(len(x)), exact)
    assert_matches(op.columns(torch.tensor([4, 0, 4])), exact[:, [4, 0, 4]])
    assert_matches(op.diagonal(), exact.diagonal())


@pytest.mark.parametrize("memory", [1, 2e4])
@pytest.mark.parametrize("name", ["mlp", "conv", "embedding, large", "routed", "force"])
def test_tiles_that_are_made_again_keep_the_first_weights(name, memory):
    model, x = copy.deepcopy(CASES[name].model), CASES[name].x
    op, exact = ntk_operator(model, x, memory=memory), summed(looped_ntk(model, x))
    randomised(model, seed=5).train()
    with torch.inference_mode():
        assert_matches(op @ x.new_ones(len(x), dtype=torch.float64), exact.sum(1))
    assert_matches(op.columns(torch.tensor([5, 1])), exact[:, [5, 1]])
    assert model.training


@pytest.mark.parametrize("memory", [1e9, 1e5])
def test_a_narrow_ck_has_its_exact_spectrum(memory):
    model, x, _, ck = shallow()
    found = torch.from_numpy(ck_operator(model, x, memory=memory).spectrum().eigenvalues)
    assert_matches(found, torch.linalg.eigvalsh(ck), 1e-12)


@pytest.mark.parametrize("memory", [1e9, 1])
@pytest.mark.parametrize("operator", [ntk_operator, ck_operator])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Dropout(), "draws random"),
        (Net(lambda m, x: x - x.mean(0)), "couples"),
        (Net(lambda m, x: x * 1e200), "not finite"),
    ],
)
def test_the_guards_hold_when_the_operator_is_made(operator, layer, message, memory):
    model = randomised(chain(mlp(), layer, nn.Linear(3, 1))).train()
    with pytest.raises(InputError, match=message):
        operator(model, samples(20, 4), memory=memory)


@pytest.mark.cuda
@pytest.mark.parametrize("memory", [1e9, 1])
@pytest.mark.parametrize("operator", [ntk_operator, ck_operator])
def test_cuda_agrees_with_the_cpu(operator, memory):
    model, x = CASES["embedding, large"].model, CASES["embedding, large"].x
    op = operator(copy.deepcopy(model).cuda(), x.cuda(), memory=memory)
    exact = operator(model, x) @ torch.eye(len(x))
    assert_matches((op @ torch.eye(len(x)).cuda()).cpu(), exact)
    assert_matches(op.top(2)[0].cpu(), torch.linalg.eigvalsh(exact).flip(0)[:2])
