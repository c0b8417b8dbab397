"""What torch.cuda and torch.mps answer while the pretend GPU is plugged in."""

import contextlib
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # the optimisers import it late, and it must see the true torch.cuda

from tests.devices.pretend.cards import Generator
from tests.devices.pretend.mode import PretendGpu

_STREAM = SimpleNamespace(is_capturing=lambda: False)  # under a CUDA build, Adam asks for it


@contextlib.contextmanager
def pretend_gpu(kind="cuda", *, memory=16e9, count=1):
    """`count` devices of this kind, "cuda" or "mps", with `memory` bytes each."""
    gpu = PretendGpu(kind, memory, count)
    with (
        patch.multiple(getattr(torch, kind), **(_cuda if kind == "cuda" else _mps)(gpu)),
        patch.object(torch, "Generator", Generator),
        patch.object(torch.accelerator, "current_stream", lambda device=None: _STREAM),
        patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False),
        gpu,
    ):
        yield


def _mps(gpu):
    return {
        "get_rng_state": lambda device=None: gpu.card(device).generator.get_state(),
        "set_rng_state": lambda state, device=None: gpu.card(device).generator.set_state(state),
        "manual_seed": lambda seed: gpu.card().generator.manual_seed(seed),
        "is_available": lambda: True,
        "device_count": lambda: len(gpu.cards),
        "synchronize": lambda device=None: None,
    }


def _cuda(gpu):
    def manual_seed_all(seed):
        for card in gpu.cards:
            card.generator.manual_seed(seed)

    def mem_get_info(device=None):
        card = gpu.card(device)
        return card.memory - card.allocated, card.memory

    def reset_peak_memory_stats(device=None):
        card = gpu.card(device)
        card.peak = card.allocated

    return _mps(gpu) | {
        "default_generators": tuple(card.generator for card in gpu.cards),
        "manual_seed_all": manual_seed_all,
        "device": gpu.selecting,
        "current_device": lambda: gpu.current,
        "get_device_name": lambda device=None: "a pretend GPU",
        "get_device_properties": lambda device=None: SimpleNamespace(
            total_memory=gpu.card(device).memory, major=8, minor=0
        ),
        "mem_get_info": mem_get_info,
        "memory_allocated": lambda device=None: gpu.card(device).allocated,
        "memory_reserved": lambda device=None: gpu.card(device).allocated,  # it caches nothing
        "max_memory_allocated": lambda device=None: gpu.card(device).peak,
        "reset_peak_memory_stats": reset_peak_memory_stats,
        "init": lambda: None,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda including_emulation=True: True,
        "is_current_stream_capturing": lambda: False,
    }
