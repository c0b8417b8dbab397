"""A module as a pure function of its samples and parameters."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.empirical.modules.guard import Guard, Listener
from nnrmt.errors import InputError


class Function:
    """f(x; θ): (n, ...) -> (n, k), computed in `dtype` on copies of the model's state.

    `leaves` holds the copies of the parameters `names`. Every call starts from the caller's
    buffers and attributes, and whatever it does to them is discarded.
    `rowwise` tells whether all calls so far have visibly kept the samples apart, and in order.
    """

    def __init__(self, model: nn.Module, names: Sequence[str], dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.rowwise = True
        self._originals = dict(model.named_parameters())
        self.copies = {
            name: self._copy(p.detach()).requires_grad_(p.requires_grad)
            for name, p in self._originals.items()
        }
        self.leaves = {name: self.copies[name].requires_grad_() for name in names}
        is_cast = any(self.copies[name].dtype != p.dtype for name, p in self._originals.items())
        self._widen = dtype if is_cast or not self._originals else None

    def __call__(self, x: Tensor, values: dict[str, Tensor] | None = None) -> Tensor:
        output = self.run(x, values)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            kind = getattr(output, "dtype", type(output).__name__)
            raise InputError(
                f"The model returns {kind}, not a floating-point tensor. Wrap it in a module "
                "that returns the tensor whose kernel you want."
            )
        if len(x) > 1 and output.shape[:1] != x.shape[:1]:
            raise InputError(
                f"The model maps {len(x)} samples to shape {tuple(output.shape)}, so its output "
                "has no row for each sample. Wrap it so that the batch comes first in both its "
                "input and its output."
            )
        return output.reshape(len(x), -1)

    def alone(self, sample: Tensor, values: dict[str, Tensor] | None = None) -> Tensor:
        """f at one sample: (...) -> (k,)."""
        try:
            return self(sample[None], values)[0]
        except InputError:
            raise
        except (IndexError, RuntimeError, ValueError):
            # A model that calls squeeze() loses the axis of a batch of one.
            return self(torch.stack([sample, sample]), values)[0]

    def run(
        self, x: Tensor, values: dict[str, Tensor] | None = None, listener: Listener | None = None
    ) -> Any:
        """Whatever the model returns, with `values` in place of the parameters of those names."""
        tensors = self.copies | (values or {})
        stand_ins = {id(p): tensors[name] for name, p in self._originals.items()}
        copies = dict(stand_ins)

        def replace(tensor: Tensor) -> Tensor:
            if id(tensor) not in copies:
                copies[id(tensor)] = self._copy(tensor)
            return copies[id(tensor)]

        with _replaced_state(self.model, replace):
            guard = Guard(self.model, x.device, stand_ins, self._widen, listener)
            output = guard.run(self._copy(x))
        self.rowwise &= guard.rowwise
        return output

    def reached(self, output: Tensor) -> set[str]:
        """The names of the leaves on which the autograd graph of `output` depends."""
        nodes, queue = set(), [output.grad_fn]
        while queue:
            node = queue.pop()
            if node is not None and node not in nodes:
                nodes.add(node)
                queue.extend(parent for parent, _ in node.next_functions)
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
            raise InputError(
                "The model uses reentrant checkpointing, which hides its parameters from "
                "torch.autograd.grad. Pass use_reentrant=False to checkpoint."
            )
        found = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        for name in self.leaves:
            if id(self._originals[name]) in found:
                raise InputError(
                    f"The model uses a tensor that was derived from {name!r} before the forward "
                    "pass, so its derivative cannot be followed. Derive it inside forward."
                )
        return {name for name, leaf in self.leaves.items() if id(leaf) in found}

    def in_float64(self) -> "Function":
        """The same function, for telling a real difference from rounding."""
        return Function(self.model, list(self.leaves), torch.float64)

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype if tensor.is_floating_point() else tensor.dtype, copy=True)


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[None]:
    """Suspends the caller's no_grad, inference_mode and autocast."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, None, False):
        yield


def derivatives(output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor) -> list[Tensor]:
    """∂⟨cotangent, output⟩/∂input for each input, zero where unused. The graph is kept."""
    if not (output.requires_grad and inputs):
        return [torch.zeros_like(tensor) for tensor in inputs]
    # Differentiating a scalar spares the import of sympy that grad_outputs would trigger.
    scalar = (output * cotangent).sum()
    return list(torch.autograd.grad(scalar, inputs, retain_graph=True, materialize_grads=True))


def noise(like: Tensor, *shape: int) -> Tensor:
    """Fixed Gaussian numbers for the probes, drawn without the global generator."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(like.device, like.dtype)


@contextmanager
def _replaced_state(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Gives every module new containers and tensors for the duration, and then its own back.

    Unlike `torch.func.functional_call`, this covers plain attributes too: constants, lists of
    weights, and whatever the forward pass caches.
    """

    def copy(value: Any) -> Any:
        kind = type(value)
        if kind is dict or (kind is OrderedDict and value):  # most of those are empty hook tables
            return kind((key, copy(item)) for key, item in value.items())
        if kind is list or kind is tuple:
            return kind(map(copy, value))
        return replace(value) if issubclass(kind, Tensor) else value

    saved = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for attributes, original in saved:
            attributes.update(copy(original))
        yield
    finally:
        for attributes, original in saved:
            attributes.clear()
            attributes.update(original)
