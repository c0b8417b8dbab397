"""A factory's variances are read from its initialisers' calls, so two builds are enough."""

import math

import pytest
import torch
from torch import nn

from nnrmt.architectures.initialisers import Initialisation, stated_laws
from nnrmt.theory.answers import NoTheory
from tests.studies.helpers import setup_of

WAYS = {
    "default": (lambda w: None, "uniform", 1 / 18),
    "kaiming": (nn.init.kaiming_normal_, "gaussian", 2 / 6),
    "fan out": (lambda w: nn.init.kaiming_uniform_(w, mode="fan_out"), "uniform", 2 / 4),
    "xavier": (nn.init.xavier_uniform_, "uniform", 2 / 10),
    "scaled": (lambda w: w.data.normal_(std=2).div_(3), "gaussian", 4 / 9),
    "copied": (lambda w: w.data.copy_(torch.randn(4, 6) / math.sqrt(6)), "gaussian", 1 / 6),
    "orthogonal": (nn.init.orthogonal_, None, None),
    "normalised": (lambda w: w.data.div_(w.data.std()), None, None),
    "clipped": (lambda w: w.data.normal_().clamp_(-1, 1), None, None),
    "one-sided": (lambda w: w.data.uniform_(-1, to=0.5), None, None),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_law_is_exact_or_not_stated(way):
    (initialise, name, variance), draws = WAYS[way], []
    torch.manual_seed(0)
    for _ in range(2):
        with Initialisation() as calls:
            model = nn.Sequential(nn.Linear(6, 4), nn.LayerNorm(4), nn.Linear(4, 1))
            initialise(model[0].weight)
        draws += [model, calls]
    laws, is_all = stated_laws(*draws)
    assert laws["2.bias"].variance == pytest.approx(1 / 12) and "1.weight" not in laws
    assert is_all == ("0.weight" in laws) == (name is not None)
    if name:
        assert laws["0.weight"].name == name
        assert laws["0.weight"].variance == pytest.approx(variance, rel=1e-6)


@pytest.mark.parametrize(("is_stated", "builds", "error"), [(True, 2, 1e-9), (False, 17, 0.15)])
def test_other_variances_are_averaged_over_the_initialisations(is_stated, builds, error):
    def build(dim, width):
        built.append(net := nn.Sequential(nn.Linear(dim, width), nn.Tanh(), nn.Linear(width, 1)))
        if not is_stated:
            net[2].weight.data = (2 * torch.rand(1, width) - 1) / width**0.5
        return net

    built = []
    chain = setup_of("kernels", model=build, n=5, dim=40).theory.chain(20)
    assert len(built) == builds and chain.hidden[0].bias == pytest.approx(1 / 120, rel=1e-9)
    assert chain.read_out.gain == pytest.approx(1 / 3, rel=error)


def test_random_numbers_outside_the_parameters_are_still_seen():
    def build(dim, width):
        gains, net = (
            torch.rand(dim),
            nn.Sequential(nn.Linear(dim, width), nn.Tanh(), nn.Linear(width, 1)),
        )
        net.register_forward_pre_hook(lambda _, inputs: inputs[0] * gains)
        return net

    with pytest.raises(NoTheory, match="random numbers of its own"):
        setup_of("kernels", model=build, n=5, dim=4).theory.infinite(20)
