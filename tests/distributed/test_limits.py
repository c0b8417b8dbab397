"""`limit_kernels` on several processes."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nnrmt
from tests.distributed.harness import on_ranks
from tests.theory.limits.zoo import conv, dense


def pooled():
    pooling = nn.AdaptiveAvgPool1d(1), nn.Flatten()
    return nn.Sequential(conv(2, 32, kind=nn.Conv1d), nn.ReLU(), *pooling, dense(32, 1, bias=None))


@on_ranks
def test_the_kernels_are_those_of_one_process(group):
    model, x = pooled(), torch.randn(7, 2, 5, dtype=torch.float64)
    for samples in [(x,), (x[:1], x[1:])]:  # with one row, some rank has no tile
        alone = nnrmt.limit_kernels(model, *samples)
        shared = nnrmt.limit_kernels(model, *samples, group=group)
        for name in ("ck", "ntk", "nngp"):
            assert_close(getattr(shared, name), getattr(alone, name), rtol=1e-13, atol=0)


@on_ranks
def test_ranks_that_differ_are_refused(group):
    model, x, rank = pooled(), torch.randn(3, 2, 5), group.rank()
    with pytest.raises(nnrmt.InputError, match="Every rank must pass the same"):
        nnrmt.limit_kernels(model, x + rank, group=group)
    with pytest.raises(nnrmt.InputError, match="diagonal of the ntk"):
        nnrmt.limit_kernels(model, x, parameters="0" if rank else None, group=group)
    with pytest.raises(nnrmt.InputError, match="memory"):
        nnrmt.limit_kernels(model, x, memory=-1 if rank else 1e9, group=group)
    with pytest.raises(nnrmt.InputError, match="Gradients do not flow between ranks"):
        nnrmt.limit_kernels(model, x, differentiable=True, group=group)
