"""The symmetric law of variance 1 that has a given kurtosis, and points that integrate over it.

Below 3 the laws are the symmetric beta laws, which run from Rademacher's, at 1, through the uniform
law, at 1.8, to the Gaussian. Above 3 they are those of sign(g)·|g|^p for a Gaussian g.
"""

import functools
import math

import torch
from scipy import optimize, special
from torch import Tensor
from torch.quasirandom import SobolEngine

from nnrmt.numerics.randomness import derive

UNIFORM = 1.8


def with_kurtosis(normal: Tensor, kurtosis: float) -> Tensor:
    """Maps standard Gaussians on the CPU, quantile by quantile, to the law of this kurtosis."""
    if math.isclose(kurtosis, 3):
        return normal
    if math.isclose(kurtosis, UNIFORM):
        return math.sqrt(3) * (normal / math.sqrt(2)).erf()
    if kurtosis < 1.01:
        return normal.sign()
    if kurtosis < 3:
        shape = 3 / (3 - kurtosis) - 1.5
        quantiles = special.betaincinv(shape, shape, special.ndtr(normal.numpy()))
        return math.sqrt(2 * shape + 1) * (2 * torch.from_numpy(quantiles) - 1)

    def log_moment(order: float) -> float:  # log E|g|^order
        return order / 2 * math.log(2) + math.lgamma((order + 1) / 2) - math.lgamma(0.5)

    def excess(p: float) -> float:
        return log_moment(4 * p) - 2 * log_moment(2 * p) - math.log(kurtosis)

    power = optimize.brentq(excess, 0, 20)
    return normal.abs().pow(power).copysign(normal) / math.exp(log_moment(2 * power) / 2)


@functools.lru_cache(maxsize=4)
def cubature(kurtoses: tuple[float, ...], count: int) -> Tensor:
    """Points that stand for independent entries of these kurtoses, (count, entries), in float64.

    They are scrambled Sobol points, always the same ones, moved slightly so that their mean is
    exactly 0 and their covariance exactly the identity.
    """
    with torch.inference_mode(False), torch.device("cpu"):
        engine = SobolEngine(len(kurtoses), scramble=True, seed=derive(0, "cubature"))
        quantiles = engine.draw(count, dtype=torch.float64) + 2.0**-31
        normal = torch.special.ndtri(_polar(quantiles) if len(kurtoses) == 2 else quantiles)
        points = torch.stack(list(map(with_kurtosis, normal.T, kurtoses)), dim=1)
        points -= points.mean(0)
        values, vectors = torch.linalg.eigh(points.T @ points / count)
        return points @ (vectors * values.rsqrt() @ vectors.T)


def _polar(points: Tensor) -> Tensor:
    """Maps the unit square to itself, keeping areas, so that the first coordinate sets the angle.

    On one input, a neuron's angle is the place of its kink, and those are then evenly spaced.
    """
    turns = 4 * ((points[:, :1] * len(points)).floor() + 0.5) / len(points)
    radii = points[:, 1:].sqrt()
    corners = points.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1], [1, 1]])
    side = turns[:, 0].long()
    return (1 + radii * corners[side].lerp(corners[side + 1], turns.frac())) / 2
