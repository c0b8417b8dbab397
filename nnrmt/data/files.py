"""Samples and labels from the user's own files. docs/files.md is the manual."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnrmt.data.dialect import is_integer, is_missing
from nnrmt.data.tables import TextTable
from nnrmt.errors import InputError

_TEXT = (".csv", ".tsv", ".txt")
_BINARY = (".npy", ".npz", ".pt", ".pth")
_X_NAMES = ("x", "data", "features", "images", "inputs")
_Y_NAMES = ("y", "label", "labels", "target", "targets")


@dataclass(frozen=True)
class FileData:
    """What a file holds.

    Attributes:
        x: Finite float64 samples, shape (n, ...), with at least two axes.
        y: Labels of shape (n,) or (n, k), as int64, str or float64; None if there are none.
        notes: What was left out or reinterpreted, a sentence each, for the run to print.
    """

    x: np.ndarray
    y: np.ndarray | None
    notes: tuple[str, ...]


def read_file(
    path: str | os.PathLike[str],
    *,
    label_column: str | int | None = None,
    label_path: str | os.PathLike[str] | None = None,
    key: str | None = None,
    label_key: str | None = None,
    header: bool | None = None,
    index_column: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    skip_rows: int = 0,
) -> FileData:
    """Read samples, one a row, from an .npy, .npz, .pt, .csv, .tsv or .txt file.

    An option left at None is worked out from the file. Each is also the config key data.<option>.

    Args:
        path: The file of samples.
        label_column: The column of labels, by name or by position from 0 (-1 is the last).
        label_path: A file of labels, in any of the formats, with one row a sample.
        key: The array of samples in an .npz or a .pt dictionary.
        label_key: The array of labels: in `label_path` if that is given, otherwise in `path`.
        header: Whether the first row of `path` names the columns.
        index_column: Whether the first column of `path` is a row index, to be left out.
        delimiter: "comma", "semicolon", "tab", "space", "pipe" or one character.
        decimal: "point" or "comma". Once it is given, thousands separators are read too.
        skip_rows: The number of lines to skip at the top of `path`.

    Raises:
        InputError: The file is unreadable, ambiguous, or has a cell that is not a finite number.
    """
    source = _existing(path, "data.path")
    labels = None if label_path is None else _existing(label_path, "data.label_path")
    _check_types(label_column, header, index_column, skip_rows)
    if label_column is not None and (labels or label_key is not None):
        other = "data.label_path" if labels else "data.label_key"
        raise InputError(f"data.label_column and {other} both give the labels. Set only one.")
    own_label_key = None if labels else label_key

    if _is_text(source):
        _refuse_unused(source, key=key, label_key=own_label_key)
        table = TextTable(source, delimiter=delimiter, decimal=decimal, skip_rows=skip_rows)
        x, y = table.read(label_column, header, index_column)
        notes = table.notes
    else:
        _refuse_unused(source, header=header, index_column=index_column, skip_rows=skip_rows)
        if not (labels and _is_text(labels)):
            _refuse_unused(source, delimiter=delimiter, decimal=decimal)
        labelled = labels is not None or label_column is not None
        x, y, notes = _read_arrays(source, key, own_label_key, find_labels=not labelled)
        if label_column is not None:
            x, y = _split_off_column(source, x, label_column)

    if labels:
        y, label_notes = _read_label_file(labels, len(x), label_key, delimiter, decimal)
        notes += [f"in {labels.name}, {note}" for note in label_notes]
    if y is not None and len(y) != len(x):
        raise InputError(
            f"{source} has {len(x)} sample(s), but {labels or 'it'} has {len(y)} label row(s). "
            "There must be one row of labels for each row of samples."
        )
    return FileData(x, y, tuple(notes))


def _is_text(path: Path) -> bool:
    return path.suffix.lower() in _TEXT


def _existing(name: str | os.PathLike[str], option: str) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{option} must be the path of a file, not {name!r}.")
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            empty = not file.read(1)
    except OSError as error:
        cause = "It is a folder" if isinstance(error, IsADirectoryError) else error.strerror
        raise InputError(f"Cannot read {path.absolute()}. {cause}; check {option}.") from None
    if path.suffix.lower() not in _TEXT + _BINARY:
        raise InputError(f"{path} has an unknown suffix. Use one of {', '.join(_BINARY + _TEXT)}.")
    if empty:
        raise InputError(f"{path} is empty.")
    return path


def _check_types(label_column: Any, header: Any, index_column: Any, skip_rows: Any) -> None:
    """Values from a command line come untyped, and header=0 means the opposite in pandas."""
    for option, value in {"header": header, "index_column": index_column}.items():
        if not isinstance(value, bool | None):
            raise InputError(f"data.{option} must be true or false, not {value!r}.")
    if type(skip_rows) is not int or skip_rows < 0:
        raise InputError(f"data.skip_rows must be a number of lines, not {skip_rows!r}.")
    if isinstance(label_column, bool) or not isinstance(label_column, str | int | None):
        raise InputError(f"data.label_column must be a name or a position, not {label_column!r}.")


def _refuse_unused(path: Path, **options: Any) -> None:
    for option, value in options.items():
        if value:
            raise InputError(f"data.{option} does not apply to {path}. Leave it unset.")


def _read_label_file(
    path: Path, n: int, key: str | None, delimiter: str | None, decimal: str | None
) -> tuple[np.ndarray, list[str]]:
    if not _is_text(path):
        arrays = _load(path)
        key = _choose(path, arrays, key, _Y_NAMES, "data.label_key")
        return _as_labels(_where(path, key), arrays[key]), _left_out(arrays, key)
    _refuse_unused(path, label_key=key)
    try:
        table = TextTable(path, delimiter=delimiter, decimal=decimal)
        return table.read_labels(n), table.notes
    except InputError as error:
        # The other options describe the file of samples, so they are no remedy here.
        if any(f"data.{word}" in str(error) for word in ("header", "skip", "index", "label_")):
            symptom = str(error).partition(". ")[0]
            remedy = (
                "A label file holds only the labels, one row a sample, under one header at most."
            )
            raise InputError(f"{symptom}. {remedy}") from None
        raise


def _read_arrays(
    path: Path, key: str | None, label_key: str | None, find_labels: bool
) -> tuple[np.ndarray, np.ndarray | None, list[str]]:
    arrays = _load(path)
    if label_key is not None:
        label_key = _choose(path, arrays, label_key, _Y_NAMES, "data.label_key")
    others = {name: array for name, array in arrays.items() if name != label_key}
    key = _choose(path, others, key, _X_NAMES, "data.key")
    # "y" belongs with "x", but not with "x_test".
    paired = key.lower() in _X_NAMES and any(name.lower() in _Y_NAMES for name in arrays)
    if label_key is None and find_labels and paired:
        label_key = _choose(path, arrays, None, _Y_NAMES, "data.label_key")

    x = _as_floats(_where(path, key), arrays[key])
    y = None if label_key is None else _as_labels(_where(path, label_key), arrays[label_key])
    return x.reshape(-1, 1) if x.ndim == 1 else x, y, _left_out(arrays, key, label_key)


def _split_off_column(path: Path, x: np.ndarray, at: str | int) -> tuple[np.ndarray, np.ndarray]:
    width = x.shape[1]
    if x.ndim != 2 or width < 2 or not is_integer(str(at)) or not -width <= int(at) < width:
        raise InputError(
            f"data.label_column={at}: {path} has shape {x.shape}. "
            "Labels can be taken from a matrix of two or more columns, by position from 0."
        )
    return np.delete(x, int(at), axis=1), x[:, int(at)].copy()


def _load(path: Path) -> dict[str, Any]:
    """The contents of a binary file by name. A lone array has the empty name."""
    content = _load_torch(path) if path.suffix.lower() in (".pt", ".pth") else _load_numpy(path)
    if isinstance(content, tuple) and len(content) == 2:
        return {"x": content[0], "y": content[1]}
    if isinstance(content, tuple | list) and all(hasattr(item, "shape") for item in content):
        return {str(position): item for position, item in enumerate(content)}
    if isinstance(content, Mapping):
        return {str(name): item for name, item in content.items()}
    return {"": content}


def _load_numpy(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            content = content if isinstance(content, np.ndarray) else dict(content)
    except Exception as error:  # A damaged file can fail in zipfile, zlib, tokenize or NumPy.
        if "Object arrays" in str(error):
            raise InputError(
                f"{path} holds pickled objects, which could run code when loaded. "
                "Save plain arrays, such as x.astype(float) and y.astype(str)."
            ) from None
        cause = "too large for memory" if isinstance(error, MemoryError) else "cut short, damaged"
        raise InputError(f"{path} is {cause} or not a NumPy file. Save it again.") from error
    if isinstance(content, dict) and {"format", "shape", "data"} <= content.keys():
        raise InputError(f"{path} holds a SciPy sparse matrix. Save matrix.toarray() instead.")
    return content


def _load_torch(path: Path) -> Any:
    import torch

    try:
        return torch.load(path, weights_only=True, map_location="cpu")
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged or holds pickled objects, which could run code when loaded. "
            "Save a tensor, an (x, y) tuple of tensors, or a dictionary of tensors."
        ) from None
    except Exception as error:  # As for NumPy, no one type covers a damaged file.
        raise InputError(
            f"{path} is cut short, damaged or not a PyTorch file. Save it again."
        ) from error


def _choose(
    path: Path, arrays: dict[str, Any], key: str | None, usual: tuple[str, ...], option: str
) -> str:
    """The name that the user gave, or else the only name, or else the only usual name."""
    if key is not None:
        found = [name for name in arrays if name == str(key)]
    else:
        found = [name for name in arrays if len(arrays) == 1 or name.lower() in usual]
    if len(found) == 1:
        return found[0]
    if not any(arrays):
        raise InputError(f"{path} has no named arrays for {option} to choose from.")
    problem = "has no obvious array to use" if key is None else f"has no array {key!r}"
    raise InputError(f"{path} {problem}. Set {option} to one of: {', '.join(arrays)}.")


def _where(path: Path, key: str) -> str:
    return f"{path}[{key!r}]" if key else str(path)


def _left_out(arrays: dict[str, Any], *used: str | None) -> list[str]:
    unused = [name for name in arrays if name not in used]
    return [f"these entries were left out: {', '.join(unused)}"] if unused else []


def _as_array(where: str, value: Any) -> np.ndarray:
    try:
        if hasattr(value, "detach"):  # A tensor. NumPy has no bfloat16, hence the detour.
            tensor = value.detach().to_dense().resolve_conj()
            value = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} is not one rectangular array. Save it as one.") from error
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{where} has no rows of data: its shape is {array.shape}.")
    return array


def _as_floats(where: str, value: Any) -> np.ndarray:
    array = _as_array(where, value)
    if array.dtype.kind not in "biuf":
        raise InputError(f"{where} has dtype {array.dtype}. Save an array of real numbers.")
    array = np.ascontiguousarray(array, dtype=np.float64)
    finite = np.isfinite(array)
    if not finite.all():
        row, *rest = map(int, np.unravel_index(finite.argmin(), array.shape))
        place = f"entry {tuple(rest)}" if len(rest) > 1 else f"column {rest[0] if rest else 0}"
        raise InputError(
            f"{where}, row {row}, {place} (counted from 0): {array[row, *rest]} is not a finite "
            "number. Fill in a value, or remove the row."
        )
    return array


def _as_labels(where: str, value: Any) -> np.ndarray:
    y = _as_array(where, value)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim > 2 or (y.ndim == 2 and y.dtype.kind in "SU"):
        raise InputError(f"{where} has shape {y.shape}. Labels are (n,), or (n, k) numbers.")
    if y.dtype.kind in "biu":
        return y.astype(np.int64)
    if y.dtype.kind not in "SU":
        return _as_floats(where, y)
    y = np.strings.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
    for row, name in enumerate(y.tolist()):
        if is_missing(name.strip()):
            raise InputError(f"{where}, row {row} (counted from 0): the label {name!r} is missing.")
    return y
