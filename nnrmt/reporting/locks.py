"""One writer at a time in a folder, by a lock that never outlives its process for long.

Where the file system has no `flock`, as on some Lustre mounts, the lock is a lease: a file that
its holder keeps touching, and that another process takes over once the touching has stopped.
"""

import contextlib
import errno
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

_LOCK, _LEASE = ".nnrmt_lock", ".nnrmt_lease"
_LEASE_SECONDS = 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(folder: Path, seconds: float) -> BaseFileLock:
    """The folder's lock, held. Raises `Timeout` after `seconds`, unless they are negative."""
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    lock: BaseFileLock = FileLock(folder / _LOCK, is_singleton=True, fallback_to_soft=False)
    try:
        lock.acquire(timeout=seconds)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = SoftFileLease(folder / _LEASE, lease_duration=_LEASE_SECONDS, is_singleton=True)
        lock.acquire(timeout=seconds)
    return lock


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process or thread writes here."""
    try:
        lock = acquire(folder, 1)
    except Timeout:
        print(f"nnrmt: waiting for another run to finish in {folder}", file=sys.stderr, flush=True)
        lock = acquire(folder, -1)
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    """Whether a process is writing here."""
    with contextlib.suppress(FileNotFoundError):
        return time.time() - (folder / _LEASE).stat().st_mtime < _LEASE_SECONDS
    try:
        if (folder / _LOCK).exists():
            with FileLock(folder / _LOCK, timeout=0, fallback_to_soft=False):
                pass
    except OSError as error:
        return isinstance(error, Timeout)
    return False
