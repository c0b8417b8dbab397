"""`nnrmt.run`, and the reading of its keywords, which may hold Python objects."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of, unknown_key
from nnrmt.reporting.record import leaves
from nnrmt.reporting.report import Report
from nnrmt.running.config import (
    CHOICES,
    GROUPS,
    PLUGGABLE,
    Config,
    assign,
    compose,
    defaults_of,
    options,
)
from nnrmt.running.execute import execute
from nnrmt.running.request import Request

_OF_A_FRAME = dict.fromkeys(["label_column", "drop_columns", "keep_columns"])


def run(study: str | Sequence[str] | Mapping[str, Any] | None = None, **keys: Any) -> Report:
    """Run a study, and return each measurement beside what the theory predicts.

    It takes the keys of the command line, with the same defaults, and gives the same numbers.
    It writes nothing, and changes neither your model nor your data.

    Args:
        study: The name of a study, such as "kernels" or "training", or a list of names.
            `nnrmt --help` lists them. By default "spectrum", "concentration" and "ridge" run.
        **keys: Any config key, such as `n`, `widths`, `ridges`, `kernels`, `trials` and `seed`.
            A group's key needs no prefix, as in `depth=2` for `model.depth`. Four take objects:

            - `model`: a name, an `nn.Module`, or a function of `width` that builds one.
            - `activation`: a name or a callable. It is centred and scaled unless `normalize=False`.
            - `data`: a name, a path, samples `x`, `(x, y)`, a DataFrame or a `Dataset`. `x` is an
              array, or a tuple or a mapping of the model's arguments, such as a tokenizer's output.
              Objects are used whole and as they are, unless `n` or `preprocess` says otherwise.
            - `test_data`: likewise. Without it, a study that tests holds back some of `data`.

            `select` picks the tensor from what your model returns, as in `empirical_ntk`.

    Raises:
        InputError: A key is unknown, or its value cannot be used. The message gives the remedy.

    Examples:
        >>> import nnrmt
        >>> report = nnrmt.run("ridge", n=50, dim=20, widths=[25, 50, 200], kernels=["ck"])
        >>> errors = report.table.query("quantity == 'test_error' and ridge == 0.001")
        >>> int(errors.groupby("width").predicted.mean().idxmax())
        50
    """
    return Report(execute(request_of({"study": study, **keys})))


def request_of(keys: Mapping[str, Any]) -> Request:
    """What the keywords of `run` ask for."""
    given = {key: keys[key] for key in keys if key in CHOICES and keys[key] is not None}
    chosen: dict[str, str | None] = {}
    values: dict[str, Any] = {}
    overridden = [*given]
    for group, value in given.items():
        name, own = _chosen(group, value)
        chosen |= {} if name is None else {group: name}
        values |= {f"{group}.{key}": item for key, item in own.items()}
        overridden += [f"{group}.{key}" for key in own if isinstance(value, Mapping)]
    config, choices = compose(chosen)
    del config["hydra"]
    config = assign(config, list(values.items()))

    others = {_full_name(key, keys[key], config): keys[key] for key in keys if key not in CHOICES}
    config = assign(config, [(key, _value(key, value)) for key, value in others.items()])
    choices = {group: choices[group] for group in CHOICES if group in choices}
    return Request(config, Path.cwd(), choices, (*overridden, *others))


def _chosen(group: str, given: Any) -> tuple[str | None, Config]:
    """The option that a group's value stands for, and the keys that it sets in that option."""
    if group == "experiment":
        return one_of(group, given, options(group)), {}
    if isinstance(given, str):
        return given, {}
    if isinstance(given, os.PathLike) and group == "data":
        return "file", {"path": os.fspath(given)}
    if isinstance(given, Mapping) and not _holds_samples(given):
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
    samples = _whole(given)
    first = samples[0] if isinstance(samples, tuple) and samples else samples
    columns = _OF_A_FRAME if isinstance(first, pd.DataFrame) else {}
    return "custom", {"_target_": samples, "preprocess": [], **columns}


def _full_name(key: str, value: Any, config: Config) -> str:
    """A keyword's dotted key. A group's key needs no prefix if only one chosen option has it."""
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


def _holds_samples(given: Mapping[str, Any]) -> bool:
    """Whether a mapping holds arrays or a tokenizer's lists, and not a group's keys."""
    return "input_ids" in given or any(hasattr(value, "shape") for value in given.values())


def _whole(samples: Any) -> Any:
    """Samples in a tuple, since a config would take a list or a mapping apart."""
    if isinstance(samples, Mapping):
        return (samples,)
    return tuple(samples) if isinstance(samples, list) else samples


def _value(path: str, value: Any) -> Any:
    """A keyword's value in the config. Samples stay as they are, and so do a plug-in's arrays."""
    if path == "test_data" and not isinstance(value, os.PathLike):
        return _whole(value)
    is_array = hasattr(value, "shape") and path.startswith(("activation.", "model."))
    return value if is_array else _plain(value)


def _plain(value: Any) -> Any:
    """A value as YAML would give it, even if it is a part of the caller's own Hydra config."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.generic | np.ndarray | torch.Tensor):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return list(map(_plain, value))
    return str(value) if isinstance(value, os.PathLike | torch.device) else value
