"""The built-in activations and their derivatives, written by hand in NumPy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate, special


def bell(z):
    return np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


class Formula(NamedTuple):
    value: Callable
    slope: Callable | None = None
    kinks: tuple[float, ...] = ()

    def mean(self, function):
        """E function(ξ), for a function that is smooth between the kinks."""
        return integrate.quad(
            lambda z: function(z) * bell(z), -14, 14, points=[0, *self.kinks], epsabs=1e-12
        )[0]

    def mean_and_std(self):
        mean = self.mean(self.value)
        return mean, math.sqrt(self.mean(lambda z: (self.value(z) - mean) ** 2))

    def zeta(self, k):
        norm = math.sqrt(math.factorial(k))
        return self.mean(lambda z: self.value(z) * special.eval_hermitenorm(k, z) / norm)

    def normalised(self):
        mean, std = self.mean_and_std()
        return Formula(
            lambda z: (self.value(z) - mean) / std, lambda z: self.slope(z) / std, self.kinks
        )


def leaky(slope):
    return Formula(
        lambda z: np.where(z > 0, z, slope * z), lambda z: np.where(z > 0, 1, slope), (0,)
    )


def clipped(low, high):
    return Formula(
        lambda z: np.clip(z, low, high), lambda z: 1.0 * ((low < z) & (z < high)), (low, high)
    )


FORMULAS = {
    "relu": leaky(0.0),
    "leaky_relu": leaky(0.01),
    "abs": leaky(-1.0),
    "tanh": Formula(np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "sigmoid": Formula(special.expit, lambda z: special.expit(z) * special.expit(-z)),
    "arctan": Formula(np.arctan, lambda z: 1 / (1 + z**2)),
    "erf": Formula(special.erf, lambda z: 2 / math.sqrt(math.pi) * np.exp(-(z**2))),
    "cos": Formula(np.cos, lambda z: -np.sin(z)),
    "gelu": Formula(lambda z: z * special.ndtr(z), lambda z: special.ndtr(z) + z * bell(z)),
    "silu": Formula(
        lambda z: z * special.expit(z), lambda z: special.expit(z) * (1 + z * special.expit(-z))
    ),
    "softplus": Formula(lambda z: np.logaddexp(0, z), special.expit),
    "elu": Formula(
        lambda z: np.where(z > 0, z, np.expm1(z)), lambda z: np.exp(np.minimum(z, 0)), (0,)
    ),
    "linear": Formula(lambda z: z, np.ones_like),
    "quadratic": Formula(np.square, lambda z: 2 * z),
}
