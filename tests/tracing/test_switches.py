import copy
import os
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends import cuda, cudnn

from nnrmt import empirical_ntk
from nnrmt.numerics.samples import Samples
from nnrmt.tracing.function import Function
from nnrmt.tracing.switches import without_tf32
from tests.empirical.oracle import assert_matches, looped_ntk, summed
from tests.empirical.zoo import CASES, Net, randomised, samples


def switches():
    return [s.fp32_precision for s in (torch.backends, cudnn, cudnn.conv, cudnn.rnn, cuda.matmul)]


def in_a_child(work):
    """What `work()` returns, as text. A switch that was set cannot be unset in this process."""
    read, write = os.pipe()
    with warnings.catch_warnings(action="ignore"):  # of forking beside threads
        child = os.fork()
    if not child:
        try:
            os.write(write, repr(work()).encode())
        finally:
            os._exit(0)
    os.close(write)
    with os.fdopen(read) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return text


@pytest.mark.parametrize(
    "earlier", ["", "cudnn.allow_tf32 = False", "torch.backends.fp32_precision = 'tf32'"]
)
def test_after_tf32_was_off_a_later_setting_acts_as_it_would_have(earlier):
    def history(is_measured):
        exec(earlier)
        if is_measured:
            with pytest.raises(KeyError), without_tf32():
                assert cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "ieee"
                raise KeyError
        seen = [switches()]
        for switch, value in (torch.backends, "ieee"), (cudnn, "tf32"), (cudnn, "none"):
            switch.fp32_precision = value
            seen.append(switches())
        return seen

    assert in_a_child(lambda: history(True)) == in_a_child(lambda: history(False)) != ""


@pytest.mark.cuda
def test_a_model_may_use_the_old_switches_of_cudnn():
    def forward(m, x):
        with cudnn.flags(enabled=False):
            return m.f(x)

    model, x = randomised(Net(forward, f=nn.Linear(3, 1))), samples(4, 3)
    before = switches(), cudnn.allow_tf32
    assert_matches(empirical_ntk(model.cuda(), x.cuda()).cpu(), x @ x.T + 1)
    assert (switches(), cudnn.allow_tf32) == before


@pytest.mark.cuda
def test_a_differentiable_kernel_keeps_an_rnn_from_cudnn():
    model, x, seen = copy.deepcopy(CASES["GRU"].model), CASES["GRU"].x[:2], []
    exact = summed(looped_ntk(model, x))
    model[0].f.register_forward_hook(lambda *_: seen.append(cudnn.enabled))
    kernel = empirical_ntk(model.cuda(), x.cuda(), differentiable=True)
    assert_matches(kernel.detach().cpu(), exact)
    assert not any(seen) and cudnn.enabled
    kernel.sum().backward()


@pytest.mark.parametrize("fused", [False, True])
def test_the_scores_of_attention_count_towards_the_memory(fused):
    def forward(m, x):
        heads = x[:, None].expand(-1, 2, -1, -1)
        return F.scaled_dot_product_attention(heads, heads, heads) if fused else m.f(x, x, x)[0]

    model = Net(forward, f=nn.MultiheadAttention(4, 2, batch_first=True))
    function = Function(model, [], torch.float64)
    function(Samples.of(samples(3, 50, 4)).probe())
    assert function.guard.scores_a_sample == 2 * 50**2


def test_attention_under_vmap_takes_no_fused_kernel():
    def forward(m, x):
        seen.append(cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled())
        shared = torch.ones(3, 3, dtype=torch.bool).tril()
        return m.f(x, x, x, attn_mask=~shared, need_weights=False)[0].mean(1)

    model, seen = randomised(Net(forward, f=nn.MultiheadAttention(4, 2, batch_first=True))), []
    x = samples(5, 3, 4)
    kernel = empirical_ntk(model, x)
    assert seen.count(False) == 1 and cuda.flash_sdp_enabled()  # one pass, so no loop
    assert_matches(kernel, summed(looped_ntk(model, x)))
