"""Files that are either whole or absent, and folders that have one writer at a time."""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

Content = bytes | str

_LOCK, _DRAFT = ".lock", ".part"


def write_atomically(path: Path, content: Content) -> None:
    draft = _beside(path)
    try:
        _write(draft, content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_together(files: Mapping[Path, Content | None]) -> None:
    """Write these files, and remove those given as None. If that fails, none of them has changed.

    The last is the first to go and the last to come, so a process that is killed between two
    renamings leaves it absent. Call it with the folder `locked`.
    """
    for folder in {path.parent for path in files}:
        for leftover in folder.glob(f".{'[0-9a-f]' * 12}{_DRAFT}"):
            leftover.unlink()
    drafts = {_beside(path): path for path, content in files.items() if content is not None}
    earlier = {path: _beside(path) for path in reversed([*files]) if path.is_file()}
    with contextlib.ExitStack() as undo:
        for draft, path in drafts.items():
            undo.callback(draft.unlink, missing_ok=True)
            _write(draft, files[path] or b"")
        for source, target in [*earlier.items(), *drafts.items()]:
            undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()
    for path in earlier.values():
        path.unlink()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Wait until no other process or thread writes here. The lock ends with its process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / _LOCK, is_singleton=True)
    try:
        held = lock.acquire(timeout=1)
    except Timeout:
        print(f"nnrmt: waiting for another run to finish in {folder}", file=sys.stderr, flush=True)
        held = lock.acquire()
    with held:
        yield


def is_locked(folder: Path) -> bool:
    if not (folder / _LOCK).exists():
        return False
    try:
        with FileLock(folder / _LOCK, timeout=0):
            return False
    except Timeout:
        return True


def _beside(path: Path) -> Path:
    """A name with nothing of the final one, so that no reader can take it for a result."""
    return path.with_name(f".{secrets.token_hex(6)}{_DRAFT}")


def _write(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        target.replace(source)
