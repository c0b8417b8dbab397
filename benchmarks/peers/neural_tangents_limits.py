"""Times neural-tangents' `kernel_fn` in the dtype of `x`, compilation apart.

The `layers` are described in benchmarks/twins.py. `x` and `x2` have their channels last.
"""

import json
from typing import Any

import jax
import numpy as np
from neural_tangents import stax
from protocol import serve, timed


def serial(layers: list[list[Any]], axes: int, law: dict[str, Any]) -> Any:
    return stax.serial(stax.Identity(), *(layer(spec, axes, law) for spec in layers))


def layer(spec: list[Any], axes: int, law: dict[str, Any]) -> Any:
    match spec:
        case ["dense", width]:
            return stax.Dense(width, **law)
        case ["conv", width, size, stride, padding]:
            return stax.Conv(width, (size,) * axes, (stride,) * axes, padding, **law)
        case ["conv_transpose", width, size, stride]:
            return stax.ConvTranspose(width, (size,) * axes, (stride,) * axes, "VALID", **law)
        case ["aggregate", _]:
            return stax.Aggregate(aggregate_axis=1, batch_axis=0, channel_axis=2)
        case ["gate", width]:
            halves = (
                serial([["dense", width]], axes, law),
                serial([["dense", width], ["erf"]], axes, law),
            )
            return stax.serial(stax.FanOut(2), stax.parallel(*halves), stax.FanInProd())
        case ["sum" | "concatenate" as kind, *branches]:
            parallel = stax.parallel(*(serial(branch, axes, law) for branch in branches))
            join = stax.FanInSum() if kind == "sum" else stax.FanInConcat()
            return stax.serial(stax.FanOut(len(branches)), parallel, join)
        case ["average_pool", size]:
            return stax.AvgPool((size,) * axes, (size,) * axes)
    return {
        "relu": stax.Relu(),
        "leaky_relu": stax.LeakyRelu(0.2),
        "gelu": stax.Gelu(),
        "erf": stax.Erf(),
        "sin": stax.Sin(),
        "layer_norm": stax.LayerNorm(),
        "flatten": stax.Flatten(),
        "global_pool": stax.GlobalAvgPool(),
    }[spec[0]]


def solve(problem: dict[str, np.ndarray]) -> dict[str, Any]:
    stds = {"W_std": float(problem["gain"]) ** 0.5, "b_std": float(problem["bias"]) ** 0.5}
    with jax.experimental.enable_x64(problem["x"].dtype == np.float64):
        x, x2 = jax.device_put((problem["x"], problem.get("x2")))
        layers = json.loads(str(problem["layers"]))
        *_, kernel_fn = serial(layers, x.ndim - 2, stds | {"parameterization": "standard"})
        graphs = {}
        if matrices := [spec[1] for spec in layers if spec[0] == "aggregate"]:
            graphs["pattern"] = tuple(np.tile(matrices[-1], (len(side), 1, 1)) for side in (x, x2))
        both = jax.jit(lambda x, x2: jax.numpy.stack(kernel_fn(x, x2, ("nngp", "ntk"), **graphs)))
        compiled = both.lower(x, x2).compile()
        seconds, (nngp, ntk) = timed(lambda: compiled(x, x2))
    return {"seconds": seconds, "nngp": nngp, "ntk": ntk}


if __name__ == "__main__":
    serve(solve)
