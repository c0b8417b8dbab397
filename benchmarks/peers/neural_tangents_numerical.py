"""Times neural-tangents' `ElementwiseNumerical` at degree 25 on tanh/`std`, compilation apart.

It works in the dtype of `x`, and `get` is "nngp" or "ntk".
"""

from typing import Any

import jax
import numpy as np
from neural_tangents import stax
from protocol import serve, timed


def solve(problem: dict[str, np.ndarray]) -> dict[str, Any]:
    std, get = float(problem["std"]), str(problem["get"])
    with jax.experimental.enable_x64(problem["x"].dtype == np.float64):
        x = jax.device_put(problem["x"])
        *_, kernel_fn = stax.serial(
            stax.Dense(1, W_std=x.shape[1] ** 0.5),  # it divides its inputs by √dim
            stax.ElementwiseNumerical(lambda z: jax.numpy.tanh(z) / std, deg=25),
            stax.Dense(1),
        )
        compiled = jax.jit(lambda x: kernel_fn(x, None, get)).lower(x).compile()
        seconds, kernel = timed(lambda: compiled(x))
    return {"seconds": seconds, "kernel": kernel}


if __name__ == "__main__":
    serve(solve)
