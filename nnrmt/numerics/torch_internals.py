"""Every use that nnrmt makes of a private or undocumented name of torch.

Any release of torch may change these. tests/numerics/test_torch_internals.py holds each to what it
must do, and checks that no other file uses one.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils import checkpoint

_KEEP = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def version_of(tensor: Tensor) -> int:
    """A counter that grows whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def is_view(tensor: Tensor) -> bool:
    """Whether the tensor is a view of another one's memory."""
    return tensor._base is not None


def is_transformed() -> bool:
    """Whether one of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor inside one that a transform of `torch.func` has made, or else `tensor`."""
    return torch.func.debug_unwrap(tensor)


def unobserved() -> AbstractContextManager[Any]:
    """A context whose calls no `TorchFunctionMode` sees, for a mode's own bookkeeping."""
    return torch._C.DisableTorchFunction()


def graph_of(tensor: Tensor) -> Iterator[Node]:
    """Each node of the autograd graph that leads to the tensor, once."""
    seen, queue = set(), [tensor.grad_fn]
    while queue:
        node = queue.pop()
        if node is not None and node not in seen:
            seen.add(node)
            queue.extend(parents_of(node))
            yield node


def parents_of(node: Node) -> list[Node]:
    """The nodes to which a node of the autograd graph passes gradients."""
    return [parent for parent, _ in node.next_functions if parent is not None]


def leaf_of(node: Node) -> Tensor | None:
    """The leaf tensor whose gradient a node accumulates, if it is such a node."""
    return None if is_custom_function(node) else getattr(node, "variable", None)


def is_custom_function(node: Node | None) -> bool:
    """Whether a node of the autograd graph comes from a subclass of `torch.autograd.Function`."""
    return isinstance(node, BackwardCFunction)


def is_reentrant_checkpoint(node: Node) -> bool:
    """Whether a node of the autograd graph comes from `checkpoint(..., use_reentrant=True)`."""
    return node.name() == "CheckpointFunctionBackward"


def is_inside_custom_function() -> bool:
    """Whether the `forward` of a `torch.autograd.Function` is running.

    Torch turns forward-mode differentiation off there, which `no_grad` does not.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def keep_activations() -> None:
    """Inside a non-reentrant checkpoint, has autograd save its tensors after all.

    The checkpoint would run its layers again in the backward pass, unwatched and on the model's
    own state. It works through a pair of hooks, and on leaving removes whichever pair is there.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks and getattr(hooks[0], "__module__", None) == checkpoint.__name__:
        _KEEP.__exit__()
        _KEEP.__enter__()


def uncompiled() -> AbstractContextManager[Any]:
    """A context in which whatever `torch.compile` has wrapped runs as it was written."""
    # Nothing is compiled before the compiler is imported, and importing it takes seconds.
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else nullcontext()


def uncompiled_name(name: str) -> str:
    """The name that a module or a parameter had before `torch.compile` wrapped its owners."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_torchscript(module: nn.Module) -> bool:
    """Whether a module was scripted or traced. Torch is removing TorchScript, name by name."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def onednn_linear(a: Tensor, b: Tensor, then: str) -> Tensor:
    """a bᵀ by oneDNN, with the activation `then` fused into it: "tanh", or "none".

    Unlike `F.linear` on `to_mkldnn()` tensors, this copies neither operand nor the result.
    """
    return torch.ops.mkldnn._linear_pointwise(a, b, None, then, [], "")
