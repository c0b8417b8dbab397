"""Samples and labels from a text table."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from nnrmt.data.files.cells import is_integer, is_number
from nnrmt.data.files.columns import Columns, Roles
from nnrmt.data.files.identifiers import are_row_numbers
from nnrmt.data.files.table import Table
from nnrmt.data.files.values import FileData
from nnrmt.errors import InputError


def read_samples(table: Table, header: bool | None, roles: Roles) -> FileData:
    header = table.has_header() if header is None else header
    if header is None:
        raise InputError(
            f"{table.path}, line {table.start} ({', '.join(table.head[table.start][:4])}) may be "
            "data or the numbers of the columns, as pandas writes them. "
            "Set data.header=true or data.header=false."
        )
    table.take_header(header)
    columns = Columns(str(table.path), table.names, table.width, roles)
    x, text = table.read(columns, columns.features)
    _refuse_row_numbers(table, columns, x, text)
    columns.check_features(x)
    y = _labels(table, text[columns.label], columns) if columns.label else None
    return FileData(x, y, (*table.notes, *columns.notes))


def read_labels(table: Table, n: int) -> tuple[np.ndarray, Sequence[str]]:
    """The whole table as labels for n samples, shape (rows,) or (rows, k), and the notes.

    A first row of class names, or a first label 0, may be a header. The count settles it.
    """
    header = table.has_header()
    first, *body = table.head.values()
    if not any(is_number(cell) for row in body for cell in row):
        header = False if first in body else None
    if header is None:
        header = n + 1 == sum(number >= table.start for number, _ in table.file.filled({}))
        if not header and not is_number(first[0]):
            table.notes.append(f"{first[0]!r} was read as the first label, not as a header")
    table.take_header(header)

    columns = Columns(str(table.path), table.names, table.width, Roles())
    text = table.read(columns, [])[1].map(str.strip)
    if table.width > 1 and len(text) > 2 and are_row_numbers(text[0].tolist(), any_order=True):
        columns = Columns(str(table.path), table.names, table.width, Roles(index_column=True))
    return _labels(table, text[columns.features], columns), (*table.notes, *columns.notes)


def _refuse_row_numbers(table: Table, columns: Columns, x: np.ndarray, text: pd.DataFrame) -> None:
    """An index that was saved without a header to show it for one."""
    if table.width == 1 or not all(row[0].isdecimal() for row in table.head.values()):
        return
    if columns.label == [0] and columns.roles.index_column is None:
        cells, any_order = text[0].tolist(), False
    elif columns.features[0] == 0 and 0 not in columns.kept:
        cells = [f"{value:.17g}" for value in x[:, 0].tolist()]
        any_order = columns.name(0).lower() in ("", "id", "idx", "index")
    else:
        return
    if are_row_numbers(cells, any_order):
        raise InputError(
            f"{table.path}: {columns.describe(0)} looks like row numbers ({', '.join(cells[:3])}, "
            "...). Set data.index_column=true to leave it out, or false to keep it."
        )


def _labels(table: Table, text: pd.DataFrame, columns: Columns) -> np.ndarray:
    """Integers if they are written so, class names if most are text, and otherwise floats."""
    cells = [cell.strip() for cell in text.to_numpy().ravel()]
    counts = Counter(cells)
    if all(map(is_integer, counts)):
        y = np.array([int(cell.replace("−", "-")) for cell in cells], dtype=np.int64)
    elif text.shape[1] > 1 or 2 * sum(counts[c] for c in filter(is_number, counts)) >= len(cells):
        y = table.numbers(text.map(str.strip), columns)
    else:
        for cell in counts:
            if not is_integer(cell) and table.dialect.fault(cell):
                raise table.refusal(text.index[cells.index(cell)], text.columns[0], cell, columns)
        y = np.array(cells)
    return y.reshape(text.shape) if text.shape[1] > 1 else y.ravel()
