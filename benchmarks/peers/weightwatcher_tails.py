"""WeightWatcher's numbers for one weight matrix, with its default settings."""

from typing import Any

import numpy as np
import torch
from protocol import serve
from weightwatcher import WeightWatcher


def solve(problem: dict[str, np.ndarray]) -> dict[str, Any]:
    weight = torch.from_numpy(problem["weight"])
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0])
    layer.weight.data = weight
    row = WeightWatcher(model=torch.nn.Sequential(layer)).analyze().iloc[0]
    return {name: row[name] for name in ("alpha", "lambda_max", "stable_rank")}


if __name__ == "__main__":
    serve(solve)
