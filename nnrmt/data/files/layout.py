"""Which of a table's first rows are titles, and whether the next is a header."""

import re
from collections import Counter
from collections.abc import Sequence

from nnrmt.data.files.cells import is_integer, is_missing, is_name, is_number, is_truth
from nnrmt.data.files.identifiers import are_row_numbers
from nnrmt.data.files.lines import COMMENT

Row = list[str]


def extent(row: Row) -> int:
    """The number of cells up to the last one that is filled."""
    return next((j for j in range(len(row), 0, -1) if row[j - 1]), 0)


def table_width(rows: Sequence[Row]) -> int:
    """The extent of the rows of the usual length. Titles come first, so a tie goes to the last."""
    usual = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    return max(extent(row) for row in rows if len(row) == usual)


def is_title(row: Row, below: Row, width: int) -> bool:
    """A title is a lone text cell above a wider table, or text of another width above a header.

    In a single column, a title and a header look just like a header and a bad cell.
    """
    if width == 1 or not is_name(row[0]):
        return False
    above_header = extent(below) == width and all(map(is_name, below[:width]))
    return extent(row) == 1 or (extent(row) != width and above_header)


def omits_row_names(first: Row, column: Row) -> bool:
    """Whether a short first row is R's header, which has no cell for the column of row names."""
    named = are_row_numbers(column, any_order=True) or not any(map(is_number, column))
    return named and _are_row_names(column) and all(map(is_name, first))


def is_header(first: Row, body: Sequence[Row]) -> bool | None:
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


def names_in_comment(lines_above: Sequence[str], width: int) -> Row:
    """numpy.savetxt writes its header as a comment, in whatever way the user spelled it."""
    for line in reversed(lines_above):
        if comment := COMMENT.match(line):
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
