"""A custom activation is probed in float64 on the CPU, and must then work on any tensor."""

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

from nnrmt import (
    AccuracyWarning,
    Activation,
    InputError,
    TwoLayerNet,
    expected_ck,
    expected_ntk,
    stream_kernels,
)
from tests.activations.oracle import FORMULAS, Formula, clipped, leaky

ROWS = torch.tensor([[1.0, 0.0], [0.6, 0.8]], dtype=torch.float64)

DEVICES = [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("cuda", "mps")]
MIX = torch.tensor([0.25, 0.75], dtype=torch.float64)


def clamp(z, low, high):
    return z.clamp(low, high)


@pytest.mark.parametrize(
    ("function", "arguments", "formula"),
    [
        (nn.ReLU(inplace=True), {}, leaky(0.0)),
        (nn.PReLU(init=0.25), {}, leaky(0.25)),
        (torch.tanh_, {}, FORMULAS["tanh"]),
        (clamp, {"low": -0.31, "high": 1.7}, clipped(-0.31, 1.7)),
        (clamp, {"low": -0.31, "high": 1.7, "kinks": [0.9]}, clipped(-0.31, 1.7)),
    ],
    ids=["in place", "parameters", "in-place function", "undeclared kinks", "wrong hint"],
)
def test_constants(function, arguments, formula):
    act, sigma = Activation(function, **arguments), formula.normalised()
    assert (act.raw_mean, act.raw_std) == pytest.approx(formula.mean_and_std(), abs=1e-8)
    assert act.hermite(4).tolist() == pytest.approx([sigma.zeta(k) for k in range(5)], abs=1e-8)
    assert act.a == pytest.approx(sigma.mean(lambda z: sigma.slope(z) ** 2), abs=1e-8)


def test_an_in_place_module_leaves_its_input_alone():
    act, z = Activation(nn.ReLU(inplace=True)), torch.tensor([-1.0, 2.0])
    act(z)
    act.derivative(z)
    assert z.tolist() == [-1, 2]


def test_a_module_is_frozen_and_the_original_untouched():
    module = nn.PReLU(init=0.25)
    act = Activation(module, normalize=False)
    module.weight.data.fill_(9)
    assert act(torch.tensor([-4.0], dtype=torch.float64)).item() == -1
    assert not list(act.parameters())
    assert module.weight.requires_grad and module.weight.dtype == torch.float32


def test_whole_numbers_are_not_truncated():
    assert Activation(lambda z: z / 2, normalize=False)(torch.tensor([1, 3])).tolist() == [0.5, 1.5]


@pytest.mark.parametrize(("half_width", "kinks"), [(1e-3, ()), (1e-6, 0.3)])
def test_a_narrow_bump_is_found(half_width, kinks):
    act = Activation(lambda z: (z - 0.3).abs() < half_width, kinks=kinks)
    mass = special.ndtr(0.3 + half_width) - special.ndtr(0.3 - half_width)
    assert act.raw_mean == pytest.approx(mass, rel=1e-6)


def test_a_steep_function_has_its_derivative_integrated():
    act = Activation(lambda z: torch.erf(1e4 * z), normalize=False)
    assert act.a == pytest.approx(4e8 / np.pi / np.sqrt(1 + 4e8), rel=1e-8)


def test_a_step_has_a_ck():
    act = Activation(lambda z: z > 0.37)
    step = Formula(lambda z: 1.0 * (z > 0.37), kinks=(0.37,)).normalised()
    assert act.hermite(4).tolist() == pytest.approx([step.zeta(k) for k in range(5)], abs=1e-8)
    assert expected_ck(Activation(torch.sign), ROWS)[0, 1].item() == pytest.approx(
        2 / np.pi * np.arcsin(0.6)
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda z: z > 0.37, "jumps near z = 0.37"),
        (torch.sign, "jumps"),
        (lambda z: z + 1e-3 * (z > 1), "jumps near z = 1"),
        (lambda z: z.detach().tanh(), "autograd misses"),
        (lambda z: torch.from_numpy(np.tanh(z.numpy())), "autograd fails"),
        (lambda z: z.abs().sqrt(), "pole"),
    ],
)
def test_no_ntk_without_a_derivative(function, reason):
    with pytest.raises(InputError, match=reason):
        expected_ntk(Activation(function), ROWS)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda z: z.softmax(-1), "not entrywise"),
        (lambda z: z / z.abs().max(), "not entrywise"),
        (lambda z: z.flip(0), "not entrywise"),
        (nn.Dropout(), "random"),
        (nn.RReLU(), "random"),
        (lambda z: (z**2 / 4).exp(), "finite Gaussian variance"),
        (lambda z: 1 / (z - 0.3), "finite Gaussian variance"),
        (lambda z: z.abs() ** -0.5, "finite Gaussian variance"),
        (torch.log, "NaN"),
        (torch.zeros_like, "constant"),
        (lambda z: z.sin() ** 2 + z.cos() ** 2, "constant"),
        (nn.Tanh, "failed on a float64 tensor"),
    ],
)
def test_refusals(function, reason):
    with pytest.raises(InputError, match=reason):
        Activation(function)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_low_precision_warns_once_and_keeps_to_its_estimate(dtype):
    with pytest.warns(AccuracyWarning, match="1e-03") as caught:
        act = Activation(lambda z: z.to(dtype).tanh())
        act.hermite(3)
        phi = expected_ck(act, ROWS)
    assert len(caught) == 1
    torch.testing.assert_close(phi, expected_ck("tanh", ROWS), rtol=0, atol=1e-3)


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
