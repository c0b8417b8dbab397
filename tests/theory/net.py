"""The runs whose predictions are recorded in tests/fixtures/predicted.csv.

`python -m tests.theory.net` records them again. Do that only after reading what has changed.
"""

from pathlib import Path

import pandas as pd
from torch import nn

import nnrmt

RECORD = Path(__file__).parents[1] / "fixtures/predicted.csv"
KEYS = ["run", "study", "kernel", "quantity", "width", "ridge", "step", "size", "matrix", "rank"]
VALUES = ["predicted", "predicted_std", "limit"]


def default_relu(width, dim):
    return nn.Sequential(nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, 1))


def residual(width, dim):
    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    block = Block(nn.Tanh(), nn.Linear(width, width))
    return nn.Sequential(nn.Linear(dim, width), block, nn.Tanh(), nn.Linear(width, 1))


SHARED = {"n": 48, "n_test": 24, "width": 192, "widths": [24, 192], "ridges": [0.01], "trials": 1}
MAIN = ["concentration", "ridge", "kernels"]
RUNS = {
    "relu": {"study": ["spectrum", *MAIN, "quadratic_form", "learning_curve"], "dim": 96},
    "psi": {"study": MAIN, "dim": 96, "activation": "tanh", "kernels": ["psi"]},
    "uniform": {
        "study": MAIN,
        "dim": 96,
        "activation": "erf",
        "weights": "uniform",
        "weights.variance": 2,
    },
    "digits": {"study": MAIN, "data": "digits"},
    "outliers": {"study": "outliers", "activation": "quadratic", "n": 600, "dim": 192},
    "training": {"study": "training", "dim": 24, "steps": 3, "every": 3},
    "deep": {"study": MAIN, "dim": 96, "model": "mlp", "depth": 2, "activation": "tanh"},
    "biased": {"study": MAIN, "dim": 96, "model": "mlp", "depth": 1, "bias_std": 0.5},
    "default": {"study": MAIN, "dim": 96, "model": default_relu, "initialisations": 4},
    "residual": {"study": "kernels", "dim": 24, "model": residual, "initialisations": 4},
}


def predictions(name):
    table = nnrmt.run(**SHARED | RUNS[name], progress=False, device="cpu").table.assign(run=name)
    return table.reindex(columns=KEYS + VALUES).dropna(subset=VALUES, how="all")


if __name__ == "__main__":
    pd.concat(map(predictions, RUNS)).to_csv(RECORD, index=False, float_format="%.7g")
