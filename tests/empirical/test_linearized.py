import copy
import pickle

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from nnrmt import InputError, empirical_ntk, linearize

pytestmark = pytest.mark.filterwarnings("error")


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z)
        return z**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class SealedCube(Cube):
    backward = staticmethod(once_differentiable(Cube.backward))


class Through(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, z):
        return self.function(z)


def between(*layers):
    return nn.Sequential(nn.Linear(4, 4), *layers, nn.Flatten(), nn.Linear(12, 2))


def tied():
    model = between(nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


MODELS = {
    "tanh": lambda: between(nn.Tanh()),
    "tied": tied,
    "frozen": lambda: between(nn.Tanh(), nn.Linear(4, 4).requires_grad_(False)),
    "batch norm": lambda: between(nn.BatchNorm1d(3), nn.GELU()),
    "fitted batch norm": lambda: between(nn.BatchNorm1d(3), nn.GELU()).eval(),
    "instance norm": lambda: between(nn.InstanceNorm1d(3, affine=True), nn.GELU()),
    "group norm": lambda: between(nn.GroupNorm(1, 3), nn.GELU()),
    "attention": lambda: between(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)).eval(),
    "recurrent": lambda: between(nn.LSTM(4, 4, batch_first=True), Through(lambda out: out[0])),
    "custom function": lambda: between(Through(Cube.apply)),
}


def moved(linear, model, share):
    """The model, that share of the way to the linearised network's weights, in float64."""
    other = copy.deepcopy(model).double()
    for mine, theirs in zip(other.parameters(), linear.parameters(), strict=True):
        mine.data.lerp_(theirs.data.double(), share)
    return other


@pytest.mark.parametrize("name", MODELS)
def test_after_training_it_is_the_first_order_expansion_and_the_model_is_unchanged(name):
    torch.manual_seed(0)
    model, x = MODELS[name](), torch.randn(5, 3, 4)
    linear, before = linearize(model), copy.deepcopy(model.state_dict())
    optimiser = torch.optim.Adam(linear.parameters(), 0.2)
    for _ in range(2):
        optimiser.zero_grad()
        (linear(x) - 1).square().sum().backward()
        optimiser.step()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    behind, start, ahead = (moved(linear, model, s)(x.double()) for s in (-1e-6, 0, 1e-6))
    expected = (start + (ahead - behind) / 2e-6).float().detach()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(linear(x), expected, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(linear.model(x), expected, atol=1e-2)
    for mine, theirs in zip(model.parameters(), linear.parameters(), strict=True):
        assert mine.equal(theirs) != mine.requires_grad


def test_its_ntk_stays_that_of_the_model_through_a_cast_and_a_pickle():
    model, x = MODELS["tanh"](), torch.randn(5, 3, 4).double()
    linear = linearize(model)
    for parameter in linear.parameters():
        parameter.data += 1
    linear = pickle.loads(pickle.dumps(linear)).double()
    torch.testing.assert_close(empirical_ntk(linear, x), empirical_ntk(model, x))
    assert torch.autograd.gradcheck(linear, x[:1].requires_grad_())


def test_a_hugging_face_model_keeps_the_class_of_its_output():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.BertConfig(num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config).eval()
    linear, tokens = linearize(model), torch.randint(9, (3, 5))
    linear.model.classifier.bias.data += 1
    found, start = linear(input_ids=tokens), model(input_ids=tokens)
    assert type(found) is type(start) and found["logits"] is found.logits
    torch.testing.assert_close(found.logits, start.logits + 1)


def test_what_cannot_be_followed_is_refused():
    linear = linearize(between(Through(SealedCube.apply)))
    linear.model[0].weight.data += 1
    with pytest.raises(InputError, match="no derivative"):
        linear(torch.randn(5, 3, 4))
    layer = nn.Linear(4, 4)
    with pytest.raises(InputError, match="make it a method"):
        linearize(nn.Sequential(layer, Through(lambda z: layer(z))))
    with pytest.raises(InputError, match="no tensor"):
        linearize(between(Through(torch.Tensor.detach))[:2])(torch.ones(1, 4))
