"""Samples in every form, patterns of parameters, and compiled or scripted models."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from nnrmt import (
    InputError,
    empirical_ck,
    empirical_ntk,
    empirical_ntk_by_layer,
    limit_kernels,
    ntk_operator,
)
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import chain, mlp, randomised, samples
from tests.tracing.models import IDS, KERNELS, MASK, MODEL, NTKS, SENTENCES, TORCHSCRIPT, gram


class Items(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


FORMS = {
    "tuple": (IDS + ~MASK, MASK),
    "arrays": ((IDS + ~MASK).numpy(), MASK.numpy()),
    "mapping": {"mask": MASK, "ids": IDS + ~MASK, "as_dict": False},
    "data set": TensorDataset(IDS, torch.arange(6)),
    "data set of mappings": Items(
        [{"ids": i + ~m, "mask": m} for i, m in zip(IDS, MASK, strict=True)]
    ),
    "shuffling loader": DataLoader(TensorDataset(IDS, torch.arange(6)), 4, shuffle=True),
    "data set of many lengths": Items(SENTENCES),
    "loader that pads each batch": DataLoader(
        SENTENCES, 2, collate_fn=partial(nn.utils.rnn.pad_sequence, batch_first=True)
    ),
}


@KERNELS
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_samples_gives_the_kernel_of_the_tensor(kernel, form):
    exact = kernel(MODEL, IDS)
    assert_matches(kernel(MODEL, FORMS[form]), exact)
    assert_matches(kernel(MODEL, IDS[:2], FORMS[form], memory=3e5), exact[:2])


@NTKS
@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        ("*.bias", "body.bias head.bias"),
        (["*.gain", "b?dy"], "gain body.weight body.bias"),
        ("*ead*", "head.weight head.bias"),
    ],
)
def test_parameters_by_pattern(ntk, patterns, names):
    exact = looped_ntk(MODEL, IDS, parameters=[*map(MODEL.get_parameter, names.split())])
    assert_matches(ntk(MODEL, IDS, parameters=patterns), summed(exact))


def never_compiles(graph, inputs):
    raise AssertionError("the compiler ran")


compiled = partial(torch.compile, backend=never_compiles)


class Layers(nn.Sequential):
    def forward(self, x):  # the compiler skips torch's own
        for layer in self:
            x = layer(x)
        return x


def compiled_in_place(model):
    model = Layers(*model)
    model.compile(backend=never_compiles)
    return model


@pytest.mark.parametrize(
    "wrap", [compiled, compiled_in_place, lambda model: chain(*map(compiled, model))]
)
@pytest.mark.filterwarnings("ignore::nnrmt.AccuracyWarning")
def test_a_compiled_model_runs_as_it_was_written_under_its_own_names(wrap):
    plain, x = chain(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1)).double(), samples(5, 4)
    model = wrap(copy.deepcopy(plain))
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(plain, x)))
    assert_matches(empirical_ck(model, x), gram(plain[:2](x)))
    assert_matches(empirical_ck(model, x, layer="0"), gram(plain[0](x)))
    assert_matches(limit_kernels(model, x).ntk, limit_kernels(plain, x).ntk)
    assert list(empirical_ntk_by_layer(model, x, parameters="2.weight")) == ["2"]
    with pytest.raises(Exception, match="the compiler ran"):
        model(x)


@TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kernel", [empirical_ntk, empirical_ck, ntk_operator, limit_kernels])
def test_a_scripted_model_is_refused_as_such(kernel):
    model, x = randomised(mlp()), samples(5, 4)
    for scripted in torch.jit.script(model), chain(torch.jit.trace(model, x), nn.Tanh()):
        with pytest.raises(InputError, match="holds TorchScript"):
            kernel(scripted, x)
