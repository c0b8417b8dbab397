"""What Hydra is given so that it names folders safely and a sweep can resume."""

import re
import secrets
from collections.abc import Collection
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from nnrmt.reporting.record import look_up
from nnrmt.reporting.table import cell_of
from nnrmt.running.options import GROUPS, Config, keys_of
from nnrmt.running.request import Request

SWEEP_CONFIG = "multirun.yaml"
_LONGEST_VALUE, _LONGEST_LABEL = 32, 120


def register_resolvers() -> str:
    """Returns the name of this command's own folder, which its random end keeps from any other."""
    stamp = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
    OmegaConf.register_new_resolver("nnrmt_stamp", lambda: stamp, replace=True)
    name_jobs_by(())
    return stamp


def name_jobs_by(swept: Collection[str]) -> None:
    """A launcher takes the resolver along to its workers."""
    OmegaConf.register_new_resolver(
        "nnrmt_job", lambda *, _root_: _job_folder(_root_, swept), replace=True
    )


def parse(overrides: list[str]) -> list[Override]:
    return OverridesParser.create().parse_overrides(overrides)


def request_of(root: DictConfig, hydra: Any, swept: Collection[str]) -> Request:
    """The job's own keys, resolved, as plain values. `hydra` holds Hydra's settings for it.

    Where a group is swept, a key that was given for its other options is left out.
    """
    chosen = hydra.runtime.choices
    choices = {g: unquote(chosen[g]) for g in (*GROUPS, "experiment") if chosen.get(g)}
    keys = (str(key) for key in root if key != "hydra")
    nodes = {key: OmegaConf.select(root, key, default=None) for key in keys}
    config: Config = {
        key: OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        for key, node in nodes.items()
    }
    for group in set(GROUPS) & set(swept):
        if (takes := keys_of(group, choices[group])) is not None:
            config[group] = {key: value for key, value in config[group].items() if key in takes}
    overridden = tuple(override.key_or_group for override in parse(list(hydra.overrides.task)))
    return Request(config, Path(hydra.runtime.cwd), choices, overridden)


def _job_folder(root: DictConfig, swept: Collection[str]) -> str:
    """The swept values, for the reader, and then the fingerprint, which identifies the job."""
    request = request_of(root, root.hydra, swept)
    identity = request.fingerprint
    if earlier := next((request.cwd / root.hydra.sweep.dir).glob(f"*-{identity}"), None):
        return earlier.name
    record = {"config": request.config, "choices": request.choices}
    pairs = (f"{_safe(key)}={_safe(look_up(record, key))}" for key in swept)
    return f"{','.join(pairs)[:_LONGEST_LABEL] or 'job'}-{identity}"


def _safe(value: Any) -> str:
    text = re.sub(r"[^A-Za-z0-9_.+-]+", "_", str(cell_of(value)).strip("[]"))
    return text[-_LONGEST_VALUE:].lstrip(".")
