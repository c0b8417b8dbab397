"""`Request`: all that a run is asked to do, and how run.json tells of it."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nnrmt
from nnrmt.errors import InputError
from nnrmt.reporting.record import Record, is_complete, leaves, read_record, sources
from nnrmt.running.fingerprint import changed, digests, fingerprint
from nnrmt.running.options import Config, base


@dataclass(frozen=True)
class Request:
    """A whole config, with where it came from.

    cwd: the folder that the config's paths and plug-ins are relative to.
    choices: the option chosen in each config group.
    overridden: the keys that the user set.
    """

    config: Config
    cwd: Path
    choices: Mapping[str, str | None] = field(default_factory=dict)
    overridden: tuple[str, ...] = ()

    @classmethod
    def stored(cls, record: Record, folder: Path) -> "Request":
        """That of a stored run of any format, on the device and the back end that it had."""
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
                return cls(config, home, record["choices"], tuple(record["overridden"]))
        raise InputError(
            f"{', '.join(differences(homes[0]))} changed or moved since that run: "
            "restore it, or start a new run."
        )

    @property
    def fingerprint(self) -> str:
        return fingerprint(_described(self.config), self.cwd)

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


def _upgraded(config: Config) -> Config:
    """With the keys that came after it was stored. The groups fill in their own when they run."""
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
    """With each Python object, such as a module or an array, replaced by its name."""
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_described, value))
    return value if _is_plain(value) else f"<{getattr(value, '__name__', type(value).__name__)}>"
