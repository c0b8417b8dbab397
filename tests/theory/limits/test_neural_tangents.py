import json
from pathlib import Path

import pytest
import torch

from benchmarks.twins import BIAS, in_torch
from nnrmt import limit_kernels

FIXTURE = Path(__file__).parents[2] / "fixtures/neural_tangents/kernels.json"


@pytest.mark.parametrize("record", json.loads(FIXTURE.read_text()), ids=lambda r: r["name"])
def test_the_kernels_are_those_of_neural_tangents(record):
    x, x2, nngp, ntk = (
        torch.tensor(record[key], dtype=torch.float64) for key in ("x", "x2", "nngp", "ntk")
    )
    model = in_torch(record["layers"], x)
    torch.nn.init.zeros_(model[-1].bias)  # too small a tensor to show its variance
    cross, square = limit_kernels(model, x, x2), limit_kernels(model, torch.cat([x, x2]))
    summed = model[-1].out_features * ntk
    for ours, theirs in [
        (cross.nngp + BIAS, nngp),
        (cross.ntk, summed),
        (square.ntk[:3, 3:], summed),
    ]:
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=0)
