"""The columns of a table of results. Any column that is not a value is a key."""

import pandas as pd

KEYS = ("study", "kernel", "quantity", "width", "ridge", "step", "trial")
VALUES = ("measured", "predicted", "limit", "predicted_std")
COLUMNS = (*KEYS, *VALUES)


def own_keys(table: pd.DataFrame) -> list[str]:
    """The keys that a study, a preset or a sweep has added."""
    return [column for column in table if column not in COLUMNS]


def in_order(table: pd.DataFrame) -> pd.DataFrame:
    """With every declared column, empty if need be, and then its own."""
    return table.reindex(columns=[*COLUMNS, *own_keys(table)])
