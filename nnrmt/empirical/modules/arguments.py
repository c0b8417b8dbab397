"""The caller's samples and choice of parameters, checked and put in one form."""

from collections.abc import Iterable
from functools import reduce
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.errors import InputError

Samples = Tensor | np.ndarray
Selection = str | Tensor | Iterable[str | Tensor] | None


class Inputs:
    """The samples `x` and `x2`, ready for the model, and the way back to the caller's dtype.

    The work is done on the model's device, in the widest of float32 and the dtypes of the
    samples and the model. `x2` is `x` itself for a square kernel.
    """

    def __init__(self, model: nn.Module, x: Samples, x2: Samples | None) -> None:
        _check_model(model)
        given = [_as_tensor(x, "x")] + ([] if x2 is None or x2 is x else [_as_tensor(x2, "x2")])
        state = [t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()]
        dtypes = [t.dtype for t in given + state if t.is_floating_point()]
        device = (state or given)[0].device
        self.dtype = reduce(torch.promote_types, dtypes, torch.float32)
        ready = [t.to(device, self.dtype if t.is_floating_point() else None) for t in given]
        self.x, self.x2 = ready[0], ready[-1]
        self._result_device = given[0].device
        self._result_dtype = dtypes[0] if dtypes else self.dtype

    def result(self, kernel: Tensor) -> Tensor:
        """`kernel` with the dtype and device of the caller's `x`."""
        kernel = kernel.to(self._result_device, self._result_dtype).contiguous()
        if not is_finite(kernel):
            raise InputError(
                f"The kernel is not finite in {kernel.dtype}: the model overflows, holds NaN "
                "weights or has no derivative at these samples. Check model(x), or pass x in "
                "float64."
            )
        return kernel


def is_finite(tensor: Tensor) -> bool:
    """Whether every entry is finite, in one pass and without a mask as large as the tensor."""
    return all(bool(bound.isfinite()) for bound in torch.aminmax(tensor))


def select(model: nn.Module, parameters: Selection) -> list[str]:
    """The names of the chosen parameters, each once, as `named_parameters` gives them."""
    named = dict(model.named_parameters())
    if parameters is None:
        chosen = {id(p) for p in named.values() if p.requires_grad}
    else:
        items = [parameters] if isinstance(parameters, str | Tensor) else parameters
        chosen = {id(p) for item in items for p in _matches(model, item)}
    if not chosen:
        raise InputError(
            "There is no parameter to differentiate: the model has none that requires grad, or "
            "`parameters` is empty. Name some with parameters=[...]; frozen ones are accepted."
        )
    return [name for name, p in named.items() if id(p) in chosen]


def layer_of(model: nn.Module, parameter: str) -> str:
    """The module that owns `parameter`, or its own name where that module is no layer."""
    owner = parameter.split(".parametrizations.")[0]
    if owner == parameter:
        owner = parameter.rpartition(".")[0]
    is_container = isinstance(model.get_submodule(owner), nn.ParameterList | nn.ParameterDict)
    return parameter if is_container or not owner else owner


def _matches(model: nn.Module, item: str | Tensor) -> list[nn.Parameter]:
    named = dict(model.named_parameters(remove_duplicate=False))
    if isinstance(item, str):
        prefix = item.removesuffix(".") + "."
        found = [p for name, p in named.items() if f"{name}.".startswith(prefix)]
    else:
        found = [p for p in named.values() if p is item]
    if not found:
        what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
        raise InputError(
            f"`parameters` holds {what}, which matches no parameter of the model. Pass the "
            f"model's own tensors, names of its modules, or some of: {', '.join(named)}."
        )
    return found


def _as_tensor(samples: Samples, name: str) -> Tensor:
    if isinstance(samples, np.ndarray) and samples.dtype.kind in "biufc":
        # A copy, because torch takes neither read-only arrays nor negative strides.
        samples = torch.from_numpy(samples.copy())
    if not isinstance(samples, Tensor) or samples.is_complex():
        kind = getattr(samples, "dtype", type(samples).__name__)
        raise InputError(f"{name} must be a real tensor or NumPy array, not {kind}.")
    if samples.ndim == 0 or samples.numel() == 0:
        raise InputError(
            f"{name} has shape {tuple(samples.shape)}, so it holds no samples. Pass an array of "
            "shape (n, ...) with n ≥ 1."
        )
    if samples.is_floating_point() and not is_finite(samples):
        raise InputError(f"{name} holds NaN or infinite values. Drop or impute those samples.")
    return samples.detach()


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
