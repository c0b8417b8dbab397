"""Samples and labels from the user's own files and data frames. docs/files.md is the manual."""

import io
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import torch
from pandas.io.common import get_handle

from nnrmt.data.arrays import (
    X_NAMES,
    Y_NAMES,
    Arrays,
    FileData,
    choose,
    labels_among,
    left_out,
    split_arrays,
    split_frame,
)
from nnrmt.data.columns import Column, Roles
from nnrmt.data.tables import Text, split_table, table_of_labels
from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import flag, one_of
from nnrmt.numerics.labels import with_integer_ids

_SUFFIXES = {
    "table": (".csv", ".tsv", ".txt", ".data", ".dat", ".tab"),
    "numpy": (".npy", ".npz"),
    "torch": (".pt", ".pth"),
    "parquet": (".parquet", ".pq"),
    "excel": (".xlsx", ".xlsm"),
    "matlab": (".mat",),
    "libsvm": (".libsvm", ".svm", ".svmlight"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zip")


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
    """Read samples, one a row, from a table or a file of arrays.

    An option left at None is worked out from the file. Each is also the config key data.<option>.

    Args:
        path: The file of samples.
        label_column: The column of labels, by name or by position from 0 (-1 is the last).
        label_path: A file of labels, with one row a sample.
        key: The array of samples in a file of named arrays, or the sheet of a workbook.
        label_key: The array or sheet of labels: in `label_path` if that is given, or in `path`.
        header: Whether the first row of `path` names the columns.
        index_column: Whether the first column of `path` is a row index, to be left out.
        delimiter: "comma", "semicolon", "tab", "space", "pipe" or one character.
        decimal: "point" or "comma". Once it is given, thousands separators are read too.
        skip_rows: The number of lines to skip at the top of `path`.
        drop_columns: Columns to leave out.
        keep_columns: Columns that are features although they look like identifiers or labels,
            or "all".
        encoding: The encoding of text, by Python's name for it.
        format: "table", "numpy", "torch", "parquet", "excel", "matlab" or "libsvm", where the
            suffix of `path` does not tell.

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
        _refuse_unused(source, delimiter=delimiter)
    if not {"table", "excel"} & {format, label_format}:
        _refuse_unused(source, decimal=decimal)
    own_label_key = None if labels else label_key
    labelled = labels is not None or label_key is not None
    roles = Roles(label_column, index_column, drop_columns, keep_columns, labelled)

    if format == "table":
        _refuse_unused(source, key=key, label_key=own_label_key)
        opener = partial(_decoded, source, str(encoding))
        data = split_table(Text(str(source), opener, delimiter, decimal, skip_rows), header, roles)
    elif format == "excel":
        _refuse_unused(source, label_key=own_label_key)
        sheet, unused = _sheet(source, key, X_NAMES, "data.key", decimal)
        data = split_table(replace(sheet, skip_rows=skip_rows), header, roles)
        data = replace(data, notes=(*unused, *data.notes))
    else:
        _refuse_unused(source, header=header, skip_rows=skip_rows)
        data = _read_arrays(source, format, key, own_label_key, roles)

    if labels and label_format:
        text = Text(str(labels), partial(_decoded, labels, str(encoding)), delimiter, decimal)
        y, notes = _read_labels(labels, label_format, label_key, text, _rows(data, format))
        data = replace(data, y=y, notes=(*data.notes, *(f"in {labels.name}, {n}" for n in notes)))
    if (rows := _rows(data, format)) != len(data.x):
        note = f"the row vector was read as {rows} samples of one value"
        data = replace(data, x=data.x.T, notes=(*data.notes, note))
    if data.y is None:
        return data
    if len(data.y) != len(data.x):
        raise InputError(
            f"{source} has {len(data.x)} sample(s), but {labels or 'it'} has {len(data.y)} label "
            "row(s). There must be one row of labels for each row of samples."
        )
    return replace(data, y=with_integer_ids(data.y))


def read_frame(
    frame: pd.DataFrame,
    *,
    label_column: Column | None = None,
    drop_columns: Column | Sequence[Column] | None = None,
    keep_columns: Column | Sequence[Column] | None = None,
    labelled: bool = False,
) -> FileData:
    """Split a frame into samples and labels, with the keys and the checks of `read_file`.

    `labelled` says that the labels come from elsewhere. The frame's own index is never used.
    """
    roles = Roles(label_column, None, drop_columns, keep_columns, labelled)
    return split_frame("the data frame", frame, roles)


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


def _rows(data: FileData, format: str) -> int:
    """The number of samples. A MATLAB row is a vector of them, unless it has a single label."""
    is_row = format == "matlab" and data.x.ndim == 2 and len(data.x) == 1
    return data.x.size if is_row and (data.y is None or len(data.y) > 1) else len(data.x)


def _read_arrays(
    path: Path, format: str, key: str | None, label_key: str | None, roles: Roles
) -> FileData:
    with _opened(path, format) as content:
        if isinstance(content, pd.DataFrame):
            _refuse_unused(path, key=key, label_key=label_key)
            return split_frame(str(path), content, roles)
        _refuse_unused(path, index_column=roles.index_column)
        if format != "libsvm":
            return split_arrays(path, content, key, label_key, roles)
        x = content["x"]
        first = int(x.nnz > 0 and x.indices.min() > 0)  # Most count from 1, and some from 0.
        data = split_arrays(path, {**content, "x": x[:, first:]}, key, label_key, roles)
        is_whole = data.x.shape[1] == x.shape[1] - first
        return replace(data, first_index=first if is_whole else None)


def _read_labels(
    path: Path, format: str, key: str | None, text: Text, n: int
) -> tuple[np.ndarray, Sequence[str]]:
    """The labels of n samples from a file of their own, which is `text` if it is a text table."""
    unused: tuple[str, ...] = ()
    if format == "excel":
        text, unused = _sheet(path, key, Y_NAMES, "data.label_key", text.decimal)
    elif format == "table":
        _refuse_unused(path, label_key=key)
    else:
        with _opened(path, format) as content:
            named = content.rename(columns=str) if isinstance(content, pd.DataFrame) else content
            return labels_among(path, named, key)
    try:
        y, notes = table_of_labels(text, n)
    except InputError as error:
        # These keys describe the file of samples, so they are no remedy here.
        if not any(f"data.{word}" in str(error) for word in ("header", "skip", "drop")):
            raise
        raise InputError(
            f"{str(error).partition('. ')[0]}. A label file holds only the labels, one row a "
            "sample, under one header at most."
        ) from None
    return y, (*unused, *notes)


@contextmanager
def _decoded(path: Path, encoding: str) -> Iterator[IO[str]]:
    """The text of a file, unpacked, with every line ending as a newline."""
    try:
        with get_handle(path, "r", encoding=encoding, compression="infer") as file:
            file.handle.reconfigure(newline=None)
            yield file.handle
    except InputError:
        raise
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} is not {encoding.upper()} text, or holds a NUL. Set data.encoding to the one "
            "it has, such as cp1252 (Excel's CSV) or utf-16 (Excel's Unicode text)."
        ) from None
    except Exception as error:  # Each kind of compression has errors of its own.
        raise InputError(f"{path} cannot be read ({cause_of(error)}). Save it again.") from error


def _sheet(
    path: Path, key: str | None, usual: tuple[str, ...], option: str, decimal: str | None
) -> tuple[Text, tuple[str, ...]]:
    """One sheet of a workbook as a text table with a line for each row, and a note on the others.

    A float's `repr` keeps every digit, so the sheet's numbers come back as they are.
    """
    with _opened(path, "excel") as sheets:
        key = choose(path, list(sheets), key, usual, option)
    mark = "," if decimal in ("comma", ",") else "."

    def written(cell: object) -> str:
        if isinstance(cell, float):
            return repr(cell).replace(".", mark)
        return " ".join(str(cell).splitlines())

    cells = sheets[key].map(written)
    cells = cells.loc[:, cells.ne("").any().cummax()]  # A table need not start in column A.
    text = cells.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    text = re.sub(r'(?m)^(\t+|"")$', "", text)  # An empty row is a blank line.
    sheet = Text(f"{path}[{key!r}]", partial(io.StringIO, text), "tab", decimal)
    return sheet, left_out(list(sheets), key)


@contextmanager
def _opened(path: Path, format: str) -> Iterator[Arrays | pd.DataFrame]:
    """What a file holds. An .npz gives up each array only when asked, so it must stay open."""
    name, load, extra = _FORMATS[format]
    try:
        # pandas compresses x.parquet.gz within the file, which stays a Parquet file as a whole.
        with path.open("rb") as raw:
            compression = None if raw.read(4) == b"PAR1" else "infer"
        with get_handle(path, "rb", compression=compression, is_text=False) as file:
            yield load(path, file.handle)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"Reading {path} needs an extra: pip install 'nnrmt[{extra}]'.") from error
    except MemoryError:
        raise InputError(f"{path} is too large for memory. Save fewer rows.") from None
    except Exception as error:  # No one type covers a damaged file.
        if isinstance(error, pickle.UnpicklingError) or "Object arrays" in str(error):
            raise InputError(
                f"{path} is damaged or holds pickled objects, which could run code when loaded. "
                "Save plain arrays or tensors, such as x.astype(float) and y.astype(str)."
            ) from None
        raise InputError(
            f"{path} is cut short, damaged or not {name} file ({cause_of(error)}). Save it again."
        ) from error


def _numpy(path: Path, file: IO[bytes]) -> Arrays:
    content = np.load(file, allow_pickle=False)
    if isinstance(content, np.ndarray):
        return {"": content}
    if {"format", "shape", "data"} <= set(content):
        raise InputError(f"{path} holds a SciPy sparse matrix. Save matrix.toarray() instead.")
    largest = max((member.file_size for member in content.zip.infolist()), default=0)
    require_memory(largest, f"{path}, unpacked,")
    return content


def _torch(path: Path, file: IO[bytes]) -> Arrays:
    content = torch.load(file, weights_only=True, map_location="cpu")
    if isinstance(content, tuple) and len(content) == 2:
        return {"x": content[0], "y": content[1]}
    if isinstance(content, tuple | list) and all(hasattr(item, "shape") for item in content):
        return {str(position): item for position, item in enumerate(content)}
    if isinstance(content, Mapping):
        return {str(name): item for name, item in content.items()}
    return {"": content}


def _matlab(path: Path, file: IO[bytes]) -> Arrays:
    from scipy.io import loadmat

    try:
        content = loadmat(file)
    except NotImplementedError:
        raise InputError(f"{path} is in MATLAB's HDF5 format. Save it with -v7.") from None
    return {name: _unpadded(array) for name, array in content.items() if not name.startswith("__")}


def _unpadded(array: Any) -> Any:
    """A MATLAB array with its cells unwrapped, and without the spaces that pad rows of text."""
    if array.dtype == object and all(np.size(cell) <= 1 for cell in array.flat):
        cells = [np.asarray(cell).item() if np.size(cell) else "" for cell in array.flat]
        return np.fromiter(cells, object).reshape(array.shape)
    return np.strings.rstrip(array, " ") if array.dtype.kind == "U" else array


def _libsvm(path: Path, file: IO[bytes]) -> Arrays:
    from sklearn.datasets import load_svmlight_file

    return dict(zip("xy", load_svmlight_file(file, zero_based=True), strict=True))


def _excel(path: Path, file: IO[bytes]) -> Arrays:
    sheets = pd.read_excel(
        file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    if filled := {name: sheet for name, sheet in sheets.items() if not sheet.empty}:
        return filled
    raise InputError(f"{path} has no data.")


# Each format's name, its loader, and the extra that installs its library.
_FORMATS: dict[str, tuple[str, Callable[[Path, IO[bytes]], Any], str]] = {
    "numpy": ("a NumPy", _numpy, ""),
    "torch": ("a PyTorch", _torch, ""),
    "excel": ("an Excel", _excel, "excel"),
    "matlab": ("a MATLAB", _matlab, ""),
    "libsvm": ("a libsvm", _libsvm, "libsvm"),
    "parquet": ("a Parquet", lambda path, file: pd.read_parquet(file), "parquet"),
}
