"""Python's keywords as a whole config: the very one that Hydra composes from the same keys."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nnrmt.errors import InputError
from nnrmt.numerics.checks import unknown_key
from nnrmt.reporting.record import leaves
from nnrmt.running.options import (
    GROUPS,
    PLUGGABLE,
    Config,
    base,
    default_choices,
    defaults_of,
    option,
)
from nnrmt.running.request import Request

_OF_A_FRAME = dict.fromkeys(["label_column", "drop_columns", "keep_columns"])


def request_of(keys: Mapping[str, Any]) -> Request:
    keys = {key: value for key, value in keys.items() if value is not None or key not in GROUPS}
    preset = keys.get("experiment")
    choices, inner = default_choices(preset), {}
    for group in (group for group in GROUPS if group in keys):
        name, own = _chosen(group, keys[group])
        choices[group] = name or choices[group]
        inner[group] = own
    choices |= {"experiment": preset} if preset else {}

    config = base()
    for group, name in choices.items():
        config = _merged(config, option(group, name))
    config.pop("defaults", None)
    for group, own in inner.items():
        config[group] |= own
    if keys.get("test_data") is not None:
        config["n_test"] = None

    overridden = [key for key in keys if key in (*GROUPS, "experiment")]
    overridden += [f"{g}.{key}" for g in inner if isinstance(keys[g], Mapping) for key in inner[g]]
    for key in (key for key in keys if key not in (*GROUPS, "experiment")):
        overridden.append(path := _full_name(key, keys[key], config))
        value = keys[key] if _is_object(path, keys[key]) else _plain(keys[key])
        for part in reversed(path.split(".")):
            value = {part: value}
        config = _merged(config, value)
    return Request(config, Path.cwd(), choices, tuple(overridden))


def _chosen(group: str, given: Any) -> tuple[str | None, Config]:
    """The option that a group's value stands for, and the keys that it sets in that option."""
    if isinstance(given, str):
        return given, {}
    if isinstance(given, os.PathLike) and group == "data":
        return "file", {"path": os.fspath(given)}
    if isinstance(given, Mapping) and not any(hasattr(v, "shape") for v in given.values()):
        own = _plain(given)
        if "_target_" in own and group in PLUGGABLE:
            return "custom", own
        if isinstance(own.get("name"), str):
            return own.pop("name"), own
        return "file" if group == "data" and "path" in own else None, own
    if group == "study" and isinstance(given, Sequence):
        return "default", {"name": list(given)}
    if group not in PLUGGABLE:
        raise InputError(f"{group}={given} is not allowed: give a name, or a dict of its keys.")
    if group != "data":
        return "custom", {"_target_": given}
    samples = tuple(given) if isinstance(given, list) else given
    first = samples[0] if isinstance(samples, tuple) and samples else samples
    columns = _OF_A_FRAME if isinstance(first, pd.DataFrame) else {}
    return "custom", {"_target_": samples, "preprocess": [], **columns}


def _full_name(key: str, value: Any, config: Config) -> str:
    """A group's key needs no prefix, where only one of the chosen options has it."""
    if key.partition(".")[0] in config:
        return key
    inner = {group: {*config[group], *defaults_of(group, config[group])} for group in GROUPS}
    inner["data"].add("task")
    owners = [group for group in GROUPS if key in inner[group]]
    if len(owners) > 1:
        forms = " or ".join(f'**{{"{group}.{key}": …}}' for group in owners)
        raise InputError(f"{key}= belongs to {' and '.join(owners)}: give {forms}.")
    if not owners:
        bare = sorted(set().union(*inner.values()) - {"name", "_target_"})
        dotted = leaves({group: config[group] for group in GROUPS}) if "." in key else ()
        raise unknown_key(key, value, [*config, "experiment", *bare, *dotted])
    return f"{owners[0]}.{key}"


def _is_object(path: str, value: Any) -> bool:
    """Samples, and arrays for a plug-in, stay as they are."""
    is_samples = path == "test_data" and not isinstance(value, os.PathLike)
    return is_samples or (hasattr(value, "shape") and path.startswith(("activation.", "model.")))


def _plain(value: Any) -> Any:
    """As YAML would have it. That includes the containers of the caller's own Hydra config."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_plain, value))
    return str(value) if isinstance(value, os.PathLike | torch.device) else value


def _merged(config: Config, change: Config) -> Config:
    both = [k for k in change if isinstance(config.get(k), dict) and isinstance(change[k], dict)]
    return config | change | {key: _merged(config[key], change[key]) for key in both}
