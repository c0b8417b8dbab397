"""A custom activation is probed in float64 on the CPU, and must then work on any tensor."""

import pytest
import torch
from scipy import special
from torch import nn

from nnrmt import Activation, InputError, TwoLayerNet, stream_kernels

DEVICES = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "mps")]
MIX = torch.tensor([0.25, 0.75], dtype=torch.float64)


def erf_by_scipy(z):
    return torch.from_numpy(special.erf(z.numpy()))


def tanh_with_a_cpu_tensor(z):
    return torch.stack([z.tanh(), z.tanh()], -1) @ MIX


def assert_same(function, name, device, ntk):
    x = torch.eye(3, device=device) + 0.5
    found, exact = (next(stream_kernels(sigma, x, [20], ntk=ntk)) for sigma in (function, name))
    torch.testing.assert_close(*(each.ntk if ntk else each.ck for each in (found, exact)))


@pytest.mark.parametrize("device", DEVICES)
def test_one_that_uses_scipy_is_run_on_the_cpu(device):
    with pytest.warns(UserWarning, match=f"erf_by_scipy fails on .* {device}.*numpy.*slower"):
        assert_same(erf_by_scipy, "erf", device, ntk=False)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_one_that_holds_a_float64_cpu_tensor_keeps_its_derivative(device):
    with pytest.warns(UserWarning, match="in float64 on the CPU") as caught:
        assert_same(tanh_with_a_cpu_tensor, "tanh", device, ntk=True)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", DEVICES)
def test_one_that_answers_on_the_cpu_is_brought_back(device):
    assert_same(lambda z: z.cpu().tanh(), "tanh", device, ntk=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", DEVICES)
def test_a_module_on_the_gpu_runs_there_and_is_analysed_on_the_cpu(device):
    module = nn.PReLU(init=0.01).to(device)
    assert_same(module, "leaky_relu", device, ntk=True)
    assert TwoLayerNet(3, 5, module)(torch.eye(3)).is_cpu and module.weight.device.type == device


@pytest.mark.cuda
def test_a_function_that_holds_a_gpu_tensor_is_refused_at_once():
    slope = torch.ones(1, device="cuda")
    with pytest.raises(InputError, match=r"on the CPU.*same device.*nn\.Module"):
        Activation(lambda z: slope * z)
