"""Times neural-tangents' empirical NTK on given weights, compilation apart.

A problem holds `x`, the `implementations` to try and, for each layer, `weight<i>` and perhaps
`bias<i>`, as torch stores them. The answer is the fastest `implementation`, its `seconds` and its
`kernel`.
"""

from typing import Any

import jax
import neural_tangents as nt
import numpy as np
from protocol import serve, timed

Layers = list[tuple[jax.Array, jax.Array | None]]


def network(layers: Layers, x: jax.Array) -> jax.Array:
    """ReLU layers, dense or convolutional, and a linear readout of the mean over pixels."""
    for index, (weight, bias) in enumerate(layers):
        if weight.ndim == 4:
            layout = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=layout)
        else:
            x = (x.mean((1, 2)) if x.ndim == 4 else x) @ weight
        x = x if bias is None else x + bias
        x = jax.nn.relu(x) if index < len(layers) - 1 else x
    return x


def load(arrays: dict[str, np.ndarray]) -> tuple[Layers, jax.Array]:
    """The problem in the layouts that XLA prefers: channels last."""
    x, layers = arrays["x"], []
    while (weight := arrays.get(f"weight{len(layers)}")) is not None:
        weight = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T
        layers.append((weight, arrays.get(f"bias{len(layers)}")))
    return jax.device_put((layers, x.transpose(0, 2, 3, 1) if x.ndim == 4 else x))


def measure(layers: Layers, x: jax.Array, implementation: int) -> tuple[float, np.ndarray]:
    ntk = nt.empirical_ntk_fn(network, trace_axes=(-1,), vmap_axes=0, implementation=implementation)
    compiled = jax.jit(lambda x, layers: ntk(x, None, layers)).lower(x, layers).compile()
    seconds, kernel = timed(lambda: compiled(x, layers))
    return seconds, kernel * layers[-1][0].shape[1]  # its trace is a mean over the outputs


def solve(problem: dict[str, np.ndarray]) -> dict[str, Any]:
    results = {int(i): measure(*load(problem), int(i)) for i in problem["implementations"]}
    best = min(results, key=lambda implementation: results[implementation][0])
    seconds, kernel = results[best]
    return {"implementation": best, "seconds": seconds, "kernel": kernel}


if __name__ == "__main__":
    serve(solve)
