"""The default features: the input of the readout, however that is written."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nnrmt import (
    InputError,
    empirical_ck,
    empirical_ntk,
)
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, mlp, randomised, samples
from tests.tracing.models import gram


@pytest.mark.parametrize("order", [1, -1])
def test_the_ck_of_a_head_with_an_adapter_is_that_of_its_input(order):
    def forward(m, x):
        h = m.body(x)
        terms = [lambda: m.head(h), lambda: m.up(m.down(m.dropout(h))) * 0.5][::order]
        return terms[0]() + terms[1]()

    parts = {"down": nn.Linear(3, 2, False), "up": nn.Linear(2, 4, False), "dropout": nn.Dropout()}
    model, x = randomised(Net(forward, body=mlp(), head=nn.Linear(3, 4), **parts)), samples(5, 4)
    h = model.body(x).detach()
    assert_matches(empirical_ck(model, x), h @ h.T / 3)


READOUTS = {
    "h @ A.T": lambda m, h: h @ m.A.T / 2 + m.b,
    "A @ h.T": lambda m, h: (m.A @ h.T).T,
    "a vector": lambda m, h: h @ m.A[0],
    "mm": lambda m, h: h.mm(m.A.t()),
    "einsum": lambda m, h: torch.einsum("oi,ni->no", m.A, h),
    "other=": lambda m, h: torch.matmul(h, other=m.A.T),
    "input=": lambda m, h: torch.matmul(other=m.A.T, input=h),
    "addmm": lambda m, h: torch.addmm(mat2=m.A.T, mat1=h, input=m.b),
    "linear": lambda m, h: F.linear(weight=m.A, input=h),
    "bias=": lambda m, h: F.linear(h, bias=m.b, weight=m.A),
}


def bare(readout):
    return randomised(Net(lambda m, x: readout(m, (x @ m.W.T).tanh()), W=(6, 4), A=(2, 6), b=(2,)))


@pytest.mark.parametrize("readout", READOUTS)
def test_a_readout_of_bare_weights_in_any_spelling(readout):
    model, x = bare(READOUTS[readout]), samples(5, 4)
    assert_matches(empirical_ck(model, x), gram((x @ model.W.T).tanh()))
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(model, x)))


def test_an_earlier_product_is_not_taken_for_the_readout():
    with pytest.raises(InputError, match="No linear layer runs"):
        empirical_ck(bare(lambda m, h: (h * m.A[0]).sum(1)), samples(5, 4))
