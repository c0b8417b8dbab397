"""The tensors that users pass in: their checks, their gradients, and float64 on any device."""

import inspect
import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from nnrmt.errors import InputError

Rows = Tensor | ArrayLike
CPU = torch.device("cpu")
_HUGE, _CACHE_LINE = 2**22, 64  # bytes


def as_real(values: Rows, name: str) -> Tensor:
    """A detached floating-point tensor with no NaN or infinity in it."""
    tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    if tensor.is_complex():
        raise InputError(f"{name} is complex: pass real numbers.")
    if not tensor.is_floating_point():
        tensor = tensor.to(torch.get_default_dtype())
    # A sum is one quick pass, and is finite only if every term is.
    if not tensor.sum().isfinite() and not tensor.isfinite().all():
        where = (~tensor.isfinite()).nonzero()[0].tolist()
        raise InputError(f"{name}{where} is {tensor[tuple(where)].item()}: drop or fill that row.")
    return tensor


def warn_of_detaching(result: str, remedy: str = "", /, **inputs: object) -> None:
    """Warn a caller who may mean to backpropagate through a `result` that is detached.

    `inputs` are the caller's arguments by name, each a tensor or a list of tensors; anything else
    is passed over. Call this before turning gradients off. The warning points at the first line
    outside the package.
    """
    for name, value in inputs.items() if torch.is_grad_enabled() else ():
        parts = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(part, Tensor) and part.requires_grad for part in parts):
            cause = f"{name} requires grad, but {result} is detached, so a loss gets no gradient"
            advice = f"{remedy} If you need no gradient, make the call under torch.no_grad()."
            warnings.warn(f"{cause} through it. {advice.lstrip()}", stacklevel=_caller_level())
            return


def _caller_level() -> int:
    """The `stacklevel` of the first frame outside the package, for a warning by our caller."""
    level, frame = 0, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "nnrmt":
        level, frame = level + 1, frame.f_back
    return level


def as_array(values: Rows, dtype: type) -> np.ndarray:
    """Numbers as a NumPy array, even if they are a tensor on a GPU or in a graph."""
    if isinstance(values, Tensor):
        values = values.cpu().to(torch.promote_types(values.dtype, torch.float64)).numpy(force=True)
    return np.asarray(values, dtype=dtype)


def as_rows(x: Rows, name: str = "x", dim: int | None = None) -> Tensor:
    """An (n, dim) tensor of samples."""
    rows = as_real(x, name)
    if rows.ndim != 2 or not rows.numel():
        raise InputError(
            f"{name} has shape {tuple(rows.shape)}: pass (n, dim), with one sample in each row."
        )
    if dim is not None and rows.shape[1] != dim:
        raise InputError(f"{name} has {rows.shape[1]} columns where dim={dim}: make them agree.")
    return rows


def kernel_dtype(dtype: torch.dtype | None) -> torch.dtype | None:
    """The `dtype` argument of a kernel function, checked. None leaves the choice to the inputs."""
    if dtype not in (None, torch.float32, torch.float64):
        raise InputError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
    return dtype


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """`like.new_empty(shape)`, whose first use is several times faster if it is large.

    NumPy asks Linux for huge pages, whereas torch's memory costs a page fault for every 4 kB.
    """
    size = math.prod(shape) * like.itemsize
    if not like.is_cpu or size < _HUGE:
        return like.new_empty(tuple(shape))
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    memory[:: _HUGE // 2] = 0  # now, before a virtual machine hands freed pages back to its host
    start = -memory.ctypes.data % _CACHE_LINE
    return torch.frombuffer(memory[start : start + size], dtype=like.dtype).view(tuple(shape))


def float64_device(device: torch.device) -> torch.device:
    """The device itself, or the CPU for Apple's mps, which has no float64."""
    return CPU if device.type == "mps" else device


def as_float64(tensor: Tensor, device: torch.device | None = None) -> Tensor:
    """`tensor` in float64, on the `float64_device` of `device`, which is by default its own."""
    return tensor.to(float64_device(device or tensor.device)).double()
