"""What Hydra is given so that it names folders safely and a sweep can resume."""

import math
import re
import secrets
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.utils import JobReturn
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from nnrmt.reporting.record import look_up
from nnrmt.reporting.results import Launch
from nnrmt.reporting.table import RESULTS, cell_of
from nnrmt.running.fingerprint import fingerprint
from nnrmt.running.options import GROUPS, Config, keys_of

_LONGEST_VALUE, _LONGEST_LABEL = 32, 120


def register_resolvers() -> str:
    """Returns the name of this command's own folder, which its random end keeps from any other."""
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
    OmegaConf.register_new_resolver("nnrmt_stamp", lambda: stamp, replace=True)
    OmegaConf.register_new_resolver("nnrmt_job", _job_folder, replace=True)
    return stamp


class RecordLaunch(Callback):
    """Tells the jobs what is swept, through the disk, and tells the command where the sweep is."""

    folder: ClassVar[Path | None] = None

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        preset = [f"{k}={v}" for k, v in (config.hydra.sweeper.get("params") or {}).items()]
        overrides = {o.key_or_group: o for o in parse([*preset, *config.hydra.overrides.task])}
        sizes = {key: _size(o) for key, o in overrides.items() if o.is_sweep_override()}
        launch = Launch(
            datetime.now(UTC).isoformat(), tuple(sorted(sizes)), math.prod(sizes.values())
        )
        RecordLaunch.folder = folder = Path(config.hydra.sweep.dir).absolute()
        (folder / RESULTS).unlink(missing_ok=True)  # it is no longer the whole sweep's
        launch.write(folder)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        job_return.hydra_cfg = job_return.cfg = None  # or Hydra keeps every job's until the end


def parse(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


def task_config(root: DictConfig, choices: Mapping[str, str], swept: Collection[str]) -> Config:
    """The job's own keys, resolved, as plain values.

    Where a group is swept, a key that was given for its other options is left out.
    """
    keys = (str(key) for key in root if key != "hydra")
    nodes = {key: OmegaConf.select(root, key, default=None) for key in keys}
    config: Config = {
        key: OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        for key, node in nodes.items()
    }
    for group in set(GROUPS) & set(swept):
        if (takes := keys_of(group, unquote(choices[group]))) is not None:
            config[group] = {key: value for key, value in config[group].items() if key in takes}
    return config


def _size(override: Override) -> int:
    """A glob or an interval has no size of its own, and counts as one job."""
    if override.value_type in (ValueType.GLOB_CHOICE_SWEEP, ValueType.INTERVAL_SWEEP):
        return 1
    return len(
        {cell_of(parse([f"key={text}"])[0].value()) for text in override.sweep_string_iterator()}
    )


def _job_folder(*, _root_: DictConfig) -> str:
    """The swept values, for the reader, and then the fingerprint, which identifies the job."""
    hydra = _root_.hydra
    sweep, choices = Path(hydra.runtime.cwd, hydra.sweep.dir), dict(hydra.runtime.choices)
    swept = Launch.read(sweep).swept
    config = task_config(_root_, choices, swept)
    identity = fingerprint(config, Path(hydra.runtime.cwd))
    if earlier := next(sweep.glob(f"*-{identity}"), None):
        return earlier.name
    record = {"config": config, "choices": choices}
    pairs = (f"{_safe(key)}={_safe(look_up(record, key))}" for key in swept)
    return f"{','.join(pairs)[:_LONGEST_LABEL] or 'job'}-{identity}"


def _safe(value: Any) -> str:
    text = re.sub(r"[^A-Za-z0-9_.+-]+", "_", str(cell_of(value)).strip("[]"))
    return text[-_LONGEST_VALUE:].lstrip(".")
