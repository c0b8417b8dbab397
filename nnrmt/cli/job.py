"""One run of the command line, which leaves a record in its folder however it ends."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

from nnrmt.errors import cause_of
from nnrmt.reporting.record import is_complete, read_record, write_record
from nnrmt.reporting.results import Launch
from nnrmt.running.request import Request

_MOST_JOBS_WITH_FIGURES = 24


@dataclass(frozen=True)
class Job:
    """A request with the absolute path of its folder, and its place in a sweep if it has one."""

    request: Request
    folder: Path
    launch: Launch = field(default_factory=Launch)
    number: int = 0

    @property
    def is_done(self) -> bool:
        """Whether the folder holds this very job, whole."""
        record = read_record(self.folder)
        return (
            is_complete(self.folder, record) and record["fingerprint"] == self.request.fingerprint
        )

    def run(self) -> str:
        """Write the folder, and return the summary to print.

        An earlier run's results stay whole until this one has its own.
        """
        from nnrmt.running.execute import execute  # only a job that runs has to load torch

        record = self.request.record() | {"swept": self.launch.swept}
        is_overwriting = (
            is_complete(self.folder, read_record(self.folder)) and not self.launch.stamp
        )
        figures = self.request.config.get("figures")
        draw = self.launch.jobs <= _MOST_JOBS_WITH_FIGURES if figures == "auto" else bool(figures)
        try:
            if not is_overwriting:
                write_record(self.folder, record)
            outputs = execute(self.request, self.number)
            outputs.record["swept"], is_overwriting = self.launch.swept, False
            outputs.write(self.folder, draw)
        except BaseException as error:
            if not is_overwriting:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                with contextlib.suppress(OSError):  # the disk may be full
                    write_record(self.folder, record | {"status": status, "error": cause_of(error)})
            raise
        return outputs.summary()
