"""One run of the command line, which leaves a record in its folder however it ends."""

import contextlib
import re
import signal
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nnrmt.errors import cause_of
from nnrmt.reporting.atomic import locked
from nnrmt.reporting.record import Record, is_complete, read_record, write_record
from nnrmt.reporting.results import Launch
from nnrmt.running.request import Request

_MOST_JOBS_WITH_FIGURES = 24
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|ALLOC_FAILED")


@dataclass(frozen=True)
class Job:
    """A request with the absolute path of its folder, and its sweep if it has one.

    companions: the text of any other files that belong to the run, by their paths in the folder.
    """

    request: Request
    folder: Path
    launch: Launch = field(default_factory=Launch)
    companions: Mapping[str, str] = field(default_factory=dict)

    def run(self, worker: int = 0) -> str:
        """Write the folder, and return the summary to print. `worker` picks the GPU.

        An earlier run's results stay whole until this one has its own.
        """
        from nnrmt.running.execute import execute  # only a job that runs has to load torch

        figures = self.request.config.get("figures")
        draw = self.launch.jobs <= _MOST_JOBS_WITH_FIGURES if figures == "auto" else bool(figures)
        with locked(self.folder), self._recorded(), _running_out_of_memory():
            outputs = execute(self.request, worker)
            outputs.record["swept"] = self.launch.swept
            outputs.write(self.folder, draw, self.companions)
        return outputs.summary()

    @contextlib.contextmanager
    def _recorded(self) -> Iterator[None]:
        """In a sweep, results that are not this job's own must not pass for them."""
        earlier = read_record(self.folder)
        if is_complete(self.folder, earlier) and not self.launch.stamp:
            yield
            return
        record: Record = self.request.record() | {"swept": self.launch.swept}
        record["figures"] = earlier.get("figures", [])  # which go once there are new results
        try:
            write_record(self.folder, record, self.companions)
            yield
        except BaseException as error:
            status = "interrupted" if is_interruption(error) else "failed"
            with contextlib.suppress(OSError):  # the disk may be full
                write_record(self.folder, record | {"status": status, "error": cause_of(error)})
            raise


def is_interruption(error: BaseException) -> bool:
    """Whether it is Ctrl-C, or an exit from a signal's handler, as when submitit requeues a job."""
    handlers = [getattr(signal.getsignal(each), "__code__", None) for each in signal.Signals]
    is_handled = any(f.f_code in handlers for f, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, KeyboardInterrupt) or (isinstance(error, SystemExit) and is_handled)


@contextlib.contextmanager
def _running_out_of_memory() -> Iterator[None]:
    """torch raises a RuntimeError for it, in words that depend on the device and the library."""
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
