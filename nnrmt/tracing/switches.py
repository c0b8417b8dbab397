"""The global switches of torch under which a model is measured. Each is put back as it was."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

_CUDNN: Any = torch.backends.cudnn
_PRECISIONS: list[Any] = [torch.backends, _CUDNN, _CUDNN.conv, _CUDNN.rnn]  # from the root down


@contextmanager
def without_tf32() -> Iterator[None]:
    """Turns off cuDNN's TF32, which keeps three digits and is on by default.

    A switch that was never set follows its parent, and no value that can be written does so. Hence
    they are taken from the root down, and only those that do not follow are written.
    """
    before = _precisions(), _old_switch()
    try:
        with ExitStack() as undo:
            for switch in _PRECISIONS:
                if switch.fp32_precision != "ieee":
                    undo.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                    switch.fp32_precision = "ieee"
            yield
    finally:
        if (_precisions(), _old_switch()) != before:  # the model has written some itself
            _CUDNN.allow_tf32 = "tf32" in before[0][2:]
            for switch, value in zip(_PRECISIONS, before[0], strict=True):
                switch.fp32_precision = value


def mends_old_switch(error: RuntimeError) -> bool:
    """Whether `error` came from reading `cudnn.allow_tf32`, which is then turned off as well.

    `cudnn.flags` reads that switch, and torch refuses to while it disagrees with the new ones.
    """
    is_ours = set(_precisions()) == {"ieee"} and _old_switch() is None
    if is_cause := is_ours and "allow_tf32" in str(error):
        _CUDNN.allow_tf32 = False
    return is_cause


def _precisions() -> list[str]:
    return [switch.fp32_precision for switch in _PRECISIONS]


def _old_switch() -> bool | None:
    with suppress(RuntimeError):
        return _CUDNN.allow_tf32
    return None


def plain_attention() -> AbstractContextManager[Any]:
    """A context in which attention is made of matrix products and a softmax.

    The fused kernels have no second derivative, and under `vmap` they loop over the samples, or
    fail on a mask that the samples share.
    """
    return sdpa_kernel(SDPBackend.MATH)


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Turns off the kernels that have no second derivative: fused attention and cuDNN's RNNs."""
    was_enabled, _CUDNN.enabled = _CUDNN.enabled, False
    try:
        with plain_attention():
            yield
    finally:
        _CUDNN.enabled = was_enabled
