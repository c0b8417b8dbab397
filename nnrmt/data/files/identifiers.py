"""Columns that tell which sample a row is, and not what it is like.

Tables are often sorted by class, so a kernel can read the label off such a column.
"""

import re
from collections.abc import Sequence

import numpy as np

_ENOUGH_ROWS = 8  # Fewer whole numbers are too often distinct by chance.
_FEW_CATEGORIES = 20
_ID = re.compile(r"(.* )?(id|ids|uid|identifier)( .*)?")
_NUMBERING = re.compile(
    r"(.* )?(index|idx|no|nr|num|number|key|code|row|rowid|rownames?)"
    r"|sample|subject|patient|case|record|obs|(level|unnamed) \d+"
)
_BY_R = re.compile(r"X(\.\d+)?|\.\.\.\d+")  # R's names for a column that had none


def find_identifier(x: np.ndarray, names: dict[int, str]) -> int | None:
    """The first of the given columns of x that identifies its rows, by name or by counting them."""
    may_count = np.ptp(x, axis=0) == len(x) - 1
    for k, name in names.items():
        words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)).lower()
        is_id = _ID.fullmatch(words)
        suspect = is_id or may_count[k] or _NUMBERING.fullmatch(words) or _BY_R.fullmatch(name)
        if not suspect or (x[:, k] % 1).any():
            continue
        distinct = len(np.unique(x[:, k]))
        if distinct == len(x) >= _ENOUGH_ROWS:
            return k
        if is_id and distinct > min(_FEW_CATEGORIES, len(x) / 2):  # A subject may have many rows.
            return k
    return None


def is_named_as_labels(name: str) -> bool:
    return name.lower() in ("label", "labels", "target", "targets")


def are_row_numbers(cells: Sequence[str], any_order: bool) -> bool:
    """Whether the cells count the rows from 0 or 1; with `any_order`, those of a filtered table."""
    if not all(map(str.isdecimal, cells)) or not len(set(cells)) == len(cells) > 0:
        return False
    low, high = min(map(int, cells)), max(map(int, cells))
    counting = low <= 1 and high - low + 1 == len(cells) > low + 1
    return counting or (any_order and len(cells) >= _ENOUGH_ROWS)
