"""A sweep's jobs: their folders, which of them are still to be run, and the running of one.

Each job of a grid is queued once, and none that has finished.
"""

import contextlib
import functools
import itertools
import re
import time
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from filelock import BaseFileLock, Timeout

from nnrmt.data.task import noted_task
from nnrmt.errors import AccuracyError, InputError
from nnrmt.reporting.folders import claim, is_a_job, job_folders, publish, require_free_for_a_sweep
from nnrmt.reporting.locks import acquire, is_locked, locked
from nnrmt.reporting.record import RESULTS, SWEEP_CONFIG, Launch, Record, look_up, read_record
from nnrmt.reporting.results import cell_of
from nnrmt.running.config import Config
from nnrmt.running.fingerprint import changed, fingerprint
from nnrmt.running.request import Job, Request, Stopped

_LONGEST_VALUE, _LONGEST_LABEL = 32, 120


@dataclass(frozen=True)
class Worker:
    """What a launcher calls for each job of a sweep, perhaps in another process.

    stored_tasks: how the sweep's finished jobs read their labels, by their data's fingerprint.
    """

    folder: Path
    launch: Launch
    stored_tasks: Mapping[str, str]

    def __call__(self, job: Job, number: int) -> None:
        request = job.request
        task = self.stored_tasks.get(_data_fingerprint(request.config, request.cwd), "auto")
        job = replace(job, request=replace(request, stored_task=task), launch=self.launch)
        _tell(number, self.launch, job.folder, self._run(job))

    def _run(self, job: Job) -> str:
        """Returns how it went. A failure goes to run.json and no further, so the others go on."""
        if not is_a_job(job.folder):  # then hydra.sweep.subdir names it, and it may be the user's
            job.require_free_folder()
        with locked(job.folder):
            claim(job.folder, self.launch)
            if job.request.is_done_in(job.folder):  # as by another command, while this one waited
                return "kept"
            start = time.perf_counter()
            try:
                job.run(worker_number(self.folder))
            except Stopped as stop:
                raise stop.__cause__ or stop from None  # by which the launcher knows its own doing
            except (Exception, SystemExit) as error:
                if not isinstance(error, InputError | AccuracyError | OSError | MemoryError):
                    traceback.print_exc()
                return "failed"
        return f"done in {time.perf_counter() - start:.1f} s"


def begin(
    folder: Path, grid: Sequence[Request | None], swept: tuple[str, ...], config: str, draw: bool
) -> tuple[Worker, list[int]]:
    """Take the folder for a sweep. Returns its worker, and the places in `grid` of the jobs to run.

    A job has no request yet if its config or its folder depends on its number. `config` is the
    text of multirun.yaml, and `draw` says whether the sweep will end with figures.
    """
    distinct: dict[str | int, int] = {}
    for index, request in enumerate(grid):
        distinct.setdefault(request.fingerprint if request else index, index)
    launch = Launch(datetime.now(UTC).isoformat(), swept, len(distinct))
    requests = [request for request in grid if request]
    _require_free(folder, requests, draw)
    with locked(folder):
        claim(folder, launch)
        publish(folder, {SWEEP_CONFIG: config}, stale=[RESULTS])  # no longer the whole sweep's

    records = {path: read_record(path) for path in job_folders(folder)}
    earlier = {record.get("fingerprint"): path for path, record in records.items()}
    queue, kept = [], 0
    for identity, index in distinct.items():
        # A job that an earlier command left running is queued, and waits for the outcome.
        if (request := grid[index]) and (path := earlier.get(identity)) and not is_locked(path):
            claim(path, launch)
            if request.is_done_in(path):
                _tell(kept, launch, path, "kept")
                kept += 1
                continue
        queue.append(index)
    return Worker(folder, launch, _stored_tasks(records.values(), Path.cwd())), queue


def job_name(request: Request, sweep: Path, swept: Collection[str]) -> str:
    """A job's folder: the swept values, for the reader, and the fingerprint that identifies it."""
    identity = request.fingerprint
    if earlier := next(sweep.glob(f"*-{identity}"), None):
        return earlier.name
    record = {"config": request.config, "choices": request.choices}
    pairs = (f"{_safe(key)}={_safe(look_up(record, key))}" for key in swept)
    return f"{','.join(pairs)[:_LONGEST_LABEL] or 'job'}-{identity}"


def worker_number(sweep: Path) -> int:
    """The lowest number that no other process of the sweep holds, which picks this one's GPU.

    It stays for all this process's jobs, so that no two share a GPU while another idles.
    """
    return _hold_a_number(sweep)[0] if torch.cuda.device_count() > 1 else 0


@functools.lru_cache(maxsize=1)  # which keeps the lock alive
def _hold_a_number(sweep: Path) -> tuple[int, BaseFileLock]:
    for number in itertools.count():
        with contextlib.suppress(Timeout):
            lock = acquire(sweep / ".nnrmt_workers" / f"number_{number}", 0)
            break
    return number, lock


def _require_free(folder: Path, requests: Sequence[Request], draw: bool) -> None:
    """Refuse a folder in which the summary of these jobs may replace a file of the user's.

    A summary figure is named after its study and a quantity, which is not known until a job ends.
    """
    studies = {study for request in requests for study in request.studies} if draw else ()
    patterns = (f"figures/summary_{s}_*.{kind}" for s in studies for kind in ("png", "pdf"))
    figures = [f"figures/{path.name}" for pattern in patterns for path in folder.glob(pattern)]
    inputs = {path for request in requests for path in request.inputs}
    require_free_for_a_sweep(folder, [*figures, *["figures/summary"] * draw], inputs)


def _stored_tasks(records: Collection[Record], cwd: Path) -> dict[str, str]:
    """A job that joins a sweep reads its labels as the finished jobs of any version did."""
    tasks = ((record, noted_task(record.get("notes", ()))) for record in records)
    return {
        _data_fingerprint(record["config"], cwd): task
        for record, task in tasks
        if task != "auto" and not changed(record["files"], cwd)
    }


def _data_fingerprint(config: Config, cwd: Path) -> str:
    return fingerprint({"data": config.get("data")}, cwd)


def _tell(number: int, launch: Launch, folder: Path, outcome: str) -> None:
    print(f"[{number + 1}/{launch.jobs}] {folder.name}: {outcome}", flush=True)


def _safe(value: Any) -> str:
    text = re.sub(r"[^A-Za-z0-9_.+-]+", "_", str(cell_of(value)).strip("[]"))
    return text[-_LONGEST_VALUE:].lstrip(".")
