"""Times freealg's deformed Marchenko–Pastur density, with its default settings."""

from typing import Any

import numpy as np
from freealg.distributions import DeformedMarchenkoPastur
from protocol import serve, timed


def solve(problem: dict[str, np.ndarray]) -> dict[str, Any]:
    atoms, ratio, points = problem["atoms"], float(problem["ratio"]), problem["points"]
    weights = np.full(len(atoms), 1 / len(atoms))
    seconds, density = timed(lambda: DeformedMarchenkoPastur(atoms, weights, ratio).density(points))
    return {"seconds": seconds, "density": density}


if __name__ == "__main__":
    serve(solve)
