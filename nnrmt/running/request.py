"""A `Request` is all that a run is asked to do, and a `Job` is a request with a folder to fill."""

import contextlib
import platform
import re
import signal
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from types import FrameType
from typing import Any

import nnrmt
from nnrmt.data.task import noted_task
from nnrmt.errors import InputError, cause_of
from nnrmt.reporting.folders import FIGURE_NAME, figure_names, publish, require_free_for_a_run
from nnrmt.reporting.locks import locked
from nnrmt.reporting.record import (
    RECORD,
    Launch,
    Record,
    is_complete,
    leaves,
    read_record,
    record_text,
    sources,
)
from nnrmt.running.config import Config, base
from nnrmt.running.fingerprint import changed, digests, fingerprint

_MOST_JOBS_WITH_FIGURES = 24
_SCHEDULERS_SIGNALS = ("SIGUSR1", "SIGUSR2", "SIGTERM")
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


@dataclass(frozen=True)
class Request:
    """A whole config, with where it came from.

    cwd: the folder that the config's paths and plug-ins are relative to.
    choices: the option chosen in each config group.
    overridden: the keys that the user set.
    stored_task: how an earlier run read the same labels, which stands in for `data.task=auto`.
    """

    config: Config
    cwd: Path
    choices: Mapping[str, str | None] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()
    stored_task: str = "auto"

    @classmethod
    def stored(cls, record: Record, folder: Path) -> "Request":
        """The request of a stored run of any format, on the device and the back end that it had."""
        if objects := record.get("objects"):
            raise InputError(
                f"that run took its {', '.join(objects)} from Python, and {folder} does not hold "
                "them: call nnrmt.run again."
            )
        machine = {key: record[key] for key in ("device", "backend") if key in record}
        config = _upgraded(record["config"]) | machine
        # The files are where the run was started or, if its folder has moved, here.
        homes = [*filter(Path.is_dir, [(folder.resolve() / record["cwd"]).resolve(), Path.cwd()])]

        def differences(home: Path) -> list[str]:
            is_exhaustive = record["format_version"] > 1  # format 1 missed a plug-in's `name`
            new = digests(config, home).keys() - sources(record) if is_exhaustive else ()
            return sorted([*changed(sources(record), home), *new])

        for home in homes:
            if not differences(home):
                task = noted_task(record.get("notes", ()))
                return cls(config, home, record["choices"], tuple(record["overridden"]), task)
        raise InputError(
            f"{', '.join(differences(homes[0]))} changed or moved since that run: "
            "restore it, or start a new run."
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint(_described(self.config), self.cwd)

    @property
    def inputs(self) -> list[Path]:
        """The data files, checkpoints and plug-in sources that the config names."""
        return [self.cwd / name for name in digests(_described(self.config), self.cwd)]

    @property
    def studies(self) -> list[str]:
        """The names of its studies, as far as they can be told before the config is checked."""
        return _names_in(self.config.get("study"))

    def is_done_in(self, folder: Path) -> bool:
        """Whether the folder holds the results of this very request, whole."""
        record = read_record(folder)
        is_same = is_complete(folder, record) and record["fingerprint"] == self.fingerprint
        return is_same and not changed(record.get("imported", {}), self.cwd)

    def record(self) -> Record:
        """The part of run.json that is known before the run."""
        config = _described(self.config)
        objects = [key for key, value in leaves(self.config).items() if _holds_object(value)]
        libraries = {name: version(name) for name in ("torch", "numpy", "scipy")}
        return {
            "status": "running",
            "started": datetime.now(UTC).isoformat(),
            "config": config,
            "objects": [key.removesuffix("._target_") for key in objects],
            "choices": dict(self.choices),
            "overridden": self.overridden,
            "swept": (),
            "cwd": str(self.cwd),
            "fingerprint": self.fingerprint,
            "files": digests(config, self.cwd),
            "versions": {"python": platform.python_version(), "nnrmt": nnrmt.__version__}
            | libraries,
        }


@dataclass(frozen=True)
class Job:
    """A request with the absolute path of its folder, and its sweep if it has one.

    companions: the text of any other files that belong to the run, by their paths in the folder.
    """

    request: Request
    folder: Path
    launch: Launch = field(default_factory=Launch)
    companions: Mapping[str, str] = field(default_factory=dict)

    def require_free_folder(self) -> None:
        """Refuse, before any work, a folder where the job would replace a file of the user's."""
        names = _names_in(self.request.config.get("figure")) or self.request.studies
        stems = (path.stem for path in self.folder.glob("figures/*_panel_*"))
        names += [stem for stem in stems if stem.rpartition("_panel_")[0] in names]
        files = [*figure_names(names if self._draws else ()), *self.companions]
        require_free_for_a_run(self.folder, files, self.request.inputs)

    def run(self, worker: int = 0) -> str:
        """Write the folder, and return the summary to print. `worker` picks the GPU.

        An earlier run's results stay whole until this one has its own.
        """
        from nnrmt.running.execute import execute  # which takes a `Request` from this module

        with locked(self.folder), self._recorded(), _running_out_of_memory(), _stoppable():
            outputs = execute(self.request, worker)
            outputs.record["swept"] = self.launch.swept
            outputs.write(self.folder, self._draws, self.companions)
        return outputs.summary()

    @property
    def _draws(self) -> bool:
        figures = self.request.config.get("figures")
        return self.launch.jobs <= _MOST_JOBS_WITH_FIGURES if figures == "auto" else bool(figures)

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        """Keep the job's status in run.json, unless that would hide an earlier run's results.

        In a sweep, earlier results are not this job's own, and must not pass for them.
        """
        if is_complete(self.folder, read_record(self.folder)) and not self.launch.stamp:
            yield
            return
        record: Record = self.request.record() | {"swept": self.launch.swept}
        try:
            publish(self.folder, {**self.companions, RECORD: record_text(self.folder, record)})
            yield
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            cause = str(error) if isinstance(error, Stopped) else cause_of(error)
            record |= {"status": status, "error": cause}
            with contextlib.suppress(OSError):  # the disk may be full
                publish(self.folder, {RECORD: record_text(self.folder, record)})
            raise


class Stopped(KeyboardInterrupt):
    """The scheduler has stopped the job. Its cause is what the launcher's signal handler raised."""


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Turn what a launcher raises at a time-out or a requeueing into an interruption.

    A signal's handler raises at whatever line is running, where an ordinary error would be taken
    for a fault of the user's function, or for a reason to try another route.
    """
    is_main = threading.current_thread() is threading.main_thread()
    signals = (each for each in signal.Signals if each.name in _SCHEDULERS_SIGNALS and is_main)
    handlers = {each: found for each in signals if callable(found := signal.getsignal(each))}

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            handlers[signal.Signals(number)](number, frame)
        except SystemExit as error:
            raise Stopped("the scheduler stopped it") from error
        except Exception as error:
            raise Stopped("it ran out of time: raise hydra.launcher.timeout_min") from error

    for each in handlers:
        signal.signal(each, handle)
    try:
        yield
    finally:
        for each, handler in handlers.items():
            signal.signal(each, handler)


@contextlib.contextmanager
def _running_out_of_memory() -> Iterator[None]:
    """Turn torch's RuntimeError for a lack of memory, in any device's words, into a MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if not _OUT_OF_MEMORY.search(text := str(error)):
            raise
        if re.search("CUDA|CUBLAS|CUSOLVER|CUDNN", text):
            raise MemoryError(
                "the GPU ran out of memory: choose a smaller size, or device=cpu."
            ) from None
        raise MemoryError("out of memory: choose a smaller size.") from None


def _names_in(config: Any) -> list[str]:
    """The `name` or names in a part of a config that is not yet checked, if fit for a file."""
    named = config.get("name", []) if isinstance(config, dict) else []
    names = map(str, named if isinstance(named, list) else [named])
    return list(filter(FIGURE_NAME.fullmatch, names))


def _upgraded(config: Config) -> Config:
    """A stored config with the keys that came later. The groups fill in their own when they run."""
    data = config["data"]
    if data.get("name") == "file" and "_target_" not in data and "keep_columns" not in data:
        data = data | {"keep_columns": "all"}  # format 1 took every column for a feature
    return base() | config | {"data": data}


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float | None)


def _holds_object(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_object, value.values() if isinstance(value, dict) else value))
    return not _is_plain(value)


def _described(value: Any) -> Any:
    """A config with each Python object, such as a module or an array, replaced by its name."""
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_described, value))
    return value if _is_plain(value) else f"<{getattr(value, '__name__', type(value).__name__)}>"
