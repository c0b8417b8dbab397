"""A user's function or module, made safe to call and checked before it is trusted."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.seeds import gaussian


class CustomFunction:
    """Calls `function` on a copy of its input, in case it works in place.

    A module is copied and frozen as it is now, so its parameters count as constants, and the
    caller's module is never moved to another dtype or device.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).requires_grad_(False)
        self._function = function
        self._moved: dict[tuple[torch.dtype, torch.device], nn.Module] = {}
        with torch.random.fork_rng(devices=[]):
            self._probe(name)

    def __call__(self, z: Tensor) -> Tensor:
        values = self._suited_to(z)(z.clone())
        if not isinstance(values, Tensor) or values.is_complex():
            raise TypeError(f"it returned {type(values).__name__}, not a real tensor")
        # A function may close over tensors that require gradients.
        return (values if z.requires_grad else values.detach()).to(z.dtype)

    def _suited_to(self, z: Tensor) -> Callable[..., Any]:
        if not isinstance(self._function, nn.Module):
            return self._function
        if (z.dtype, z.device) not in self._moved:
            with torch.inference_mode(False):
                self._moved[z.dtype, z.device] = copy.deepcopy(self._function).to(z.device, z.dtype)
        return self._moved[z.dtype, z.device]

    def _probe(self, name: str) -> None:
        z = 2 * gaussian((24, 25), 0, "activation probe")
        some = z.flatten().argsort()[100:400:3]  # other neighbours, another range, other shapes
        try:
            values, again = self(z), self(z)
            parts = [self(z.flatten()[some].reshape(shape)) for shape in [(100,), (4, 5, 5)]]
        except Exception as error:
            raise InputError(
                f"activation={name} failed on a float64 tensor ({type(error).__name__}: {error}): "
                "give an entrywise function from a tensor of any shape to a tensor."
            ) from error
        if not torch.allclose(values, again, rtol=0, atol=0, equal_nan=True):
            raise InputError(
                f"activation={name} is random, since two calls on one input differ: "
                "remove the noise, or call .eval() on the module."
            )
        if values.shape != z.shape or not all(
            part.numel() == len(some)
            and torch.allclose(part.flatten(), values.flatten()[some], 1e-5, 1e-6, equal_nan=True)
            for part in parts
        ):
            raise InputError(
                f"activation={name} is not entrywise: each output must depend on its own input "
                "alone. Put a layer that mixes entries in a custom model instead."
            )
