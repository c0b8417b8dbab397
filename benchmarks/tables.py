"""The time to read a text table, against pandas with no checks."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import Row, medians
from nnrmt.data.files import read_file

_MOST_RATIO = 2.0


def run(rows: int = 10_000) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    yield _reading("pixels", rng.integers(256, size=(rows, 784)))
    yield _reading("17-digit floats", rng.normal(size=(rows, 200)))
    yield _reading("17-digit floats", rng.normal(size=(20 * rows, 10)))


def _reading(kind: str, x: np.ndarray) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        pd.DataFrame(x).add_prefix("x").assign(y=np.arange(len(x)) % 10).to_csv(path, index=False)
        times = medians(
            3,
            ours=lambda: read_file(path, label_column="y"),
            pandas=lambda: pd.read_csv(path).to_numpy(float),
        )
        error = np.abs(read_file(path, label_column="y").x - x).max()
    ratio = times["ours"] / times["pandas"]
    return Row(
        f"Reading a CSV file of {len(x):,} × {x.shape[1]} {kind}",
        f"{times['ours']:.2f} s, {ratio:.1f} times the time of pandas.read_csv",
        f"at most {_MOST_RATIO:g} times",
        ratio <= _MOST_RATIO,
        f"{error:g}",
    )
