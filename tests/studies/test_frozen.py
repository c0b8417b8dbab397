"""What each study measured on each model in release 0.1.0. A seed must keep its numbers."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

ROOT = Path(__file__).parents[2]
FROZEN = pd.read_csv(ROOT / "tests/fixtures/measured.csv")
SIZES = "n=12 n_test=7 width=16 widths=[8,16] ridges=[0.1] trials=2 precision=float64 theory=cheap"

# These were measured against a sampled mean, for which the exact limit stands.
OF_A_SAMPLED_MEAN = "spectral_error|frobenius_error|^rate|^reference_|^kernel_"


@pytest.mark.parametrize("line", FROZEN.command.unique())
def test_a_seed_gives_the_released_measurements(command, here, line):
    shutil.copy(ROOT / "experiments/my_model.py", here)
    frozen = FROZEN[FROZEN.command == line].drop(columns="command").dropna(axis=1, how="all")
    if "model=cnn" in line or "model=custom" in line:
        frozen = frozen[~frozen.quantity.str.contains(OF_A_SAMPLED_MEAN)]
    frozen = frozen[frozen.quantity != "ks_distance"]  # which is to a prediction
    keys = [key for key in frozen if key != "measured"]
    table = command(f"{line} {SIZES} theory=cheap").table
    table = table[table.quantity.isin(frozen.quantity)]
    both = frozen.merge(table, "left", keys, validate="one_to_one")
    assert list(both.measured_y) == pytest.approx(list(both.measured_x), rel=1e-7, abs=1e-11)
