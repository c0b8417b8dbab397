"""Which of a file's named arrays are the samples, and which the labels."""

from pathlib import Path

import numpy as np

from nnrmt.data.files.binary import Arrays
from nnrmt.data.files.columns import Columns, Roles
from nnrmt.data.files.values import FileData, as_labels, as_samples
from nnrmt.errors import InputError

_X_NAMES = ("x", "data", "features", "images", "inputs")
_Y_NAMES = ("y", "label", "labels", "target", "targets")


def read_samples(
    path: Path, arrays: Arrays, key: str | None, label_key: str | None, roles: Roles
) -> FileData:
    names = list(arrays)
    if label_key is not None:
        label_key = _choose(path, names, label_key, _Y_NAMES, "data.label_key")
    key = _choose(path, [name for name in names if name != label_key], key, _X_NAMES, "data.key")
    # "y" belongs with "x", but not with "x_test".
    paired = key.lower() in _X_NAMES and any(name.lower() in _Y_NAMES for name in names)
    if paired and not roles.labelled and roles.label_column is None:
        label_key = _choose(path, names, None, _Y_NAMES, "data.label_key")

    x = as_samples(_where(path, key), arrays[key])
    y = None if label_key is None else as_labels(_where(path, label_key), arrays[label_key])
    notes = _left_out(names, key, label_key)
    if roles.label_column is None and roles.drop_columns in (None, []):
        return FileData(x, y, notes)
    if x.ndim != 2:
        raise InputError(f"{path} has shape {x.shape}, and only a matrix has columns to choose.")
    columns = Columns(_where(path, key), [], x.shape[1], roles)
    y = x[:, columns.label[0]].astype(float) if columns.label else y
    return FileData(x.take(columns.features, axis=1), y, (*notes, *columns.notes))


def read_labels(path: Path, arrays: Arrays, key: str | None) -> tuple[np.ndarray, tuple[str, ...]]:
    key = _choose(path, list(arrays), key, _Y_NAMES, "data.label_key")
    return as_labels(_where(path, key), arrays[key]), _left_out(list(arrays), key)


def _choose(
    path: Path, names: list[str], key: str | None, usual: tuple[str, ...], option: str
) -> str:
    """The name that the user gave, or else the only name, or else the only usual name."""
    if key is not None:
        found = [name for name in names if name == str(key)]
    else:
        found = [name for name in names if len(names) == 1 or name.lower() in usual]
    if len(found) == 1:
        return found[0]
    if not any(names):
        raise InputError(f"{path} has no named arrays for {option} to choose from.")
    problem = "has no obvious array to use" if key is None else f"has no array {key!r}"
    raise InputError(f"{path} {problem}. Set {option} to one of: {', '.join(names)}.")


def _where(path: Path, key: str) -> str:
    return f"{path}[{key!r}]" if key else str(path)


def _left_out(names: list[str], *used: str | None) -> tuple[str, ...]:
    unused = [name for name in names if name not in used]
    return (f"these entries were left out: {', '.join(unused)}",) if unused else ()
