"""Whether a table's first row is a header, and whether its first column is a row index."""

import re
from collections.abc import Sequence

from nnrmt.data.dialect import is_integer, is_missing, is_number


def is_name(cell: str) -> bool:
    """Text that is neither a missing value nor a mistyped number, such as 1.5x."""
    return bool(re.match(r"(?![-+.]?\d).*[^\W\d]", cell)) and not is_missing(cell)


def _counts_from_zero(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2, ..., the header that pandas gives to an unnamed array."""
    if len(cells) > 3 and cells[-1] == "0":  # An unnamed label series, joined on.
        cells = cells[:-1]
    return bool(cells) and all(cell == str(j) for j, cell in enumerate(cells))


def is_header(first: Sequence[str], below: Sequence[Sequence[str]]) -> bool | None:
    """Whether a first row names the columns below it. None if it may or may not."""
    pairs = list(zip(first, below, strict=True))
    if any(is_name(top) and top in cells for top, cells in pairs):
        return False  # A class name, since it comes again.
    numbers = list(filter(is_number, first))
    numbered = _counts_from_zero(numbers)

    distinct = len(set(below[0])) == len(below[0]) > 0
    row_names = all(map(is_integer, below[0])) or not any(map(is_number, below[0]))
    if not first[0] and distinct and row_names and (numbered or all(map(is_name, first[1:]))):
        return True  # pandas leaves the index unnamed.
    if not numbers:
        return any(is_name(top) for top, cells in pairs if not cells or any(map(is_number, cells)))
    if not all(map(is_integer, numbers)):
        return False

    # Integers above columns that have none: column numbers, years or wavelengths.
    out_of_place = sum(is_integer(top) and not any(map(is_integer, cells)) for top, cells in pairs)
    striking = bool(below[0]) and out_of_place >= 3 and len(set(numbers)) >= 3
    if numbered and striking and not any(map(is_missing, first)):
        return True
    return None if numbered or striking else False


def looks_like_index(cells: Sequence[str], any_order: bool) -> bool:
    """Whether the cells number the rows; with `any_order`, those of a filtered table too."""
    if not all(map(str.isdecimal, cells)) or len(set(cells)) < len(cells):
        return False
    low, high = min(map(int, cells)), max(map(int, cells))
    return (low <= 1 and high - low + 1 == len(cells) > low + 1) or (any_order and len(cells) >= 8)
