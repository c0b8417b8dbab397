"""What the equations need of each layer: its moments, given its strongest direction.

A bias, an uncentred activation or uncentred rows switch whole neurons on and off. So a neuron's
pre-activations are split as u = z·t + the rest, along the top eigenvector of their covariance on
the training rows, and neurons are sorted into a few kinds by the standard Gaussian z.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from nnrmt.numerics.piecewise import Piecewise
from nnrmt.numerics.quadrature import gaussian_rule
from nnrmt.theory.chain import Dense
from nnrmt.theory.finite_width.old_bordered import bordered, diagonal_of, outer, square
from nnrmt.theory.pairs import pair_means

KINDS = 7
_TERMS = 12  # of Mehler's series for each kind; the exact mean supplies the rest
_TOLERANCE = 1e-10


@dataclass(frozen=True)
class Layer:
    """All its matrices are bordered.

    below, mean: the expected kernels Φ of its inputs and of its outputs.
    shares: the fraction of the neurons that are of each kind.
    moments, slopes: E[σ(u)σ(u)ᵀ | z] and √gain·E[σ′(u) | z] for each kind.
    direction, probe: t, and the vector on the training rows whose product with u is z.
    """

    below: Tensor
    mean: Tensor
    shares: Tensor
    moments: Tensor
    slopes: Tensor
    direction: Tensor
    probe: Tensor

    def output(self, s: Tensor, below: Tensor) -> Tensor:
        """K̃ of the outputs, from K̃ of the inputs and the factor s by which each kind is damped."""
        weights, n = self.shares * s, len(self.probe)
        kernel = torch.tensordot(weights, self.moments, 1)
        if below is self.below:
            return kernel
        linear = outer(weights[:, None] * self.slopes, self.slopes, n)
        return kernel.addcmul(linear, self._without_direction(below - self.below))

    def on_training_rows(self) -> "Layer":
        n = len(self.probe)
        below, mean, moments = (square(a, n) for a in (self.below, self.mean, self.moments))
        slopes, direction = self.slopes[:, :n], self.direction[:n]
        return Layer(below, mean, self.shares, moments, slopes, direction, self.probe)

    def _without_direction(self, kernel: Tensor) -> Tensor:
        n, t = len(self.probe), self.direction
        along = self.probe @ kernel[:n]
        along = along - t * (along[:n] @ self.probe) / 2
        return kernel - outer(torch.stack([t, along]), torch.stack([along, t]), n)


def expectation(dense: Dense, below: Tensor, n: int, derivative: bool = False) -> Tensor:
    """E σ(u)σ(u)ᵀ, or the same of σ′, for u ~ N(0, gain·below + bias)."""
    covariance = dense.gain * below + dense.bias
    piecewise = partial(dense.sigma.piecewise, derivative=derivative)
    return bordered(*pair_means(piecewise, covariance[:n], diagonal_of(covariance, n), _TOLERANCE))


def conditioned(dense: Dense, below: Tensor, mean: Tensor, n: int) -> Layer:
    """The layer whose inputs and outputs have the expected kernels `below` and `mean`."""
    covariance = dense.gain * below + dense.bias
    probe = _top_direction(covariance[:n, :n])
    direction = probe @ covariance[:n]
    rest = covariance - outer(direction[None], direction[None], n)
    stds = diagonal_of(rest, n).clamp_min(0).sqrt()
    cosines = (rest / outer(stds[None], stds[None], n)).nan_to_num_(0, 0, 0).clamp_(-1, 1)

    f = dense.sigma.piecewise(float(diagonal_of(covariance, n).max().sqrt()))
    nodes, shares = _kinds(float(stds[:n].norm() / direction[:n].norm()))
    series = torch.stack([_hermite(f, z * direction, stds) for z in nodes])
    moments = below.new_zeros(len(nodes), *below.shape)
    for moment, coefficients in zip(moments, series, strict=True):
        for c in coefficients.flip(0):
            moment.mul_(cosines)[:n].addr_(c[:n], c)
            moment[n:] += c * c

    # What the series and the rule miss goes to the kinds that meet the bends of σ.
    bends = series[:, 2:, :n].square().sum((1, 2)) + 1e-300
    missed = mean - torch.tensordot(shares, moments, 1)
    moments.addcmul_((bends / (shares @ bends))[:, None, None], missed)
    slopes = (math.sqrt(dense.gain) * series[:, 1] / stds).nan_to_num_(0, 0, 0)
    return Layer(below, mean, shares, moments, slopes, direction, probe)


def _top_direction(covariance: Tensor) -> Tensor:
    """Roughly the top eigenvector v, scaled so that vᵀu has variance 1."""
    vector = covariance[covariance.norm(dim=1).argmax()]
    for _ in range(50):
        vector = covariance @ (vector / vector.norm())
    return vector / (vector @ covariance @ vector).sqrt()


def _kinds(blur: float) -> tuple[Tensor, Tensor]:
    """A Gauss rule for z ~ N(0, 1) in the variable asinh(z/blur), by Golub and Welsch (1969).

    Its nodes crowd near 0 if the rest of u blurs a bend of σ over only that much of z.
    """
    z = torch.linspace(-6, 6, 2001, dtype=torch.float64, device="cpu")
    scale = 2 * max(blur, 0.02)
    warped = torch.asinh(z / scale)
    powers = torch.linalg.vander(warped / warped[-1], N=KINDS)
    basis = torch.linalg.qr(powers * (-z.square() / 4).exp()[:, None]).Q
    nodes, vectors = torch.linalg.eigh((basis.T * warped) @ basis)
    nodes, shares = nodes.sinh(), vectors[0].square()
    return nodes / (shares @ nodes.square()).sqrt(), shares


def _hermite(f: Piecewise, means: Tensor, stds: Tensor) -> Tensor:
    """E f(mean + std·ξ)h_k(ξ), of shape (terms, rows)."""
    owner, xi, weights = gaussian_rule((f.breaks - means[:, None]) / stds[:, None], f.radius)
    current = f.function(means[owner, None] + stds[owner, None] * xi) * weights
    previous, sums = torch.zeros_like(current), []
    for k in range(_TERMS):
        sums.append(current.sum(1))
        previous, current = current, (xi * current - math.sqrt(k) * previous) / math.sqrt(k + 1)
    return means.new_zeros(_TERMS, len(means)).index_add_(1, owner, torch.stack(sums))
