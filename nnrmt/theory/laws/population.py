"""Population laws ν, in the form in which the fixed-point equations consume them.

Each is given parametrically: a parameter w yields a point z(w), and ν's transforms at that point,
in closed form. For a list of eigenvalues, z is w itself. A law deformed from ν reuses ν's
parameter, so however many laws are nested, one scalar Newton iteration on w solves them all.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike

from nnrmt.errors import InputError
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import as_real

Atoms = list[tuple[float, float]]


class Transforms(NamedTuple):
    """A point z, the transforms m = ∫ dν/(x − z) and g = ∫ x dν/(z − x), and their slopes in w."""

    z: np.ndarray
    m: np.ndarray
    g: np.ndarray
    dz: np.ndarray
    dm: np.ndarray
    dg: np.ndarray
    physical: np.ndarray  # whether m is the Stieltjes transform, and not another branch of it


class Population(Protocol):
    """The spectral law ν of a population covariance, parametrised by w."""

    @property
    def atoms(self) -> Atoms: ...

    @property
    def mean(self) -> float: ...

    @property
    def bound(self) -> float:
        """A number above the support."""

    @property
    def finest_scale(self) -> float:
        """The finest scale near 0 that the law has, and that w resolves to rounding."""

    def at(self, w: np.ndarray) -> Transforms:
        """The point z(w), and the transforms of ν there."""

    def phase(self, w: np.ndarray) -> np.ndarray:
        """The integral ∫ arg(x − z(w)) dν, which on the axis is −π times the cdf."""

    def far_parameter(self, z: np.ndarray) -> np.ndarray:
        """A first guess at the parameter w of a point z that is far from the support."""

    def free_intervals(self) -> np.ndarray:
        """The real intervals of w where z(w) is off the support: sorted, of shape (count, 2)."""


class DiscretePopulation:
    """A law with finitely many atoms."""

    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        self._values = values
        self._weights = np.stack([weights, weights * values], axis=1)
        self.atoms: Atoms = list(zip(values.tolist(), weights.tolist(), strict=True))
        self.mean, self.bound = float(weights @ values), float(values[-1])
        self.finest_scale = float(values[values > 0][0])

    @classmethod
    def of(cls, eigenvalues: ArrayLike) -> "DiscretePopulation":
        """The empirical law, in which values that differ only by rounding are one atom."""
        given = as_real(eigenvalues, "population").cpu()
        values = np.sort(given.double().numpy().ravel())
        if given.ndim > 1 or not values.size or values[-1] <= 0:
            raise InputError("population must be a list of eigenvalues, some of them above 0.")
        noise = rounding_floor(values[-1], len(values))
        if values[0] < -rounding_floor(values[-1], len(values), torch.finfo(given.dtype).eps):
            raise InputError(
                f"population has the negative value {values[0]:.3g}: "
                "pass the eigenvalues of a positive semi-definite matrix."
            )
        # The most negative value shows how far rounding has scattered the zeros.
        values[values < max(noise, -2 * values[0])] = 0
        (starts,) = np.nonzero(np.diff(values, prepend=-math.inf) > noise)
        counts = np.diff(starts, append=len(values))
        return cls(values[starts + counts // 2], counts / len(values))

    def at(self, w: np.ndarray) -> Transforms:
        sums = []
        for offset, height in self._offsets(w):
            # 1/(x − w) = (offset + i·height)·q, in real arithmetic, which is four times faster.
            q = np.reciprocal(offset * offset + height**2)
            real = np.multiply(offset, q, out=offset)
            first = real @ self._weights + 1j * height * (q @ self._weights)
            second = (real * real) @ self._weights - height**2 * ((q * q) @ self._weights)
            sums.append(np.hstack([first, second + 2j * height * ((real * q) @ self._weights)]))
        m, xm, dm, dxm = np.concatenate(sums).T
        return Transforms(w + 0j, m, -xm, np.ones_like(m), dm, -dxm, np.ones(len(w), dtype=bool))

    def phase(self, w: np.ndarray) -> np.ndarray:
        weights = self._weights[:, 0]
        return np.concatenate([np.arctan2(-v, u) @ weights for u, v in self._offsets(w)])

    def far_parameter(self, z: np.ndarray) -> np.ndarray:
        return z

    def free_intervals(self) -> np.ndarray:
        return np.stack([np.r_[-math.inf, self._values], np.r_[self._values, math.inf]], axis=1)

    def _offsets(self, w: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield x − Re w and Im w, in batches that fit in the cache."""
        for batch in np.array_split(w, len(w) * len(self._values) // 2**14 + 1):
            yield self._values - batch.real[:, None], batch.imag[:, None]


@dataclass(frozen=True)
class AffinePopulation:
    """The law of scale·x + shift. A negative scale negates w too, so that z still grows with it."""

    base: Population
    scale: float
    shift: float
    bound: float

    @property
    def atoms(self) -> Atoms:
        return [(self.scale * x + self.shift, mass) for x, mass in self.base.atoms]

    @property
    def mean(self) -> float:
        return self.scale * self.base.mean + self.shift

    @property
    def finest_scale(self) -> float:
        return self.mean

    def at(self, w: np.ndarray) -> Transforms:
        a, b, sign = self.scale, self.shift, np.sign(self.scale)
        z, m, g, dz, dm, dg, physical = self.base.at(sign * w)
        dz, dm, dg = sign * dz, sign * dm, sign * dg
        return Transforms(
            a * z + b, m / a, g - b * m / a, a * dz, dm / a, dg - b * dm / a, physical
        )

    def phase(self, w: np.ndarray) -> np.ndarray:
        if self.scale > 0:
            return self.base.phase(w)
        # Half a turn, back into (−π, π). A phase near 0 may have the wrong sign from rounding.
        phase = self.base.phase(-w)
        side = np.where(np.abs(phase) > 1, phase, -self.base.at(-w).z.imag)
        return phase - np.copysign(np.pi, side)

    def far_parameter(self, z: np.ndarray) -> np.ndarray:
        return np.sign(self.scale) * self.base.far_parameter((z - self.shift) / self.scale)

    def free_intervals(self) -> np.ndarray:
        intervals = self.base.free_intervals()
        return intervals if self.scale > 0 else -intervals[::-1, ::-1]
