"""A pretend device, with its memory and its random stream, and the tensors that live on it."""

import contextlib
import weakref

import torch
from torch._C import _functorch


class Generator(torch.Generator):
    """One that says that it is on `device`. As on a real GPU, a seed gives other numbers there."""

    device = None

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator

    def manual_seed(self, seed):
        return super().manual_seed(seed if self.device.type == "cpu" else seed ^ 0x5EED)


class Card:
    """`allocated` and `peak` count the bytes of the tensors that Python has been handed."""

    def __init__(self, device, memory):
        self.device, self.memory = device, int(memory)
        self.allocated = self.peak = 0
        self.generator = Generator(device).manual_seed(0)

    def require(self, dtype):
        if self.device.type == "mps" and dtype in (torch.float64, torch.complex128):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    def hold(self, tensor):
        """The mark goes on the storage, so that every view of it is here too."""
        self.require(tensor.dtype)
        storage = _storage(tensor)
        if hasattr(storage, "card"):
            return
        size = storage.nbytes()
        if self.allocated + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.card = self
        self._count(size)
        weakref.finalize(storage, self._count, -size)

    @contextlib.contextmanager
    def drawing(self):
        """The CPU's kernels draw from this card's stream, and leave the CPU's as it was."""
        host = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(host)

    def _count(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)


def card_of(tensor):
    """None for a tensor on the CPU."""
    return getattr(_storage(tensor), "card", None)


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        if tensor.layout is torch.sparse_csr:
            tensor = tensor.values()
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
