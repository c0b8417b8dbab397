"""Finds the input of a model's last linear layer, also where that layer has a low-rank adapter."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nnrmt.tracing.function import Function
from nnrmt.tracing.rowwise import functions_named

# Each linear map, with the place of its input among the arguments.
_LINEAR = {F.linear: 0, torch.addmm: 1} | dict.fromkeys(functions_named("matmul __matmul__"), 0)
_RELAYS = functions_named("clone contiguous div dropout float mul mul_ reshape to type_as view")
_SUMS = functions_named("add add_")


@dataclass(frozen=True)
class Features:
    """A copy of a layer's tensor, and whether its rows are proven to be the samples."""

    values: Tensor
    is_rowwise: bool

    @classmethod
    def of(cls, tensor: Tensor, function: Function) -> "Features":
        is_rowwise = tensor in function.guard.rows
        return cls(tensor.clone(), is_rowwise)


@dataclass(frozen=True, eq=False)
class _Value:
    """A tensor, up to its shape and scale. That of a linear map has a `source`."""

    source: "_Value | None" = None
    input: Features | None = None


class Readout(TorchFunctionMode):
    """While active, follows the last `nn.Linear` that runs or, without one, the last `F.linear`.

    In a sum W h + B A h the last layer is B, but the three are one linear layer, with input h.
    """

    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function
        self._values = WeakIdKeyDictionary()
        self._of_module: _Value | None = None
        self._of_function: _Value | None = None

    @property
    def features(self) -> Features | None:
        last = self._of_module or self._of_function
        return last.input if last else None

    def listen(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(module, nn.Linear):
            last = self._of_function
            if inputs and type(module) is not nn.Linear:  # a subclass may do more with its input
                last = _Value(self._value(inputs[0]), Features.of(inputs[0], self._function))
                self._values[output] = last
            self._of_module = last

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [arg for arg in (*args, *(kwargs or {}).values()) if isinstance(arg, Tensor)]
        if not (tensors and isinstance(result, Tensor)):
            return result
        if func in _LINEAR and tensors[_LINEAR[func] + 1].ndim <= 2:
            input = tensors[_LINEAR[func]]
            self._values[result] = _Value(self._value(input), Features.of(input, self._function))
            self._of_function = self._values[result] if func is F.linear else self._of_function
        elif func in _RELAYS and all(other.ndim == 0 for other in tensors[1:]):
            self._values[result] = self._value(tensors[0])
        elif func in _SUMS and len(tensors) == 2 and (base := self._base(*tensors)):
            self._values[result] = base
        else:
            self._values.pop(result, None)  # it may have been changed in place
        return result

    def _value(self, tensor: Tensor) -> _Value:
        return self._values.setdefault(tensor, _Value())

    def _base(self, *terms: Tensor) -> _Value | None:
        """W h, if the terms are that and B A h. It then takes the place of B and A."""
        first, second = map(self._value, terms)
        for base, up in (first, second), (second, first):
            down = up.source
            if down and base.source and down.source is base.source:
                if self._of_module in (up, down):
                    self._of_module = base
                if self._of_function in (up, down):
                    self._of_function = base
                return base
        return None
