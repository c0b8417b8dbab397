"""Which of a sweep's processes this one is, so that no two share a GPU while another idles."""

import contextlib
import functools
import itertools
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout


def worker_number(sweep: Path) -> int:
    """The lowest that no other process of the sweep holds. It stays for all this one's jobs."""
    import torch

    return _claim(sweep)[0] if torch.cuda.device_count() > 1 else 0


@functools.lru_cache(maxsize=1)  # which keeps the lock alive
def _claim(sweep: Path) -> tuple[int, BaseFileLock]:
    for number in itertools.count():
        with contextlib.suppress(Timeout):
            (lock := FileLock(sweep / ".workers" / str(number))).acquire(timeout=0)
            break
    return number, lock
