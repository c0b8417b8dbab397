"""neural-tangents' trained ensemble at each of `times`, which are in nnrmt's units.

The `layers` are described in benchmarks/twins.py. The samples have their channels last.
"""

import json
from typing import Any

import jax
import numpy as np
from neural_tangents import predict
from neural_tangents_limits import serial
from protocol import serve


def solve(problem: dict[str, np.ndarray]) -> dict[str, Any]:
    stds = {"W_std": float(problem["gain"]) ** 0.5, "b_std": float(problem["bias"]) ** 0.5}
    x, y, layers = problem["x"], problem["y"], json.loads(str(problem["layers"]))
    *_, kernel_fn = serial(layers, x.ndim - 2, stds | {"parameterization": "standard"})
    ensemble = predict.gradient_descent_mse_ensemble(
        kernel_fn, x, y, diag_reg=float(problem["ridge"]), diag_reg_absolute_scale=True
    )
    # Its loss is the mean over all the labels' entries, and nnrmt's is their sum.
    times = [None if t == np.inf else t * y.size for t in problem["times"].tolist()]
    laws = [ensemble(t, problem["x_test"], "ntk", compute_cov=True) for t in times]
    return {"means": [law.mean for law in laws], "covariances": [law.covariance for law in laws]}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    serve(solve)
