"""No prediction moves, or vanishes, unnoticed."""

import pandas as pd
import pytest

from tests.theory.net import KEYS, RECORD, RUNS, VALUES, predictions

RECORDED = pd.read_csv(RECORD)


@pytest.mark.parametrize("name", RUNS)
def test_the_recorded_predictions_stand(name):
    recorded = RECORDED[RECORDED.run == name].dropna(axis=1, how="all")
    keys = [key for key in KEYS if key in recorded]
    both = recorded.merge(predictions(name), "left", keys, suffixes=("", "_now"))
    for column in (column for column in VALUES if column in recorded):
        filled = both.dropna(subset=column)
        gap = (filled[f"{column}_now"] - filled[column]).abs()
        moved = filled[~(gap <= 1e-4 * filled[column].abs() + 1e-10)]
        assert moved.empty, moved[[*keys, column, f"{column}_now"]].to_string()
