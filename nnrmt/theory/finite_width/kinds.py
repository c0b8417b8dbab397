"""A layer's neurons sorted into a few kinds, within each of which they have nearly one load.

In the first layer they differ in many ways: in ‖w‖, in their bias, and in which rows switch them
on. So a sample of them is sorted by the load itself. A later layer sums over many inputs, and its
neurons differ mainly along one direction, on which Gaussian integrals can condition. Matrices are
bordered by the test rows.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnrmt.numerics.quadrature import Piecewise, gaussian_rule
from nnrmt.numerics.spectra import power_iteration
from nnrmt.theory import thresholds
from nnrmt.theory.finite_width.bordered import diagonal_of, forms, outer, square
from nnrmt.theory.finite_width.neurons import Neuron

KINDS = 7  # of neuron, in each layer
_TERMS = 12  # of Mehler's series for each kind; the exact mean supplies the rest


@dataclass(frozen=True)
class Kinds:
    """The kinds of neuron of a layer whose inputs are not random, as the first layer's are not.

    Attributes:
        below: The expected kernel Φ of the layer's inputs.
        shares: The fraction of the neurons that are of each kind.
        moments: E σ(u)σ(u)ᵀ for each kind.
    """

    below: Tensor
    shares: Tensor
    moments: Tensor

    @staticmethod
    def by_load(
        outputs: Tensor, below: Tensor, mean: Tensor, eigenpairs: tuple[Tensor, Tensor]
    ) -> "Kinds":
        """The kinds among sampled `outputs`, (neurons, rows), whose second moments are `mean`.

        The sample is first moved so that it has those moments exactly, and so it decides only how
        the kinds share them. The loads yᵀ(Φ + κ)⁻¹y that sort it are for a large and a small κ.
        """
        values, vectors = (each.flip(-1) for each in eigenpairs)
        n, kept = len(values), values > thresholds.RESOLVED_LAMBDA_MIN * values.mean()
        values, vectors = values[kept], vectors[:, kept]
        # Gram and Schmidt whiten the sample from Φ's strongest direction down.
        white, triangle = torch.linalg.qr(outputs[:, :n] @ vectors)
        white *= triangle.diagonal().sign()
        root = (vectors / values.sqrt()).T @ mean[:n]
        unexplained = outputs[:, n:] - white @ (white.T @ outputs[:, n:])
        sizes = (diagonal_of(mean, n) - root.square().sum(0))[n:].clamp_min(0).sqrt()
        matched = white @ root
        matched[:, n:] += unexplained * sizes / unexplained.norm(dim=0).clamp_min(1e-150)

        kappas = values[[len(values) // 5, -1]]
        groups = _sorted(white.square() @ (values[:, None] / (values[:, None] + kappas)))
        shares = mean.new_tensor([len(group) / len(outputs) for group in groups])
        sums = torch.stack([outer(matched[group], matched[group], n) for group in groups])
        return Kinds(below, shares, sums / shares[:, None, None] + (mean - sums.sum(0)))

    def output(self, s: Tensor, below: Tensor) -> Tensor:
        """K̃ of the outputs, from K̃ of the inputs and the factor s by which each kind is damped."""
        return torch.tensordot(self.shares * s, self.moments, 1)

    def traces(self, below: Tensor, weights: Tensor) -> Tensor:
        """Tr(P̃·weights) for each kind, whose moments are P̃ if K̃ of the inputs is `below`."""
        return self.moments.flatten(1) @ weights.flatten()

    def on_training_rows(self, n: int) -> "Kinds":
        return Kinds(square(self.below, n), self.shares, square(self.moments, n))


def _sorted(loads: Tensor) -> list[Tensor]:
    """The neurons of each kind. The kind whose logarithmic loads vary most is halved in turn."""
    loads = loads / loads.mean(0)
    keys, weights = (loads + 0.3).log(), loads.mean(1) + 0.1  # small loads all damp alike

    def halves(group: Tensor) -> tuple[float, list[Tensor]]:
        offsets = keys[group] - weights[group] @ keys[group] / weights[group].sum()
        spread, axis = (weights[group] @ offsets.square()).max(0)
        order = offsets[:, axis].argsort()
        cut = min(max(int((offsets[:, axis] < 0).sum()), 1), len(group) - 1)
        return float(spread) if len(group) > 24 else -1.0, [group[order[:cut]], group[order[cut:]]]

    kinds = [halves(torch.arange(len(loads), device="cpu"))]
    while len(kinds) < KINDS:
        kinds.sort(key=lambda kind: kind[0])
        kinds += map(halves, kinds.pop()[1])
    return [torch.cat(parts) for _, parts in kinds]


@dataclass(frozen=True)
class InnerKinds(Kinds):
    """The kinds of neuron of a later layer, by the strongest direction of its pre-activations.

    A bias, an uncentred activation or uncentred rows switch whole neurons on and off. So the
    pre-activations are split as u = z·t + the rest, along the top eigenvector of their covariance
    on the training rows, and each kind has one value of the standard Gaussian z.

    Attributes:
        slopes: √gain·E[σ′(u) | z] for each kind.
        direction: t.
        probe: The vector on the training rows whose product with u is z.
    """

    slopes: Tensor
    direction: Tensor
    probe: Tensor

    @classmethod
    def of(cls, neuron: Neuron, below: Tensor, mean: Tensor, n: int) -> "InnerKinds":
        """The layer whose inputs and outputs have the expected kernels `below` and `mean`."""
        dense, inner = neuron.dense, neuron.inner
        covariance = dense.gain * below + dense.bias
        probe = _strongest_direction(covariance[:n, :n])
        direction = probe @ covariance[:n]
        rest = covariance - outer(direction[None], direction[None], n)
        stds = diagonal_of(rest, n).clamp_min(0).sqrt()
        cosines = (rest / outer(stds[None], stds[None], n)).nan_to_num_(0, 0, 0).clamp_(-1, 1)

        f = dense.sigma.piecewise(float(neuron.stds.max()))
        nodes, shares = _gauss_rule(float(stds[:n].norm() / direction[:n].norm()))
        shifts = nodes[:, None] * direction
        series = torch.stack([_shifted_hermite(f, inner * each, inner * stds) for each in shifts])
        series[:, 0] -= neuron.centre
        series *= neuron.outer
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
        return cls(below, shares, moments, slopes, direction, probe)

    def output(self, s: Tensor, below: Tensor) -> Tensor:
        loss = self.without_direction(below - self.below)
        return super().output(s, below).addcmul_(self.linear_part(s), loss)

    def traces(self, below: Tensor, weights: Tensor) -> Tensor:
        loss = weights * self.without_direction(below - self.below)
        return super().traces(below, weights) + forms(loss, self.slopes, len(self.probe))

    def pulled_back(self, s: Tensor, weights: Tensor) -> Tensor:
        """Weights on the outputs' K̃ as weights on the inputs', by the transpose of `output`."""
        n, t, pulled = len(self.probe), self.direction, self.linear_part(s) * weights
        along = t[:n] @ pulled[:n] + (2 * pulled[n] * t if len(pulled) > n else 0)
        along[:n] += pulled[:n] @ t
        along[:n] -= self.probe * (along @ t) / 2
        pulled[:n].addr_(self.probe, along, alpha=-1)
        return pulled

    def linear_part(self, s: Tensor) -> Tensor:
        """Σ_k w_k s_k d_k d_kᵀ, by which a change in the inputs' K̃ passes to the outputs'."""
        return outer((self.shares * s)[:, None] * self.slopes, self.slopes, len(self.probe))

    def on_training_rows(self, n: int) -> "InnerKinds":
        below, moments = square(self.below, n), square(self.moments, n)
        slopes, direction = self.slopes[:, :n], self.direction[:n]
        return replace(self, below=below, moments=moments, slopes=slopes, direction=direction)

    def without_direction(self, kernel: Tensor) -> Tensor:
        """Z·kernel·Zᵀ, where Z projects u onto what is independent of z."""
        n, t = len(self.probe), self.direction
        along = self.probe @ kernel[:n]
        along = along - t * (along[:n] @ self.probe) / 2
        return kernel - outer(torch.stack([t, along]), torch.stack([along, t]), n)


def _strongest_direction(covariance: Tensor) -> Tensor:
    """Roughly the top eigenvector v of u's covariance, scaled so that vᵀu has variance 1."""
    vector = power_iteration(covariance.mv, covariance[covariance.norm(dim=1).argmax()], 50)
    return vector / (vector @ covariance @ vector).sqrt()


def _gauss_rule(blur: float) -> tuple[Tensor, Tensor]:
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


def _shifted_hermite(f: Piecewise, means: Tensor, stds: Tensor) -> Tensor:
    """The Hermite coefficients E f(mean + std·ξ)h_k(ξ), of shape (terms, rows)."""
    owner, xi, weights = gaussian_rule((f.breaks - means[:, None]) / stds[:, None], f.radius)
    current = f.function(means[owner, None] + stds[owner, None] * xi) * weights
    previous, sums = torch.zeros_like(current), []
    for k in range(_TERMS):
        sums.append(current.sum(1))
        previous, current = current, (xi * current - math.sqrt(k) * previous) / math.sqrt(k + 1)
    return means.new_zeros(_TERMS, len(means)).index_add_(1, owner, torch.stack(sums))
