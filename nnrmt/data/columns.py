"""The part that each column of a table plays: an index, the labels, left out, or a feature.

Tables are often sorted by class, so a kernel can read the label off a column that tells which
sample a row is. Such an identifier is refused as a feature, until the user keeps it by name.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnrmt.data.dialect import is_integer
from nnrmt.errors import InputError
from nnrmt.numerics.checks import several

Column = str | int  # a name, or a position from 0
_UNNAMED = re.compile(r"|Unnamed: 0(\.\d+)*")
_ENOUGH_ROWS = 8  # Fewer whole numbers are too often distinct by chance.
_FEW_CATEGORIES = 20
_ID = re.compile(r"(.* )?(id|ids|uid|identifier)( .*)?")
_NUMBERING = re.compile(
    r"(.* )?(index|idx|no|nr|num|number|key|code|row|rowid|rownames?)"
    r"|sample|subject|patient|case|record|obs|(level|unnamed) \d+"
)
_BY_R = re.compile(r"X(\.\d+)?|\.\.\.\d+")  # R's names for a column that had none


@dataclass(frozen=True)
class Roles:
    """The `data.` keys that give columns their parts. `labelled`: the labels are elsewhere."""

    label_column: Column | None = None
    index_column: bool | None = None
    drop_columns: Column | Sequence[Column] | None = None
    keep_columns: Column | Sequence[Column] | None = None
    labelled: bool = False


class Columns:
    """The positions of a table's `index`, `label` and `features`. `names` may be empty."""

    def __init__(self, where: str, names: Sequence[str], width: int, roles: Roles) -> None:
        self.where, self.width, self.roles = where, width, roles
        self.names = list(map(_unquoted, names))
        self.index = self._index()
        self.label = self._positions("data.label_column", roles.label_column)
        dropped = self._positions("data.drop_columns", roles.drop_columns)
        if len(self.label) > 1:
            raise InputError("data.label_column takes one column. Use data.label_path for more.")
        if self.label and self.label[0] in dropped:
            raise InputError("data.drop_columns includes data.label_column. Take it out.")
        if self.label and self.label[0] in self.index:
            raise InputError(
                f"data.label_column={roles.label_column}: {where} has its row index there. "
                "Positions count the index too; if the column does hold the labels, "
                "set data.index_column=false."
            )
        self.features = sorted(set(range(width)) - {*self.index, *self.label, *dropped})
        if not self.features:
            raise InputError(f"{where} has no column left for the features.")
        everything = roles.keep_columns == "all"
        kept = (
            self.features
            if everything
            else self._positions("data.keep_columns", roles.keep_columns)
        )
        self.kept = {*kept, 0} if roles.index_column is False else set(kept)
        self.notes = [
            *(f"{self.describe(j)} was read as a row index and left out" for j in self.index),
            *(f"{self.describe(j)} was read as the labels" for j in self.label),
            *(f"{self.describe(j)} was left out (data.drop_columns)" for j in dropped),
        ]

    def describe(self, j: int) -> str:
        return f"column {j}" + (f" ({self.name(j)!r})" if self.name(j) else "")

    def name(self, j: int) -> str:
        return self.names[j] if self.names else ""

    def remedy_for_text(self, j: int) -> str:
        """What to do with a feature column that holds no numbers."""
        remedy = f"Leave the column out with {self._adding('drop_columns', j)}"
        if not self.label:
            remedy += f"; if it holds the labels, set data.label_column={j}"
        return remedy + ("; if row names, data.index_column=true." if j == 0 else ".")

    def check_features(self, x: np.ndarray) -> None:
        """Refuse a feature that would give the labels away, unless the user has kept it."""
        doubted = {k: j for k, j in enumerate(self.features) if j not in self.kept}
        k = _find_identifier(x, {k: self.name(j) for k, j in doubted.items()})
        if k is not None and self.width > 1:
            values = ", ".join(f"{value:.0f}" for value in x[:3, k])
            raise self._doubt(doubted[k], f"({values}, ...) looks like an identifier")
        for j in doubted.values():
            if self.name(j).lower() not in ("label", "labels", "target", "targets"):
                continue
            if self.label or self.roles.labelled:
                raise self._doubt(j, "is named like the labels")
            self.notes.append(
                f"{self.describe(j)} was read as a feature; "
                f"if it holds the labels, set data.label_column={self.name(j)}"
            )

    def _doubt(self, j: int, symptom: str) -> InputError:
        return InputError(
            f"{self.where}: {self.describe(j)} {symptom}, and as a feature it could give the "
            f"labels away. Set {self._adding('drop_columns', j)} to leave it out, or "
            f"{self._adding('keep_columns', j)} to keep it."
        )

    def _adding(self, key: str, j: int) -> str:
        """The override that adds a column to a key, by name where that needs no quotes."""
        given = getattr(self.roles, key)
        positions = [*([] if given == "all" else self._positions(key, given)), j]
        plain = [
            n.isidentifier() and n.isascii() and self.names.count(n) == 1
            for n in map(self.name, positions)
        ]
        shown = [self.name(i) if ok else str(i) for i, ok in zip(positions, plain, strict=True)]
        return f"data.{key}=[{','.join(shown)}]"

    def _index(self) -> list[int]:
        """The columns of the row index. Every round trip through pandas can add one."""
        if self.roles.index_column is False:
            return []
        index = [0] if self.roles.index_column else []
        for name in self.names[len(index) : -1]:
            if not _UNNAMED.fullmatch(name) or (index and not name):
                break
            index.append(len(index))
        return index

    def _positions(self, key: str, columns: Column | Sequence[Column] | None) -> list[int]:
        if columns is None or (isinstance(columns, list | tuple) and not columns):
            return []
        return list(several(key, columns, self._position))

    def _position(self, key: str, column: Column) -> int:
        where = f"{key}={column}: {self.where}"
        if isinstance(column, str):
            name = _unquoted(column)
            alike = [j for j, other in enumerate(self.names) if other.lower() == name.lower()]
            found = [j for j in alike if self.names[j] == name] or alike
            if len(found) > 1:
                raise InputError(f"{where} has several columns of that name. Give a position.")
            if found:
                return found[0]
        if is_integer(str(column)):
            if not -self.width <= int(column) < self.width:
                raise InputError(f"{where} has {self.width} column(s), counted from 0.")
            return int(column) % self.width
        if not self.names:
            raise InputError(f"{where} has no header. Give the column by position, as 0 or -1.")
        shown = self.names if self.width <= 12 else [*self.names[:6], "...", *self.names[-6:]]
        raise InputError(f"{where} has no such column. It has {', '.join(shown)}.")


def are_row_numbers(cells: Sequence[str], any_order: bool) -> bool:
    """Whether the cells count the rows from 0 or 1; with `any_order`, those of a filtered table."""
    if not all(map(str.isdecimal, cells)) or not len(set(cells)) == len(cells) > 0:
        return False
    low, high = min(map(int, cells)), max(map(int, cells))
    counting = low <= 1 and high - low + 1 == len(cells) > low + 1
    return counting or (any_order and len(cells) >= _ENOUGH_ROWS)


def _find_identifier(x: np.ndarray, names: dict[int, str]) -> int | None:
    """The first of the given columns of x that identifies its rows, by name or by counting them."""
    may_count = (x[0] % 1 == 0) & (np.abs(x[-1] - x[0]) < len(x))
    if may_count.any():
        may_count &= np.ptp(x, axis=0) == len(x) - 1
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


def _unquoted(name: str) -> str:
    return re.sub(r"^'(.*)'$", r"\1", name)
