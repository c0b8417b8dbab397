"""Proves from the functions that a model calls that it keeps its samples apart and in order.

The proof is by induction. A tensor is either a constant, or made of rows that each come from one
sample alone, and every function below keeps that so. Any other function ends the proof, and so
does reading the size of the batch, or using a tensor of unknown origin, such as the result of a
TorchScript function. Dense and convolutional networks pass, and need no probes.
"""

import inspect
import math
from collections.abc import Iterable
from types import GetSetDescriptorType
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.numerics.samples import tensors_in
from nnrmt.numerics.torch_internals import is_transformed


def functions_named(names: str) -> set[Any]:
    """Each of `names` as a function of torch, of torch.nn.functional and of Tensor."""
    found = [getattr(space, name, None) for space in (torch, F, Tensor) for name in names.split()]
    properties = {f.__get__ for f in found if isinstance(f, GetSetDescriptorType)}
    return properties | set(filter(inspect.isroutine, found))


_ELEMENTWISE = functions_named("""
    abs add add_ arctan as_tensor atan celu clone contiguous cos div dropout elu erf exp gelu
    hardtanh leaky_relu mish mul mul_ neg pow relu relu_ selu sigmoid silu sin softplus square sub
    tanh tensor to type_as __pow__ __rsub__
""")
_PROPERTIES = functions_named("device dim dtype is_floating_point ndim")
_CASTS = functions_named("to type_as")  # of a second tensor they read only the dtype and device
_OF_CONSTANTS = _ELEMENTWISE | functions_named("__len__ equal mT shape size t T")


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


def _spares_rows(input: Tensor, dim: Any = None, *args: Any, **kwargs: Any) -> bool:
    axes = dim if isinstance(dim, tuple | list) and dim else [dim]
    return all(isinstance(axis, int) and axis % input.ndim > 0 for axis in axes)


def _flattens_within(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> bool:
    return _spares_rows(input, start_dim)


def _reshapes_within(input: Tensor, *sizes: Any, **kwargs: Any) -> bool:
    shape = sizes[0] if sizes and isinstance(sizes[0], tuple | list) else sizes
    return tuple(shape[:1]) == (-1,) and math.prod(shape[1:]) == input.shape[1:].numel()


def _multiplies_within(input: Tensor, other: Tensor) -> bool:
    return input.ndim > 1 and other.ndim <= 2


def _is_dense_layer(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    return _multiplies_within(input, weight) and (bias is None or bias.ndim < weight.ndim)


def _has_batch_axis(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> bool:
    return input.ndim == weight.ndim


def _normalises_within(input: Tensor, shape: list[int], **kwargs: Any) -> bool:
    return len(shape) < input.ndim


def _pads_within(input: Tensor, pad: list[int], *args: Any, **kwargs: Any) -> bool:
    return len(pad) < 2 * input.ndim


def _indexes_within(input: Tensor, index: Any) -> bool:
    is_basic = isinstance(index, tuple) and all(type(i) in (int, slice) for i in index)
    return is_basic and index[:1] == (slice(None),)


# Functions of the samples and of constants, each with the condition on its arguments.
_LAYERS: dict[Any, Any] = {
    func: condition
    for names, condition in {
        "linear": _is_dense_layer,
        "matmul __matmul__": _multiplies_within,
        "conv1d conv2d conv3d": _has_batch_axis,
        "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d": _always,
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": _always,
        "sum mean softmax log_softmax squeeze size": _spares_rows,
        "flatten": _flattens_within,
        "view reshape": _reshapes_within,
        "pad": _pads_within,
        "__getitem__": _indexes_within,
    }.items()
    for func in functions_named(names)
}
_LAYERS |= dict.fromkeys([F.embedding, F.batch_norm, F.group_norm], _always)  # see `Guard`
_LAYERS |= dict.fromkeys([F.layer_norm, F.rms_norm], _normalises_within)


class Rows:
    """The tensors of a forward pass whose row i is proven to come from sample i alone."""

    def __init__(self, samples: Iterable[Tensor], constants: Iterable[Tensor]) -> None:
        self._constants = WeakValueDictionary({id(tensor): tensor for tensor in constants})
        self._known = WeakValueDictionary({id(tensor): tensor for tensor in samples})
        self._is_proven = True

    def __contains__(self, value: object) -> bool:
        return self._is_proven and id(value) in self._known

    def add(self, tensor: Tensor) -> None:
        """Takes the caller's word that a tensor has a row for each sample."""
        self._known[id(tensor)] = tensor

    def follow(self, func: Any, args: list[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Extends the proof to the result of a call that the model has made, or ends it."""
        if not self._is_proven or func in _PROPERTIES:
            return
        arrays = list(tensors_in((args, kwargs)))
        arrays = arrays[:1] if func in _CASTS else arrays
        are_rows = [id(array) in self._known for array in arrays]
        are_known = all(id(a) in self._known or id(a) in self._constants for a in arrays)
        # A custom autograd.Function and torch.func both make tensors that are not seen here.
        is_seen = torch.is_grad_enabled() and not is_transformed()
        if not (are_known and is_seen) or kwargs.get("out") is not None:
            self._is_proven = False
        elif not any(are_rows):
            self._is_proven = func in _OF_CONSTANTS
            self._constants.update((id(tensor), tensor) for tensor in tensors_in(result))
            return
        elif func in _ELEMENTWISE:
            self._is_proven = all(map(_broadcasts, arrays, are_rows, [result] * len(arrays)))
        else:
            is_layer = func in _LAYERS and bool(args) and not any(are_rows[1:])
            self._is_proven = is_layer and _holds(_LAYERS[func], args, kwargs)
        if self._is_proven and isinstance(result, Tensor):
            self.add(result)


def _holds(condition: Any, args: list[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call meets its condition. A keyword that the condition lacks proves nothing."""
    try:
        return condition(*args, **kwargs)
    except TypeError:
        return False


def _broadcasts(array: Tensor, is_rows: bool, result: Tensor) -> bool:
    """Whether rows meet rows, and a constant is the same for all of them."""
    if is_rows:
        return array.ndim == result.ndim
    return array.ndim < result.ndim or len(array) == 1
