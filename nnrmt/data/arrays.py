"""Samples and labels from named arrays or from a data frame, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnrmt.data.columns import Columns, Roles
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.labels import as_labels

Arrays = Mapping[str, Any]  # A lone array has the empty name.

X_NAMES = ("x", "data", "features", "images", "inputs")
Y_NAMES = ("y", "label", "labels", "target", "targets")
_MOST_VALUES_WIDENED = 2**25


@dataclass(frozen=True)
class FileData:
    """What a file or a data frame holds.

    Attributes:
        x: Finite samples, shape (n, ...), with at least two axes. They are float64, except that a
            large array keeps its stored type, since a run converts only the rows that it takes.
        y: Labels of shape (n,) or (n, k), as int64, str or float64; None if there are none.
        notes: What was left out or reinterpreted, a sentence each, for the run to print.
        first_index: For a libsvm file, the index there of the first column of `x`: 0 or 1.
    """

    x: np.ndarray
    y: np.ndarray | None
    notes: tuple[str, ...]
    first_index: int | None = None


def split_arrays(
    path: Path, arrays: Arrays, key: str | None, label_key: str | None, roles: Roles
) -> FileData:
    """The samples among a file's arrays, and the labels that the keys or the usual names give."""
    names = list(arrays)
    if label_key is not None:
        label_key = choose(path, names, label_key, Y_NAMES, "data.label_key")
    key = choose(path, [name for name in names if name != label_key], key, X_NAMES, "data.key")
    # "y" belongs with "x", but not with "x_test".
    paired = key.lower() in X_NAMES and any(name.lower() in Y_NAMES for name in names)
    if paired and not roles.labelled and roles.label_column is None:
        label_key = choose(path, names, None, Y_NAMES, "data.label_key")

    x = _samples(_where(path, key), arrays[key])
    y = None if label_key is None else _labels(_where(path, label_key), arrays[label_key])
    notes = left_out(names, key, label_key)
    if roles.label_column is None and roles.drop_columns in (None, []):
        return FileData(x, y, notes)
    if x.ndim != 2:
        raise InputError(f"{path} has shape {x.shape}, and only a matrix has columns to choose.")
    columns = Columns(_where(path, key), [], x.shape[1], roles)
    y = x[:, columns.label[0]].astype(float) if columns.label else y
    return FileData(x.take(columns.features, axis=1), y, (*notes, *columns.notes))


def labels_among(path: Path, arrays: Arrays, key: str | None) -> tuple[np.ndarray, tuple[str, ...]]:
    """The labels in a file of their own, and the notes."""
    key = choose(path, list(arrays), key, Y_NAMES, "data.label_key")
    return _labels(_where(path, key), arrays[key]), left_out(list(arrays), key)


def split_frame(where: str, frame: pd.DataFrame, roles: Roles) -> FileData:
    """The features and the labels among the columns of a data frame."""
    if frame.empty:
        raise InputError(f"{where} has no rows of data: its shape is {frame.shape}.")
    columns = Columns(where, list(map(str, frame.columns)), frame.shape[1], roles)
    x = np.empty((len(frame), len(columns.features)))
    for k, j in enumerate(columns.features):
        values = _values(frame, j, columns)
        if values.dtype.kind not in "biuf":
            raise InputError(
                f"{where}, {columns.describe(j)}: its type is {frame.dtypes.iloc[j]}, and "
                f"features are real numbers. {columns.remedy_for_text(j)}"
            )
        x[:, k] = values
    columns.check_features(x)
    y = None
    for j in columns.label:
        y = _labels(f"{where}, {columns.describe(j)}", _values(frame, j, columns))
    return FileData(x, y, tuple(columns.notes))


def choose(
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
    problem = "has no obvious entry to use" if key is None else f"has no entry {key!r}"
    raise InputError(f"{path} {problem}. Set {option} to one of: {', '.join(names)}.")


def _where(path: Path, key: str) -> str:
    return f"{path}[{key!r}]" if key else str(path)


def left_out(names: list[str], *used: str | None) -> tuple[str, ...]:
    unused = [name for name in names if name not in used]
    return (f"these entries were left out: {', '.join(unused)}",) if unused else ()


def _values(frame: pd.DataFrame, j: int, columns: Columns) -> np.ndarray:
    """A column in its plain NumPy type, whether it is categorical, nullable or of objects."""
    values = np.asarray(frame.iloc[:, j].infer_objects())
    is_bad = ~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)
    for row in np.flatnonzero(is_bad)[:1]:
        raise InputError(
            f"{columns.where}, row {row} (counted from 0), {columns.describe(j)}: {values[row]} "
            "is missing or not finite. Fill in a value, or remove the row."
        )
    return values


def _samples(where: str, value: Any) -> np.ndarray:
    x = _finite(where, _as_array(where, value))
    x = np.ascontiguousarray(x, dtype=np.float64) if x.size <= _MOST_VALUES_WIDENED else x
    return x[:, None] if x.ndim == 1 else x


def _labels(where: str, value: Any) -> np.ndarray:
    y = _as_array(where, value)
    y = y.ravel() if y.ndim == 2 and 1 in y.shape else y  # MATLAB's vectors are thin matrices.
    if y.ndim > 2 or (y.ndim == 2 and y.dtype.kind in "SU"):
        raise InputError(f"{where} has shape {y.shape}. Labels are (n,), or (n, k) numbers.")
    y = as_labels(
        np.strings.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y, where
    )
    if y.dtype.kind == "f":
        return np.ascontiguousarray(_finite(where, y), dtype=np.float64)
    return y.astype(np.int64) if y.dtype.kind in "biu" else y


def _as_array(where: str, value: Any) -> np.ndarray:
    if hasattr(value, "toarray") or getattr(value, "is_sparse", False):
        size = 8.0 * np.prod(value.shape, dtype=float)
        require_memory(size, f"{where}, a sparse matrix of shape {tuple(value.shape)},")
    try:
        if hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16, hence the detour.
            tensor = value.detach().to_dense().resolve_conj()
            narrow = tensor.is_floating_point() and tensor.element_size() < 4
            value = (tensor.float() if narrow else tensor).numpy()
        array = value.toarray() if hasattr(value, "toarray") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not one rectangular array. Save it as one.") from error
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{where} has no rows of data: its shape is {array.shape}.")
    return array


def _finite(where: str, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where} has dtype {array.dtype}. Save an array of real numbers.")
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        row, *rest = map(int, np.unravel_index(finite.argmin(), array.shape))
        place = f"entry {tuple(rest)}" if len(rest) > 1 else f"column {rest[0] if rest else 0}"
        raise InputError(
            f"{where}, row {row}, {place} (counted from 0): {array[row, *rest]} is not a finite "
            "number. Fill in a value, or remove the row."
        )
    return array
