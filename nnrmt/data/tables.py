"""Samples and labels from a text table.

The first lines settle the dialect, the titles and the header. `pandas.read_csv` then reads the
numbers, a block of lines at a time. Where it cannot, a slow pass finds the line of the bad cell.
"""

import io
import math
import re
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import IO

import numpy as np
import pandas as pd

from nnrmt.data.arrays import FileData
from nnrmt.data.columns import Columns, Roles, are_row_numbers
from nnrmt.data.dialect import (
    Lines,
    find_dialect,
    is_integer,
    is_missing,
    is_name,
    is_number,
    is_truth,
)
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.labels import as_labels

Row = list[str]

_HEAD_LINES = 100
_BLOCK_CHARACTERS = 2**23
_COMMENT = re.compile(r"\s*#+(\s|$)")  # With the space, so that a leading #N/A stays a cell.
_FILLER = re.compile(rf'[\s,;|"]*$|{_COMMENT.pattern}')
# From 3.1, pandas rounds correctly without being asked.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
_EXACT_ROUNDING = {"float_precision": "round_trip"} if _OLD_PANDAS else {}


@dataclass(frozen=True)
class Text:
    """The text of a table, which can be opened again and again, and the keys that describe it."""

    where: str
    open: Callable[[], AbstractContextManager[IO[str]]]
    delimiter: str | None
    decimal: str | None
    skip_rows: int = 0


def split_table(text: Text, header: bool | None, roles: Roles) -> FileData:
    """The features and the labels among the columns of a text table."""
    table = Table(text)
    header = table.has_header() if header is None else header
    if header is None:
        raise InputError(
            f"{text.where}, line {table.start} ({', '.join(table.head[table.start][:4])}) may be "
            "data or the numbers of the columns, as pandas writes them. "
            "Set data.header=true or data.header=false."
        )
    table.take_header(header)
    columns = Columns(text.where, table.names, table.width, roles)
    x, cells = table.read(columns, columns.features)
    _refuse_row_numbers(table, columns, x, cells)
    columns.check_features(x)
    y = _labels(table, cells[columns.label], columns) if columns.label else None
    return FileData(x, y, (*table.notes, *columns.notes))


def table_of_labels(text: Text, n: int) -> tuple[np.ndarray, Sequence[str]]:
    """A whole table as the labels of n samples, of shape (rows,) or (rows, k), and the notes.

    A first row of class names, or a first label 0, may be a header. The count settles it.
    """
    table = Table(text)
    header = table.has_header()
    first, *body = table.head.values()
    if not any(is_number(cell) for row in body for cell in row):
        header = False if first in body else None
    if header is None:
        with text.open() as file:
            header = n + 1 == sum(number >= table.start for number, _ in _filled(file, 1, {}))
        if not header and not is_number(first[0]):
            table.notes.append(f"{first[0]!r} was read as the first label, not as a header")
    table.take_header(header)

    columns = Columns(text.where, table.names, table.width, Roles())
    cells = table.read(columns, [])[1]
    if table.width > 1 and len(cells) > 2 and are_row_numbers(cells[0].tolist(), any_order=True):
        columns = Columns(text.where, table.names, table.width, Roles(index_column=True))
    return _labels(table, cells[columns.features], columns), (*table.notes, *columns.notes)


class Table:
    """Opening a table finds its `dialect` and `width`, and takes the titles off its `head`."""

    def __init__(self, text: Text) -> None:
        self.text, self.where, skipped = text, text.where, text.skip_rows
        self.fillers: Lines = {}
        with text.open() as file:
            filled = _filled(islice(file, skipped, None), skipped + 1, self.fillers)
            lines = dict(islice(filled, _HEAD_LINES))
        if not lines:
            after = f" after data.skip_rows={skipped}" if skipped else ""
            raise InputError(f"{self.where} has no data{after}.")
        self.dialect = find_dialect(self.where, lines, text.delimiter, text.decimal)
        self.head = {number: self._cells(number, line) for number, line in lines.items()}
        self.width = _width(list(self.head.values()))
        self.padding = self.dialect.delimiter * (len(self.head[max(lines)]) - self.width)
        self.names: list[str] = []
        self.notes = [f"the first {skipped} line(s) were skipped"] * bool(skipped)
        if self.padding:
            self.notes.append("the empty cells after the last column were left out")
        if self.dialect.decimal == ",":
            self.notes.append("commas in numbers were read as decimal marks")
        for row, below in pairwise(list(self.head.values())):
            if not _is_title(row, below, self.width):
                break
            self.notes.append(f"line {self.start} was read as a title and left out")
            del self.head[self.start]

    @property
    def start(self) -> int:
        """The first line that is not yet accounted for."""
        return min(self.head)

    def has_header(self) -> bool | None:
        return _is_header(self._first_row(), list(self.head.values())[1:])

    def take_header(self, present: bool) -> None:
        above = [line for number, line in self.fillers.items() if number < self.start]
        self.names = _names_in_comment(above, self.width)
        if not present or (self.names and self.has_header() is False):
            return  # The header that the user speaks of is the comment, not the first row.
        first, *rest = self._first_row()
        self.names = [first.removeprefix("#") or first, *rest]
        if len(self.head) == 1:
            raise InputError(f"{self.where} has a header on line {self.start}, but no data below.")
        self.notes.append(f"line {self.start} was read as a header")
        del self.head[self.start]

    def read(self, columns: Columns, numeric: Sequence[int]) -> tuple[np.ndarray, pd.DataFrame]:
        """The `numeric` columns as a matrix, and the others as text indexed by line number."""
        others = sorted(set(range(self.width)) - set(numeric))
        matrices, texts, first = [], [], self.start
        with self.text.open() as file:
            next(islice(file, first - 1, first - 1), None)
            while block := file.read(_BLOCK_CHARACTERS) + file.readline():
                lines = range(first, first + block.count("\n") + (not block.endswith("\n")))
                if read := self._read_block(block, lines, columns, numeric):
                    matrices.append(read[0])
                    texts.append(read[1][others])
                first = lines.stop
                require_memory(2 * sum(m.nbytes for m in matrices), f"the table {self.where}")
        x = np.empty((sum(map(len, matrices)), len(numeric)))  # by rows, whatever pandas' order
        cells = pd.concat(texts)
        self._account_for_fillers(end=cells.index[-1])
        return np.concatenate(matrices, out=x), cells

    def refusal(self, line: int, j: int, cell: str, columns: Columns) -> InputError:
        """The error for a cell that should have been a number, with its place and the remedy."""
        fault = self.dialect.fault(cell)
        if fault is None:
            fault = f"{reprlib.repr(cell)} is text, not a number. "
            stray = any(is_number(cell) or is_truth(cell) for cell in self._top(j))
            fault += "Mend the cell, or remove the row." if stray else columns.remedy_for_text(j)
        if line == self.start and self.names and all(map(is_name, self.head[line])):
            fault += f" If the line above is a title, set data.skip_rows={line - 1}."
        elif line == self.start and not self.names:
            fault += " If the line is a header, set data.header=true."
        return InputError(f"{self.where}, line {line}, {columns.describe(j)}: {fault}")

    def _is_bad(self, cell: str, holds_truths: bool) -> bool:
        """Whether a cell is no finite number or, in a column of truths, neither true nor false."""
        return not (is_truth(cell) if holds_truths else math.isfinite(self.dialect.number(cell)))

    def holds_truths(self, j: int) -> bool:
        return 2 * sum(map(is_truth, self._top(j))) > len(self.head)

    def _read_block(
        self, block: str, lines: range, columns: Columns, numeric: Sequence[int]
    ) -> tuple[np.ndarray, pd.DataFrame] | None:
        """A block as it stands, or else tidied. None if it has only blank lines and comments."""
        if numeric and "#" not in block and "\0" not in block:
            with suppress(ValueError):
                matrix, frame = self._parse(block, lines, numeric)
                # pandas fills up a short row with empty cells, which only a column of text takes.
                if self.width - 1 in numeric or frame[self.width - 1].to_numpy().all():
                    return matrix, frame
        filled = _filled(io.StringIO(block), lines.start, self.fillers)
        tidy = {number: self._tidied(number, line) for number, line in filled}
        try:
            return self._parse("\n".join(tidy.values()), list(tidy), numeric) if tidy else None
        except ValueError as error:
            truths = {j: self.holds_truths(j) for j in numeric}
            for number, line in tidy.items():
                cells = self._cells(number, line)
                for j in (j for j in numeric if self._is_bad(cells[j], truths[j])):
                    raise self.refusal(number, j, cells[j], columns) from None
            raise InputError(f"{self.where}, lines {lines[0]} to {lines[-1]}: {error}") from None

    def _parse(
        self, block: str, lines: Sequence[int], numeric: Sequence[int]
    ) -> tuple[np.ndarray, pd.DataFrame]:
        """A block's numbers and all its cells. A ValueError says that some line does not fit."""
        frame = pd.read_csv(
            io.BytesIO(block.encode()),
            engine="c",
            sep=r"\s+" if self.dialect.delimiter == " " else self.dialect.delimiter,
            quotechar=self.dialect.quote,
            decimal=self.dialect.decimal,
            skipinitialspace=" " in block,  # It slows pandas down by a third.
            skip_blank_lines=False,
            header=None,
            dtype=dict.fromkeys(range(self.width), object) | dict.fromkeys(numeric, float),
            na_filter=False,
            low_memory=False,
            **_EXACT_ROUNDING,
        )
        if frame.shape != (len(lines), self.width):
            raise ValueError(f"there are {len(frame)} rows of {frame.shape[1]} cells.")
        if not np.isfinite(matrix := frame[numeric].to_numpy(float)).all():
            raise ValueError("a number is not finite.")
        frame.index = lines
        return matrix, frame

    def _tidied(self, number: int, line: str) -> str:
        """A line with exactly the table's cells, and with its numbers as pandas knows them."""
        if self.dialect.is_tidy(short := line.removesuffix(self.padding), self.width):
            return short
        return self.dialect.line(self._fitted(number, self._cells(number, line)))

    def _account_for_fillers(self, end: int) -> None:
        for number, line in self.fillers.items():
            # Delimiters alone are padding around a table, but a row of NaN inside it.
            if self.start < number < end and line.strip(" ") and not _COMMENT.match(line):
                raise InputError(
                    f"{self.where}, line {number}, column 0: every cell is empty. Remove the row."
                )
        if count := len(self.fillers):
            listed = ", ".join(map(str, islice(self.fillers, 5))) + ", ..." * (count > 5)
            self.notes.append(f"{count} blank or comment line(s) were left out: {listed}")

    def _top(self, j: int) -> list[str]:
        return [row[j] for row in self.head.values() if len(row) > j]

    def _first_row(self) -> list[str]:
        first = self.head[self.start]
        if len(first) == self.width - 1 and _omits_row_names(first, self._top(0)[1:]):
            return ["", *first]
        return self._fitted(self.start, first)

    def _cells(self, number: int, line: str) -> list[str]:
        if cells := self.dialect.cells(line):
            return cells
        raise InputError(
            f"{self.where}, line {number}: a quote is not closed. A cell must stay on one line."
        )

    def _fitted(self, number: int, row: list[str]) -> list[str]:
        if _extent(row) <= self.width <= len(row):
            return row[: self.width]
        remedy = "Mend the row, or set data.delimiter or data.decimal if it was split wrongly."
        if number == self.start:
            remedy += f" If it is a title, set data.skip_rows={number}."
        raise InputError(
            f"{self.where}, line {number} has {len(row)} cell(s) where the table has "
            f"{self.width}, split at {self.dialect.delimiter!r}. {remedy}"
        )


def _filled(lines: Iterable[str], first: int, fillers: Lines) -> Iterator[tuple[int, str]]:
    """Each line with its number. Comments and lines with no cell go into `fillers` instead."""
    for number, line in enumerate(lines, first):
        if "\0" in line:
            raise UnicodeError  # UTF-16 without a byte-order mark decodes as UTF-8 with these.
        line = line.removesuffix("\n").removeprefix("\ufeff")
        if _FILLER.match(line):
            fillers[number] = line
        else:
            yield number, line


def _extent(row: Row) -> int:
    """The number of cells up to the last one that is filled."""
    return next((j for j in range(len(row), 0, -1) if row[j - 1]), 0)


def _width(rows: Sequence[Row]) -> int:
    """The _extent of the rows of the usual length. Titles come first, so a tie goes to the last."""
    usual = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    return max(_extent(row) for row in rows if len(row) == usual)


def _is_title(row: Row, below: Row, width: int) -> bool:
    """A title is a lone text cell above a wider table, or text of another width above a header.

    In a single column, a title and a header look just like a header and a bad cell.
    """
    if width == 1 or not is_name(row[0]):
        return False
    above_header = _extent(below) == width and all(map(is_name, below[:width]))
    return _extent(row) == 1 or (_extent(row) != width and above_header)


def _omits_row_names(first: Row, column: Row) -> bool:
    """Whether a short first row is R's header, which has no cell for the column of row names."""
    named = are_row_numbers(column, any_order=True) or not any(map(is_number, column))
    return named and _are_row_names(column) and all(map(is_name, first))


def _is_header(first: Row, body: Sequence[Row]) -> bool | None:
    """Whether a first row names the columns below it. None if it may or may not."""
    pairs = [(top, [row[j] for row in body if len(row) > j]) for j, top in enumerate(first)]
    if any(is_name(top) and top in below for top, below in pairs):
        return False  # A class name, since it comes again.
    numbers = list(filter(is_number, first))
    numbered = _counts_from_zero(numbers)
    if not first[0] and _are_row_names(pairs[0][1]) and (numbered or all(map(is_name, first[1:]))):
        return True  # pandas leaves the index unnamed.
    if not numbers:
        return any(_names_values(top, below) for top, below in pairs)
    if not all(map(is_integer, numbers)):
        return False

    # Integers above columns that have none: column numbers, years or wavelengths.
    out_of_place = sum(is_integer(top) and not any(map(is_integer, below)) for top, below in pairs)
    striking = bool(body) and out_of_place >= 3 and len(set(numbers)) >= 3
    if numbered and striking and not any(map(is_missing, first)):
        return True
    return None if numbered or striking else False


def _names_in_comment(lines_above: Sequence[str], width: int) -> Row:
    """numpy.savetxt writes its header as a comment, in whatever way the user spelled it."""
    for line in reversed(lines_above):
        if comment := _COMMENT.match(line):
            names = re.split(r"\s*[,;\t]\s*", line[comment.end() :].strip())
            names = names if len(names) > 1 else names[0].split()
            if len(names) == width:
                return names
    return []


def _are_row_names(column: Row) -> bool:
    alike = all(map(is_integer, column)) or not any(map(is_number, column))
    return alike and len(set(column)) == len(column) > 0


def _names_values(top: str, below: Row) -> bool:
    truths = all(map(is_truth, below)) and not is_truth(top)
    return is_name(top) and (truths or any(map(is_number, below)))


def _counts_from_zero(cells: Row) -> bool:
    """Whether the cells are 0, 1, 2, ..., the header that pandas gives to an unnamed array."""
    if len(cells) > 3 and cells[-1] == "0":  # An unnamed label series, joined on.
        cells = cells[:-1]
    return bool(cells) and all(cell == str(j) for j, cell in enumerate(cells))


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
            f"{table.where}: {columns.describe(0)} looks like row numbers ({', '.join(cells[:3])}, "
            "...). Set data.index_column=true to leave it out, or false to keep it."
        )


def _labels(table: Table, text: pd.DataFrame, columns: Columns) -> np.ndarray:
    """Integers if they are written so, class names if most are text, and otherwise floats."""
    codes, distinct = pd.factorize(text.to_numpy().ravel())
    cells = [table.dialect.plain(cell.strip()) for cell in distinct]
    width, truths = text.shape[1], table.holds_truths(text.columns[0])
    if all(map(is_integer, cells)):
        values, bad = np.array(list(map(int, cells))), [False]
    elif width > 1 or np.array(list(map(is_number, cells)))[codes].mean() >= 0.5:
        numbers = (
            cell.lower() == "true" if truths else table.dialect.number(cell) for cell in cells
        )
        values = np.fromiter(numbers, float)
        bad = [not is_truth(cell) for cell in cells] if truths else (~np.isfinite(values)).tolist()
    else:
        values = np.array(cells)
        bad = [not is_integer(cell) and bool(table.dialect.fault(cell)) for cell in cells]
    for code in np.flatnonzero(bad)[:1]:
        i, k = divmod(int(np.argmax(codes == code)), width)
        raise table.refusal(text.index[i], text.columns[k], cells[code], columns)
    y = values[codes].reshape(text.shape) if width > 1 else values[codes]
    return as_labels(y, table.where, lambda row: f"line {text.index[row]}")
