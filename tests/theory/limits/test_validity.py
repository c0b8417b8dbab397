"""Where the rules fail, the error names the layer and the cause. A rough limit warns."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nnrmt import AccuracyWarning, InputError, limit_kernels
from tests.theory.limits.zoo import IMAGES, MASK, ROWS, TOKENS, Net, conv, dense, filled, normal

W = 64


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        return z.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def between(middle, **parts):
    """`middle(m, z)` on a Gaussian layer z, with a spare layer m.a, and then a read-out."""
    layers = {"first": dense(6, W), "a": dense(W, W), "head": dense(W, 1)} | parts
    return Net(lambda m, x: m.head(middle(m, m.first(x))), **layers)


def with_middle(layer):
    return between(lambda m, z: m.a(z.relu()).relu(), a=layer)


def initialised(init, *args):
    layer = dense(W, W)
    init(layer.weight, *args)
    return with_middle(layer)


def trained():
    model = nn.Sequential(nn.Linear(6, W), nn.ReLU(), nn.Linear(W, W), nn.ReLU(), nn.Linear(W, 1))
    optimiser = torch.optim.SGD(model.parameters(), 0.02)
    for _ in range(100):
        optimiser.zero_grad()
        (model(ROWS) - 5 * ROWS[:, :1]).square().mean().backward()
        optimiser.step()
    return model


def tied():
    model = between(lambda m, z: m.b(m.a(z).relu()).relu(), b=dense(W, W))
    model.b.weight = model.a.weight
    return model


def fitted_batch_norm():
    model = with_middle(nn.BatchNorm1d(W))
    model(ROWS)
    return model.eval()


def through_a_view(m, z):
    z[:, :5].relu_()
    return z


def through_data(m, z):
    z.data.mul_(2)
    return z


def without_grad(m, z):
    with torch.no_grad():
        return z.relu()


def attention(m, z):
    tokens = z.view(len(z), 4, -1)
    return ((tokens @ tokens.mT).softmax(-1) @ tokens).flatten(1)


REFUSED = {
    "a layer used twice": (
        lambda: between(lambda m, z: m.a(m.a(z).relu())),
        "'a.weight' for a sec",
    ),
    "tied weights": (tied, r"Layer 'b' \(Linear\) uses 'a.weight' for a second time"),
    "a transposed weight": (lambda: between(lambda m, z: m.a(z).cos() @ m.a.weight), "second time"),
    "dependent branches": (
        lambda: between(lambda m, z: (z + m.a(z.relu())).relu() + z.tanh()),
        "depend on the same weights",
    ),
    "halves of one tensor": (
        lambda: between(lambda m, z: z + z.flip(1)),
        "depend on the same weights",
    ),
    "slices that overlap": (
        lambda: between(lambda m, z: z[:, :40] * z[:, 24:], head=dense(40, 1)),
        "depend on the same weights",
    ),
    "a slice that a gate has used": (
        lambda: between(lambda m, z: F.glu(z) * z[:, 32:], head=dense(32, 1)),
        "depend on the same weights",
    ),
    "slices of a weight that overlap": (
        lambda: between(lambda m, z: (z @ m.v[:W].T).relu() @ m.v[1:].T, v=normal(W + 1, W)),
        "second time",
    ),
    "an activation of a sum with one": (
        lambda: between(lambda m, z: (z.relu() + m.a(z)).tanh()),
        "applies tanh to a tensor that is not Gaussian",
    ),
    "a mean of stacked branches": (
        lambda: between(lambda m, z: z + torch.stack([z, m.a(z)]).mean(0)),
        "in groups of 2",
    ),
    "a shared number that trains": (
        lambda: between(lambda m, z: z * (z.mean(1, True) + m.b).exp(), b=normal(1, std=0.0)),
        "a number that trains",
    ),
    "attention": (lambda: between(attention), "as attention does"),
    "softmax": (lambda: between(lambda m, z: z.softmax(1)), "calls softmax, for which there is no"),
    "weights with a mean": (lambda: initialised(nn.init.uniform_, 0, 0.1), "'a'.*weights of mean"),
    "constant weights": (lambda: initialised(nn.init.ones_), "weights of mean 1"),
    "an identity matrix": (lambda: initialised(nn.init.eye_), "needs centred ones"),
    "trained weights": (trained, "trained or structured"),
    "weight norm": (
        lambda: with_middle(nn.utils.parametrizations.weight_norm(dense(W, W))),
        "remove the parametrisation",
    ),
    "gains that differ": (lambda: between(lambda m, z: z * m.g, g=normal(W)), "gains that differ"),
    "one gain for all": (lambda: with_middle(nn.PReLU()), "shares 'a.weight' between features"),
    "fitted statistics": (fitted_batch_norm, "reset_running_stats"),
    "batch statistics": (lambda: with_middle(nn.BatchNorm1d(W)), r"model\.eval"),
    "dropout in training": (lambda: with_middle(nn.Dropout()), "draws random numbers"),
    "a mean over the batch": (lambda: between(lambda m, z: z - z.mean(0)), "mixes different samp"),
    "the size of the batch": (lambda: between(lambda m, z: z / len(z)), "batch"),
    "a branch on the values": (
        lambda: between(lambda m, z: z if z.abs().max() < 99 else z.relu()),
        "calls max",
    ),
    "a value that leaves torch": (
        lambda: between(lambda m, z: z * z[0, 0].item()),
        "calls item on a tensor that depends on x",
    ),
    "a write through a view": (lambda: between(through_a_view), "in place"),
    "a write through .data": (lambda: between(through_data), "in place"),
    "detach": (lambda: between(lambda m, z: z.detach()), "detaches"),
    "no_grad": (lambda: between(without_grad), "under no_grad"),
    "a custom gradient": (lambda: between(lambda m, z: StraightThrough.apply(z)), "autograd.Func"),
    "vmap": (lambda: between(lambda m, z: z + torch.vmap(m.a)(z)), "torch.func"),
    "a squashed output": (
        lambda: nn.Sequential(dense(6, W), nn.ReLU(), dense(W, 1), nn.Sigmoid()),
        r"Layer '3' \(Sigmoid\) is not linear",
    ),
    "a jump": (lambda: between(lambda m, z: z.sign()), "jumps near z = 0"),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_beyond_the_rules_is_refused(name):
    build, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        limit_kernels(build(), ROWS)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.ReLU(), nn.MaxPool2d(2)], r"Layer '2' \(MaxPool2d\).*Use average pooling"),
        ([nn.ReLU(), nn.AvgPool2d(2), nn.Tanh()], "tanh to a tensor that is not Gaussian"),
        ([nn.Conv2d(W, W, 1, groups=W), nn.ReLU()], "not Gaussian.*depthwise"),
        ([nn.Flatten(2), nn.Linear(12, 12)], "mixing along the positions"),
    ],
)
def test_a_convolutional_model_beyond_the_rules_is_refused(layers, message):
    model = nn.Sequential(conv(2, W, padding=1), *layers, nn.Flatten(), nn.LazyLinear(1))
    model(IMAGES)
    with pytest.raises(InputError, match=message):
        limit_kernels(model, IMAGES)


def transformer():
    block = nn.TransformerEncoderLayer(W, 2, W, batch_first=True)
    return nn.Sequential(nn.Embedding(5, W), block, nn.Flatten(), nn.Linear(4 * W, 1)).eval()


def cached_attention(m, tokens):
    """As in Hugging Face's models, a test of the mask and an empty cache come first."""
    h = m.words(tokens)[:, None] if (tokens >= 0).all() else None
    keys = torch.cat([torch.tensor([]), h], -2)
    return m.head(F.scaled_dot_product_attention(h, keys, keys).mean((1, 2)))


def recurrent():
    layers = {"lstm": nn.LSTM(3, W, batch_first=True), "head": dense(W, 1)}
    return Net(lambda m, x: m.head(m.lstm(x[:, 0])[0][:, -1]), **layers)


@pytest.mark.parametrize("kernels", [["ck"], ["ntk"]])
@pytest.mark.parametrize(
    ("build", "x", "obstacle"),
    [
        (transformer, TOKENS, r"'1\.self_attn'.*as attention does"),
        (
            lambda: Net(cached_attention, words=nn.Embedding(5, W), head=dense(W, 1)),
            TOKENS,
            "as attention does",
        ),
        (recurrent, IMAGES, "'lstm'.*is recurrent"),
        (lambda: with_middle(nn.BatchNorm1d(W)), ROWS, "statistics of the batch"),
    ],
)
def test_a_refusal_names_the_obstacle_and_the_sampled_mean(build, x, obstacle, kernels):
    with pytest.raises(InputError, match=rf"{obstacle}.*nnrmt\.mean_kernels\(build, x"):
        limit_kernels(build(), x, kernels=kernels)


def test_some_features_of_the_data_do_not_stand_for_all():
    parts = {"norm": nn.BatchNorm1d(6).eval(), "head": dense(3, 1)}
    with pytest.raises(InputError, match="Slice x itself"):
        limit_kernels(Net(lambda m, x: m.head(m.norm(x)[:, :3]), **parts), ROWS)


def test_samples_that_the_model_could_not_take_are_refused():
    model = nn.Sequential(nn.Embedding(5, W), nn.Flatten(), nn.Linear(4 * W, 1))
    with pytest.raises(InputError, match="tokens from 0 to 7"):
        limit_kernels(model, torch.cat([TOKENS, TOKENS, torch.full((1, 4), 7)]))
    with pytest.raises(InputError, match="Pad x and x2 to one shape"):
        limit_kernels(model, TOKENS, TOKENS[:, :3])
    # The samples that are read are all alike, so only the later ones show the coupling.
    centring = Net(lambda m, x: m.a(x - x.mean(0)), a=dense(4, 1))
    with pytest.raises(InputError, match="mixes different samples before its first weights"):
        limit_kernels(centring, torch.cat([torch.ones(32, 4), MASK]))


def test_what_a_kernel_does_not_need_is_no_obstacle():
    plain = nn.Sequential(dense(6, W), nn.ReLU(), dense(W, 3))
    classifier = nn.Sequential(*plain, nn.LogSoftmax(1))
    found = limit_kernels(classifier, ROWS, kernels=["ck"])
    assert found.ck.equal(limit_kernels(plain, ROWS).ck)
    assert found.ntk is found.nngp is None
    signs = limit_kernels(between(lambda m, z: z.sign()), ROWS, kernels=["ck", "nngp"])
    torch.testing.assert_close(signs.ck.diag(), torch.ones(5))


def uniform_phases():
    layer = dense(W, 200)
    nn.init.uniform_(layer.bias, -3, 3)
    return between(lambda m, z: m.a(z.relu()).cos(), a=layer, head=dense(200, 1))


@pytest.mark.parametrize(
    ("build", "x", "message"),
    [
        (
            lambda: between(lambda m, z: z.tanh(), first=nn.Linear(2000, W)),
            torch.eye(5, 2000),
            r"Layer 'first' \(Linear\) has few effective inputs",
        ),
        (uniform_phases, ROWS, "a large bias"),
        (
            lambda: between(lambda m, z: m.b(m.a(z)).relu(), a=dense(W, 2), b=dense(2, W)),
            ROWS,
            "'b'.*only 2 random features",
        ),
    ],
)
def test_a_rough_limit_comes_with_a_warning(build, x, message):
    with pytest.warns(AccuracyWarning, match=message):
        limit_kernels(build(), x)


@pytest.mark.parametrize("seed", range(4))
def test_no_usual_initialisation_is_refused_or_doubted(seed):
    torch.manual_seed(seed)
    inits = nn.init.xavier_uniform_, nn.init.kaiming_normal_, nn.init.orthogonal_, nn.init.zeros_
    for init in (*inits, nn.init.trunc_normal_):
        width, dim = (int(2 ** (4 + 4 * torch.rand(()))) for _ in range(2))
        model = nn.Sequential(nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        model.append(filled(nn.Linear(width, 1), "bias", 0.0))
        for layer in model[::2]:
            init(layer.weight)
        with warnings.catch_warnings(action="error"):
            assert limit_kernels(model, F.relu(torch.randn(8, dim)) + 1).ntk.min() >= 1
