"""Arrays as samples and as labels, checked."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnrmt.data.files.cells import is_missing
from nnrmt.errors import InputError
from nnrmt.numerics.tensors import require_memory

_MOST_VALUES_WIDENED = 2**25


@dataclass(frozen=True)
class FileData:
    """What a file or a data frame holds.

    Attributes:
        x: Finite samples, shape (n, ...), with at least two axes. They are float64, except that a
            large array keeps its stored type, since a run converts only the rows that it takes.
        y: Labels of shape (n,) or (n, k), as int64, str or float64; None if there are none.
        notes: What was left out or reinterpreted, a sentence each, for the run to print.
    """

    x: np.ndarray
    y: np.ndarray | None
    notes: tuple[str, ...]


def as_samples(where: str, value: Any) -> np.ndarray:
    x = _finite(where, _as_array(where, value))
    x = np.ascontiguousarray(x, dtype=np.float64) if x.size <= _MOST_VALUES_WIDENED else x
    return x[:, None] if x.ndim == 1 else x


def as_labels(where: str, value: Any) -> np.ndarray:
    y = _as_array(where, value)
    y = y[:, 0] if y.shape[1:] == (1,) else y
    if y.ndim > 2 or (y.ndim == 2 and y.dtype.kind in "SU"):
        raise InputError(f"{where} has shape {y.shape}. Labels are (n,), or (n, k) numbers.")
    if y.dtype.kind == "O" and all(isinstance(name, str) for name in y.flat):
        y = y.astype(str)
    if y.dtype.kind in "biu":
        return y.astype(np.int64)
    if y.dtype.kind not in "SU":
        return np.ascontiguousarray(_finite(where, y), dtype=np.float64)
    y = np.strings.decode(y, "utf-8", "backslashreplace") if y.dtype.kind == "S" else y
    for row, name in enumerate(y.tolist()):
        if is_missing(name.strip()):
            raise InputError(f"{where}, row {row} (counted from 0): the label {name!r} is missing.")
    return y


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
