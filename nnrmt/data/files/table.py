"""A text table: its first lines settle the layout, and pandas reads the rest against it."""

import io
import math
import reprlib
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice, pairwise

import numpy as np
import pandas as pd

from nnrmt.data.files import layout
from nnrmt.data.files.cells import TRUTHS, is_name, is_number, is_truth
from nnrmt.data.files.columns import Columns
from nnrmt.data.files.dialect import find_dialect
from nnrmt.data.files.lines import COMMENT, Lines, TextFile
from nnrmt.errors import InputError
from nnrmt.numerics.tensors import require_memory

_HEAD_LINES = 100
_BLOCK_CELLS = 2**21
# From 3.1, pandas rounds correctly without being asked.
_OLD_PANDAS = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
EXACT_ROUNDING = {"float_precision": "round_trip"} if _OLD_PANDAS else {}


class Table:
    """Opening a table finds its `dialect` and `width`, and takes the titles off its `head`."""

    def __init__(self, file: TextFile, delimiter: str | None, decimal: str | None) -> None:
        self.file, self.path = file, file.path
        self.fillers: Lines = {}
        lines = dict(islice(file.filled(self.fillers), _HEAD_LINES))
        if not lines:
            skipped = f" after data.skip_rows={file.skip_rows}" if file.skip_rows else ""
            raise InputError(f"{self.path} has no data{skipped}.")
        self.dialect = find_dialect(str(self.path), lines, delimiter, decimal)
        self.head = {number: self._cells(number, line) for number, line in lines.items()}
        self.width = layout.table_width(list(self.head.values()))
        self.names: list[str] = []
        self.notes = [f"the first {file.skip_rows} line(s) were skipped"] * bool(file.skip_rows)
        if len(self.head[max(lines)]) > self.width:
            self.notes.append("the empty cells after the last column were left out")
        if self.dialect.decimal == ",":
            self.notes.append("commas in numbers were read as decimal marks")
        for row, below in pairwise(list(self.head.values())):
            if not layout.is_title(row, below, self.width):
                break
            self.notes.append(f"line {self.start} was read as a title and left out")
            del self.head[self.start]

    @property
    def start(self) -> int:
        """The first line that is not yet accounted for."""
        return min(self.head)

    def has_header(self) -> bool | None:
        return layout.is_header(self._first_row(), list(self.head.values())[1:])

    def take_header(self, present: bool) -> None:
        above = [line for number, line in self.fillers.items() if number < self.start]
        self.names = layout.names_in_comment(above, self.width)
        if not present or (self.names and self.has_header() is False):
            return  # The header that the user speaks of is the comment, not the first row.
        first, *rest = self._first_row()
        self.names = [first.removeprefix("#") or first, *rest]
        if len(self.head) == 1:
            raise InputError(f"{self.path} has a header on line {self.start}, but no data below.")
        self.notes.append(f"line {self.start} was read as a header")
        del self.head[self.start]

    def read(self, columns: Columns, numeric: Sequence[int]) -> tuple[np.ndarray, pd.DataFrame]:
        """The `numeric` columns as a matrix, and the others as text indexed by line number."""
        others = sorted(set(range(self.width)) - set(numeric))
        matrices, texts = [], []
        for lines in self._blocks():
            frame = self._parse(lines, others)
            if frame is None or not np.isfinite(matrix := frame[numeric].to_numpy(float)).all():
                rows = [
                    self._fitted(number, self._cells(number, lines[number])) for number in lines
                ]
                frame = pd.DataFrame(rows, index=list(lines), dtype=object)
                matrix = self.numbers(frame[numeric], columns)
            matrices.append(matrix)
            texts.append(frame[others])
            require_memory(2 * sum(m.nbytes for m in matrices), f"the table {self.path}")
        x = np.empty((sum(map(len, matrices)), len(numeric)))  # by rows, whatever pandas' order
        return np.concatenate(matrices, out=x), pd.concat(texts)

    def numbers(self, text: pd.DataFrame, columns: Columns) -> np.ndarray:
        """Cells that pandas could not take as they stand. The first bad one is refused."""
        matrix = np.empty(text.shape)
        for k, (j, column) in enumerate(text.items()):
            truths = 2 * sum(map(is_truth, self._top(j))) > len(self.head)
            matrix[:, k] = [
                TRUTHS.get(cell.lower(), math.nan) if truths else self.dialect.number(cell)
                for cell in column
            ]
        for i, k in np.argwhere(~np.isfinite(matrix))[:1]:
            raise self.refusal(text.index[i], text.columns[k], text.iat[i, k], columns)
        return matrix

    def refusal(self, line: int, j: int, cell: str, columns: Columns) -> InputError:
        fault = self.dialect.fault(cell)
        if fault is None:
            fault = f"{reprlib.repr(cell)} is text, not a number. "
            stray = any(is_number(cell) or is_truth(cell) for cell in self._top(j))
            fault += "Mend the cell, or remove the row." if stray else columns.remedy_for_text(j)
        if line == self.start and self.names and all(map(is_name, self.head[line])):
            fault += f" If the line above is a title, set data.skip_rows={line - 1}."
        elif line == self.start and not self.names:
            fault += " If the line is a header, set data.header=true."
        return InputError(f"{self.path}, line {line}, {columns.describe(j)}: {fault}")

    def _parse(self, lines: Lines, text_columns: Sequence[int]) -> pd.DataFrame | None:
        """A block as pandas reads it, or None if that is not a row of full width for each line."""
        delimiter = self.dialect.delimiter
        text = "\n".join(line.strip(" ").rstrip(delimiter) for line in lines.values())
        try:
            frame = pd.read_csv(
                io.BytesIO((text.replace("\t", " ") if delimiter == " " else text).encode()),
                engine="c",
                sep=delimiter,
                quotechar=self.dialect.quote,
                decimal=self.dialect.decimal,
                skipinitialspace=True,
                header=None,
                dtype=dict.fromkeys(range(self.width), float) | dict.fromkeys(text_columns, object),
                na_filter=False,
                low_memory=False,
                **EXACT_ROUNDING,
            )
        except ValueError:
            return None
        whole = frame.shape == (len(lines), self.width) and (frame[self.width - 1] != "").all()
        return frame.set_axis(list(lines)) if whole else None

    def _blocks(self) -> Iterator[Lines]:
        fillers: Lines = {}
        lines = dropwhile(lambda pair: pair[0] < self.start, self.file.filled(fillers))
        end = self.start
        while block := dict(islice(lines, max(_BLOCK_CELLS // self.width, _HEAD_LINES))):
            yield block
            end = max(block)
        for number, line in fillers.items():
            # Delimiters alone are padding around a table, but a row of NaN inside it.
            if self.start < number < end and line.strip(" ") and not COMMENT.match(line):
                raise InputError(
                    f"{self.path}, line {number}, column 0: every cell is empty. Remove the row."
                )
        if fillers:
            listed = ", ".join(map(str, islice(fillers, 5))) + ", ..." * (len(fillers) > 5)
            self.notes.append(f"{len(fillers)} blank or comment line(s) were left out: {listed}")

    def _top(self, j: int) -> list[str]:
        return [row[j] for row in self.head.values() if len(row) > j]

    def _first_row(self) -> list[str]:
        first = self.head[self.start]
        if len(first) == self.width - 1 and layout.omits_row_names(first, self._top(0)[1:]):
            return ["", *first]
        return self._fitted(self.start, first)

    def _cells(self, number: int, line: str) -> list[str]:
        if cells := self.dialect.cells(line):
            return cells
        raise InputError(
            f"{self.path}, line {number}: a quote is not closed. A cell must stay on one line."
        )

    def _fitted(self, number: int, row: list[str]) -> list[str]:
        if layout.extent(row) <= self.width <= len(row):
            return row[: self.width]
        remedy = "Mend the row, or set data.delimiter or data.decimal if it was split wrongly."
        if number == self.start:
            remedy += f" If it is a title, set data.skip_rows={number}."
        raise InputError(
            f"{self.path}, line {number} has {len(row)} cell(s) where the table has "
            f"{self.width}, split at {self.dialect.delimiter!r}. {remedy}"
        )
