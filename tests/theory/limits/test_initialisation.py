"""Parameters that depend on each other or on the data are refused, and fresh ones are not."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nnrmt
from nnrmt import InputError, limit_kernels
from nnrmt.theory.limits.initialisation import bias_law, correlated_pair, weight_law
from tests.theory.limits.zoo import IMAGES, Net, conv, dense, filled

pytestmark = pytest.mark.filterwarnings("ignore::nnrmt.AccuracyWarning")
X = torch.randn(40, 12, generator=torch.Generator().manual_seed(1)) + 0.5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(*sizes, activation=nn.ReLU):
    layers = [(nn.Linear(*pair), activation()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*itertools.chain(*layers))[:-1]


def test_clones_of_a_block_are_refused_until_they_are_drawn_afresh():
    block = Net(lambda m, h: h + m.inner(h), inner=mlp(32, 32, 32))
    model = nn.Sequential(nn.Linear(12, 32), *map(copy.deepcopy, [block] * 6), nn.Linear(32, 1))
    with pytest.raises(InputError, match=r"'2.inner.0.weight'.*'1.inner.0.weight'.*reset_param"):
        limit_kernels(model, X)
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    assert limit_kernels(model, X).ntk.isfinite().all()


@pytest.mark.parametrize(
    "change",
    [torch.neg, torch.t, lambda w: 0.3 * w, lambda w: w + w.std() * torch.randn_like(w)],
    ids=["negated", "transposed", "scaled", "perturbed"],
)
def test_a_changed_copy_is_refused(change):
    model = nn.Sequential(dense(12, 48), dense(48, 48), nn.Tanh(), dense(48, 48), dense(48, 1))
    model[3].weight.data = change(model[1].weight.data).contiguous()
    with pytest.raises(InputError, match=r"'3.weight' are correlated|'3'.*on their inputs"):
        limit_kernels(model, X)


def test_a_transposed_or_cut_copy_is_found_by_itself():
    a, b = torch.randn(2, 48, 100)
    assert correlated_pair([a, b, a.T]) == (0, 2)
    assert correlated_pair([a, b, b[:40, :50]]) == (1, 2)
    assert correlated_pair([a, b, a[:1]]) is None


def test_a_frozen_copy_and_a_copied_bias_are_refused():
    f = mlp(12, 32, 1)
    centred = Net(lambda m, x: m.f(x) - m.f0(x), f=f, f0=copy.deepcopy(f).requires_grad_(False))
    with pytest.raises(InputError, match="pass f, which has its NTK"):
        limit_kernels(centred, X)
    model = mlp(12, 32, 32, 1)
    model[2].bias.data = -model[0].bias.data
    with pytest.raises(InputError, match=r"'2.bias' are correlated"):
        limit_kernels(model, X)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_symmetric_initialisation_is_refused(sign):
    model = mlp(12, 64, 1)
    model[0].weight.data[32:] = sign * model[0].weight.data[:32]
    with pytest.raises(InputError, match="neurons that are copies"):
        limit_kernels(model, X)


@pytest.mark.parametrize("centre", [lambda z: z.mean(0), lambda z: z.median(0).values])
@pytest.mark.parametrize("index", [0, 2])
def test_a_bias_that_is_set_from_the_data_is_refused(index, centre):
    model = mlp(12, 64, 64, 1)
    model[index].bias.data -= centre(model[: index + 1](X).detach())
    with pytest.raises(InputError, match=f"'{index}'.*bias that depends on the values"):
        limit_kernels(model, X)


def test_a_convolution_whose_bias_is_set_from_the_data_is_refused():
    model = nn.Sequential(conv(2, 64), nn.ReLU(), nn.Flatten(), dense(128, 1))
    model[0].bias.data -= model[0](IMAGES + 1).detach().mean((0, 2, 3))
    with pytest.raises(InputError, match="bias that depends on the values"):
        limit_kernels(model, IMAGES + 1)


@pytest.mark.parametrize(("n", "dim"), [(4, 12), (40, 4)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
@pytest.mark.parametrize("step", ["adam", "sgd"])
def test_a_network_that_was_trained_on_four_inputs_is_refused(n, dim, activation, step):
    model, x = mlp(dim, 256, 1, activation=activation), X[:n, :dim]
    kinds = {"adam": torch.optim.Adam, "sgd": functools.partial(torch.optim.SGD, momentum=0.9)}
    optimiser = kinds[step](model.parameters(), 0.01)
    for _ in range(200):
        optimiser.zero_grad()
        (loss := (model(x) - (2 * x[:, :1]).sin()).square().mean()).backward()
        optimiser.step()
        if loss < 1e-3:
            break
    with pytest.raises(InputError, match="trained"):
        limit_kernels(model, x)


INITIALISERS = {
    "default": lambda w: nn.init.kaiming_uniform_(w, 5**0.5),
    "kaiming normal": nn.init.kaiming_normal_,
    "kaiming uniform": nn.init.kaiming_uniform_,
    "xavier normal": nn.init.xavier_normal_,
    "xavier uniform": nn.init.xavier_uniform_,
    "orthogonal": nn.init.orthogonal_,
    "normal of the default variance": lambda w: w.normal_(std=(3 * w.shape[1]) ** -0.5),
    "signs": lambda w: w.normal_().sign_(),
}


@pytest.mark.parametrize("name", INITIALISERS)
def test_no_fresh_draw_raises_an_alarm(name, seeds=range(40)):
    """The rows are uncentred and unscaled, and a third of the draws are rounded to bfloat16."""
    for seed in seeds:
        torch.manual_seed(seed)
        dim, width, n = (int(2 ** (low + 5 * torch.rand(()))) for low in (0, 3, 0))
        h, drawn = (torch.randn(n, dim) + seed % 2) * torch.randn(dim).exp(), []
        for outputs in (width, width, 4 * width, 1):
            weight = INITIALISERS[name](torch.empty(outputs, h.shape[1]))
            weight = weight if seed % 3 else weight.bfloat16().float()
            bias = (2 * torch.rand(outputs) - 1) * h.shape[1] ** -0.5
            assert weight_law(weight, h).variance == pytest.approx(weight.square().mean())
            assert bias_law(bias, h @ weight.T).mean == 0
            h, drawn = (h @ weight.T + bias).relu(), [*drawn, weight, bias]
        assert correlated_pair(drawn) is None


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_nngp_of_a_default_network_is_the_mean_over_its_initialisations(outputs):
    sizes = 12, 128, 128, 128, outputs
    with torch.no_grad():
        products = torch.stack([mlp(*sizes)(X[:3])[:, 0].square() for _ in range(400)])
    mean, error = products.mean(0), products.std(0) / len(products) ** 0.5
    for _ in range(4):
        nngp = limit_kernels(mlp(*sizes), X[:3]).nngp.diag()
        # A draw's own variances carry a noise of √(0.8/128) each, which is 8%.
        assert ((nngp - mean).abs() < 4 * (error**2 + (0.08 * mean) ** 2).sqrt()).all()
        assert (nngp - 1 / (3 * 128) < mean - 4 * error).all()


@pytest.mark.parametrize("init", [lambda w: w, nn.init.kaiming_normal_])
def test_a_default_output_bias_has_the_default_variance(init):
    model = mlp(12, 64, 1).double()
    for layer in model[::2]:
        init(layer.weight)
    found = limit_kernels(model, X.double())
    assert "as PyTorch draws it" in str(found)
    for value, square in [(0.0, 0.0), (0.01, 1e-4)]:
        filled(model[2], "bias", value)
        assert_close(limit_kernels(model, X.double()).nngp - square, found.nngp - 1 / (3 * 64))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(dense(12, 64), nn.ReLU(), dense(64, 3, bias=1e-4)),
        lambda: nn.Sequential(*mlp(12, 64), nn.ReLU(), filled(nn.Linear(64, 1), "bias", -4.595)),
        lambda: nnrmt.MLP(12, [64], bias_std=0.5),
    ],
)
def test_an_unknown_variance_of_the_output_bias_costs_the_nngp_alone(build):
    model = build()
    found = limit_kernels(model, X)
    assert found.ck.shape == found.ntk.shape == (40, 40)
    assert str(found).startswith("Infinite-width ck, ntk of")
    with pytest.raises(InputError, match="Set that bias to 0 and add its variance"):
        _ = found.nngp
    with pytest.raises(InputError, match="no nngp"):
        limit_kernels(model, X, kernels=["nngp"])
