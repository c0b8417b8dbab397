"""One run, from its config to a whole folder."""

import contextlib
import os
import platform
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import scipy
import torch
from omegaconf import OmegaConf

import nnrmt
from nnrmt.config import Config
from nnrmt.config.cases import cases_of
from nnrmt.config.compute import Findings, compute
from nnrmt.config.fingerprint import digests, fingerprint
from nnrmt.config.layout import Layout
from nnrmt.config.plugins import importing_from
from nnrmt.errors import AccuracyWarning, InputError, cause_of
from nnrmt.reporting.outputs import remove_outputs
from nnrmt.reporting.record import Record, is_complete, look_up, read_record, write_record
from nnrmt.reporting.results import Launch
from nnrmt.reporting.terminal import headline_table, paragraphs

_HPARAMS = ("study", "activation", "model", "data", "n", "dim", "width", "seed")
_MOST_JOBS_WITH_FIGURES = 24


@dataclass(frozen=True)
class Job:
    """A resolved config, with where it came from and where it goes. Paths are absolute.

    cwd: the folder that the config's paths and plug-ins are relative to.
    choices: the option chosen in each config group.
    overridden: the keys that the command line set.
    """

    config: Config
    folder: Path
    cwd: Path
    choices: Mapping[str, str | None] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()
    launch: Launch = field(default_factory=Launch)
    number: int = 0

    @property
    def is_done(self) -> bool:
        """Whether the folder holds this very job, whole."""
        record = read_record(self.folder)
        return is_complete(self.folder, record) and record["fingerprint"] == self._fingerprint

    @property
    def _fingerprint(self) -> str:
        return fingerprint(self.config, self.cwd)

    def run(self) -> str:
        """Write the folder, and return the summary to print.

        run.json is written last, so until it says "complete" nothing in the folder counts.
        An earlier run's results stay whole until this one has its own.
        """
        record, earlier = self._opening_record(), read_record(self.folder)
        is_overwriting = is_complete(self.folder, earlier) and not self.launch.stamp
        try:
            if not is_overwriting:
                write_record(self.folder, record)
            findings = self._compute(record)
            start, is_overwriting = time.perf_counter(), False
            write_record(self.folder, record)
            remove_outputs(self.folder, earlier.get("figures", []))
            summary = self._write(findings, record)
            record["timings"]["writing"] = time.perf_counter() - start
            write_record(self.folder, record | {"status": "complete", "finished": _now()})
        except BaseException as error:
            if not is_overwriting:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
                with contextlib.suppress(OSError):  # the disk may be full
                    write_record(self.folder, record | {"status": status, "error": cause_of(error)})
            raise
        return summary

    def _opening_record(self) -> Record:
        versions = {module.__name__: module.__version__ for module in (nnrmt, torch, np, scipy)}
        return {
            "status": "running",
            "started": _now(),
            "config": self.config,
            "choices": dict(self.choices),
            "overridden": self.overridden,
            "swept": self.launch.swept,
            "cwd": os.path.relpath(self.cwd.resolve(), self.folder.resolve()),
            "fingerprint": self._fingerprint,
            "files": digests(self.config, self.cwd),
            "versions": {"python": platform.python_version(), **versions},
        }

    def _compute(self, record: Record) -> Findings:
        figures = self.config.get("figures")
        if figures not in ("auto", True, False):
            raise InputError(f"figures={figures} is unknown: choose from auto, true, false.")
        with importing_from(self.cwd, record["files"]), _accuracy_warnings() as cautions:
            cases = cases_of(self.config, self.overridden, self.number)
            if digests(self.config, self.cwd) != record["files"]:
                raise InputError("a data or plug-in file changed while it was read: run again.")
            figure = self.config["figure"]
            layout = Layout.of(figure, self.overridden) if figure else None
            device, backend = cases[0].setup.device, cases[0].setup.backend
            with torch.cuda.device(device if device.type == "cuda" else -1):
                findings = compute(cases, layout, self.overridden)
        findings.notes += cautions
        if not figures or (figures == "auto" and self.launch.jobs > _MOST_JOBS_WITH_FIGURES):
            findings.outputs.figures.clear()

        name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        record |= {"device": str(device), "device_name": name, "backend": backend}
        record["threads"] = torch.get_num_threads()
        panels = {"panels": findings.facts, "timings": {}}
        record |= panels if self.config["panels"] else findings.facts[0]
        record |= {"notes": findings.notes, "headlines": findings.headlines}
        record["figures"] = list(findings.outputs.figures)
        return findings

    def _write(self, findings: Findings, record: Record) -> str:
        table = headline_table(findings.outputs.table, findings.headlines)
        notes = paragraphs(findings.notes)
        card = {"Assumptions": notes, "Results": table, "Config": OmegaConf.to_yaml(self.config)}
        hparams = {key: look_up(record, key) for key in self.launch.swept or _HPARAMS}
        record["sizes"] = findings.outputs.write(self.folder, card, hparams)
        return f"{table}\n\n{notes}"


def _now() -> str:
    return datetime.now(UTC).isoformat()


@contextlib.contextmanager
def _accuracy_warnings() -> Iterator[list[str]]:
    """Collects them, so that they stay with the results. Other warnings show as usual."""
    messages: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def collect(message: Warning | str, category: type[Warning], *where: object) -> None:
            if not issubclass(category, AccuracyWarning):
                show(message, category, *where)  # type: ignore[arg-type]
            elif str(message) not in messages:
                messages.append(str(message))

        warnings.simplefilter("always", AccuracyWarning)
        warnings.showwarning = collect  # type: ignore[assignment]
        yield messages
