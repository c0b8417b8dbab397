"""`limit_kernels` against closed forms, and its arguments."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import nnrmt
from nnrmt import InputError, limit_kernels
from nnrmt.models import CNN
from nnrmt.theory.limits import Limit
from nnrmt.theory.limits.limit import KERNELS
from tests.theory.limits.zoo import CASES, IMAGES, MASK, ROWS, TOKENS, Net, dense, filled

X = ROWS.double()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def two_layers(activation=None, width=64):
    head = filled(dense(width, 3), "bias", 0.3)
    return nn.Sequential(dense(6, width), activation or nn.ReLU(), head).double()


def mean_square(tensor):
    return tensor.detach().square().mean()


def assert_same(a, b, **tolerances):
    for name in KERNELS:
        assert_close(getattr(a, name), getattr(b, name), **tolerances)


def test_a_relu_network_against_the_arc_cosine_kernels():
    model = two_layers()
    (v1, b1), (v2, b2) = (map(mean_square, layer.parameters()) for layer in model[::2])
    covariance = v1 * X @ X.T + b1
    scales = covariance.diag().outer(covariance.diag()).sqrt()
    angle = (covariance / scales).acos().fill_diagonal_(0)
    ck = scales * (angle.sin() + (math.pi - angle) * angle.cos()) / (2 * math.pi)
    first = 64 * v2 * (math.pi - angle) / (2 * math.pi)

    found = limit_kernels(model, X)
    assert_close(found.ck, ck, rtol=1e-12, atol=0)
    assert_close(found.nngp, 64 * v2 * ck + b2, rtol=1e-12, atol=0)
    assert_close(found.ntk, 3 * (64 * ck + 1 + first * (X @ X.T + 1)), rtol=1e-12, atol=0)
    assert_close(limit_kernels(model, X, parameters="*.bias").ntk, 3 * (1 + first))
    assert not limit_kernels(model.requires_grad_(False), X).ntk.any()


def test_a_constant_bias_is_exact():
    model = two_layers(Net(lambda m, z: z.cos()))
    filled(model[0], "bias", 0.8)
    v = mean_square(model[0].weight)
    apart, together = ((-v * torch.cdist(X, y).square() / 2).exp() for y in (X, -X))
    assert_close(limit_kernels(model, X).ck, (apart + math.cos(1.6) * together) / 2)


def test_a_trained_gain_and_bias_add_their_terms():
    model = nn.Sequential(dense(6, 64), nn.LayerNorm(64, eps=0), dense(64, 1)).double()
    found = limit_kernels(model, X, parameters="1")
    assert_close(found.ntk, 64 * mean_square(model[2].weight) * (found.ck + 1))
    assert_close(found.ck.diag(), torch.ones(5).double())


def test_an_output_may_be_scaled_and_shifted_by_the_data():
    model = nn.Sequential(dense(6, 64), nn.Tanh(), dense(64, 1, bias=None)).double()
    constrained = Net(lambda m, x: x[:, 0] * m.inner(x).squeeze(1) + x[:, 1], inner=model)
    plain, found = limit_kernels(model, X), limit_kernels(constrained, X)
    assert_close(found.ntk, X[:, 0].outer(X[:, 0]) * plain.ntk)
    assert_close(found.nngp, X[:, 0].outer(X[:, 0]) * plain.nngp + X[:, 1].outer(X[:, 1]))


def by_hand(z):
    centred = z - z.mean(-1, keepdim=True)
    return centred / centred.var(-1, keepdim=True, unbiased=False).add(1e-5).sqrt()


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (F.relu, lambda z: z.clamp_(min=0)),
        (F.relu, lambda z: torch.maximum(z, torch.zeros_like(z))),
        (F.relu, lambda z: z * (z > 0).float()),
        (F.relu, lambda z: (z + z.abs()) / 2),
        (F.silu, lambda z: z / (1 + (-z).exp())),
        (F.tanh, lambda z: torch.cat([part.tanh() for part in z.chunk(2, 1)], 1)),
        (F.tanh, lambda z: z.T.tanh().T.type_as(z)),
        (lambda z: F.layer_norm(z.relu(), [64]), lambda z: by_hand(z.relu())),
        (lambda z: F.rms_norm(z, [64], eps=0).tanh(), lambda z: (8 * F.normalize(z)).tanh()),
    ],
)
def test_the_spelling_of_an_operation_does_not_matter(usual, other):
    model = two_layers(Net(lambda m, z: usual(z)))
    expected = limit_kernels(model, X)
    model[1] = Net(lambda m, z: other(z))
    assert_same(limit_kernels(model, X), expected)


def test_a_fixed_matrix_on_x_is_data_unless_it_looks_drawn():
    x, head = (
        torch.randn(9, 32).double(),
        nn.Sequential(dense(32, 64), nn.Tanh(), dense(64, 1, bias=None)),
    )
    basis, random = torch.linalg.qr(x.T.repeat(1, 4))[0], torch.randn(32, 32).double()
    model = Net(lambda m, x: m.head(x @ m.matrix), head=head, matrix=basis)
    for matrix in (basis, basis / torch.arange(1, 33).sqrt()):
        model.matrix = matrix
        assert_same(limit_kernels(model, x), limit_kernels(head, x @ matrix))
    model.matrix = random
    assert_same(limit_kernels(model, x), limit_kernels(head, x * (32 * mean_square(random)).sqrt()))


@pytest.mark.parametrize("name", ["average_pooling_and_a_group_norm", "the_built_in_cnn"])
def test_tiles_and_cross_kernels_agree_with_the_whole(name):
    model, x = CASES[name].build(32).double(), torch.randn(7, *IMAGES.shape[1:]).double()
    for bias in (p for p in model.parameters() if p.numel() == 1):
        nn.init.zeros_(bias)
    whole = limit_kernels(model, x)
    assert whole.ntk.equal(whole.ntk.T)
    assert_same(limit_kernels(model, x, memory=1e5), whole)
    assert_close(limit_kernels(model, x[:3], x[1:], memory=1e5).ntk, whole.ntk[:3, 1:])


def test_a_size_that_cannot_fit_is_refused():
    with pytest.raises(InputError, match=r"pairs of positions.*Raise memory="):
        limit_kernels(CASES["the_built_in_cnn"].build(16), IMAGES, memory=1e4)
    with pytest.raises(InputError, match="n=1000000 needs about"):
        limit_kernels(two_layers(), X[:1].expand(10**6, -1))


def test_only_pooling_costs_the_square_of_the_positions():
    def seconds(pooling, n, side):
        model = CNN((1, side, side), [16, 16], pooling=pooling)
        return Limit(model, torch.randn(n, 1, side, side)).seconds()

    assert seconds("none", 6, 8) / seconds("none", 3, 4) == pytest.approx(4 * 4, rel=0.1)
    assert seconds("global", 3, 8) / seconds("global", 3, 4) == pytest.approx(4**2, rel=0.1)


def test_any_form_of_samples_and_of_output():
    model = CASES["embeddings_and_a_masked_mean"].build(32)
    filled(model.head, "bias", 0.3)
    expected = limit_kernels(model, (TOKENS, MASK))
    named = Net(lambda m, tokens, mask: {"logits": m.inner(tokens, mask)}, inner=model)
    loader = DataLoader([((t, mask), 0) for t, mask in zip(TOKENS, MASK, strict=True)], 2)
    assert_same(limit_kernels(named, loader, select="logits"), expected)
    with pytest.raises(InputError, match="dict with the keys 'logits'"):
        limit_kernels(named, (TOKENS, MASK))
    plain = two_layers()
    assert_close(
        limit_kernels(plain, TensorDataset(X[:1])).ntk, limit_kernels(plain, X).ntk[:1, :1]
    )


def test_the_result_has_the_dtype_of_x_and_never_overflows():
    assert limit_kernels(two_layers(), ROWS).ntk.dtype == torch.float32
    with pytest.raises(InputError, match=r"overflows torch.float32.*pass x in float64"):
        limit_kernels(two_layers(), 1e20 * ROWS)


def test_the_model_the_samples_and_the_generator_are_left_alone():
    model = Net(lambda m, x: m.inner(x.mul_(2)), inner=two_layers(nn.ReLU(inplace=True)))
    before, x, state = copy.deepcopy(model.state_dict()), X.clone(), torch.get_rng_state()
    with torch.inference_mode():
        found = limit_kernels(model, x)
    assert_same(found, limit_kernels(model.inner, 2 * X))
    assert_close((model.state_dict(), x, torch.get_rng_state()), (before, X, state))


def test_printing_shows_what_was_read():
    model = two_layers()
    model[0].bias.requires_grad = False
    lines = [line.split() for line in str(limit_kernels(model, X)).splitlines()]
    v, b = (f"{mean_square(parameter):.4g}" for parameter in model[0].parameters())
    assert lines[1:4] == [
        ["0.weight", "linear", "fan-in", "6,", "fan-out", "64,", "variance", v],
        ["0.bias", "bias", "variance", f"{b},", "frozen"],
        ["1", "relu"],
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"layer": "7"}, "no layer '7'"), ({"kernels": "psi"}, "kernels"), ({"memory": 0}, "memory")],
)
def test_a_bad_argument_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        limit_kernels(two_layers(), X, **arguments)


def test_variances_are_pooled_over_draws():
    first, *others = models = [two_layers() for _ in range(3)]
    pooled = Limit(first, X, X[:2], draws=iter(others))
    with torch.no_grad():
        for parameters in zip(*(model.parameters() for model in models), strict=True):
            parameters[0].mul_(
                (sum(map(mean_square, parameters)) / 3).sqrt() / mean_square(parameters[0]).sqrt()
            )
    expected = limit_kernels(first, X)
    assert_close(pooled.square(), {name: getattr(expected, name) for name in KERNELS})
    assert_close(pooled.cross()["ntk"], expected.ntk[:, :2])


def test_draws_that_see_different_data_have_no_common_limit():
    def build():
        return Net(lambda m, x: m.inner(x * m.signs), inner=two_layers(), signs=torch.randn(6))

    with pytest.raises(InputError, match="each draw has another limit"):
        Limit(build(), X, draws=[build()])


@pytest.mark.parametrize("function", [nnrmt.expected_ck, nnrmt.expected_ntk])
def test_the_expected_kernels_send_a_model_here(function):
    with pytest.raises(InputError, match=r"use nnrmt\.limit_kernels\(model, x\)"):
        function(two_layers(), X)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name",
    [
        "a_formula_and_a_constant_bias",
        "batch_norm_dropout_and_prelu",
        "circular_padding_and_global_pooling",
        "embeddings_and_a_masked_mean",
    ],
)
def test_a_gpu_gives_the_same(name):
    build, x, layer = CASES[name]
    model, x = build(64), x if isinstance(x, tuple) else (x,)
    expected = limit_kernels(model, x, layer=layer)
    found = limit_kernels(model.cuda(), tuple(tensor.cuda() for tensor in x), layer=layer)
    assert found.ntk.is_cuda
    assert_close([found.ck.cpu(), found.ntk.cpu()], [expected.ck, expected.ntk])
