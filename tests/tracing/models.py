"""Small models and samples that the tests of tracing share."""

from functools import partial

import pytest
import torch
from torch import nn

from nnrmt import (
    ck_operator,
    empirical_ck,
    empirical_ntk,
    ntk_operator,
)
from tests.empirical.zoo import Net, chain, randomised, samples

TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone from torch 2.16")


def applying(function):
    return Net(lambda m, x: function(x))


def around(layer):
    return randomised(chain(nn.Linear(4, 4), layer, nn.Tanh(), nn.Linear(4, 2))).train()


def gram(features):
    features = features.detach().flatten(1)
    return features @ features.T / features.shape[1]


def dense(operator, *args, **options):
    op = operator(*args, **options)
    return op @ torch.eye(op.shape[1])


NTKS = pytest.mark.parametrize("ntk", [empirical_ntk, partial(dense, ntk_operator)])
KERNELS = pytest.mark.parametrize(
    "kernel",
    [empirical_ntk, empirical_ck, partial(dense, ntk_operator), partial(dense, ck_operator)],
)


class Masked(nn.Module):
    """The mean over the tokens that are not padding, which have the id 0."""

    def __init__(self):
        super().__init__()
        self.embedding, self.body, self.head = (
            nn.Embedding(9, 30),
            nn.Linear(30, 30),
            nn.Linear(30, 2),
        )
        self.gain = nn.Parameter(torch.ones(30))

    def forward(self, ids, mask=None, as_dict=False):
        mask = (ids > 0 if mask is None else mask)[..., None]
        hidden = self.body(self.embedding(ids) * self.gain / 3).tanh()
        logits = self.head((hidden * mask).sum(1) / mask.sum(1))
        return {"hidden": hidden, "logits": logits} if as_dict else logits


MODEL = randomised(Masked())
MASK = torch.arange(40) < torch.tensor([1, 40, 3, 3, 2, 7])[:, None]
IDS = (samples(6, 40, tokens=8) + 1) * MASK
SENTENCES = [ids[mask] for ids, mask in zip(IDS, MASK, strict=True)]
