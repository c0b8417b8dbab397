"""Activation checkpoints: the non-reentrant kind is switched off, and the reentrant kind found."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint

REENTRANT = (
    "runs a reentrant checkpoint, or another autograd.Function that hides its parameters from "
    "torch.autograd.grad. Pass use_reentrant=False to checkpoint, or the parameters to apply."
)
_APPLY = torch.autograd.Function.apply.__code__
_KEEP = saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def keep_activations() -> None:
    """Inside a non-reentrant checkpoint, has autograd save its tensors after all.

    The checkpoint would run its layers again in the backward pass, unwatched and on the model's
    own state. It works through a pair of hooks, and on leaving removes whichever pair is there.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks and getattr(hooks[0], "__module__", None) == checkpoint.__name__:
        _KEEP.__exit__()
        _KEEP.__enter__()


def hides_gradients(args: list[Any], leaves: set[int]) -> bool:
    """Whether a call inside an autograd.Function uses a tensor that autograd cannot follow there.

    It follows only those that were passed to `apply`. `leaves` holds the parameters' ids.
    """
    if torch.is_grad_enabled():
        return False
    used = leaves.intersection(map(id, args))
    derived = {id(arg) for arg in args if isinstance(arg, Tensor) and arg.grad_fn}
    for frame in _callers() if used or derived else ():
        if frame.f_code is _APPLY:
            is_checkpoint = frame.f_locals["cls"] is checkpoint.CheckpointFunction
            if not (used | derived if is_checkpoint else used) <= {
                *map(id, frame.f_locals["args"])
            }:
                return True
    return False


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame
