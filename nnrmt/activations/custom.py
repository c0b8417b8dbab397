"""A user's function or module, made safe to call and checked before it is trusted."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.seeds import gaussian

Kind = tuple[torch.dtype, torch.device]


class CustomFunction:
    """Calls `function` on a copy of its input, in case it works in place.

    A module is copied and frozen as it is now, so its parameters count as constants, and the
    caller's module is never moved to another dtype or device.

    It is probed in float64 on the CPU, where the theory calls it. If it then fails on another
    kind of tensor, as one does that uses SciPy or holds a CPU tensor, that kind is converted.
    """

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        if isinstance(function, nn.Module):
            function = copy.deepcopy(function).cpu().requires_grad_(False)
        self._moved: dict[Kind, nn.Module] = {}
        self._function, self._name, self._converted = function, name, set[Kind]()
        with torch.random.fork_rng(devices=[]):
            self._probe()

    def __call__(self, z: Tensor) -> Tensor:
        if (z.dtype, z.device) in self._converted:
            return self._as_probed(z)
        try:
            return self._values(z)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or (z.is_cpu and z.dtype == torch.float64):
                raise
            values, cause = self._as_probed(z), cause_of(error)
        self._converted.add((z.dtype, z.device))
        message = f"activation={self._name} fails on {z.dtype} on {z.device} ({cause}), so it runs"
        warnings.warn(f"{message} in float64 on the CPU, which is slower.", stacklevel=2)
        return values

    def _as_probed(self, z: Tensor) -> Tensor:
        return self._values(z.cpu().double()).to(z.dtype).to(z.device)

    def _values(self, z: Tensor) -> Tensor:
        values = self._suited_to(z)(z.clone())
        if not isinstance(values, Tensor) or values.is_complex():
            raise TypeError(f"it returned {type(values).__name__}, not a real tensor")
        # A function may close over tensors that require gradients.
        return (values if z.requires_grad else values.detach()).to(z.dtype).to(z.device)

    def _suited_to(self, z: Tensor) -> Callable[..., Any]:
        if not isinstance(self._function, nn.Module):
            return self._function
        if (z.dtype, z.device) not in self._moved:
            with torch.inference_mode(False):
                moved = copy.deepcopy(self._function).to(z.dtype).to(z.device)
            self._moved[z.dtype, z.device] = moved
        return self._moved[z.dtype, z.device]

    def _probe(self) -> None:
        name, z = self._name, 2 * gaussian((24, 25), 0, "activation probe")
        some = z.flatten().argsort()[100:400:3]  # other neighbours, another range, other shapes
        try:
            values, again = self(z), self(z)
            parts = [self(z.flatten()[some].reshape(shape)) for shape in [(100,), (4, 5, 5)]]
        except Exception as error:
            raise InputError(
                f"activation={name} failed on a float64 tensor on the CPU, where the theory needs "
                f"it ({type(error).__name__}: {error}): give an entrywise function from a tensor "
                "of any shape to a tensor. One that holds tensors on a GPU must be an nn.Module, "
                "with them as its buffers."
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
