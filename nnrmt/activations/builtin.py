"""The activations that have a name. Their keyword arguments are their config keys."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


def leaky_relu(z: Tensor, negative_slope: float = 0.01) -> Tensor:
    return functional.leaky_relu(z, negative_slope)


def cos(z: Tensor, frequency: float = 1.0) -> Tensor:
    return torch.cos(z if frequency == 1 else frequency * z)


def softplus(z: Tensor) -> Tensor:
    # At the default threshold of 20, torch's switch to the identity is a jump of 2e-9.
    return functional.softplus(z, threshold=40)


def elu(z: Tensor, alpha: float = 1.0) -> Tensor:
    return functional.elu(z, alpha)


BUILTIN: dict[str, Callable[..., Tensor]] = {
    "relu": torch.relu,
    "leaky_relu": leaky_relu,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "arctan": torch.atan,
    "erf": torch.erf,
    "cos": cos,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "softplus": softplus,
    "elu": elu,
    "linear": torch.clone,
    "quadratic": torch.square,
}
