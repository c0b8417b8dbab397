"""How a text table spells its cells: numbers, the delimiter, the quotes and the decimal mark."""

import csv
import math
import re
from dataclasses import dataclass, replace

from nnrmt.errors import InputError

Lines = dict[int, str]  # by line number, from 1

# In order of precedence. Each can be given by name, which spares the quoting on a command line.
_DELIMITERS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
_DECIMALS = {"point": ".", "comma": ","}
_GAPS = {".": ",' \u00a0\u202f", ",": ".' \u00a0\u202f"}  # thousands separators, by decimal mark
_PLAIN = {
    mark: re.compile(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)
    for mark in _GAPS
}
_GROUPED = {
    mark: re.compile(rf"[-+−]?[1-9]\d?\d?([{gaps}]\d\d\d)+([{mark}]\d+)?", re.ASCII)
    for mark, gaps in _GAPS.items()
}
_INTEGER = re.compile(r"[-+−]?\d{1,18}", re.ASCII)
_MISSING = re.compile(r"|[-+]?(nan|inf|infinity)|n/?a|<na>|null|\?|#n/a|#.+[!?]", re.IGNORECASE)


def _decimal_marks(cell: str) -> str:
    """The decimal marks under which the cell is a number: both of them for 12 and for 1,234."""
    return "".join(m for m in _GAPS if _PLAIN[m].fullmatch(cell) or _GROUPED[m].fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(_decimal_marks(cell))


def is_integer(cell: str) -> bool:
    """Whether the cell is written as a whole number that fits in int64."""
    return bool(_INTEGER.fullmatch(cell))


def is_truth(cell: str) -> bool:
    return cell.lower() in ("true", "false")


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_name(cell: str) -> bool:
    """Text that is neither a missing value nor a mistyped number, such as 1.5x."""
    return bool(re.match(r"(?![-+.]?\d).*[^\W\d]", cell)) and not is_missing(cell)


@dataclass(frozen=True)
class Dialect:
    """The marks by which pandas reads a table. The methods look at single lines and cells."""

    delimiter: str
    quote: str = '"'
    decimal: str = "."
    thousands: bool = False  # Separators are read only where the user has named the decimal mark.

    def cells(self, line: str) -> list[str]:
        """The stripped cells of a line. There are none if a quote is not closed."""
        line = line.replace("\t", " ").strip() if self.delimiter == " " else line
        style = {"delimiter": self.delimiter, "quotechar": self.quote, "skipinitialspace": True}
        try:
            cells = next(csv.reader([line + "\n"], **style))  # type: ignore[arg-type]
        except csv.Error:  # A cell of over 128 kB.
            return []
        return [] if cells[-1].endswith("\n") else list(map(str.strip, cells))

    def plain(self, cell: str) -> str:
        """A number without its thousands separators and typographic minus, or any other cell."""
        # pandas would drop a separator wherever it stood, and read 1,5 as 15.
        if self.thousands and _GROUPED[self.decimal].fullmatch(cell):
            cell = re.sub(f"[{_GAPS[self.decimal]}]", "", cell)
        return cell.replace("−", "-") if "−" in cell and is_number(cell) else cell

    def line(self, cells: list[str]) -> str:
        """Cells as a line that pandas reads, with every one plain and quoted."""
        quote = self.quote
        quoted = (quote + self.plain(cell).replace(quote, 2 * quote) + quote for cell in cells)
        return self.delimiter.join(quoted)

    def is_tidy(self, line: str, width: int) -> bool:
        """Whether a line surely has `width` cells, none of which `line` would need to rewrite."""
        if not line.isascii() or self.quote in line:
            return False
        if self.thousands and any(gap in line for gap in _GAPS[self.decimal]):
            return False
        if self.delimiter == " ":
            return len(line.split()) == width
        is_padded = " " in line or ("\t" in line and self.delimiter != "\t")
        return not is_padded and line.count(self.delimiter) == width - 1

    def number(self, cell: str) -> float:
        """The value of one cell, or NaN."""
        cell = self.plain(cell)
        return float(cell.replace(",", ".")) if _PLAIN[self.decimal].fullmatch(cell) else math.nan

    def fault(self, cell: str) -> str | None:
        """Why a cell that is meant as a number is not one, with the remedy. None for plain text."""
        name = "point" if self.decimal == "." else "comma"
        if not cell:
            return "the cell is empty. Fill it in, or remove the row."
        if is_missing(cell) or _PLAIN[self.decimal].fullmatch(cell):
            return f"{cell!r} is not a finite number. Fill in a value, or remove the row."
        if _GROUPED[self.decimal].fullmatch(cell):
            return f"{cell!r} seems to have thousands separators. If so, set data.decimal={name}."
        if is_number(cell):
            return (
                f"{cell!r} is not a number with a decimal {name}. Use one decimal mark "
                "throughout, and name it with data.decimal=point or data.decimal=comma."
            )
        if is_number(cell.strip("%$€£ \u00a0")):
            return f"{cell!r} carries a unit. Save the column as plain numbers."
        if re.fullmatch(r"\d+:[-+.\de]+", cell):
            return f"{cell!r} looks like libsvm's format. If it is, set data.format=libsvm."
        return None


def find_dialect(name: str, lines: Lines, delimiter: str | None, decimal: str | None) -> Dialect:
    """The dialect of a file's first lines. What the user gave is not guessed."""
    decimal = _DECIMALS.get(str(decimal), decimal)
    if decimal not in (None, *_DECIMALS.values()):
        raise InputError(f"data.decimal must be point or comma, not {decimal!r}.")
    if delimiter is None:
        delimiter = _find_delimiter(name, lines, decimal)
    delimiter = _DELIMITERS.get(str(delimiter), str(delimiter))
    if not re.fullmatch(r'[^\w".+\r\n-]', delimiter):
        raise InputError(
            f"data.delimiter must be {', '.join(_DELIMITERS)} or one punctuation mark, "
            f"not {delimiter!r}."
        )
    if delimiter == decimal and not any('"' in line for line in lines.values()):
        raise InputError(
            f"{name} has commas between its cells, so data.decimal=comma would need quoted "
            "numbers. Save it with semicolons between the cells, or leave data.decimal unset."
        )
    dialect = Dialect(delimiter, _find_quote(lines, delimiter), thousands=decimal is not None)
    return replace(dialect, decimal=decimal or _find_decimal(name, lines, dialect))


def _find_delimiter(name: str, lines: Lines, decimal: str | None) -> str:
    """Of the delimiters that most lines contain, the one that leaves the most cells numbers."""
    rows = list(lines.values())[-20:]  # The last ones, which are clear of titles.
    rows = [row for row in rows if re.search(r"\d", row)] or rows[-1:]
    unquoted = [re.sub(r'"[^"]*"', "_", row).strip(" ") for row in rows]

    def share_of_numbers(delimiter: str) -> float:
        cells = [cell for row in rows for cell in Dialect(delimiter).cells(row) if cell]
        return sum(map(is_number, cells)) / max(len(cells), 1)

    one_column = ";"
    common = [d for d in _DELIMITERS.values() if 2 * sum(d in row for row in unquoted) >= len(rows)]
    best = common[0] if len(common) == 1 else max(common, key=share_of_numbers, default=one_column)
    if best == " " and all(re.fullmatch(r"\S+|\D+|[^\W\d]\S* \S+", row.strip()) for row in rows):
        return one_column  # Class names such as "ankle boot" or "class 1".
    whole = {number: line.strip() for number, line in lines.items() if "," in line}
    if best != "," or not all(is_number(line) and line[0] != "," for line in whole.values()):
        return best
    if decimal is not None:
        return one_column if decimal == "," else ","
    number, line = next(iter(whole.items()))
    raise InputError(
        f"{name}, line {number}: {line!r} may be two numbers or one. Set data.delimiter=comma "
        "for two columns, or data.decimal=comma for one column with decimal commas."
    )


def _find_quote(lines: Lines, delimiter: str) -> str:
    """Single quotes count where they enclose every cell, or the rows are even only with them."""

    def is_even(quote: str) -> bool:
        return len({len(Dialect(delimiter, quote).cells(line)) for line in lines.values()}) == 1

    if not any("'" in line for line in lines.values()):
        return '"'
    throughout = re.fullmatch(rf"'[^']*'({re.escape(delimiter)} *'[^']*')+", lines[max(lines)])
    return "'" if throughout or (is_even("'") and not is_even('"')) else '"'


def _find_decimal(name: str, lines: Lines, dialect: Dialect) -> str:
    """The decimal mark of the first cell that can be read in only one way."""
    # 1.234 is a thousand only where semicolons hint at a locale that writes it so.
    european = dialect.delimiter == ";" and any(";" in line for line in lines.values())
    doubt = None
    for number, line in lines.items():
        if dialect.quote not in line and not re.search("[.,]", line.replace(dialect.delimiter, "")):
            continue
        for cell in filter(re.compile("[.,]").search, dialect.cells(line)):
            if len(marks := _decimal_marks(cell)) == 1:
                return marks
            if marks and (european or "," in cell):
                doubt = doubt or f"line {number}: {cell!r}"
    if doubt:
        raise InputError(
            f"{name}, {doubt} may have a decimal mark or a thousands separator. "
            "Name the decimal mark with data.decimal=point or data.decimal=comma."
        )
    return "."
