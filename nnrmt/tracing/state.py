"""Lending a model other tensors for a while, and giving it back exactly as it was.

`State` lends copies for one forward pass, and `lent` for a whole study, which may train them. A
deep copy of the model would serve neither: its hooks and closures would reach into the original.
"""

import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nnrmt.numerics.samples import map_tensors

_DICTIONARIES = {dict, OrderedDict, defaultdict, Counter}
_CONTAINERS = _DICTIONARIES | {list, set, deque}


class State:
    """The model as it is now, with its floating-point tensors in `dtype`.

    Unlike `torch.func.functional_call`, this covers plain attributes too: the mode, constants,
    lists of weights, hooks, and whatever a forward pass caches. If `attached`, gradients flow from
    the copies back to the model's own parameters.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, attached: bool) -> None:
        self.dtype = dtype
        self.originals = dict(model.named_parameters())
        self.parameters = {
            name: self.copy(p if attached else p.detach()).requires_grad_(p.requires_grad)
            for name, p in self.originals.items()
        }
        keep = _once_each(self.copy, {id(p): p for p in self.originals.values()})
        self._modules = [(vars(m), map_tensors(keep, vars(m) | _alone(m))) for m in model.modules()]
        self._containers = _containers_of(model.modules())

    def copy(self, tensor: Tensor) -> Tensor:
        """A copy of the tensor, which is in `dtype` unless it holds integers or booleans."""
        return _cast(tensor, self.dtype)

    @contextmanager
    def installed(self, values: dict[str, Tensor] | None = None) -> Iterator[dict[int, Tensor]]:
        """Gives every module this state for the duration, and then its own back.

        `values` replace the parameters of those names. The context yields every tensor that is
        lent, and the stand-in of one of the model's own parameters is under that parameter's `id`.
        """
        tensors = self.parameters | (values or {})
        stand_ins = {id(p): tensors[name] for name, p in self.originals.items()}
        fresh = _once_each(self.copy, stand_ins)
        with _restoring(self._containers):
            for attributes, snapshot in self._modules:
                attributes.clear()
                attributes.update(map_tensors(fresh, snapshot))
            yield stand_ins


@contextmanager
def lent(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """The model works in eval mode on copies of its tensors, on `device` and in `dtype`.

    Its parameters stay the same objects, so an optimiser can train them. Afterwards the model has
    its own values, gradients and attributes again, except that a lazy layer keeps what it drew.
    """
    lazy = [m for m in model.modules() if any(map(is_lazy, m.parameters(recurse=False)))]
    modules = [module for module in model.modules() if module not in lazy]
    cast = _once_each(lambda tensor: _cast(tensor.detach(), dtype, device), {})

    def unless_parameter(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) or is_lazy(tensor) else cast(tensor)

    with _restoring(_containers_of(modules)), ExitStack() as undo:
        for module in modules:
            vars(module).update(map_tensors(unless_parameter, vars(module)))
        for module in lazy:
            module.to(device, dtype)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for parameter in (each for each in model.parameters() if not is_lazy(each)):
            undo.callback(_swap, parameter, parameter.data, parameter.grad)
            _swap(parameter, cast(parameter), None)
        yield


def _alone(module: nn.Module) -> dict[str, Any]:
    """For a layer that would wait for the other processes, a `forward` that does not."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return {"forward": module.module}
    if isinstance(module, nn.SyncBatchNorm):
        return {"forward": partial(nn.BatchNorm2d.forward, module)}
    return {}


def _cast(tensor: Tensor, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, copy=True) if device is None else tensor.to(device, dtype, copy=True)


def _once_each(
    copy: Callable[[Tensor], Tensor], copies: dict[int, Tensor]
) -> Callable[[Tensor], Tensor]:
    """`copy`, made once for each tensor, so that two names for one tensor stay so."""

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = copy(tensor)
        return copies[id(tensor)]

    return once


def _swap(parameter: nn.Parameter, data: Tensor, grad: Tensor | None) -> None:
    parameter.grad = None
    parameter.data = data
    parameter.grad = grad


def _containers_of(modules: Iterable[nn.Module]) -> list[Any]:
    """The mutable containers in which a forward pass may leave something.

    These are the modules' attributes, with their tables of hooks, and the attributes of the helper
    objects that they hold, such as a config. A pass that installs a hook sets a flag in one of
    them, and both must go. Objects inside a helper are not entered: they may be a whole trainer.
    """
    found: dict[int, Any] = {}

    def visit(value: Any, is_in_helper: bool) -> None:
        kind = type(value)
        if (kind in _CONTAINERS or kind is tuple) and id(value) not in found:
            found[id(value)] = value
            for item in value.values() if kind in _DICTIONARIES else value:
                visit(item, is_in_helper)
        elif not is_in_helper and _is_helper(value):
            visit(vars(value), True)

    for module in modules:
        visit(vars(module), False)
    return [container for container in found.values() if type(container) is not tuple]


def _is_helper(value: Any) -> bool:
    """Whether a value has attributes, and is no layer, tensor, or object of Python's library."""
    if not hasattr(value, "__dict__") or isinstance(value, nn.Module | Tensor):
        return False
    package = type(value).__module__.partition(".")[0]
    return type(value) is SimpleNamespace or package not in sys.stdlib_module_names


@contextmanager
def _restoring(containers: list[Any]) -> Iterator[None]:
    """Puts back the contents of those containers that change.

    The others are not touched, since the caller may be looping over one, as `named_modules` does.
    """
    saved = [container.copy() if container else () for container in containers]
    try:
        yield
    finally:
        for container, contents in zip(containers, saved, strict=True):
            if (container or contents) and not _hold_the_same(container, contents):
                container.clear()
                refill = container.extend if type(container) in (list, deque) else container.update
                refill(contents)


def _hold_the_same(a: Any, b: Any) -> bool:
    if len(a) != len(b) or not all(map(operator.is_, a, b)):
        return False
    return type(a) not in _DICTIONARIES or all(map(operator.is_, a.values(), b.values()))
