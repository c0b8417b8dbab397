"""From the keys of `data=file` to the reader of the file's format."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnrmt.data.files import arrays, text
from nnrmt.data.files.binary import opened
from nnrmt.data.files.columns import Column, Roles
from nnrmt.data.files.frames import split_frame
from nnrmt.data.files.lines import TextFile
from nnrmt.data.files.table import Table
from nnrmt.data.files.values import FileData
from nnrmt.errors import InputError
from nnrmt.numerics.checks import flag, one_of
from nnrmt.numerics.labels import with_integer_ids

_SUFFIXES = {
    "table": (".csv", ".tsv", ".txt", ".data", ".dat", ".tab"),
    "numpy": (".npy", ".npz"),
    "torch": (".pt", ".pth"),
    "parquet": (".parquet", ".pq"),
    "matlab": (".mat",),
    "libsvm": (".libsvm", ".svm", ".svmlight"),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")


def read_file(
    path: str | os.PathLike[str],
    *,
    label_column: Column | None = None,
    label_path: str | os.PathLike[str] | None = None,
    key: str | None = None,
    label_key: str | None = None,
    header: bool | None = None,
    index_column: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    skip_rows: int = 0,
    drop_columns: Column | Sequence[Column] | None = None,
    keep_columns: Column | Sequence[Column] | None = None,
    encoding: str = "utf-8",
    format: str | None = None,
) -> FileData:
    """Read samples, one a row, from a text table or a file of arrays.

    An option left at None is worked out from the file. Each is also the config key data.<option>.

    Args:
        path: The file of samples.
        label_column: The column of labels, by name or by position from 0 (-1 is the last).
        label_path: A file of labels, with one row a sample.
        key: The array of samples in a file of named arrays.
        label_key: The array of labels: in `label_path` if that is given, otherwise in `path`.
        header: Whether the first row of `path` names the columns.
        index_column: Whether the first column of `path` is a row index, to be left out.
        delimiter: "comma", "semicolon", "tab", "space", "pipe" or one character.
        decimal: "point" or "comma". Once it is given, thousands separators are read too.
        skip_rows: The number of lines to skip at the top of `path`.
        drop_columns: Columns to leave out.
        keep_columns: Columns that are features although they look like identifiers or labels,
            or "all".
        encoding: The encoding of text, by Python's name for it.
        format: "table", "numpy", "torch", "parquet", "matlab" or "libsvm", where the suffix of
            `path` does not tell.

    Raises:
        InputError: The file is unreadable, ambiguous, or has a cell that is not a finite number.
    """
    source, format = _identify(path, "data.path", format)
    labels, label_format = (
        (None, None) if label_path is None else _identify(label_path, "data.label_path")
    )
    for option, value in {"data.header": header, "data.index_column": index_column}.items():
        if value is not None:  # header=0 means the opposite in pandas.
            flag(option, value)
    if type(skip_rows) is not int or not 0 <= skip_rows <= sys.maxsize:
        raise InputError(f"data.skip_rows must be a number of lines, not {skip_rows!r}.")
    if label_column is not None and (labels or label_key is not None):
        other = "data.label_path" if labels else "data.label_key"
        raise InputError(f"data.label_column and {other} both give the labels. Set only one.")
    if "table" not in (format, label_format):
        _refuse_unused(source, delimiter=delimiter, decimal=decimal)
    own_label_key = None if labels else label_key
    labelled = labels is not None or label_key is not None
    roles = Roles(label_column, index_column, drop_columns, keep_columns, labelled)

    if format == "table":
        _refuse_unused(source, key=key, label_key=own_label_key)
        table = Table(TextFile(source, str(encoding), skip_rows), delimiter, decimal)
        data = text.read_samples(table, header, roles)
    else:
        _refuse_unused(source, header=header, skip_rows=skip_rows)
        data = _read_binary(source, format, key, own_label_key, roles)

    if labels and label_format:
        if label_format == "table":
            _refuse_unused(labels, label_key=label_key)
            y, notes = _read_label_table(
                TextFile(labels, str(encoding)), delimiter, decimal, len(data.x)
            )
        else:
            y, notes = _read_label_arrays(labels, label_format, label_key)
        data = FileData(data.x, y, (*data.notes, *(f"in {labels.name}, {note}" for note in notes)))
    if data.y is not None and len(data.y) != len(data.x):
        raise InputError(
            f"{source} has {len(data.x)} sample(s), but {labels or 'it'} has {len(data.y)} label "
            "row(s). There must be one row of labels for each row of samples."
        )
    return data if data.y is None else FileData(data.x, with_integer_ids(data.y), data.notes)


def _identify(name: object, option: str, format: str | None = None) -> tuple[Path, str]:
    """A file that can be read, and its format."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{option} must be the path of a file, not {name!r}.")
    path = Path(name).expanduser()
    try:
        with path.open("rb") as file:
            if not file.read(1):
                raise InputError(f"{path} is empty.")
    except OSError as error:
        cause = "It is a folder" if path.is_dir() else error.strerror
        raise InputError(f"Cannot read {path.absolute()}. {cause}; check {option}.") from None
    if format is not None:
        return path, one_of("data.format", format, _SUFFIXES)
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    for format, suffixes in _SUFFIXES.items():
        if suffix in suffixes:
            return path, format
    known = ", ".join(suffix for suffixes in _SUFFIXES.values() for suffix in suffixes)
    other = f", or set data.format to one of {', '.join(_SUFFIXES)}" * (option == "data.path")
    raise InputError(f"{path} has an unknown suffix. Save it as one of {known}{other}.")


def _refuse_unused(path: Path, **options: Any) -> None:
    for option, value in options.items():
        if value:
            raise InputError(f"data.{option} does not apply to {path}. Leave it unset.")


def _read_binary(
    path: Path, format: str, key: str | None, label_key: str | None, roles: Roles
) -> FileData:
    with opened(path, format) as content:
        if isinstance(content, pd.DataFrame):
            _refuse_unused(path, key=key, label_key=label_key)
            return split_frame(str(path), content, roles)
        _refuse_unused(path, index_column=roles.index_column)
        return arrays.read_samples(path, content, key, label_key, roles)


def _read_label_arrays(
    path: Path, format: str, key: str | None
) -> tuple[np.ndarray, Sequence[str]]:
    with opened(path, format) as content:
        named = content.rename(columns=str) if isinstance(content, pd.DataFrame) else content
        return arrays.read_labels(path, named, key)


def _read_label_table(
    file: TextFile, delimiter: str | None, decimal: str | None, n: int
) -> tuple[np.ndarray, Sequence[str]]:
    try:
        return text.read_labels(Table(file, delimiter, decimal), n)
    except InputError as error:
        # These keys describe the file of samples, so they are no remedy here.
        if not any(f"data.{word}" in str(error) for word in ("header", "skip", "drop")):
            raise
        raise InputError(
            f"{str(error).partition('. ')[0]}. A label file holds only the labels, one row a "
            "sample, under one header at most."
        ) from None
