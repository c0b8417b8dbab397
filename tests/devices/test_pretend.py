"""The pretend GPU catches the faults that a real one would, and accepts what a real one does.

The marked tests run on a real GPU where there is one, which checks these rules against it.
"""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.devices.pretend import pretend_gpu


def layer():
    return nn.Linear(3, 3)


def indices(device):
    return torch.tensor([0, 2], device=device)


def gradient(of, leaf):
    return torch.autograd.grad(of(leaf.requires_grad_()).sum(), leaf)[0]


def after_backward(module, x):
    module(x).sum().backward()
    return module.weight.grad


# Each takes a 3 × 3 matrix on the GPU, and one on the CPU.
FAULTS = {
    "a fresh identity": lambda gpu, cpu: gpu + torch.eye(3),
    "a product": lambda gpu, cpu: cpu @ gpu,
    "a view": lambda gpu, cpu: gpu.T[1:].detach() * cpu[1:],
    "a list": lambda gpu, cpu: torch.cat([gpu, cpu]),
    "a keyword": lambda gpu, cpu: torch.add(gpu, gpu, out=cpu),
    "one of several results": lambda gpu, cpu: torch.linalg.qr(gpu).R - cpu,
    "a sum kept on the CPU": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "a scalar in a list": lambda gpu, cpu: torch.stack([gpu.sum(), cpu.sum()]),
    "indices on the GPU": lambda gpu, cpu: cpu[indices("cuda")],
    "index_select": lambda gpu, cpu: gpu.index_select(0, indices("cpu")),
    "values put by index": lambda gpu, cpu: gpu.__setitem__(indices("cuda"), cpu[:2]),
    "a model left behind": lambda gpu, cpu: layer()(gpu),
    "samples left behind": lambda gpu, cpu: copy.deepcopy(layer().cuda())(cpu),
    "a gradient": lambda gpu, cpu: gradient(torch.sin, gpu) + cpu,
    "a parameter's gradient": lambda gpu, cpu: after_backward(layer().cuda(), gpu) + cpu,
    "under vmap": lambda gpu, cpu: torch.vmap(lambda row: row + cpu[0])(gpu),
    "a list of the GPU's numbers": lambda gpu, cpu: gpu[0] + torch.tensor(list(gpu[0])),
    "NumPy": lambda gpu, cpu: np.asarray(gpu),
    "the CPU's generator": lambda gpu, cpu: gpu.normal_(generator=torch.Generator()),
    "the GPU's generator": lambda gpu, cpu: cpu.normal_(generator=torch.Generator("cuda")),
}
ALLOWED = {
    "a CPU scalar": (lambda gpu, cpu: cpu.sum() * gpu, "cuda"),
    "indices on the CPU": (lambda gpu, cpu: gpu[indices("cpu")], "cuda"),
    "a copy to the GPU": (lambda gpu, cpu: gpu.copy_(cpu), "cuda"),
    "a copy from it": (lambda gpu, cpu: cpu.copy_(gpu), "cpu"),
    "to a tensor": (lambda gpu, cpu: cpu.to(gpu), "cuda"),
    "to a dtype": (lambda gpu, cpu: gpu.to(torch.float64), "cuda"),
    "as_tensor": (lambda gpu, cpu: torch.as_tensor(cpu, device="cuda"), "cuda"),
    "new_zeros": (lambda gpu, cpu: gpu.new_zeros(2), "cuda"),
    "the like, elsewhere": (lambda gpu, cpu: torch.ones_like(gpu, device="cpu"), "cpu"),
    "a gradient that returns": (lambda gpu, cpu: gradient(torch.Tensor.cuda, cpu), "cpu"),
}


@pytest.mark.cuda
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        FAULTS[fault](torch.eye(3, device="cuda"), torch.eye(3))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ALLOWED)
def test_what_torch_allows_lands_on_the_right_device(name):
    (call, kind), gpu, cpu = ALLOWED[name], torch.eye(3).cuda(), torch.eye(3)
    assert call(gpu, cpu).device.type == kind
    assert gpu.is_cuda and cpu.is_cpu


@pytest.mark.cuda
def test_the_gpu_has_a_random_stream_of_its_own():
    def draws():
        torch.manual_seed(3)
        before = torch.get_rng_state()
        drawn = nn.Dropout()(torch.randn(20, device="cuda")).cpu()
        assert torch.get_rng_state().equal(before)
        return drawn

    assert draws().equal(draws()) and not draws().equal(nn.Dropout()(torch.randn(20)))


def test_memory_is_counted_freed_and_exhausted():
    with pretend_gpu(memory=1000):
        kept = torch.zeros(100, device="cuda").view(10, 10).T
        (kept + 1).sum()
        assert torch.cuda.memory_allocated() == torch.cuda.memory_reserved() == 400
        assert torch.cuda.max_memory_allocated() == 804
        assert torch.cuda.mem_get_info() == (600, 1000)
        with pytest.raises(torch.OutOfMemoryError):
            kept.double()


def test_two_gpus_do_not_mix():
    with pretend_gpu(count=2), torch.cuda.device(1):
        assert torch.ones(2).cuda().device == torch.device("cuda", 1)
        with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
            torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda")


def test_convolutions_round_to_tf32_unless_that_is_turned_off():
    x, weight = torch.full((1, 1, 1), 1 + 2**-12), torch.ones(1, 1, 1)
    with pretend_gpu():
        assert torch.conv1d(x.cuda(), weight.cuda()).item() == 1
        with torch.backends.cudnn.flags(allow_tf32=False):
            assert torch.conv1d(x.cuda(), weight.cuda()).item() == x.item()


@pytest.mark.mps
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.double(),
        lambda x: x.sum(dtype=torch.float64),
        lambda x: torch.from_numpy(np.ones(2)).to(x.device),
        lambda x: torch.zeros(2, dtype=torch.float64, device=x.device),
    ],
)
def test_mps_has_no_float64(fault):
    x = torch.ones(2, device="mps")
    assert x.is_mps and not x.is_cuda and x.cpu().double().sum() == 2
    with pytest.raises(TypeError, match="float64"):
        fault(x)
