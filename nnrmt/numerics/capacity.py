"""How much more memory this process may take, and the refusal of work that needs more."""

import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from nnrmt.errors import InputError

_PROCESS, _GROUPS = Path("/proc/self"), Path("/sys/fs/cgroup")
_CPU = torch.device("cpu")
_TRIFLE = 1e6  # bytes, which are quicker to take than to ask for


def require_memory(
    size: float, cause: str, device: torch.device = _CPU, remedy: str = "choose a smaller size"
) -> None:
    """Refuse work of `size` more bytes that cannot fit. `cause` gives the sizes, as in "n=1000"."""
    if not fits_in_memory(size, device):
        raise InputError(
            f"{cause} needs about {size / 1e9:,.1f} GB of memory and {device} has "
            f"{free_memory(device) / 1e9:,.1f} GB left: {remedy}."
        )


def fits_in_memory(size: float, device: torch.device = _CPU) -> bool:
    """Whether `require_memory` would allow work of `size` bytes."""
    return size <= _TRIFLE or size <= free_memory(device)


def free_memory(device: torch.device) -> float:
    """The bytes that are free on a GPU, or else that the tightest limit on the process leaves.

    On the CPU other processes do not count, so that a run takes the same route on a busy machine.
    """
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if sys.platform == "win32":
        return math.inf
    page = os.sysconf("SC_PAGE_SIZE")
    installed = page * os.sysconf("SC_PHYS_PAGES")
    if not (_PROCESS / "statm").exists():
        return installed
    mapped, resident = (page * int(pages) for pages in (_PROCESS / "statm").read_text().split()[:2])
    return max(min(min([installed, *_group_limits()]) - resident, _address_limit() - mapped), 0)


@functools.cache
def reuse_freed_memory() -> None:
    """Spares a loop on the CPU the page faults of getting its temporaries anew in every turn.

    glibc hands freed memory back to the system, but for twice the largest block that the process
    has freed so far, of at most 32 MiB. So one such block is taken and freed, and never touched.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device=_CPU)


def _address_limit() -> float:
    """The limit on the address space, which `ulimit -v` sets."""
    import resource  # which Windows lacks

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit


def _group_limits() -> Iterator[int]:
    """The memory limits of the control group and its parents, which Slurm and containers set."""
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            root, file = _GROUPS, "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            root, file = _GROUPS / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        limits = (_text(root / each / file).strip() for each in (group, *group.parents))
        yield from map(int, filter(str.isdigit, limits))


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""
