import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nnrmt
from nnrmt.theory.chain import Chain
from nnrmt.theory.limits import Limit, layer_expectations
from tests.theory.limits.zoo import CASES, IMAGES, ROWS, Net, dense, filled

X = ROWS.double()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def chain_of(model, x, **options):
    return Limit(model, x, **options).chain()


def chain_kernels(chain, *rows, **options):
    return Limit.of_chain(chain, *rows, **options).cross()


def scaled():
    def body(m, x):
        h = m.act(0.5 * m.first(x.flatten(1))) / 3
        return 2 * m.head(m.second(h) * 1.5)

    second = dense(40, 24).requires_grad_(False)
    return Net(body, first=dense(24, 40), act=nn.ELU(), second=second, head=dense(24, 2))


def normed(norm):
    first, second = [dense(6, 32), norm(32), nn.ReLU()], [dense(32, 32), nn.ReLU(), norm(32)]
    return nn.Sequential(*first, *second, dense(32, 2))


@pytest.mark.parametrize(
    ("build", "x", "widths"),
    [
        (lambda: CASES["a_different_activation_in_each_layer"].build(32), X, [32, 32, 32, 3]),
        (lambda: nnrmt.MLP(6, [20, 30], "relu", weight_std=1.3, bias_std=0.4), X, [20, 30, 1]),
        (lambda: nnrmt.TwoLayerNet(6, 50, "tanh"), X, [50, 1]),
        (lambda: normed(nn.LayerNorm), X, [32, 32, 2]),
        (lambda: normed(nn.RMSNorm), X, [32, 32, 2]),
        (scaled, IMAGES.double(), [40, 24, 2]),
    ],
)
def test_a_chain_has_the_kernels_of_its_model(build, x, widths):
    model = build()
    chain, limit = chain_of(model, x), Limit(model, x, x[1:3], kernels=["ck", "ntk"])
    assert [dense.width for dense in (*chain.hidden, chain.read_out)] == widths
    assert_close(chain_kernels(chain, x.flatten(1)), limit.square())
    assert_close(chain_kernels(chain, x.flatten(1), x.flatten(1)[1:3]), limit.cross())
    assert list(chain_kernels(chain, x.flatten(1), kernels=["ck"])) == ["ck"]


def test_the_chain_of_an_mlp_tends_to_its_expected_kernels():
    chain = chain_of(nnrmt.MLP(6, [1000, 1000], "tanh"), X)
    assert_close(
        chain_kernels(chain, X)["ntk"], nnrmt.expected_ntk("tanh", X, depth=2), rtol=0.1, atol=0.1
    )


@pytest.mark.parametrize("n", [3, 5])
def test_each_layer_against_the_closed_form_for_erf(n):
    chain = Chain.mlp(6, [9, 9], nnrmt.Activation("erf", normalize=False), 1.2, 0.5)
    kernels, slopes = [X @ X.T / 6], []
    for layer in chain.hidden:
        covariance = layer.gain * kernels[-1] + layer.bias
        spread = (1 + 2 * covariance.diag()).outer(1 + 2 * covariance.diag())
        kernels.append(2 / torch.pi * (2 * covariance / spread.sqrt()).asin())
        slopes.append(4 / torch.pi / (spread - 4 * covariance**2).sqrt())
    for of, exact in [("values", kernels), ("slopes", slopes)]:
        found = layer_expectations(chain, X[:n], X[n:], of)
        assert_close(found, [(k[:n], k.diag()) for k in exact], rtol=0, atol=1e-9)
    limit = Limit.of_chain(chain, X, kernels=["ck_1", "psi", "ntk"])
    found = limit.square()
    assert limit.chain() is chain
    assert_close(found["ck_1"], kernels[1])
    assert_close(found["ntk"] - found["psi"], 1.2**2 * kernels[2] + 0.5**2)


def test_a_chain_knows_the_kurtosis_of_its_weights():
    def uniform(width):
        return nn.Sequential(dense(6, width), nn.ReLU(), nn.Linear(width, 1))

    wide, narrow = (
        chain_of(uniform(500), X),
        chain_of(uniform(20), X, draws=map(uniform, [20] * 24)),
    )
    assert wide.hidden[0].kurtosis == 3
    # Of 500 uniform numbers, the kurtosis has the standard deviation 0.05.
    assert [wide.read_out.kurtosis, narrow.read_out.kurtosis] == pytest.approx([1.8, 1.8], abs=0.2)


def test_gaussian_weights_stay_exactly_gaussian_when_they_are_pooled():
    first, *others = (nn.Sequential(dense(6, 40), nn.ReLU(), dense(40, 1)) for _ in range(8))
    assert chain_of(first, X, draws=others).hidden[0].is_gaussian


def row(*layers):
    return nn.Sequential(*layers, dense(32, 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: CASES["residual_sums"].build(32),
        lambda: row(dense(6, 32), nn.ReLU(), nn.LayerNorm(32), nn.LayerNorm(32)),
        lambda: row(nn.LayerNorm(6), dense(6, 32), nn.ReLU()),
        lambda: row(dense(6, 32), nn.PReLU(32)),
        lambda: row(filled(dense(6, 32), "bias", 0.5), nn.ReLU()),
        lambda: row(nn.Tanh(), dense(6, 32), nn.ReLU()),
        lambda: row(Net(lambda m, x: x[:, :4]), dense(4, 32), nn.ReLU()),
        lambda: dense(6, 1),
    ],
)
def test_any_other_model_is_no_chain(build):
    assert chain_of(build(), X) is None


def test_an_end_without_a_rule_leaves_the_ck_but_no_chain():
    model = row(dense(6, 32), nn.ReLU())
    assert chain_of(model, X, kernels=["ck"]) is not None
    assert chain_of(model.append(nn.Softmax(1)), X, kernels=["ck"]) is None


def test_a_chain_has_the_ck_of_its_last_hidden_layer_only():
    model = row(dense(6, 32), nn.ReLU(), dense(32, 32), nn.ReLU())
    assert chain_of(model, X, layer="3") == chain_of(model, X) is not None
    assert chain_of(model, X, layer="1") is None
