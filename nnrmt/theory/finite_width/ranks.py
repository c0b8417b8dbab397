"""A CK's eigenvalues by rank, and the labels' share in its top eigenvectors, at any depth.

Given the layers below it, a CK is a sample covariance, whose population is P = E σ(u)σ(u)ᵀ. The
next layer's population is taken at a stand-in for that CK, which has P's eigenvectors and the
sample's eigenvalues. The labels are turned to match, as the sample's eigenvectors would be. This is
heuristic. On nearly orthogonal rows it is the recursion of Wang, Wu and Fan (2024).
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from nnrmt.numerics.quadrature import hermite_coefficients
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.spectra import eigenpairs, rounding_floor
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.chain import Dense
from nnrmt.theory.finite_width import diagnostics
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.gaussian import pair_means
from nnrmt.theory.laws import DeformedMarchenkoPastur, Law
from nnrmt.theory.laws.by_rank import SampleSpectrum
from nnrmt.theory.tracy_widom import Extreme, outer_edge

_NEURONS = 1024  # that are sampled from an inner layer, for the statistics of its outputs
_TOLERANCE = 1e-10  # of an inner layer's integrals
_DEEPEST = 100  # layers, whose eigenvectors are all kept
_TOP = 10  # the rank whose loads set the effective width
_LOADED_RANKS = 24  # at which the loads are sampled, and between which they are interpolated


class RankedKernel:
    """The mean of yyᵀ over `width` independent neurons with the outputs y.

    Neurons that a bias or a shared direction switches on and off weigh unequally. They count as
    Gaussian ones, but fewer by the factor 1 + the relative variance of their weights.

    Args:
        population: The eigenvalues of E yyᵀ in ascending order, and its eigenvectors.
        outputs: A sample of y, of shape (neurons, n). Only the weights and the checks use it.
        scale: A factor of the kernel, which the layer above does not see.
    """

    # What `following` tells a layer of the one below it.
    _below: "RankedKernel | None" = None
    _stray = 0.0  # the size of an outlier that the noise in the rows' norms adds, and P lacks
    _elasticity = 0.0  # the slope of log λ_max in that of the layer below

    def __init__(
        self, population: tuple[Tensor, Tensor], outputs: Tensor, width: int, scale: float = 1.0
    ) -> None:
        t, self.vectors = population[0].flip(0).numpy(), population[1].flip(1)
        require(t[0] > 0, "the expected kernel is 0", "no neuron responds to these rows")
        self.population = t = np.where(t > max(rounding_floor(t[0], len(t)), -2 * t[-1]), t, 0)
        self.width, self.scale = width, scale
        squares = (outputs @ self.vectors).square().numpy()[:, t > 0]
        self._variances = squares.var(0) / np.maximum(squares.mean(0), 1e-3 * t[t > 0]) ** 2
        self._imbalance, self._heaviest = _loads(squares, t[t > 0], width)
        self.spectrum = SampleSpectrum(t, width / (1 + self._imbalance[:_TOP][-1]))
        self._row_variances = _row_variances(outputs) / width
        self._turned: tuple[Tensor, Tensor] | None = None

    def eigenvalue(self, rank: int) -> float:
        """The mean of the eigenvalue of this rank, counted from 1 at the top."""
        if rank > self.width:
            return 0.0
        self.require_accuracy(rank)
        return self.scale * float(self.spectrum.eigenvalues[rank - 1])

    def label_share(self, y: Tensor, rank: int) -> float:
        """The mean share of ‖y‖² that lies in the top `rank` eigenvectors."""
        self.require_accuracy(rank)
        require(bool(y.any()), "the labels are all 0")
        if self._turned is None or self._turned[0] is not y:
            self._turned = y, self._turn(self._entering(y))
        return float(self._turned[1][:rank].square().sum() / y.square().sum())

    def largest(self) -> Extreme:
        """λ_max, with its deviation between draws."""
        mean = self.eigenvalue(1)
        return Extreme(mean, mean * math.sqrt(self._top_variance))

    def effective_rank(self) -> float:
        """(Tr K)²/Tr K², which the top eigenvalues decide."""
        self.require_accuracy(1)
        values = self.spectrum.eigenvalues
        return float(values.sum() ** 2 / (values @ values))

    def law(self) -> Law:
        """The law of all the eigenvalues, which is checked at the middle rank."""
        middle = (self.spectrum.rank + 1) // 2
        self._require(middle, thresholds.IMBALANCE_LAW, thresholds.STRAY_LAW)
        ratio = len(self.population) / self.width
        return DeformedMarchenkoPastur(self.scale * self.population, ratio)

    def imbalance(self, rank: int) -> float:
        """The relative variance of the neurons' weights in the directions down to this rank."""
        return _at(self._imbalance, rank)

    def require_accuracy(self, rank: int) -> None:
        """Refuses a rank at which the sample covariance of Gaussian vectors is no guide."""
        count, most = self.spectrum.rank, math.inf
        if rank > max(thresholds.TOP_RANKS * count, 1):
            most = thresholds.IMBALANCE_RANK * (count - rank + 1) / rank
        self._require(rank, most, thresholds.STRAY_RANK if rank > 1 else thresholds.STRAY_TOP)
        heaviest = max(_at(layer._heaviest, rank) for layer in self._layers)
        evidence = f"the heaviest alone adds {heaviest:.0%} to an eigenvalue"
        require(heaviest < thresholds.HEAVIEST_RANK, diagnostics.HEAVY_TAILS, evidence)

    def following(self, dense: Dense) -> "RankedKernel":
        """The kernel of the next layer, whose weights are as good as Gaussian."""
        n, t = len(self.population), torch.from_numpy(self.population)
        root = self._basis * torch.from_numpy(self.spectrum.eigenvalues).sqrt()
        # The stand-in keeps P's diagonal, which a real kernel's differs from only by noise.
        root *= (self.vectors.square() @ t / root.square().sum(1)).nan_to_num(0, 0).sqrt()[:, None]
        root = torch.cat([dense.gain**0.5 * root, root.new_full((n, 1), dense.bias**0.5)], dim=1)
        covariance = root @ root.T
        variances = covariance.diagonal()
        population = pair_means(dense.sigma.piecewise, covariance, variances, _TOLERANCE)[0]
        normal = gaussian((_NEURONS, n + 1), 0, "theory", "ranks", len(self._layers))
        # A row's mean output moves with the logarithm of its variance by ζ₂/√2.
        f = dense.sigma.piecewise(float(variances.max().sqrt()))
        slopes = hermite_coefficients(f, variances.sqrt(), 3)[0][2] / math.sqrt(2)
        slopes *= (1 - dense.bias / variances).nan_to_num(0, 0, 0)
        outputs = dense.sigma.value(normal @ root.T)
        above = RankedKernel(eigenpairs(population), outputs, dense.width, self.scale)
        # Stein's lemma turns a derivative in a variance into a mean over the sample.
        top, signal = (outputs @ above.vectors[:, 0]).square(), normal[:, 0].square()
        above._elasticity = float(top @ (signal - signal.mean()) / top.sum()) / 2
        above._below, above._stray = self, float(slopes.square() @ self._row_variances)
        above._row_variances += self._row_variances
        return above

    @property
    def _layers(self) -> list["RankedKernel"]:
        return [*(self._below._layers if self._below else ()), self]

    def _turn(self, y: Tensor) -> Tensor:
        """Vectors in the eigenbasis, with the sample's powers and the population's signs."""
        z = self.vectors.T @ y
        powers = torch.from_numpy(self.spectrum.powers(z.square().numpy()))
        return powers.clamp_min(0).sqrt().copysign(z)

    @cached_property
    def _basis(self) -> Tensor:
        """The stand-in's eigenvectors: P's, rotated so as to turn the constant vector too.

        A bias or an activation's mean adds that vector to the next layer, so its place matters.
        """
        n = len(self.vectors)
        constant = self.vectors.new_full((n, 1), n**-0.5)
        turned = normalize(self.vectors @ self._turn(constant), dim=0)
        middle = constant + turned
        basis = self.vectors - middle @ (middle.T @ self.vectors) / (middle.T @ constant)
        return basis + 2 * constant @ (turned.T @ self.vectors)

    def _entering(self, y: Tensor) -> Tensor:
        """The labels as the layers below have turned them. They keep their mean."""
        if (below := self._below) is None:
            return y
        centred = below._entering(y) - y.mean(0)
        turned = below._basis @ below._turn(centred)
        return y.mean(0) + centred.norm(dim=0) * normalize(turned - turned.mean(0), dim=0)

    def _require(self, rank: int, most_imbalance: float, most_stray: float) -> None:
        values, layers = self.spectrum.eigenvalues, self._layers
        require(
            rank <= self.spectrum.rank
            and values[rank - 1] > thresholds.RESOLVED_RANK * values.mean(),
            "the eigenvalues of such low ranks are 0, or too small to resolve",
        )
        *inner, last = (_at(layer._variances, rank) / layer.width for layer in layers)
        diagnostics.require_scatter(sum(inner) + last, thresholds.SCATTER_RANK)
        # The square of an inner layer's noise fills in the lowest eigenvalues of those above it.
        imbalance = sum(inner) + sum(layer.imbalance(rank) for layer in layers)
        cause = f"{diagnostics.FAR_FROM_GAUSSIAN}, for all but the top eigenvalues"
        evidence = f"the neurons' weights vary by {math.sqrt(imbalance):.0%}"
        require(imbalance <= most_imbalance, cause, evidence)
        stray = max(
            layer._stray / _at(layer.spectrum.eigenvalues, min(rank, layer.spectrum.rank))
            for layer in layers
        )
        cause = (
            "the noise in the rows' norms at an inner layer adds outliers that the recursion "
            "leaves out; wider layers add smaller ones"
        )
        require(stray < most_stray, cause, f"they are {stray:.0%} of the eigenvalue")

    @cached_property
    def _top_variance(self) -> float:
        """The relative variance of the top eigenvalue: this layer's own, and what it inherits."""
        t, width = self.population, self.spectrum.width
        pulls = t[1:] / np.maximum(t[0] - t[1:], 1e-100 * t[0])
        if (slope := 1 - pulls @ pulls / width) > thresholds.SEPARATED_SPIKE:
            variance = self._variances[0] * t[0] ** 2 * slope / self.width
        else:
            variance = outer_edge(t[::-1], width, lambda g: 1 + g, side=1).extreme.std ** 2
        inherited = self._elasticity**2 * self._below._top_variance if self._below else 0.0
        return float(variance / self.spectrum.eigenvalues[0] ** 2) + inherited


def ranked(ladder: Ladder, name: str, width: int) -> RankedKernel:
    """One CK of a chain, from those of the layers below it."""
    kernel = ladder.kernel(name, width)
    limit, moments, neurons = kernel.limit, kernel.limit.moments, kernel.widths[-1]
    require(not limit.is_tangent, "only the CK has a formula for it")
    require(limit.depth <= _DEEPEST, f"the recursion is for at most {_DEEPEST} layers")

    def make() -> RankedKernel:
        if limit.depth == 1:
            outputs = moments.samples[0].outputs
            return RankedKernel(moments.eigenpairs(1), outputs, neurons, limit.scale)
        below = ranked(ladder, f"ck_{limit.depth - 1}", width)
        return below.following(replace(limit.layers[-1], width=neurons))

    return ladder.closed_form(("ranks", name, kernel.widths), limit, make)


def top_share(vectors: Tensor, y: Tensor, rank: int) -> float:
    """The share of ‖y‖² in the last `rank` columns of a matrix of eigenvectors."""
    return float((vectors[:, -rank:].T @ y).square().sum() / y.square().sum())


def _loads(squares: np.ndarray, t: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Two statistics by rank k of the neurons' loads Σ_j y_j²/(t_j + t_k), for y in P's eigenbasis.

    The first is the relative variance of a weight that all of one neuron's y_j² share. The second
    is by how much the heaviest of `width` neurons exceeds the mean load, over the width.
    """
    ranks = np.unique(np.r_[np.geomspace(1, len(t), _LOADED_RANKS).round(), min(_TOP, len(t))])
    weights = 1 / (t[:, None] + t[ranks.astype(int) - 1])
    loads, means = squares @ weights, squares.mean(0)[:, None] * weights
    pairs = (loads**2).mean(0) - (squares**2).mean(0) @ weights**2
    independent = means.sum(0) ** 2 - (means**2).sum(0)
    imbalance = (pairs - independent) / np.maximum(independent, 1e-6)
    heaviest = (np.quantile(loads, 1 - 1 / width, axis=0) - loads.mean(0)) / width
    every = np.arange(1, len(t) + 1)
    return np.interp(every, ranks, imbalance.clip(0)), np.interp(every, ranks, heaviest)


def _row_variances(outputs: Tensor) -> Tensor:
    """The relative variance of each row's y², less the part that all the rows share."""
    squares = (outputs.square() / outputs.square().mean(0)).nan_to_num_(1.0)
    return (squares - squares.mean(1, keepdim=True)).var(0)


def _at(values: np.ndarray, rank: int) -> float:
    """The entry of a rank, or else the last."""
    return float(values[:rank][-1])
