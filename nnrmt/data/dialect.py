"""How a text file spells its cells: the delimiter between them and the decimal mark in them."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnrmt.errors import InputError

# In order of precedence. Each can be given by name, which spares the quoting on a command line.
DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
DECIMALS = {"point": ".", "comma": ","}

_GROUPING = {".": ",' \u00a0\u202f", ",": ".' \u00a0\u202f"}
_PLAIN = {
    mark: re.compile(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)
    for mark in _GROUPING
}
_GROUPED = {
    mark: re.compile(rf"[-+−]?[1-9]\d?\d?([{gaps}]\d\d\d)+([{mark}]\d+)?", re.ASCII)
    for mark, gaps in _GROUPING.items()
}
_INTEGER = re.compile(r"[-+−]?\d{1,18}", re.ASCII)
_MISSING = re.compile(r"|[-+]?(nan|inf|infinity)|n/?a|<na>|null|\?|#n/a|#.+[!?]", re.IGNORECASE)


def is_integer(cell: str) -> bool:
    """Whether the cell is written as a whole number that fits in int64."""
    return _INTEGER.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    """Whether the cell is a number under either decimal mark."""
    return bool(_marks(cell))


def is_missing(cell: str) -> bool:
    """Whether the cell is empty, or one of the usual spellings of "no finite value"."""
    return _MISSING.fullmatch(cell) is not None


def _marks(cell: str) -> str:
    """The decimal marks under which the cell is a number: both of them for 12 and for 1,234."""
    return "".join(m for m in ".," if _PLAIN[m].fullmatch(cell) or _GROUPED[m].fullmatch(cell))


@dataclass(frozen=True)
class Dialect:
    """Turns lines into cells, and cells into numbers."""

    delimiter: str
    decimal: str = "."
    thousands: bool = False  # Separators are read only where the user has named the decimal mark.

    def split(self, line: str) -> list[str]:
        """The cells of a line, unquoted but not stripped. Raises csv.Error at an open quote."""
        if self.delimiter == " ":
            line = line.replace("\t", " ").strip()
        if '"' in line:
            rows = csv.reader([line + "\n"], delimiter=self.delimiter, skipinitialspace=True)
            cells = next(rows)
            if cells[-1].endswith("\n"):
                raise csv.Error("a quote is not closed")
            return cells
        cells = line.split(self.delimiter)
        return list(filter(None, cells)) if self.delimiter == " " else cells

    def number(self, cell: str) -> float | None:
        """The value of a stripped cell, or None if it is not a finite number in this dialect."""
        if self.thousands and _GROUPED[self.decimal].fullmatch(cell):
            cell = re.sub(f"[{_GROUPING[self.decimal]}]", "", cell)
        if not _PLAIN[self.decimal].fullmatch(cell):
            return None
        value = float(cell.replace(",", ".").replace("−", "-"))
        return value if np.isfinite(value) else None

    def numbers(self, rows: Sequence[Sequence[str]]) -> np.ndarray | None:
        """`number` for a block of rows at NumPy's speed, or None if a cell needs a closer look."""
        lines = [";".join(row) for row in rows]
        if self.decimal == ",":
            if any("." in line for line in lines):
                return None
            lines = [line.replace(",", ".") for line in lines]
        if not all(map(str.strip, lines)):  # loadtxt would skip the row
            return None
        try:
            block = np.loadtxt(lines, delimiter=";", comments=None, ndmin=2)
        except ValueError:
            return None
        return block if block.shape[1] == len(rows[0]) and np.isfinite(block).all() else None

    def fault(self, cell: str) -> str | None:
        """Why a cell that is meant as a number is not one, with the remedy. None for plain text."""
        if not cell:
            return "the cell is empty. Fill it in, or remove the row."
        if is_missing(cell) or _PLAIN[self.decimal].fullmatch(cell):
            return f"{cell!r} is not a finite number. Fill in a value, or remove the row."
        name = "point" if self.decimal == "." else "comma"
        if _GROUPED[self.decimal].fullmatch(cell):
            return f"{cell!r} seems to have thousands separators. If so, set data.decimal={name}."
        if is_number(cell):
            return (
                f"{cell!r} is not a number with a decimal {name}. Use one decimal mark "
                "throughout, and name it with data.decimal=point or data.decimal=comma."
            )
        if is_number(cell.strip("%$€£ \u00a0")):
            return f"{cell!r} carries a unit. Save the column as plain numbers."
        return None


def find_dialect(
    name: str, lines: dict[int, str], delimiter: str | None, decimal: str | None
) -> Dialect:
    """The dialect of a file's first lines, by line number. What the user gave is not guessed."""
    if decimal is not None:
        decimal = DECIMALS.get(decimal, decimal)
        if decimal not in DECIMALS.values():
            raise InputError(f"data.decimal must be point or comma, not {decimal!r}.")
    if delimiter is None:
        delimiter = _find_delimiter(name, lines, decimal)
    delimiter = DELIMITERS.get(delimiter, delimiter)
    if not isinstance(delimiter, str) or not re.fullmatch(r'[^\w".+\r\n-]', delimiter):
        raise InputError(
            f"data.delimiter must be {', '.join(DELIMITERS)} or one punctuation mark, "
            f"not {delimiter!r}."
        )
    if delimiter == decimal and not any('"' in line for line in lines.values()):
        raise InputError(
            f"{name} has commas between its cells, so data.decimal=comma would need quoted "
            "numbers. Save it with semicolons between the cells, or leave data.decimal unset."
        )
    if decimal is not None:
        return Dialect(delimiter, decimal, thousands=True)
    return Dialect(delimiter, _find_decimal(name, lines, delimiter))


def _filled_cells(line: str, delimiter: str) -> list[str]:
    try:
        return list(filter(None, map(str.strip, Dialect(delimiter).split(line))))
    except csv.Error:  # The reader proper reports it, with the line.
        return []


def _find_delimiter(name: str, lines: dict[int, str], decimal: str | None) -> str:
    """Of the delimiters that most lines contain, the one that leaves the most cells numbers."""
    rows = list(lines.values())[-20:]  # The last ones, which are clear of titles.
    rows = [row for row in rows if re.search(r"\d", row)] or rows[-1:]

    def share_of_numbers(delimiter: str) -> float:
        cells = [cell for row in rows for cell in _filled_cells(row, delimiter)]
        return sum(map(is_number, cells)) / max(len(cells), 1)

    def is_common(delimiter: str) -> bool:
        unquoted = (re.sub(r'"[^"]*"', "_", row).strip(" ") for row in rows)
        return 2 * sum(delimiter in row for row in unquoted) >= len(rows)

    one_column = ";"
    candidates = list(filter(is_common, DELIMITERS.values()))
    best = max(candidates, key=share_of_numbers, default=one_column)
    if best == " " and all(re.fullmatch(r"\S+|\D+|[^\W\d]\S* \S+", row.strip()) for row in rows):
        return one_column  # Class names such as "ankle boot" or "class 1".
    if best != ",":
        return best
    whole = {number: line.strip() for number, line in lines.items() if "," in line}
    if not all(is_number(line) and line[0] != "," for line in whole.values()):
        return ","
    if decimal is not None:
        return one_column if decimal == "," else ","
    number, line = next(iter(whole.items()))
    raise InputError(
        f"{name}, line {number}: {line!r} may be two numbers or one. Set data.delimiter=comma "
        "for two columns, or data.decimal=comma for one column with decimal commas."
    )


def _find_decimal(name: str, lines: dict[int, str], delimiter: str) -> str:
    """The decimal mark of the first cell that can be read in only one way."""
    # 1.234 is a thousand only where semicolons hint at a locale that writes it so.
    doubted = "[.,]" if delimiter == ";" and any(";" in line for line in lines.values()) else ","
    doubt = None
    for number, line in lines.items():
        if "." not in line and ('"' if delimiter == "," else ",") not in line:
            continue
        for cell in _filled_cells(line, delimiter):
            marks = _marks(cell)
            if len(marks) == 1:
                return marks
            if marks and not doubt and re.search(doubted, cell):
                doubt = f"line {number}: {cell!r}"
    if doubt:
        raise InputError(
            f"{name}, {doubt} may have a decimal mark or a thousands separator. "
            "Name the decimal mark with data.decimal=point or data.decimal=comma."
        )
    return "."
