"""`layer_kernels` against hooks on each sample alone, without its padding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nnrmt
from nnrmt import InputError, empirical_ck, layer_kernels
from tests.empirical.oracle import assert_matches
from tests.empirical.zoo import Net, chain, mlp, randomised, samples
from tests.tracing.models import gram

LENGTHS = [5, 2, 3, 5, 1, 2]
SENTENCES = [row[:n] + 1 for row, n in zip(samples(6, 5, tokens=9), LENGTHS, strict=True)]
POOLINGS = {
    "mean": lambda h: h.mean(0),
    "first": lambda h: h[0],
    "last": lambda h: h[-1],
    "flatten": lambda h: F.pad(h, (0, 0, 0, 5 - len(h))).flatten() * (5 / len(h)) ** 0.5,
}


class Encoder(nn.Module):
    """It counts positions from the front, and has time on its first axis."""

    def __init__(self, leaks=False):
        super().__init__()
        self.words, self.places, self.leaks = nn.Embedding(10, 4), nn.Embedding(8, 4), leaks
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 6) for _ in range(2))
        self.head = nn.Linear(4, 1)

    def forward(self, ids, attention_mask):
        h = (self.words(ids) + self.places.weight[: ids.shape[1]]).transpose(0, 1)
        for block in self.blocks:
            h = block(h, src_key_padding_mask=None if self.leaks else attention_mask == 0)
        return self.head(h[-1])


def padded(side="right", length=8, sentences=SENTENCES):
    def pad(row):
        return F.pad(row, (0, length - len(row))[:: 1 if side == "right" else -1])

    ids = torch.stack(list(map(pad, sentences)))
    return {"ids": ids, "attention_mask": (ids > 0).long()}


def alone(model, layer, pool):
    seen = []
    with model.get_submodule(layer).register_forward_hook(lambda m, i, h: seen.append(h[:, 0])):
        for ids in SENTENCES:
            model(ids[None], torch.ones_like(ids)[None])
    return gram(torch.stack(list(map(POOLINGS[pool], seen))))


@pytest.mark.parametrize("pool", POOLINGS)
@pytest.mark.parametrize(("side", "leaks"), [("right", False), ("left", False), ("left", True)])
def test_padding_never_changes_a_sentences_kernel(side, leaks, pool):
    model = randomised(Encoder(leaks))
    kernels = layer_kernels(model, padded(side), pool=pool)
    assert list(kernels) == ["blocks.0", "blocks.1"]
    for name, kernel in kernels.items():
        assert_matches(kernel, alone(model, name, pool))


def test_every_ck_obeys_the_mask_unless_told_not_to():
    model, x = randomised(Encoder()), padded("left")
    exact, layer = alone(model, "blocks.1", "flatten"), "blocks.1"
    short = padded(length=3, sentences=SENTENCES[1:3])
    assert_matches(empirical_ck(model, x, short, layer), exact[:, 1:3])
    assert_matches(nnrmt.ck_operator(model, x, layer=layer, memory=1) @ torch.eye(6), exact)
    assert not torch.allclose(empirical_ck(model, x, layer=layer, mask=False), exact, rtol=0.01)
    monitor = nnrmt.KernelMonitor(model, x, kernels=["ck"], layer=["blocks.0", layer], pool="mean")
    largest = torch.linalg.eigvalsh(alone(model, layer, "mean"))[-1]
    assert monitor.log(0)["ck_blocks.1/lambda_max"] == pytest.approx(float(largest))
    # The head reads the last position, which is a token only without the padding.
    assert_matches(empirical_ck(model, x), alone(model, layer, "last"))


def test_a_mask_is_known_by_its_name_and_its_shape():
    class Plain(Encoder):
        def forward(self, ids, mask):
            return super().forward(ids, mask if mask.dtype == torch.long else ~mask)

    model, (ids, mask) = randomised(Plain()), padded().values()
    for x in (ids, mask), (ids, mask == 0), (*padded("left").values(),):
        assert_matches(layer_kernels(model, x)["blocks.1"], alone(model, "blocks.1", "mean"))
    with pytest.raises(InputError, match="tokens or the padding"):
        layer_kernels(model, (FULL, mask == 0))
    with pytest.raises(InputError, match="hides every position"):
        layer_kernels(Encoder().eval(), (ids, mask * 0))


def masked_mean(m, ids, attention_mask):
    return (m.words(ids) * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)


class Pooled(nn.Module):
    """A model whose output is `features` of its inputs, with their names."""

    def __init__(self, features):
        super().__init__()
        self.words, self.others, self.features = nn.Embedding(10, 4), nn.Embedding(10, 4), features

    def forward(self, **inputs):
        return self.features(self, **inputs)


FULL, PLACES = samples(6, 8, tokens=9), torch.arange(8)
OTHER_INPUTS = {
    "a second sequence of the same length": (
        lambda m, other, **x: masked_mean(m, **x) + m.words(other).mean(1),
        {"other": FULL, **padded()},
    ),
    "two sequences with a mask each": (
        lambda m, a, b: masked_mean(m, **a) + 2 * masked_mean(m, **b),
        {"a": padded(), "b": padded(sentences=SENTENCES[::-1])},
    ),
    "a position": (
        lambda m, ids, attention_mask, at: m.words(ids.gather(1, at[:, None] % ids.shape[1])),
        {**padded("left"), "at": 8 - torch.tensor(LENGTHS)},
    ),
    "a mask of a span": (
        lambda m, ids, mask: masked_mean(m, ids, ~mask),
        {"ids": FULL, "mask": (PLACES - torch.tensor(LENGTHS)[:, None]).abs() < 2},
    ),
    "a mask in doubt": (
        lambda m, ids, mask: masked_mean(m, ids, ~mask),
        {"ids": FULL, "mask": padded()["attention_mask"] == 0},
    ),
    "a mask of the past": (
        lambda m, ids, mask: masked_mean(m, ids, mask) - m.words(ids).mean(1),
        {"ids": FULL, "mask": padded()["attention_mask"]},
    ),
}


@pytest.mark.parametrize("case", OTHER_INPUTS)
def test_only_padding_is_cut_from_the_inputs(case):
    features, x = OTHER_INPUTS[case]
    model = randomised(Pooled(features))
    assert_matches(empirical_ck(model, x, select=lambda out: out), gram(model(**x)))


def test_each_layer_is_pooled_under_its_own_mask():
    def features(m, a, b):
        return m.words(a["ids"]).sum(1) + m.others(b["ids"]).sum(1)

    model, others = randomised(Pooled(features)), [SENTENCES[k] for k in (1, 0, 3, 2, 4, 5)]
    x = {"a": padded(), "b": padded(sentences=others)}
    for pool in "mean", "flatten":
        kernels = layer_kernels(model, x, ["words", "others"], pool)
        for name, sentences in ("words", SENTENCES), ("others", others):
            h = [POOLINGS[pool](model.get_submodule(name)(ids)) for ids in sentences]
            assert_matches(kernels[name], gram(torch.stack(h)))


def test_a_model_of_one_length_keeps_its_padding_out_of_the_mean():
    class Fixed(Encoder):
        def forward(self, ids, attention_mask):
            return self.head(self.words(ids) + self.places.weight.view(8, 4) * ids.view(-1, 8, 1))

    model, x = randomised(Fixed()), padded("left")
    h = torch.stack([model.words(ids).mean(0) for ids in SENTENCES])
    assert_matches(layer_kernels(model, x, "words")["words"], gram(h))


def test_the_features_axis_is_followed_where_the_shapes_cannot_tell():
    patches = Net(
        lambda m, x: m.f(x).flatten(2).transpose(1, 2).contiguous(), f=nn.Conv2d(1, 4, 2, 2)
    )
    model, x = randomised(chain(patches, nn.Linear(4, 4))), samples(5, 1, 4, 4)
    kernels = layer_kernels(model, x, ["0.f", "0", "1"])
    for name in "0.f", "0":
        assert_matches(kernels[name], gram(patches.f(x).mean((2, 3))))
    assert_matches(kernels["1"], gram(model(x).mean(1)))


def test_the_residual_stream_keeps_its_axis_when_a_branch_mixes_the_tokens():
    mixer = Net(lambda m, x: m.f(x.mT).mT + x, f=nn.Linear(3, 3))
    model, x = randomised(chain(nn.Linear(2, 4), mixer)), samples(5, 3, 2)
    assert_matches(layer_kernels(model, x, "1")["1"], gram(model(x).mean(1)))


def block():
    return Net(lambda m, x: x + m.f(x).tanh(), f=nn.Linear(4, 4))


MAIN_BLOCKS = {
    "1 3": mlp(),
    "2": chain(nn.Linear(4, 4), nn.LayerNorm(4), nn.ReLU(), nn.Linear(4, 1)),
    "0 1.0 1.1 2.0 2.1": chain(nn.Linear(4, 4), *(chain(block(), block()) for _ in "ab")),
    "0 1": chain(*(chain(nn.Linear(4, 4), nn.Tanh()) for _ in "ab")),
    "1#1 1#2": chain(nn.Linear(4, 4), (tanh := nn.Tanh()), nn.Linear(4, 4), tanh, nn.Linear(4, 1)),
    "activation#1 activation#2": nnrmt.MLP(4, [3, 3]),
}


@pytest.mark.parametrize("names", MAIN_BLOCKS)
def test_the_main_blocks(names):
    assert list(layer_kernels(MAIN_BLOCKS[names], samples(3, 4))) == names.split()


def test_patterns_runs_and_inputs():
    model, x = randomised(chain(block(), chain(block(), block()))), samples(5, 4)
    assert list(layer_kernels(model, x, "1.*")) == ["1.0", "1.1"]
    kernels = layer_kernels(model, x, ["1.0.f<", "*.f"])
    assert list(kernels) == ["1.0.f<", "0.f", "1.0.f", "1.1.f"]
    assert_matches(kernels["1.0.f<"], gram(model[0](x)))
    net = nnrmt.MLP(4, [3, 3, 3])
    assert_matches(layer_kernels(net, x, x2=x[:2])["activation#2"], net.ck(x, x[:2], layer=2))


def test_the_samples_pass_little_more_than_once():
    model, rows = randomised(Encoder()), []
    model.register_forward_pre_hook(lambda m, _, x: rows.append(len(x["ids"])), with_kwargs=True)
    layer_kernels(model, padded(sentences=SENTENCES * 50), "*")
    assert 300 < sum(rows) < 400


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "body.*"}, "No layer that runs fits"),
        ({"layers": ["9"]}, "no layer '9'"),
        ({"layers": []}, "at least one"),
        ({"layers": [nn.Tanh()]}, "holds a Tanh"),
        ({"pool": "max"}, "pool=max"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        layer_kernels(mlp(), samples(5, 4), **options)


def test_a_statistic_of_the_batch_is_found():
    with pytest.raises(InputError, match="couples"):
        layer_kernels(chain(Net(lambda m, x: x - x.mean(0)), mlp()), samples(40, 4))


@pytest.mark.parametrize("rows", [[3, 4, 5, 6], [11, 17, 23, 29], [30, 31, 36, 37]])
def test_coupling_among_a_few_chosen_samples_is_found(rows):
    def centre_the_large(m, x):
        is_large = x[:, :1] > 10
        return x - is_large * (x * is_large).sum(0) / is_large.sum().clamp(min=1)

    x = samples(40, 4)
    x[rows] += 20
    with pytest.raises(InputError, match="couples"):
        layer_kernels(chain(Net(centre_the_large), mlp()), x)


def test_the_limit_is_refused_where_it_would_count_the_padding():
    class Tagger(nn.Sequential):
        def forward(self, ids, attention_mask):
            return super().forward(ids)

    model = Tagger(nn.Embedding(10, 64), nn.Tanh(), nn.Linear(64, 1))
    with pytest.raises(InputError, match="padding"):
        nnrmt.limit_kernels(model, padded())


def test_a_monitors_layer_that_has_diverged_leaves_the_others():
    model, x = mlp(), samples(5, 4)
    monitor = nnrmt.KernelMonitor(model, x, kernels=["ck"], layer=["1", "3"])
    model[2].weight.data.fill_(torch.nan)
    with pytest.warns(nnrmt.AccuracyWarning, match="'ck_3' is logged as NaN"):
        logged = monitor.log(0)
    assert logged["ck_1/drift"] == pytest.approx(0, abs=1e-12)
