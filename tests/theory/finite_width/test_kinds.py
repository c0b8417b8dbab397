"""The kinds of neuron: their moments sum to the layer's, and tell unequal neurons apart."""

import pytest
import torch
from torch.testing import assert_close

from nnrmt.theory.finite_width.bordered import square
from tests.theory.finite_width.networks import chain_of, kernel_of, rows


@pytest.mark.parametrize("n_test", [0, 1, 7])
def test_the_kinds_share_the_layers_moments_and_each_is_a_gram_matrix(n_test):
    x, x_test, *_ = rows("gaussian", 30, n_test, dim=6)
    moments = kernel_of("ck", chain_of(6, 50, 2, "silu", 0.2), x, x_test).limit.moments
    for kinds, mean in zip(moments.kinds, moments.kernels[1:], strict=True):
        assert_close(torch.tensordot(kinds.shares, kinds.moments, 1), mean)
    first = square(moments.kinds[0].moments, 30)
    assert torch.linalg.eigvalsh(first).min() > -1e-9
    loads = (first * square(moments.kernels[1], 30).inverse()).sum((1, 2))
    assert loads.max() > 10 * loads.min()  # on so few columns, ‖w‖ varies much


@pytest.mark.parametrize("n_test", [0, 1, 7])
def test_the_way_down_is_the_transpose_of_the_way_up(n_test):
    x, x_test, *_ = rows("gaussian", 20, n_test, dim=6)
    kinds = kernel_of("ck", chain_of(6, 50, 2, bias=0.2), x, x_test).limit.moments.kinds[1]
    generator = torch.Generator().manual_seed(0)
    s, below, weights = (
        torch.rand(like.shape, generator=generator).double().requires_grad_()
        for like in (kinds.shares, kinds.below, kinds.below)
    )
    by_s, by_below = torch.autograd.grad((kinds.output(s, below) * weights).sum(), [s, below])
    with torch.no_grad():
        assert_close(kinds.shares * kinds.traces(below, weights), by_s)
        assert_close(kinds.pulled_back(s, weights), by_below)
