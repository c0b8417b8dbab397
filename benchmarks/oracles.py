"""Slow, plain references for the theory's errors. They share no numerical code with nnrmt."""

import itertools
import math

import numpy as np
from scipy import integrate, special

from nnrmt.theory.laws import Law


def tanh_kernels(x: np.ndarray, std: float) -> dict[str, np.ndarray]:
    """Φ and Φ + Ψ for tanh/std, by the trapezoid rule, which converges exponentially here."""
    nodes = np.linspace(-9, 9, 121)
    weights = np.exp(-(nodes**2) / 2) / np.exp(-(nodes**2) / 2).sum()
    gram = x @ x.T
    phi, slopes = np.empty((2, *gram.shape))
    for i, j in np.ndindex(gram.shape):
        scale, along, across = _cholesky(gram, i, j)
        left, right = np.tanh(scale * nodes), np.tanh(along * nodes[:, None] + across * nodes)
        phi[i, j] = (weights * left) @ right @ weights
        slopes[i, j] = (weights * (1 - left**2)) @ (1 - right**2) @ weights
    return {"ck": phi / std**2, "ntk": (phi + gram * slopes) / std**2}


def clamp_kernels(x: np.ndarray, low: float, high: float) -> dict[str, np.ndarray]:
    """Φ and Φ + Ψ for z.clamp(low, high): the inner integral exactly, the outer adaptively."""
    gram = x @ x.T
    phi, slopes = np.empty((2, *gram.shape))
    for i, j in itertools.combinations_with_replacement(range(len(x)), 2):
        means = _clamp_means(*_cholesky(gram, i, j), low, high)
        phi[i, j], slopes[i, j] = phi[j, i], slopes[j, i] = means
    return {"ck": phi, "ntk": phi + gram * slopes}


def marchenko_pastur_density(atoms: np.ndarray, ratio: float, points: np.ndarray) -> np.ndarray:
    """The roots s of z = s(1 + γ∫ x dν/(s − x)) are the eigenvalues of an arrowhead matrix."""
    arrow = np.diag(np.r_[0, atoms])
    arrow[1:, 0] = atoms * math.sqrt(ratio / len(atoms))
    arrow[0, 1:] = -arrow[1:, 0]
    density = []
    for z in points:
        arrow[0, 0] = z - ratio * atoms.mean()
        density.append((-1 / np.linalg.eigvals(arrow)).imag.max() / (math.pi * ratio))
    return np.array(density)


def mass(law: Law) -> float:
    """The atoms and the integral of the density, in an angle that smooths square-root edges."""
    angles = np.pi * (np.arange(2000) + 0.5) / 2000
    total = sum(weight for _, weight in law.atoms)
    for left, right in law.pieces():
        radius = (right - left) / 2
        density = law.pdf(left + radius * (1 - np.cos(angles)))
        total += np.pi * radius * float(np.mean(density * np.sin(angles)))
    return total


def _cholesky(gram: np.ndarray, i: int, j: int) -> tuple[float, float, float]:
    """wᵀx_i = scale·u and wᵀx_j = along·u + across·v, for independent standard normal u, v."""
    scale = math.sqrt(gram[i, i])
    along = gram[i, j] / scale
    return scale, along, math.sqrt(max(gram[j, j] - along**2, 1e-30))


def _clamp_means(scale: float, along: float, across: float, low: float, high: float) -> np.ndarray:
    def integrand(u: float) -> np.ndarray:
        t = (along * u - np.array([low, high])) / across
        above = special.ndtr(t)
        ramps = across * (t * above + _bell(t))  # E max(wᵀx_j − kink, 0), given u
        value = np.clip(scale * u, low, high) * (low + ramps[0] - ramps[1])
        return _bell(u) * np.array([value, (low < scale * u < high) * (above[0] - above[1])])

    kinks = [kink / slope for kink in (low, high) for slope in (scale, along)]
    # Between nearly parallel rows the inner mean turns within a layer of this thickness.
    points = [kink + k * across / along for kink in kinks for k in (-8, 0, 8)]
    return integrate.quad_vec(integrand, -9, 9, epsabs=1e-11, points=points)[0]


def _bell(t: np.ndarray | float) -> np.ndarray:
    return np.exp(-np.square(t) / 2) / math.sqrt(2 * math.pi)
