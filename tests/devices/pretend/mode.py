"""Sees every call to torch, runs it on the CPU, and marks where its result would live."""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from nnrmt.numerics.samples import tensors_in
from tests.devices.pretend.cards import Card, card_of
from tests.devices.pretend.kernels import launch
from tests.devices.pretend.rules import card_for

_SHARING = {torch.as_tensor, torch.asarray}  # on the CPU their result may be their argument
_CONVERSIONS = {*_SHARING, torch.tensor}
_WHEREABOUTS = {
    Tensor.device.__get__: lambda device: device,
    Tensor.is_cpu.__get__: lambda device: False,
    Tensor.is_cuda.__get__: lambda device: device.type == "cuda",
    Tensor.is_mps.__get__: lambda device: device.type == "mps",
    Tensor.get_device: lambda device: device.index,
}


class PretendGpu(TorchFunctionMode):
    def __init__(self, kind, memory, count):
        super().__init__()
        self.kind, self.current = kind, 0
        self.cards = [Card(torch.device(kind, index), memory) for index in range(count)]

    def card(self, device=None):
        """The card that `device` names, by default the current one, or None for the CPU."""
        if device is None or isinstance(device, int):
            return self.cards[self.current if device is None else device]
        device = torch.device(device)
        return self.card(device.index) if device.type == self.kind else None

    @contextlib.contextmanager
    def selecting(self, device):
        before = self.current
        if device != -1:
            self.current = self.card(device).device.index
        try:
            yield
        finally:
            self.current = before

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _WHEREABOUTS and (card := card_of(args[0])):
            return _WHEREABOUTS[func](card.device)
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func in (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as):
            return self._moved(name, *args, **kwargs)
        card = self._target(func, name, args, kwargs)
        if func in _SHARING and card is not _card_of_data(args[0]):
            return _placed(func(*args, **kwargs | {"device": "cpu"}).clone(), card)
        if card and (kwargs.get("device") is not None or func in _device._device_constructors()):
            kwargs = kwargs | {"device": "cpu"}
        _check_generator(name, kwargs.get("generator"), card)
        if card is None:
            return func(*args, **kwargs)
        result = launch(card, name, func, args, kwargs)
        if func is torch.autograd.grad:  # each gradient goes where its input is
            return tuple(map(_placed, result, map(card_of, tensors_in(args[1]))))
        return _placed(result, card)

    def _target(self, func, name, args, kwargs):
        """The card that is to hold the result."""
        device = kwargs.get("device")
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # that of torch.set_default_device
            if device is None:
                return _card_of_data(args[0]) if func in _CONVERSIONS else None
        if device is not None:
            return self.card(device)
        return card_for(name, args, list(tensors_in([args, kwargs])))

    def _moved(self, name, tensor, *args, copy=False, **kwargs):
        source = card_of(tensor)
        if name == "cpu":
            target, dtype = None, None
        elif name == "cuda":
            target, dtype = self.card(args[0] if args else kwargs.get("device")), None
        elif args and isinstance(args[0], Tensor):
            target, dtype = card_of(args[0]), args[0].dtype
        else:
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            target = source if device is None else self.card(device)
        if source:
            source.require(dtype)
        layout = kwargs.get("memory_format", torch.preserve_format)
        copy = copy or target is not source
        return _placed(tensor.to(dtype or tensor.dtype, copy=copy, memory_format=layout), target)


def _card_of_data(data):
    return card_of(data) if isinstance(data, Tensor) else None


def _placed(result, card):
    for tensor in tensors_in(result) if card else ():
        card.hold(tensor)
    return result


def _check_generator(name, generator, card):
    kind = card.device.type if card else "cpu"
    if generator is not None and generator.device.type != kind:
        raise RuntimeError(f"{name}: Expected a '{kind}' device type for generator")
