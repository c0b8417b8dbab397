"""Recognises a chain of dense layers and activations, for which the probes are needless.

In such a chain no function takes two tensors that come from the samples, or moves an entry to
another row. That proves what the probes test, which matters on the models that are cheapest.
"""

from collections.abc import Container, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NAMES = """
    abs add arctan as_tensor atan celu cos div elu erf exp gelu hardtanh leaky_relu mish mul neg
    pow relu relu_ selu sigmoid silu sin softplus square sub tanh tensor to
"""
_ELEMENTWISE = {
    getattr(namespace, name)
    for namespace in (torch, F, Tensor)
    for name in _NAMES.split()
    if hasattr(namespace, name)
}
_DTYPE = Tensor.dtype.__get__  # type: ignore[attr-defined]
_SIZES = {Tensor.__len__, Tensor.size, Tensor.shape.__get__}  # type: ignore[attr-defined]


def is_rowwise(func: Any, args: Sequence[Any], parameters: Container[int]) -> bool:
    """Whether a call keeps the rows of its input apart and in order. `parameters` holds ids."""
    if not torch.is_grad_enabled():
        return False  # this may be the inside of a custom autograd.Function
    arrays = [arg for arg in args if isinstance(arg, Tensor) and arg.ndim > 0]
    if func is F.linear:
        return arrays[0].ndim > 1 and all(id(array) in parameters for array in arrays[1:])
    if func in _SIZES:
        return id(args[0]) in parameters
    return len(arrays) <= 1 and (func in _ELEMENTWISE or func == _DTYPE)
