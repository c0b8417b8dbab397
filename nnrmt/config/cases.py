"""A config as the cases that it asks for: one, or one for each panel of a preset."""

import copy
import dataclasses
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch

from nnrmt.config import GROUPS, Config, groups
from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive, several, whole
from nnrmt.numerics.products import resolve_backend
from nnrmt.reporting.record import leaves
from nnrmt.studies.report import Report
from nnrmt.studies.setup import Setup

_SETUP_KEYS = [field.name for field in dataclasses.fields(Setup) if field.name not in GROUPS]
KEYS = (*GROUPS, "experiment", *_SETUP_KEYS, "scale", "figures", "panels", "figure")
_SIZES = ("n", "n_test", "dim", "width")


@dataclass(frozen=True)
class Case:
    """`keys` holds the values that set this panel apart from the others."""

    setup: Setup
    studies: dict[str, Callable[[Setup], Report]]
    keys: Config


def cases_of(config: Config, overridden: Collection[str] = (), job: int = 0) -> list[Case]:
    """Every case, checked. `job` is the run's number in its sweep, which picks its GPU."""
    groups.refuse_unknown("", config, KEYS)
    if odd := [group for group in GROUPS if not isinstance(config.get(group), dict)]:
        raise InputError(f"{odd[0]}={config.get(odd[0])} is no option of that group: see --help.")
    absent = [key for key in KEYS if key not in config and key != "experiment"]
    if unset := absent + [key for key, value in leaves(config).items() if value == "???"]:
        raise InputError(f"{unset[0]} has no value: give it one, as in {unset[0]}=….")
    panels = leaves(config["panels"] or {})
    for key in panels:
        if clash := {key, key.split(".")[0]} & set(overridden):
            raise InputError(
                f"{clash.pop()} differs from panel to panel of this preset: use scale= to shrink "
                f"it, and panels.{key}=[…] or panels=null to take over."
            )
    counts = {len(values) if isinstance(values, list) else 0 for values in panels.values()}
    if len(counts) > 1 or 0 in counts:
        raise InputError(f"panels={panels} is not allowed: give lists that are all of one length.")
    changes = [
        dict(zip(panels, values, strict=True)) for values in zip(*panels.values(), strict=True)
    ]
    return [_case(config, change, job) for change in changes or [{}]]


def _case(config: Config, change: Config, job: int) -> Case:
    config = copy.deepcopy(config)
    for key, value in change.items():
        group, _, name = key.rpartition(".")
        (config[group] if group in GROUPS else config)[name if group in GROUPS else key] = value
    groups.refuse_unknown("", config, KEYS)
    _shrink(config, positive("scale", config["scale"]))
    studies, device = groups.studies(config["study"]), device_of(config["device"], job)
    plain: Config = {key: config[key] for key in _SETUP_KEYS} | {"device": device}
    if "ridge" not in studies:
        whole("n_test", plain["n_test"], least=0)
        plain["n_test"] = 0
    if device.type == "cpu":
        plain["backend"] = resolve_backend(plain["backend"])
    setup = Setup(
        groups.activation(config["activation"]),
        groups.model(config["model"]),
        groups.data(config["data"]),
        groups.entries("weights", config["weights"]),
        **plain,
    )
    return Case(setup, studies, {key: config.get(key, value) for key, value in change.items()})


def _shrink(config: Config, scale: float) -> None:
    def scaled(key: str, size: Any) -> int:
        return max(round(whole(key, size) * scale), 2)

    if scale != 1:
        config |= {key: scaled(key, config[key]) for key in _SIZES if config[key]}
        if config["widths"] is not None:
            config["widths"] = several("widths", config["widths"], scaled)


def device_of(name: Any, job: int = 0) -> torch.device:
    """Without an index, the jobs of a sweep take the GPUs in turn."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(name)):
        raise InputError(f"device={name} is unknown: choose from auto, cpu, cuda, cuda:<index>.")
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or job % max(count, 1))
    if index >= count:
        raise InputError(f"device={name} needs a GPU, and torch sees {count}: use device=cpu.")
    return torch.device("cuda", index)
