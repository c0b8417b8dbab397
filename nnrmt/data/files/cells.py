"""What a cell of text looks like, before the table's dialect is known."""

import re

TRUTHS = {"true": 1.0, "false": 0.0}
GAPS = {".": ",' \u00a0\u202f", ",": ".' \u00a0\u202f"}  # thousands separators, by decimal mark
PLAIN = {
    mark: re.compile(rf"[-+−]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][-+]?\d+)?", re.ASCII)
    for mark in GAPS
}
GROUPED = {
    mark: re.compile(rf"[-+−]?[1-9]\d?\d?([{gaps}]\d\d\d)+([{mark}]\d+)?", re.ASCII)
    for mark, gaps in GAPS.items()
}
_INTEGER = re.compile(r"[-+−]?\d{1,18}", re.ASCII)
_MISSING = re.compile(r"|[-+]?(nan|inf|infinity)|n/?a|<na>|null|\?|#n/a|#.+[!?]", re.IGNORECASE)


def decimal_marks(cell: str) -> str:
    """The decimal marks under which the cell is a number: both of them for 12 and for 1,234."""
    return "".join(m for m in GAPS if PLAIN[m].fullmatch(cell) or GROUPED[m].fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(decimal_marks(cell))


def is_integer(cell: str) -> bool:
    """Whether the cell is written as a whole number that fits in int64."""
    return bool(_INTEGER.fullmatch(cell))


def is_truth(cell: str) -> bool:
    return cell.lower() in TRUTHS


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_name(cell: str) -> bool:
    """Text that is neither a missing value nor a mistyped number, such as 1.5x."""
    return bool(re.match(r"(?![-+.]?\d).*[^\W\d]", cell)) and not is_missing(cell)
