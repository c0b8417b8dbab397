"""The caller's model and samples, checked and put in one form."""

import warnings
from functools import reduce
from itertools import chain

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Samples, Source, is_finite


class Inputs:
    """The samples `x` and `x2`, ready for the model, and the way back to the caller's dtype.

    The work is done on the model's device, in `dtype` or else in the widest of float32 and the
    dtypes of the samples and the model. For a square kernel `x2` is `x` itself, and `sets` holds
    it once.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Source,
        x2: "Source | None" = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _check_model(model)
        if dtype not in (None, torch.float32, torch.float64):
            raise InputError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
        given = [Samples.of(x)] + ([] if x2 is None or x2 is x else [Samples.of(x2, "x2")])
        tensors = [tensor for samples in given for tensor in samples.parts[0].tensors]
        state = [t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()]
        self.dtype = dtype or _widest(tensors + state)
        self.device = (state or tensors)[0].device
        self.sets = [samples.to(self.device) for samples in given]
        self.x, self.x2 = self.sets[0], self.sets[-1]
        self._requires_grad = any(tensor.requires_grad for tensor in tensors)

        own = given[0].parts[0].tensors
        self.result_device = own[0].device
        is_floating = all(tensor.is_floating_point() for tensor in own)
        self.result_dtype = dtype or (_widest(own) if is_floating else self.dtype)

    def warn_of_detaching(self, remedy: str, stacklevel: int) -> None:
        """Tells a caller who may mean to backpropagate through a kernel that is detached."""
        if self._requires_grad and torch.is_grad_enabled():
            warnings.warn(
                "x requires grad, but the kernel is detached, so a loss gets no gradient through "
                f"it. {remedy} If you need no gradient, make the call under torch.no_grad().",
                stacklevel=stacklevel + 1,
            )

    def result(self, kernel: Tensor) -> Tensor:
        """`kernel` with the device and dtype of the caller's `x`, and at least in float32."""
        return self.finite(kernel.to(self.result_device, self.result_dtype).contiguous())

    @staticmethod
    def finite(kernel: Tensor) -> Tensor:
        if not is_finite(kernel):
            raise InputError(
                f"The kernel is not finite in {kernel.dtype}: the model overflows, holds NaN "
                "weights or has no derivative at these samples. Check model(x), or pass x in "
                "float64."
            )
        return kernel


def _widest(tensors: list[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return reduce(torch.promote_types, dtypes, torch.float32)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not {type(model).__name__}.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError(
            "The model holds TorchScript, whose layers cannot be observed. Pass the module that "
            "it was scripted or traced from."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name!r} is lazy and has no values yet. Call model(x) once first.")
        if parameter.is_complex():
            raise InputError(
                f"{name!r} is complex, and the kernels are defined for real parameters. Store "
                "its real and imaginary parts, and join them with torch.view_as_complex."
            )
