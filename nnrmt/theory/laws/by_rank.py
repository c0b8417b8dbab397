"""A sample covariance's eigenvalues by rank, and how its eigenvectors overlap the population's.

The law MP(n/width) ⊠ ν is cut into slices that hold one eigenvalue each, and the k-th eigenvalue is
the mean of the k-th slice (Ledoit and Wolf, 2015). That serves the outliers and the bulk alike, and
passes smoothly through the transition of Baik, Ben Arous and Péché (2005).

For the population's eigenvalues t, the law is followed along the curve of s = u + iv on which
Σ t²/|s − t|² = width, since z = s·(1 + Σ t/(s − t)/width) is real there. The sample's eigenvector
at z has a squared overlap with the population's at t that is proportional to t/|s − t|² (Ledoit and
Péché, 2011).
"""

import math

import numpy as np

_TOLERANCE = 2e-3  # the error that one step along the curve may leave, in eigenvalues
_BLOCK = 2**15  # entries of a table of points by eigenvalues, which stay in the cache


class SampleSpectrum:
    """The mean spectrum of Σ yyᵀ/width, over `width` Gaussian vectors y.

    Args:
        population: The eigenvalues of E yyᵀ in descending order, of which the last may be 0.
        width: The number of vectors, which need not be whole.

    Attributes:
        rank: The number of the sample's eigenvalues that are not 0.
        eigenvalues: All of them, in descending order.
    """

    def __init__(self, population: np.ndarray, width: float) -> None:
        self.population, self.width = population, width
        self._t = population[population > 0] / population[0]
        self.rank = min(len(self._t), math.ceil(width))
        self._s, z, self._above = self._curve()
        self.eigenvalues = np.zeros(len(population))
        self.eigenvalues[: self.rank] = population[0] * self._by_slice(z[:, None])[:, 0]

    def powers(self, population_powers: np.ndarray) -> np.ndarray:
        """The mean of (uᵀy)² for each eigenvector u, from (vᵀy)² for each of the population's.

        Both have the shape (n, k), for k vectors y. The null space shares out what is left.
        """
        t, parts = self._t, []
        for s in self._blocks(self._s):
            overlaps = t / ((s.real - t) ** 2 + s.imag**2)
            parts.append(overlaps @ population_powers[: len(t)] / overlaps.sum(1, keepdims=True))
        powers = np.zeros_like(population_powers)
        powers[: self.rank] = self._by_slice(np.concatenate(parts))
        if (nullity := len(powers) - self.rank) > 0:
            powers[self.rank :] = np.maximum(population_powers.sum(0) - powers.sum(0), 0) / nullity
        return powers

    def _curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Points s from right to left, each with its z and the number of eigenvalues above that.

        A step is halved for as long as it spans many eigenvalues and the curve bends along it.
        """
        t, reach = self._t, math.sqrt(self._t @ self._t / self.width)
        u = np.geomspace(1 + reach, 1e-3 * t[-1] / len(t), 64)
        if self.width < len(t):  # then the curve goes around 0
            u = np.r_[u, -np.geomspace(u[-1], reach, 16)]
        s, z, above = self._points(u)
        for _ in range(60):
            steps, heights = np.abs(np.diff(s)), np.minimum(s.imag[:-1], s.imag[1:])
            bends = steps / np.maximum(steps, heights) + np.expm1(np.abs(np.diff(np.log(z))))
            (rough,) = np.nonzero(np.diff(above) * bends**2 > _TOLERANCE)
            if not rough.size:
                break
            middles = self._points((s.real[rough] + s.real[rough + 1]) / 2)
            pairs = zip((s, z, above), middles, strict=True)
            s, z, above = (np.insert(old, rough + 1, new) for old, new in pairs)
        return s, z, np.maximum.accumulate(above)

    def _points(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The points s above u, their z, and the counts, from the logarithmic potential's phase."""
        t, width, parts = self._t, self.width, []
        for x in self._blocks(u):
            gaps = (x - t) ** 2
            # Newton's method on 1/Σ t²/|s − t|², which is concave in v², converges from below.
            height = (t * t / width - gaps).max(1, keepdims=True).clip(0)
            for _ in range(50):
                inverse = 1 / (gaps + height)
                total, slope = inverse @ (t * t), inverse**2 @ (t * t)
                if total.max() < width * (1 + 1e-9):
                    break
                height += (total * (total / width - 1) / slope).clip(0)[:, None]
            v, pull = np.sqrt(height), inverse @ t
            s = (x + 1j * v)[:, 0]
            phase = np.arctan2(v, x - t).sum(1) + (width - len(t)) * np.angle(s) - s.imag * pull
            parts.append((s, np.abs(s) ** 2 * pull / width, phase / math.pi))
        s, z, above = map(np.concatenate, zip(*parts, strict=True))
        return s, z, above

    def _by_slice(self, values: np.ndarray) -> np.ndarray:
        """The integral over each slice of some columns that are linear between the points."""
        above, masses = self._above, np.diff(self._above)[:, None]
        ends = np.minimum(np.arange(self.rank + 1), above[-1])
        at = np.searchsorted(above, ends).clip(1, len(masses)) - 1
        share = (ends - above[at])[:, None] / np.maximum(masses[at], 1e-300)
        whole = masses * (values[:-1] + values[1:]) / 2
        part = masses[at] * share * (values[at] + share / 2 * (values[at + 1] - values[at]))
        # Summing from the smallest eigenvalues up keeps their digits.
        return -np.diff(np.cumsum(whole[::-1], axis=0)[::-1][at] - part, axis=0)

    def _blocks(self, points: np.ndarray) -> list[np.ndarray]:
        size = _BLOCK // len(self._t) + 1
        return [points[start : start + size, None] for start in range(0, len(points), size)]
