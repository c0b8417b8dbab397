"""Text tables as people save them: which lines and columns are data, and their values.

The first lines settle the layout; then the whole file is streamed against it. Whatever is left
out gets a note, and a file with two readings is refused with the option that chooses one.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnrmt.data.dialect import find_dialect, is_integer, is_number
from nnrmt.data.headers import is_header, is_name, looks_like_index
from nnrmt.errors import InputError

_SAMPLE_LINES = 100
_BLOCK_CELLS = 200_000
_COMMENT = re.compile(r"\s*#+(\s|$)")  # With the space, so that a leading #N/A stays a cell.
_EMPTY_ROW = re.compile(r'[\s,;|"]*')
_INDEX_NAME = re.compile(r"|Unnamed: 0(\.\d+)*")


class _Row(NamedTuple):
    line: int
    cells: list[str]


class TextTable:
    """One text file. Opening it finds the layout; `read` or `read_labels` then gives the values.

    `notes` collects what was left out or reinterpreted on the way.
    """

    def __init__(
        self,
        path: Path,
        *,
        delimiter: str | None = None,
        decimal: str | None = None,
        skip_rows: int = 0,
    ) -> None:
        self.path = path
        self.skip_rows = skip_rows
        self.notes: list[str] = []
        self.names: list[str] = []

        filled = (pair for pair in self._lines() if not _is_filler(pair[1]))
        sample = dict(islice(filled, _SAMPLE_LINES))
        if not sample:
            after = f" after the {skip_rows} lines that data.skip_rows skips" if skip_rows else ""
            raise InputError(f"{path} has no data{after}.")
        self.dialect = find_dialect(str(path), sample, delimiter, decimal)
        self.head = [
            _Row(line, [cell.strip() for cell in self._split(line, text)])
            for line, text in sample.items()
        ]

        # A tie goes to the later rows, since titles come first.
        usual = Counter(len(row.cells) for row in reversed(self.head)).most_common(1)[0][0]
        self.width = max(_extent(row.cells) for row in self.head if len(row.cells) == usual)
        if skip_rows:
            self.notes.append(f"the first {skip_rows} line(s) were skipped (data.skip_rows)")
        if self.width < usual:
            self.notes.append("the empty cells after the last column were left out")
        if self.dialect.decimal == ",":
            self.notes.append("commas in numbers were read as decimal marks")
        while self._opens_with_title():
            self.notes.append(f"line {self.head.pop(0).line} was read as a title and left out")

    def read(
        self, label_column: str | int | None, header: bool | None, index_column: bool | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The features, shape (n, d), and the label column, shape (n,), if one is chosen."""
        header = self._guess_header() if header is None else header
        if header is None:
            line, first = self.head[0]
            raise InputError(
                f"{self.path}, line {line} ({', '.join(first[:4])}) may be data or the numbers of "
                "the columns, as pandas writes them. Set data.header=true or data.header=false."
            )
        self._take_header(header)
        index = self._index_columns(index_column)
        label = [] if label_column is None else [self._find_label(label_column, index)]
        if len(index) + len(label) == self.width:
            raise InputError(f"{self.path} has no column left for the features.")
        features = [j for j in range(self.width) if j not in index + label]

        blocks, label_cells, first_cells = [], [], []
        rows = self._rows()
        while block := list(islice(rows, _BLOCK_CELLS // self.width + 1)):
            for line, cells in block:
                first_cells.append(cells[0].strip())
                label_cells += [_Row(line, [cells[j].strip()]) for j in label]
                for j in sorted(index + label, reverse=True):
                    del cells[j]
            blocks.append(self._numbers(block, features))

        named = bool(self.names) and self.names[0].lower() not in ("id", "idx", "index")
        undecided = index_column is None and not index and self.width > 1
        if undecided and looks_like_index(first_cells, any_order=not named and label != [0]):
            raise InputError(
                f"{self.path}: the first column ({', '.join(first_cells[:3])}, ...) looks like "
                "row numbers. Set data.index_column=true to leave it out, or false to keep it."
            )
        return np.concatenate(blocks), self._labels(label_cells, label) if label else None

    def read_labels(self, n: int) -> np.ndarray:
        """The whole table as labels for n samples, shape (rows,) or (rows, k).

        A first row of class names, or a first label 0, may be a header. The count settles it.
        """
        header = self._guess_header()
        (start, first), *body = self.head
        if not any(is_number(cell) for row in body for cell in row.cells):
            header = False if any(row.cells == first for row in body) else None
        if header is None:
            header = n + 1 == sum(i >= start and not _is_filler(t) for i, t in self._lines())
            if not header and not is_number(first[0]):
                self.notes.append(f"{first[0]!r} was read as the first label, not as a header")
        self._take_header(header)

        rows = [_Row(line, [cell.strip() for cell in cells]) for line, cells in self._rows()]
        index = self._index_columns(None)
        first_cells = [row.cells[0] for row in rows]
        if not index and self.width > 1 and len(rows) > 2 and looks_like_index(first_cells, True):
            index = self._index_columns(True)
        columns = [j for j in range(self.width) if j not in index]
        return self._labels([_Row(i, [cells[j] for j in columns]) for i, cells in rows], columns)

    # Lines and rows

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                for line, text in islice(enumerate(file, 1), self.skip_rows, None):
                    if "\0" in text:
                        raise UnicodeError
                    yield line, text.rstrip("\n")
        except UnicodeError:
            raise InputError(
                f'{self.path} is not UTF-8 text. Save it as UTF-8 (in Excel, "CSV UTF-8").'
            ) from None

    def _split(self, line: int, text: str) -> list[str]:
        try:
            return self.dialect.split(text)
        except csv.Error as error:
            raise InputError(
                f"{self.path}, line {line}: {error}. A cell must stay on one line."
            ) from None

    def _rows(self) -> Iterator[_Row]:
        """The data rows of the whole file, each of exactly `width` cells."""
        start = self.head[0].line
        fillers: list[int] = []
        hollow = None  # Delimiters alone: padding around a table, but a row of NaN inside it.
        for line, text in self._lines():
            if _is_filler(text):
                fillers.append(line)
                if line > start and text.strip(" ") and not _COMMENT.match(text):
                    hollow = hollow or line
            elif line >= start:
                if hollow:
                    raise self._refusal(hollow, 0, "every cell is empty. Remove the row.")
                yield self._fitted(_Row(line, self._split(line, text)))
        if fillers:
            listed = ", ".join(map(str, fillers[:5])) + (", ..." if fillers[5:] else "")
            self.notes.append(f"{len(fillers)} blank or comment line(s) were left out: {listed}")

    def _fitted(self, row: _Row) -> _Row:
        if len(row.cells) == self.width:
            return row
        if _extent(row.cells) <= self.width < len(row.cells):
            return _Row(row.line, row.cells[: self.width])
        remedy = "Mend the row, or set data.delimiter or data.decimal if it was split wrongly."
        if row.line == self.head[0].line:
            remedy += f" If it is a title, set data.skip_rows={row.line}."
        raise InputError(
            f"{self.path}, line {row.line} has {len(row.cells)} cell(s) where the table has "
            f"{self.width}, split at {self.dialect.delimiter!r}. {remedy}"
        )

    # Titles and the header

    def _opens_with_title(self) -> bool:
        """A title is a lone text cell above a wider table, or text of another width above a header.

        In a single column, a title and a header look just like a header and a bad cell.
        """
        if len(self.head) < 2 or self.width == 1 or not is_name(self.head[0].cells[0]):
            return False
        extent, below = _extent(self.head[0].cells), self.head[1].cells
        header_below = _extent(below) == self.width and all(map(is_name, below[: self.width]))
        return extent == 1 or (extent != self.width and header_below)

    def _guess_header(self) -> bool | None:
        first = self._fitted(self.head[0]).cells
        body = [row.cells for row in self.head[1:] if len(row.cells) >= self.width]
        return is_header(first, [[cells[j] for cells in body] for j in range(self.width)])

    def _take_header(self, present: bool) -> None:
        self.names = self._names_in_comment()
        if not present or (self.names and self._guess_header() is False):
            return  # The header that the user speaks of is the comment, not the first row.
        line, names = self._fitted(self.head[0])
        self.names = [names[0].removeprefix("#") or names[0], *names[1:]]
        self.notes.append(f"line {line} was read as a header")
        del self.head[0]
        if not self.head:
            raise InputError(f"{self.path} has a header on line {line}, but no data below it.")

    def _names_in_comment(self) -> list[str]:
        """numpy.savetxt writes its header as a comment, in whatever way the user spelled it."""
        above = islice(self._lines(), self.head[0].line - self.skip_rows - 1)
        for _, text in reversed(list(above)):
            if comment := _COMMENT.match(text):
                names = re.split(r"\s*[,;\t]\s*", text[comment.end() :].strip())
                names = names if len(names) > 1 else names[0].split()
                if len(names) == self.width:
                    return names
        return []

    # Columns

    def _index_columns(self, index_column: bool | None) -> list[int]:
        """Every round trip through pandas can add an index, so there may be several."""
        if index_column is False:
            return []
        index = [0] if index_column else []
        while len(index) < len(self.names) - 1 and _INDEX_NAME.fullmatch(self.names[len(index)]):
            if index and not self.names[len(index)]:
                break
            index.append(len(index))
        self.notes += [f"{self._column(j)} was read as a row index and left out" for j in index]
        return index

    def _find_label(self, wanted: str | int, index: list[int]) -> int:
        where = f"data.label_column={wanted}: {self.path}"
        if isinstance(wanted, str) and wanted in self.names:
            if self.names.count(wanted) > 1:
                raise InputError(f"{where} has several columns of that name. Give a position.")
            j = self.names.index(wanted)
        elif not is_integer(str(wanted)):
            if not self.names:
                raise InputError(f"{where} has no header. Give a position, such as 0 or -1.")
            shown = self.names if self.width <= 12 else [*self.names[:6], "...", *self.names[-6:]]
            raise InputError(f"{where} has no such column. It has {', '.join(shown)}.")
        elif -self.width <= int(wanted) < self.width:
            j = int(wanted) % self.width
        else:
            raise InputError(f"{where} has {self.width} column(s), counted from 0.")
        if j in index:
            raise InputError(
                f"{where} has its row index there. Positions count the index too; "
                "if the column does hold the labels, set data.index_column=false."
            )
        self.notes.append(f"{self._column(j)} was read as the labels")
        return j

    def _column(self, j: int) -> str:
        return f"column {j}" + (f" ({self.names[j]!r})" if self.names and self.names[j] else "")

    # Values

    def _numbers(self, rows: Sequence[_Row], columns: Sequence[int]) -> np.ndarray:
        block = self.dialect.numbers([row.cells for row in rows])
        if block is not None:
            return block
        block = np.empty((len(rows), len(columns)))
        for i, (line, cells) in enumerate(rows):
            for k, cell in enumerate(map(str.strip, cells)):
                if (value := self.dialect.number(cell)) is None:
                    raise self._bad_cell(line, columns[k], cell)
                block[i, k] = value
        return block

    def _labels(self, rows: Sequence[_Row], columns: Sequence[int]) -> np.ndarray:
        """Integers if they are written so, class names if most are text, and otherwise floats."""
        cells = [cell for row in rows for cell in row.cells]
        if all(map(is_integer, cells)):
            y = np.array([int(cell.replace("−", "-")) for cell in cells], dtype=np.int64)
        elif len(columns) > 1 or 2 * sum(map(is_number, cells)) >= len(cells):
            y = self._numbers(rows, columns)
        else:
            for line, (cell,) in rows:
                if not is_integer(cell) and (fault := self.dialect.fault(cell)):
                    raise self._refusal(line, columns[0], fault)
            y = np.array(cells)
        return y.reshape(len(rows), -1) if len(columns) > 1 else y.ravel()

    def _bad_cell(self, line: int, j: int, cell: str) -> InputError:
        shown = repr(cell if len(cell) <= 40 else cell[:40] + "...")
        fault = self.dialect.fault(cell)
        if fault is None:
            fault = f"{shown} is text, not a number. "
            if any(is_number(c) for row in self.head for c in row.cells[j : j + 1]):
                fault += "Mend the cell, or remove the row."
            else:
                fault += f"If the column holds the labels, set data.label_column={j}; "
                fault += "if row names, data.index_column=true." if j == 0 else "if not, remove it."
        if line == self.head[0].line and self.names and all(map(is_name, self.head[0].cells)):
            fault += f" If the line above is a title, set data.skip_rows={line - 1}."
        elif line == self.head[0].line and not self.names:
            fault += " If the line is a header, set data.header=true."
        return self._refusal(line, j, fault)

    def _refusal(self, line: int, j: int, fault: str) -> InputError:
        return InputError(f"{self.path}, line {line}, {self._column(j)}: {fault}")


def _is_filler(text: str) -> bool:
    return bool(_EMPTY_ROW.fullmatch(text) or _COMMENT.match(text))


def _extent(cells: Sequence[str]) -> int:
    """The number of cells up to the last one that is filled."""
    return next((j for j in range(len(cells), 0, -1) if cells[j - 1].strip()), 0)
