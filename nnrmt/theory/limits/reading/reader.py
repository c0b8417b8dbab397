"""Follows the torch functions of a forward pass, and knows what each tensor is."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnrmt.errors import InputError
from nnrmt.theory.limits.reading import operations
from nnrmt.theory.limits.reading.book import Book, Call, Place
from nnrmt.theory.limits.reading.values import (
    Entries,
    Fixed,
    Refusal,
    Unreadable,
    Value,
    tensors_in,
)

# These tell nothing of a tensor's values, or make a new tensor from its shape and dtype alone.
_FACTS = """base device dim dtype element_size format get_device grad_fn is_complex is_contiguous
    is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mps is_nested is_sparse
    itemsize layout len nbytes ndim ndimension nelement numel repr requires_grad shape size stride
    version full_like ones_like zeros_like new_full new_ones new_tensor new_zeros"""
# And these take only the shape or the dtype of their second tensor.
_CONFORMING = "to type_as view_as reshape_as expand_as"


class Reader(TorchFunctionMode):
    """While active, gives each result a `Value`, and adds the nodes of hidden ones to the book.

    `place` tells which module is running.
    """

    def __init__(self, book: Book, place: Callable[[], Place]) -> None:
        super().__init__()
        self._book, self._place = book, place
        self._known: dict[int, tuple[Tensor, Value]] = {}  # a tensor that is held keeps its id
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._known[id(tensor)] = tensor, value
        self._by_storage[_storage(tensor)].append(tensor)

    def value(self, tensor: Tensor) -> Value:
        """A tensor that no call has made is a buffer or a constant."""
        if id(tensor) not in self._known:
            if tensor.grad_fn or torch.func.debug_unwrap(tensor) is not tensor:
                raise InputError(
                    f"{self._place().described} uses a tensor from torch.func, or one that was "
                    "derived from a parameter before the forward pass. Write it with plain calls "
                    "inside forward."
                )
            self.bind(tensor, Fixed(frozenset([id(tensor)]), Entries(tensor.shape)))
        return self._known[id(tensor)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        if name.strip("_") in _FACTS.split():
            return func(*args, **kwargs)
        operands = [t for t in tensors_in((args, kwargs)) if not t.is_inference()]
        versions = [tensor._version for tensor in operands]
        if kwargs.get("inplace") or name.endswith("_") or name == "setitem":
            value = self.value(self._read_on_a_copy(name.rstrip("_"), func, args, kwargs))
            result, target = func(*args, **kwargs), args[0]
        else:
            result, target, value = self._read(name, func, args, kwargs), None, None
        for tensor, version in zip(operands, versions, strict=True):
            if tensor._version != version:
                self._overwrite(tensor, name)
        if target is not None and value is not None:
            self.bind(target, value)
        return result

    def _read_on_a_copy(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if kwargs.get("inplace"):
            return self._read(name, func, args, kwargs | {"inplace": False})
        return self._read(name, _on_a_copy(func), args, kwargs)

    def _read(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call that leaves its arguments as they are."""
        tensors = args[:1] if name in _CONFORMING.split() else tensors_in((args, kwargs))
        values = {id(tensor): self.value(tensor) for tensor in tensors}
        call = Call(self._book, self._place(), name, func, tuple(args), kwargs, values)
        try:
            if composite := operations.composite_for(call):
                with self:
                    if (result := call.through(composite)) is not NotImplemented:
                        return result
            call.result = func(*args, **kwargs)
            found = operations.values_of(call)
        except Refusal as refusal:
            call.result = func(*args, **kwargs)
            found = [Unreadable(f"{call.place.described} {refusal}")] * len(call.results)
        if not call.results:
            _check_no_leak(call)
        for tensor, value in zip(call.results, found, strict=True):
            self.bind(tensor, value)
        return call.result

    def _overwrite(self, tensor: Tensor, name: str) -> None:
        """Forgets every tensor that shares memory with one that has been written to."""
        lost = Unreadable(
            f"{self._place().described} changes a tensor in place with {name}, through a view or "
            "out=, and uses it afterwards. Assign the result to a new name instead."
        )
        for alias in self._by_storage.pop(_storage(tensor), []):
            self._known[id(alias)] = alias, lost


def _check_no_leak(call: Call) -> None:
    """A value that leaves torch may steer the rest of the pass, for these samples only."""
    for value in call.values.values():
        if isinstance(value, Unreadable):
            raise InputError(value.reason)
        if not isinstance(value, Fixed):
            raise InputError(
                f"{call.place.described} calls {call.name} on a tensor that depends on x, as an "
                "`if`, .item() or .numpy() does, and what follows from that cannot be seen. Keep "
                "the values in tensors, as with torch.where."
            )


@functools.cache
def _name_of(func: Any) -> str:
    """The name of a function, a method, an operator or a property. In place it ends in _."""
    name = getattr(func, "__name__", str(func))
    name = func.__self__.__name__ if name in ("__get__", "__set__") else name
    return name.strip("_") if name.endswith("__") else name.lstrip("_")


@functools.cache
def _on_a_copy(func: Callable[..., Any]) -> Callable[..., Tensor]:
    def pure(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        func(copy := tensor.clone(), *args, **kwargs)
        return copy

    return pure


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)
