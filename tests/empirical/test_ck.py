import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnrmt.empirical.ck import empirical_ck
from nnrmt.errors import InputError
from tests.empirical.oracle import assert_matches, assert_same_gradients
from tests.empirical.zoo import CASES, Net, chain, mlp, randomised, samples


def gram(features, others=None):
    features = features.detach().flatten(1)
    others = features if others is None else others.detach().flatten(1)
    return features @ others.T / features.shape[1]


def test_default_is_the_input_of_the_last_linear_layer():
    model, x, x2 = randomised(mlp()), samples(600, 4), samples(3, 4, seed=2)
    kernel = empirical_ck(model, x)
    assert_matches(kernel, gram(model[:4](x)))
    assert torch.equal(kernel, kernel.T)
    assert not kernel.requires_grad
    assert_matches(empirical_ck(model, x[:1], x2), gram(model[:4](x[:1]), model[:4](x2)))


def test_last_means_the_last_to_run():
    model = Net(lambda m, x: m.head(m.body(x)), head=nn.Linear(3, 1), body=mlp(), spare=mlp())
    model, x = randomised(model), samples(5, 4)
    assert_matches(empirical_ck(model, x), gram(model.body(x)))


def test_without_linear_modules_it_is_the_last_linear_call():
    case = CASES["bare parameters"]
    assert_matches(empirical_ck(case.model, case.x), gram((case.x @ case.model.W.T).relu()))


def test_a_named_layer_is_read_before_an_activation_overwrites_it():
    case = CASES["conv"]
    assert_matches(empirical_ck(case.model, case.x, layer="0"), gram(case.model[0](case.x)))


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("time first", "0.f"),
        ("tokens folded", "0.f"),
        ("tokens folded, time first", "0.f"),
        ("flipped", "0.f"),
        ("sorted", "0.f"),
        ("no batch axis", "0.f"),
        ("transformer", "0.linear1"),
        ("transformer, time first", "0.f.self_attn"),
        ("LSTM", "0.f"),
        ("embedding", "0"),
    ],
)
def test_any_layout_gives_the_features_of_each_sample_alone(name, layer):
    case, seen = CASES[name], []

    def keep(module, inputs, output):
        seen.append((output[0] if isinstance(output, tuple) else output).flatten())

    with case.model.get_submodule(layer).register_forward_hook(keep):
        for sample in case.x:
            case.model(sample[None])
    assert_matches(empirical_ck(case.model, case.x, layer=layer), gram(torch.stack(seen)))


def test_dtype_follows_x():
    model, x = randomised(mlp()).float(), samples(5, 4)
    assert empirical_ck(model, x.float()).dtype == torch.float32
    kernel = empirical_ck(model, x.numpy())
    assert_matches(kernel, gram(model.double()[:4](x)))


@pytest.mark.parametrize(
    ("model", "layer", "message"),
    [
        (mlp(), "9", "no layer '9'. Choose from: 0, 1"),
        (chain(nn.Tanh()), None, "No linear layer runs"),
        (Net(lambda m, x: x, f=nn.Tanh()), "f", "'f' returns no tensor"),
        (chain(Net(lambda m, x: x.log()), mlp()), None, "features are not finite"),
        (chain(nn.Dropout(), mlp()), None, "'0' .Dropout. draws random"),
        (chain(nn.BatchNorm1d(4), mlp()), None, "'0' .BatchNorm1d. normalises"),
        (chain(Net(lambda m, x: x - x.mean(0)), mlp()), None, "'0' .Net. couples"),
        (chain(Net(lambda m, x: x / len(x)), mlp()), None, "couples"),
        (chain(Net(lambda m, x: F.normalize(x, dim=0)), mlp()), "1.0", "'0' .Net. couples"),
    ],
)
def test_refusals(model, layer, message):
    with pytest.raises(InputError, match=message):
        empirical_ck(model, samples(5, 4), layer=layer)


def test_gradients_flow_through_a_differentiable_ck():
    model, x = randomised(mlp()), samples(5, 4).requires_grad_()
    h = model[:4](x)
    found = empirical_ck(model, x, differentiable=True)
    assert_same_gradients(found, h @ h.T / 5, [x, *model.parameters()])
