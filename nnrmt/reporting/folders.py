"""Writing a folder: all files or none, and never over a file of the user's.

A folder's manifest holds the CRC-32 of each file that nnrmt wrote there. Only a file that still
has that checksum is ever replaced or removed.
"""

import contextlib
import json
import os
import re
import secrets
import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path, PurePath

from nnrmt.errors import InputError
from nnrmt.reporting.locks import is_locked, locked
from nnrmt.reporting.record import (
    ARRAYS,
    LAUNCH,
    RECORD,
    RESULTS,
    SUMMARY,
    SWEEP_CONFIG,
    Launch,
    read_record,
)

Content = bytes | str

EVENTS = "events.out.tfevents.{}.nnrmt"
FIGURE_NAME = re.compile(r"\w[\w.-]{0,99}")
_HYDRA_FILES = ("config.yaml", "hydra.yaml", "overrides.yaml")
_MANIFEST, _DRAFT = ".nnrmt.json", ".part"
_JOB_NAME = re.compile(r".+-[0-9a-f]{10}")  # which ends in the job's fingerprint


def figure_names(figures: Iterable[str]) -> list[str]:
    """The files of these figures, by their paths in a folder."""
    return [f"figures/{figure}.{kind}" for figure in figures for kind in ("png", "pdf")]


def written_in(folder: Path) -> dict[str, int]:
    """The checksum of each file that nnrmt wrote here and that nothing has changed since."""
    try:
        manifest = dict(json.loads((folder / _MANIFEST).read_bytes()))
    except (OSError, ValueError, TypeError):
        return _checksums(folder, [*_named_by_a_run(folder), *_named_by_a_sweep(folder)])
    return dict(_checksums(folder, manifest).items() & manifest.items())


def holds_a_sweep(folder: Path) -> bool:
    """Whether the folder is that of a sweep, or of one of a sweep's jobs."""
    return Launch.read(folder).is_known or not written_in(folder).keys().isdisjoint(
        [SWEEP_CONFIG, SUMMARY]
    )


def job_folders(sweep: Path) -> list[Path]:
    """The folders of a sweep's jobs, however damaged, and no others that may lie among them."""
    paths = {file.parent for name in (RECORD, LAUNCH) for file in sweep.glob(f"*/{name}")}
    return [
        path
        for path in sorted(paths)
        if is_a_job(path) or ((path / RECORD).exists() and RECORD in written_in(path))
    ]


def is_a_job(folder: Path) -> bool:
    """Whether a sweep made the folder for one job, so that whatever it holds is that job's."""
    is_claimed = Launch.read(folder).is_known and not (folder / SWEEP_CONFIG).exists()
    return is_claimed or bool(_JOB_NAME.fullmatch(folder.name))


def require_free_for_a_run(folder: Path, names: Iterable[str], inputs: Collection[Path]) -> None:
    """Refuse a folder where a run with these further files would cost the user a file."""
    if holds_a_sweep(folder):
        raise InputError(f"{folder} belongs to a sweep: give another folder.")
    # An event file's name is ours alone, but the folder that it goes in must be one.
    events = [f"{role}/{EVENTS.format('')}" for role in ("predicted", "limit")]
    require_free(folder, [RESULTS, ARRAYS, RECORD, *names, *events], inputs)


def require_free_for_a_sweep(folder: Path, names: Iterable[str], inputs: Collection[Path]) -> None:
    """Refuse a folder where a sweep with these further files would cost the user a file."""
    written = written_in(folder)
    if RECORD in written:
        raise InputError(f"{folder} holds a single run: give another folder.")
    is_launched = Launch.read(folder).is_known or SWEEP_CONFIG in written
    # A run.json is not written, but it would make the folder read as a single run.
    own = [RESULTS, SUMMARY, SWEEP_CONFIG, RECORD, *[LAUNCH] * (not is_launched)]
    require_free(folder, [*own, *names], inputs)


def require_free(folder: Path, names: Collection[str], inputs: Collection[Path] = ()) -> None:
    """Refuse if one of these files is there and is the user's, or if an input would be replaced."""
    with locked(folder) if is_locked(folder) else contextlib.nullcontext():
        written = written_in(folder)
        foreign = [folder / n for n in names if n not in written and os.path.lexists(folder / n)]
    above = {parent for name in names for parent in (folder / name).parents}
    if blocking := [path for path in above if path.exists() and not path.is_dir()]:
        raise InputError(
            f"{blocking[0]} is a file, and nnrmt needs a folder there: move it, or give another "
            "folder."
        )
    read = {path.resolve() for path in inputs}
    if lost := [folder / name for name in [*names, *written] if (folder / name).resolve() in read]:
        raise InputError(f"{lost[0]} is an input of this run: give another folder for its results.")
    if foreign:
        raise InputError(
            f"{', '.join(map(str, foreign))} would be replaced, and nnrmt did not write what is "
            "there: move it away, or give another folder."
        )


def publish(folder: Path, files: Mapping[str, Content], stale: Collection[str] = ()) -> None:
    """Write the files, remove the stale ones, and list the change in the manifest, all or nothing.

    The last of the files is the seal: a process that is killed on the way leaves it absent.
    """
    contents = {name: c.encode() if isinstance(c, str) else c for name, c in files.items()}
    with locked(folder):
        manifest = {name: crc for name, crc in written_in(folder).items() if name not in stale}
        manifest |= {name: zlib.crc32(content) for name, content in contents.items()}
        seal = dict([contents.popitem()])
        change = dict.fromkeys(stale) | contents | {_MANIFEST: json.dumps(manifest).encode()}
        change = {name: content for name, content in change.items() if name not in seal} | seal
        _write_together({folder / name: content for name, content in change.items()})


def claim(folder: Path, launch: Launch) -> None:
    """Mark the folder of a sweep or of a job as wanted by this command."""
    with locked(folder):
        draft = _beside(folder / LAUNCH)
        try:
            _write(draft, launch.text().encode())
            draft.replace(folder / LAUNCH)
        finally:
            draft.unlink(missing_ok=True)


def _named_by_a_run(folder: Path) -> list[str]:
    """In a folder without a manifest, the files that its run.json shows to be a run's."""
    record = read_record(folder)
    names = [f".hydra/{name}" for name in _HYDRA_FILES] * _is_our_config(
        folder / ".hydra/hydra.yaml"
    )
    if "config" not in record:
        return names
    for name, size in record.get("sizes", {}).items():
        if (folder / name).is_file() and (folder / name).stat().st_size == size:
            checksum = record.get("checksum") if name == RESULTS else None
            names += [name] * (checksum in (None, _checksums(folder, [name]).get(name)))
    runs = (folder, folder / "predicted", folder / "limit")
    events = (path.relative_to(folder) for run in runs for path in run.glob(EVENTS.format("*")))
    return [RECORD, *names, *figure_names(record.get("figures", [])), *map(Path.as_posix, events)]


def _named_by_a_sweep(folder: Path) -> list[str]:
    """In a folder without a manifest, the files whose content shows them to be a sweep's."""
    names = [SWEEP_CONFIG] * _is_our_config(folder / SWEEP_CONFIG)
    names += [SUMMARY] * _holds(folder / SUMMARY, rb"(?m)^\d+ job\(s\) complete, \d+ not\.$")
    if not names:
        return []
    names += [RESULTS] * _holds(folder / RESULTS, rb"\Astudy,kernel,quantity,width,ridge,step,")
    for job in job_folders(folder):
        for study, quantities in read_record(job).get("headlines", {}).items():
            names += figure_names(f"summary_{study}_{quantity}" for quantity in quantities)
    return names


def _is_our_config(path: Path) -> bool:
    """The user's own Hydra application writes files of the same names, without our resolvers."""
    return _holds(path, rb"\$\{nnrmt_")


def _holds(path: Path, pattern: bytes) -> bool:
    return path.is_file() and bool(re.search(pattern, path.read_bytes()))


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, int]:
    """The CRC-32 of each of these files that is there. A name cannot lead out of the folder."""
    inside = (n for n in set(names) if not PurePath(n).anchor and ".." not in PurePath(n).parts)
    return {n: zlib.crc32((folder / n).read_bytes()) for n in inside if (folder / n).is_file()}


def _write_together(files: Mapping[Path, bytes | None]) -> None:
    """Write these files, and remove those given as None. If that fails, none of them has changed.

    The last is the first to go and the last to come, so a process that is killed between two
    renamings leaves it absent.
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


def _beside(path: Path) -> Path:
    """A name with nothing of the final one, so that no reader can take it for a result."""
    return path.with_name(f".{secrets.token_hex(6)}{_DRAFT}")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _move_back(source: Path, target: Path) -> None:
    if not source.exists():
        target.replace(source)
