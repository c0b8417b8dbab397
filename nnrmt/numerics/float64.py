"""Work in float64 for tensors on any device, Apple's mps included, which has none."""

import torch
from torch import Tensor

from nnrmt.numerics.tensors import CPU


def float64_device(device: torch.device) -> torch.device:
    """The device itself if it has float64, or else the CPU."""
    return CPU if device.type == "mps" else device


def as_float64(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """`tensor` in float64, on the `float64_device` of `device`, which is by default its own."""
    return tensor.to(float64_device(device or tensor.device)).double()
