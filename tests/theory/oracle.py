"""Expected kernels by brute force: one dense two-dimensional quadrature for each entry."""

import math

import numpy as np

from tests.activations.oracle import bell

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_REACH = 8.5


def _rule(cuts, scale):
    """Gaussian nodes and weights for each row of cuts, fine enough for tanh(scale·ξ)."""
    regular = np.linspace(-_REACH, _REACH, 10 + int(14 * scale))
    edges = np.sort(np.hstack([cuts.clip(-_REACH, _REACH), np.tile(regular, (len(cuts), 1))]))
    half = np.diff(edges)[..., None] / 2
    nodes = (edges[:, :-1, None] + half * (_NODES + 1)).reshape(len(cuts), -1)
    return nodes, (half * _WEIGHTS).reshape(nodes.shape) * bell(nodes)


def pair_mean(f, kinks, s, t, angle):
    """E f(su) f(tv), for standard Gaussians u and v with correlation cos(angle)."""
    s, t = max(s, t), min(s, t)
    slope, blur, kinks = t * math.cos(angle), t * math.sin(angle), np.array(kinks, dtype=float)
    flanks = (kinks[:, None] + blur * np.array([-8, -4, -2, 0, 2, 4, 8])).ravel()
    cuts = np.r_[kinks / (s or 1), flanks / (slope or 1)]
    (u,), (weights,) = _rule(cuts[None], s)
    xi, inner = _rule((kinks - slope * u[:, None]) / (blur or 1), blur)
    return weights @ (f(s * u) * (f(slope * u[:, None] + blur * xi) * inner).sum(1))


def angle_between(a, b):
    """Kahan's formula, which is accurate near 0 and π too."""
    a, b = a * np.linalg.norm(b), b * np.linalg.norm(a)
    return 2 * math.atan2(np.linalg.norm(a - b), np.linalg.norm(a + b))


def layer(f, kinks, x, x2):
    """E f(wᵀx_i) f(wᵀx2_j)."""
    norm = np.linalg.norm
    return np.array(
        [[pair_mean(f, kinks, norm(a), norm(b), angle_between(a, b)) for b in x2] for a in x]
    )


def shallow_kernels(formula, x, x2):
    """Φ and Φ + Ψ."""
    phi = layer(formula.value, formula.kinks, x, x2)
    return phi, phi + x @ x2.T * layer(formula.slope, formula.kinks, x, x2)


def deep_kernels(formula, x, depth):
    """Φ_depth and Θ_depth of rows in general position. Each layer sees a root of the last Φ."""
    theta = x @ x.T
    for _ in range(depth):
        phi = layer(formula.value, formula.kinks, x, x)
        theta = phi + theta * layer(formula.slope, formula.kinks, x, x)
        x = np.linalg.cholesky(phi)
    return phi, theta
