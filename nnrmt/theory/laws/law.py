"""What every spectral law offers, and the Kolmogorov distance to a law."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from nnrmt.errors import AccuracyError, InputError
from nnrmt.numerics.checks import finite, non_negative, whole
from nnrmt.numerics.quadrature import legendre_rule
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.numerics.tensors import as_array, as_real, warn_of_detaching
from nnrmt.theory.laws.population import AffinePopulation, Atoms, Population

Interval = tuple[float, float]


class Law(ABC):
    """A probability law on the line with a bounded support: a density, and perhaps atoms.

    Its functions take numbers, arrays, or tensors on any device, and return NumPy arrays.
    """

    _GRADES = 4  # how many times the panels of `quadrature` shrink fourfold towards an edge

    @property
    @abstractmethod
    def atoms(self) -> Atoms:
        """The point masses, as (location, mass) pairs."""

    def pdf(self, t: ArrayLike) -> np.ndarray:
        """The density of the continuous part. With the atoms, its mass is 1."""
        warn_of_detaching("the density", t=t)
        return self._pdf(as_array(t, float))[()]

    def cdf(self, t: ArrayLike) -> np.ndarray:
        """The distribution function P(x ≤ t), atoms included."""
        warn_of_detaching("the distribution function", t=t)
        return self._cdf(as_array(t, float))[()]

    def stieltjes(self, z: ArrayLike) -> np.ndarray:
        """The Stieltjes transform ∫ dμ(x)/(x − z), and on the real line its limit from above."""
        warn_of_detaching("the Stieltjes transform", z=z)
        return self._stieltjes(as_array(z, complex))[()]

    @abstractmethod
    def support(self) -> Interval:
        """The edges of the continuous part. An atom may lie outside them: see `extremes`."""

    @abstractmethod
    def pieces(self) -> list[Interval]:
        """The intervals that the continuous part lives on, from left to right."""

    def gaps(self) -> list[Interval]:
        """The intervals between the pieces."""
        return [(left[1], right[0]) for left, right in itertools.pairwise(self.pieces())]

    def extremes(self) -> Interval:
        """The least and the greatest point of the law, atoms included."""
        points = [*self.support(), *(x for x, _ in self.atoms)]
        return min(points), max(points)

    def moment(self, k: int) -> float:
        """The moment ∫ x^k dμ, as a contour integral of the Stieltjes transform."""
        k = whole("k", k, least=0)
        radius, count = np.abs(self.extremes()).max() * (1 + 1 / (k + 1)), 32 * (k + 1)
        z = radius * np.exp(1j * np.pi * (np.arange(count) + 0.5) / count)
        return float(-(z ** (k + 1) * self.stieltjes(z)).real.mean())

    def affine(self, scale: float, shift: float = 0.0) -> "Law":
        """The law of scale·x + shift."""
        if not finite("scale", scale):
            raise InputError("scale=0 leaves a single point: pass [shift] as the population.")
        return _AffineLaw(self, float(scale), finite("shift", shift))

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Sorted nodes, and weights with which a sum over them is the integral under this law."""
        parts = [self._rule_on(*piece) for piece in self.pieces()]
        nodes, weights = np.hstack([*parts, np.reshape(self.atoms, (-1, 2)).T])
        if abs(weights.sum() - 1) > 1e-5:
            raise AccuracyError(
                f"the law's quadrature rule has mass {weights.sum():.8f}, not 1: its density "
                "has details too fine for the rule. Integrate against its cdf instead."
            )
        order = nodes.argsort()
        return nodes[order], weights[order] / weights.sum()

    def _rule_on(self, left: float, right: float) -> np.ndarray:
        """A quadrature rule for the density on one piece, as a row of nodes and a row of weights.

        Its panels are halved until that no longer changes their mass.
        """

        def rule(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            # Under x = −cos θ, a square-root edge is smooth.
            theta, step = map(np.asarray, legendre_rule(*map(torch.from_numpy, (low, high))))
            nodes = left + (right - left) * np.sin(theta / 2) ** 2
            return np.stack([nodes, (right - left) / 2 * np.sin(theta) * step * self.pdf(nodes)])

        # The grading serves integrands with a pole just beyond an edge.
        graded = np.r_[0, 0.25 ** np.arange(self._GRADES, 1, -1), np.arange(2, 8) / 16]
        angles = np.pi * np.r_[graded, 0.5, 1 - graded[::-1]]
        low, high = angles[:-1], angles[1:]
        coarse, settled = rule(low, high), []
        for _ in range(16):
            points = np.stack([low, (low + high) / 2, high], axis=1)
            low, high = points[:, :2].ravel(), points[:, 1:].ravel()
            halves = rule(low, high)
            change = halves[1].reshape(len(low) // 2, -1).sum(1) - coarse[1].sum(1)
            rough = np.repeat(np.abs(change) > 1e-9, 2)
            settled.append(halves[:, ~rough])
            low, high, coarse = low[rough], high[rough], halves[:, rough]
            if not rough.any():
                break
        return np.concatenate([*settled, coarse], axis=1).reshape(2, -1)

    @abstractmethod
    def _pdf(self, t: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _cdf(self, t: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _stieltjes(self, z: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _as_population(self) -> Population: ...


@dataclass(frozen=True)
class _AffineLaw(Law):
    """The law of scale·x + shift, for x drawn from `base`."""

    base: Law
    scale: float
    shift: float

    @property
    def atoms(self) -> Atoms:
        return sorted((self.scale * x + self.shift, mass) for x, mass in self.base.atoms)

    def _pdf(self, t: np.ndarray) -> np.ndarray:
        return self.base.pdf(self._back(t)) / abs(self.scale)

    def _cdf(self, t: np.ndarray) -> np.ndarray:
        # The atoms are counted here, where t can equal their locations exactly.
        back = self._back(t)
        below = self.base.cdf(back) - mass_up_to(back, self.base.atoms)
        if self.scale < 0:
            below = 1 - sum(mass for _, mass in self.atoms) - below
        return np.clip(below + mass_up_to(t, self.atoms), 0, 1)

    def _stieltjes(self, z: np.ndarray) -> np.ndarray:
        m = self.base.stieltjes(self._back(z)) / self.scale
        return np.where((z.imag == 0) & (self.scale < 0), m.conj(), m)

    def support(self) -> Interval:
        return self._forth(self.base.support())

    def pieces(self) -> list[Interval]:
        return sorted(map(self._forth, self.base.pieces()))

    def _as_population(self) -> Population:
        return AffinePopulation(
            self.base._as_population(), self.scale, self.shift, self.extremes()[1]
        )

    def _back(self, t: np.ndarray) -> np.ndarray:
        return (t - self.shift) / self.scale

    def _forth(self, interval: Interval) -> Interval:
        left, right = sorted(self.scale * end + self.shift for end in interval)
        return left, right


def mass_up_to(t: np.ndarray, atoms: Atoms) -> np.ndarray:
    """The mass of the atoms that lie at or below each t."""
    return sum((mass * (t >= x) for x, mass in atoms), start=np.zeros(np.shape(t)))


def ks_distance(eigenvalues: ArrayLike, law: Law, resolution: float = 0.0) -> float:
    """The Kolmogorov distance between the empirical law of `eigenvalues` and `law`.

    An eigenvalue counts as on an atom if it is within rounding of it, or within `resolution`.
    So does whatever mass the law has that near to the atom.

    Examples:
        >>> import torch, nnrmt
        >>> x = torch.randn(200, 400, generator=torch.Generator().manual_seed(0)) / 400**0.5
        >>> nnrmt.ks_distance(torch.linalg.eigvalsh(x @ x.T), nnrmt.MarchenkoPastur(0.5)) < 0.03
        True
    """
    warn_of_detaching("the distance", eigenvalues=eigenvalues)
    given = as_real(eigenvalues, "eigenvalues").cpu()
    if not given.numel():
        raise InputError("eigenvalues=[] is not allowed: give at least one.")
    values = np.sort(given.double().numpy().ravel())
    rounding = rounding_floor(np.abs(values).max(), len(values), torch.finfo(given.dtype).eps)
    blur = max(non_negative("resolution", resolution), rounding)
    upper = law.cdf(values)
    lower = upper.copy()
    for location, _ in law.atoms:
        near = np.abs(values - location) <= blur
        values[near] = location
        window = np.nextafter(location - blur, -np.inf), location + blur
        lower[near], upper[near] = law.cdf(window)
    at_most = np.searchsorted(values, values, side="right") / len(values)
    below = np.searchsorted(values, values, side="left") / len(values)
    return float(max(np.abs(at_most - upper).max(), np.abs(below - lower).max()))


def distance_between(law: Law, other: Law) -> float:
    """The Kolmogorov distance between two laws, on a grid."""
    return float(distances_when_shifted(law, other, np.zeros(1))[0])


def distances_when_shifted(law: Law, other: Law, shifts: np.ndarray) -> np.ndarray:
    """The Kolmogorov distance from `law`, moved by each of the shifts, to `other`."""
    t = np.concatenate([np.linspace(*each.extremes(), 101) for each in (law, other)])
    t = np.unique(np.r_[t, t / 16, t / 256])  # the bulk is near 0 if there are far outliers
    own, others = law.cdf(t), other.cdf(t)
    return np.array([np.abs(np.interp(t - shift, t, own) - others).max() for shift in shifts])
