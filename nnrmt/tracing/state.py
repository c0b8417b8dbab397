"""A copy of a model's parameters, buffers and attributes, on which its forward pass can run."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class State:
    """The model as it is now, with its floating-point tensors in `dtype`.

    Unlike `torch.func.functional_call`, this covers plain attributes too: the mode, constants,
    lists of weights, and whatever a forward pass caches. If `attached`, gradients flow from the
    copies back to the model's own parameters.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, attached: bool) -> None:
        self.dtype = dtype
        self.originals = dict(model.named_parameters())
        self.parameters = {
            name: self.copy(p if attached else p.detach()).requires_grad_(p.requires_grad)
            for name, p in self.originals.items()
        }
        keep = self._copier({id(p): p for p in self.originals.values()})
        self._modules = [(vars(m), _with_tensors(vars(m), keep)) for m in model.modules()]

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    @contextmanager
    def installed(self, values: dict[str, Tensor] | None = None) -> Iterator[dict[int, Tensor]]:
        """Gives every module this state for the duration, and then its own back.

        `values` replace the parameters of those names. It yields the stand-in of each of the
        model's own parameters, by `id`.
        """
        tensors = self.parameters | (values or {})
        stand_ins = {id(p): tensors[name] for name, p in self.originals.items()}
        fresh = self._copier(dict(stand_ins))
        saved = [(attributes, dict(attributes)) for attributes, _ in self._modules]
        try:
            for attributes, snapshot in self._modules:
                attributes.update(_with_tensors(snapshot, fresh))
            yield stand_ins
        finally:
            for attributes, own in saved:
                attributes.clear()
                attributes.update(own)

    def _copier(self, copies: dict[int, Tensor]) -> Callable[[Tensor], Tensor]:
        """Copies each tensor once, so that two names for it stay names for one tensor."""

        def copy(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = self.copy(tensor)
            return copies[id(tensor)]

        return copy


def _with_tensors(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """`value` in new containers, with `replace(tensor)` for each tensor."""
    kind = type(value)
    if kind is dict or (kind is OrderedDict and value):  # most of those are empty hook tables
        return kind([(key, _with_tensors(item, replace)) for key, item in value.items()])
    if kind is list or kind is tuple:
        return kind([_with_tensors(item, replace) for item in value])
    return replace(value) if issubclass(kind, Tensor) else value
