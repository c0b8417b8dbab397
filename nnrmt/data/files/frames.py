"""Samples and labels from a pandas DataFrame, whether passed in or read from Parquet."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from nnrmt.data.files.columns import Column, Columns, Roles
from nnrmt.data.files.values import FileData, as_labels
from nnrmt.errors import InputError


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


def split_frame(where: str, frame: pd.DataFrame, roles: Roles) -> FileData:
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
        y = as_labels(f"{where}, {columns.describe(j)}", _values(frame, j, columns))
    return FileData(x, y, tuple(columns.notes))


def _values(frame: pd.DataFrame, j: int, columns: Columns) -> np.ndarray:
    """A column in its plain NumPy type, whether it is categorical, nullable or of objects."""
    values = np.asarray(frame.iloc[:, j].infer_objects())
    for row in np.flatnonzero(
        ~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)
    )[:1]:
        raise InputError(
            f"{columns.where}, row {row} (counted from 0), {columns.describe(j)}: {values[row]} "
            "is missing or not finite. Fill in a value, or remove the row."
        )
    return values
