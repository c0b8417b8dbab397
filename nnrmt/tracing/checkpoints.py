"""Finds the parameters that a reentrant checkpoint, or its like, hides from autograd."""

from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from nnrmt.numerics.samples import tensors_in
from nnrmt.tracing import torch_internals as internals

REENTRANT = (
    "runs a reentrant checkpoint, or another autograd.Function that hides its parameters from "
    "torch.autograd.grad. Pass use_reentrant=False to checkpoint, or the parameters to apply."
)


class HiddenGradients:
    """Finds the tensors that an `autograd.Function` reads without having been given them.

    Autograd follows only the arguments of `apply`, so a reentrant checkpoint hides the parameters
    of its block. Each tensor with a gradient that is read inside a Function is noted, and is struck
    off when a Function's output shows that tensor among its parents in the graph.

    Args:
        leaves: The `id` of each parameter whose derivative is wanted.

    Attributes:
        layers: The layer that read each tensor which is not accounted for, by the tensor's node
            in the graph or, for a parameter, by its `id`.
    """

    def __init__(self, leaves: set[int]) -> None:
        self.layers: dict[Hashable, str] = {}
        self._leaves, self._seen = leaves, set[Hashable]()
        self._made: list[Tensor] = []  # inside a Function, and so perhaps its outputs
        self._inner: set[Hashable] = set()  # the nodes of a graph that a Function makes for itself
        self._is_recording = torch.is_grad_enabled()

    def before(self, arguments: object, layer: str) -> None:
        """Takes note of the arguments of a call that `layer` is about to make."""
        is_inside = internals.is_inside_custom_function()
        if not (self.layers or is_inside):
            return
        tensors = list(tensors_in(arguments))
        self._strike_off(tensors)
        if not is_inside:
            self._strike_off(self._made)
            self._made.clear()
        elif self._is_recording:  # under the model's own no_grad there is nothing to hide
            for tensor in tensors:
                if id(tensor) in self._leaves:
                    self.layers[id(tensor)] = layer
                elif tensor.grad_fn and tensor.grad_fn not in self._inner:
                    self.layers[tensor.grad_fn] = layer

    def after(self, result: object) -> None:
        """Takes note of the result of that call."""
        if not internals.is_inside_custom_function():
            self._is_recording = torch.is_grad_enabled()
        elif self.layers:
            tensors = list(tensors_in(result))
            self._made += [tensor for tensor in tensors if not internals.is_view(tensor)]
            if torch.is_grad_enabled():
                self._inner |= {tensor.grad_fn for tensor in tensors}

    def _strike_off(self, tensors: Iterable[Tensor]) -> None:
        for node in (tensor.grad_fn for tensor in tensors):
            if node and internals.is_custom_function(node) and node not in self._seen:
                self._seen.add(node)
                for parent in internals.parents_of(node):
                    leaf = internals.leaf_of(parent)
                    self.layers.pop(parent if leaf is None else id(leaf), None)
