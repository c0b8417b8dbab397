import math

import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import InputError, criticality


def erf_maps(gain, bias):
    """Williams's (1997) closed forms, iterated."""
    q, c = 1.0, 0.5
    for _ in range(3000):
        q, product = (gain * 2 / np.pi * np.arcsin(2 * q * r / (1 + 2 * q)) + bias for r in (1, c))
        c = product / q
    chi, slope = (gain * 4 / np.pi / np.sqrt((1 + 2 * q) ** 2 - (2 * q * r) ** 2) for r in (1, c))
    return q, c, chi, -1 / np.log(slope)


@pytest.mark.parametrize(("weight_std", "bias_std"), [(0.9, 0.3), (2.0, 0.3), (1.5, 0.0)])
def test_erf_against_its_closed_forms(weight_std, bias_std):
    found = criticality(torch.erf, weight_std, bias_std)
    exact = erf_maps(weight_std**2, bias_std**2)
    assert (found.q, found.c, found.chi, found.depth_scale) == pytest.approx(exact, 1e-8, 1e-10)
    if bias_std:
        assert erf_maps(found.critical_weight_std**2, bias_std**2)[2] == pytest.approx(1, 1e-8)


def test_tanh_is_never_normalised():
    found = criticality("tanh", 0.8)
    assert (found.q, found.chi, found.critical_weight_std) == pytest.approx((0, 0.64, 1), 1e-8)
    edge = criticality(nn.Tanh(), bias_std=math.sqrt(0.05)).critical_weight_std
    assert edge**2 == pytest.approx(1.76, abs=0.005)  # the value that the literature quotes
    assert criticality(nn.Tanh(), edge, math.sqrt(0.05)).depth_scale == math.inf


@pytest.mark.parametrize(
    ("gain", "bias", "q"),
    [(1, 0, 0), (2, 0, 1), (1.5, 0.25, 1), (2, 0.1, math.inf), (3, 0, math.inf)],
)
def test_relu(gain, bias, q):
    found = criticality(torch.relu, math.sqrt(gain), math.sqrt(bias))
    assert (found.q, found.chi, found.critical_weight_std) == pytest.approx((q, gain / 2, 2**0.5))
    assert math.isnan(found.c) if math.isinf(q) else found.c == 1


def test_gelu_explodes_before_it_turns_chaotic():
    small, large = (criticality("gelu", 1.5, q0=q0) for q0 in (0.1, 100))
    assert (small.q, large.q) == (0, math.inf) and math.isnan(small.critical_weight_std)


@pytest.mark.parametrize("arguments", [(torch.sign,), ("tanh", 0), ("tanh", 1, -1), ("tan",)])
def test_refusals(arguments):
    with pytest.raises(InputError):
        criticality(*arguments)
