"""Each spelling of a call gives the same kernel, and torch's own names take the fast route."""

import pytest
import torch
import torch.nn.functional as F

from nnrmt import empirical_ntk
from nnrmt.empirical.gradients import Jacobians
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import Net, randomised, samples

TAPED = {
    "matmul, other": lambda m, x: torch.matmul(x, other=m.w),
    "matmul, both": lambda m, x: torch.matmul(other=m.w, input=x),
    "Tensor.matmul": lambda m, x: x.matmul(other=m.w),
    "linear": lambda m, x: F.linear(input=x, weight=m.w, bias=m.b),
    "addmm": lambda m, x: torch.addmm(input=m.b, mat1=x, mat2=m.w),
    "conv1d": lambda m, x: F.conv1d(input=x[..., None], weight=m.c, bias=m.b, padding=0),
    "layer_norm": lambda m, x: F.layer_norm(input=x, normalized_shape=(4,), weight=m.b),
    "embedding": lambda m, x: F.embedding(weight=m.w, input=x.argmax(1)),
}
OTHERS = {
    "NumPy's names": lambda m, x: torch.matmul(x1=x, x2=m.w),
    "out": lambda m, x: torch.matmul(x, m.w, out=None),
    "addmm, scaled": lambda m, x: torch.addmm(m.b, x, m.w, alpha=2),
    "mul": lambda m, x: x @ torch.mul(input=m.w, other=2),
    "t": lambda m, x: x @ torch.t(input=m.w),
    "add": lambda m, x: torch.add(input=x, other=m.b),
}


@pytest.mark.parametrize("name", TAPED | OTHERS)
def test_keyword_spellings(name, monkeypatch):
    layer, asked, call = (TAPED | OTHERS)[name], set(), Jacobians.__call__
    monkeypatch.setattr(Jacobians, "__call__", lambda *a: asked.update(a[0].names) or call(*a))
    model = randomised(Net(lambda m, x: layer(m, x).tanh(), w=(4, 4), b=(4,), c=(4, 4, 1)))
    x = samples(6, 4)
    assert_matches(empirical_ntk(model, x), summed(looped_ntk(model, x)))
    assert bool(asked) == (name in OTHERS)
