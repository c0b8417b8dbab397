"""A module that may be the user's own, on loan: cast, evaluated, even trained, then given back."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


@contextlib.contextmanager
def borrowed(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """The model works in eval mode on cast copies of its tensors, and gets its own back after.

    A deep copy would not do: its hooks and closures would still reach into the original.
    """
    copies: dict[int, Tensor] = {}

    def cast(tensor: Tensor) -> Tensor:
        kind = dtype if tensor.is_floating_point() else tensor.dtype
        if id(tensor) not in copies:  # a tensor that two layers share stays shared
            copies[id(tensor)] = tensor.detach().to(device, kind, copy=True)
        return copies[id(tensor)]

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if any(map(is_lazy, module.parameters(recurse=False))):
                module.to(device, dtype)  # it holds nothing yet
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            for name, held in [*module._buffers.items(), *vars(module).items()]:
                if isinstance(held, Tensor) and not is_lazy(held):
                    undo.callback(setattr, module, name, held)
                    setattr(module, name, cast(held))
        for parameter in (each for each in model.parameters() if not is_lazy(each)):
            undo.callback(_swap, parameter, parameter.data, parameter.grad)
            _swap(parameter, cast(parameter), None)
        yield


def _swap(parameter: nn.Parameter, data: Tensor, grad: Tensor | None) -> None:
    parameter.grad = None
    parameter.data = data
    parameter.grad = grad
