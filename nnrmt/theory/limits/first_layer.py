"""The expectations of a first layer over the real law of its weights, where that is not Gaussian.

No width makes u = wᵀx + b Gaussian if x has few entries and w is uniform, as PyTorch draws it. The
kernel's entries then move by a few percent, and its smallest eigenvalues by large factors, since
those come from the tails of w. So E σ(u)σ(u′) is a mean over a fixed set of neurons, the
quasi-Monte Carlo points of `cubature`. That is a Gram matrix, so it is positive semi-definite, and
its error is small beside each eigenvalue, however small that is.

Finitely many neurons do not resolve a kink: the kernel of ReLU's slope would be a staircase in x.
A share ε² of the variance of u is therefore taken for Gaussian, and the rest gets the kurtosis that
keeps that of the whole. This rounds each neuron's kinks, and leaves G(ρ) − G((1 − ε²)ρ) of the
Gaussian kernel G, which is positive semi-definite too, and holds the cusp at ρ = 1. If σ is
piecewise linear, rounding its kinks is all that the Gaussian share does. So ε can be large, and
the kernel has full rank on any number of samples.

A residual block adds a Gaussian g to the first layer's a. For a piecewise linear σ, g joins the
Gaussian share. Any other takes Mehler's series in the correlation r of g and g′,

    E σ(a + g)σ(a′ + g′) = Σ_k r^k E h_k(a)h_k(a′),

where h_k(a) is the k-th Hermite coefficient of σ(a + ·).
"""

import contextlib
import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nnrmt.activations import calculus_of
from nnrmt.activations.calculus import Calculus
from nnrmt.numerics.products import gram
from nnrmt.theory import thresholds
from nnrmt.theory.entries import cubature
from nnrmt.theory.gaussian import Integrals, Pairs, PairTile, standard_deviations
from nnrmt.theory.limits.graph import Marginals, Node, NoRule
from nnrmt.theory.limits.layers.activations import Entrywise
from nnrmt.theory.limits.layers.arithmetic import Product, Scale, Shift, Sum
from nnrmt.theory.limits.layers.inputs import Tokens, Vectors
from nnrmt.theory.limits.layers.linear import Weights
from nnrmt.theory.limits.layers.mixing import Mixing, Propagation
from nnrmt.theory.limits.layers.pooling import Concatenation, Patches, Pooling

_MOST_NEURONS, _LEAST_NEURONS = 2**14, 2**10
_TERMS = 8  # of Mehler's series
_MOST_BLUR, _MOST_BLUR_OF_A_CURVE = 0.4, 0.03
MOST_INPUTS = 2**10
LARGE_BIAS = 0.25  # a variance that spreads the neurons over the bends of the usual activations
_NEGLIGIBLE = 1e-5  # a jump or a bend, as differences measure those
_REMEMBERED = 16  # tiles
_BLOCK = 2**16  # entries of the neurons' outputs, which stay in the cache
_recent: dict[tuple[object, ...], Tensor] = {}


class Design(NamedTuple):
    """A node as a function of the data, with C = ⟨z, z′⟩ for its `inputs` z.

    Those have the shape (positions, samples, entries). Each feature of the node is Σ w·z, for
    independent parameters w of variance 1 and of these `kurtoses`. Before the first weights there
    are none, and z holds the features themselves. If the design `is_part` of the node, the rest is
    Gaussian and independent of it.
    """

    inputs: Tensor
    kurtoses: tuple[float, ...] = ()
    is_part: bool = False


def design_of(node: Node, known: Marginals, rows: slice) -> Design:
    """The design of a node on some samples. Raises `NoRule` if it lies beyond the first layer."""
    if node.is_shared and not isinstance(node, Patches):
        return Design(known.mean(node)[:, rows, None].expand(node.positions, -1, 1))
    if isinstance(node, Vectors):
        return Design(known.data[node][:, rows] / math.sqrt(node.features))
    if isinstance(node, Tokens) and node.vocabulary <= MOST_INPUTS:
        words = torch.arange(node.vocabulary, device=known.data[node].device)
        return Design((known.data[node][:, rows] == words).double() / math.sqrt(len(words)))
    if isinstance(node, Propagation) and node.kurtoses:
        return Design(known.data[node][:, rows, -len(node.kurtoses) :], node.kurtoses)
    if not node.inputs or (isinstance(node, Weights) and node.inputs[0].is_random):
        raise NoRule
    parts = sorted(node.inputs, key=lambda part: part.is_shared)
    is_gaussian_sum = isinstance(node, Sum) and node.centre is not None and not parts[1].is_shared
    designs = []
    for part in parts:
        with contextlib.suppress(*[NoRule] * is_gaussian_sum):
            designs.append(design_of(part, known, rows))
    if not designs:
        raise NoRule
    (z, kurtoses, _), *others = designs
    match node:
        case Weights():
            z, kurtoses = z * math.sqrt(node.gain), (node.kurtosis,) * z.shape[2]
        case Scale():
            z = z * node.factor
        case Shift(variance=0):  # on a random tensor, the activation takes the offset for its own
            z = z if kurtoses else z + node.offset / math.sqrt(z.shape[2])
        case Shift(classes=None) if kurtoses:
            bias = torch.full_like(z[:, :, :1], math.sqrt(node.variance))
            z, kurtoses = torch.cat([z, bias], 2), (*kurtoses, node.kurtosis)
        case Patches():
            taps = z[node.index.to(z.device)] * node.weights.to(z).sqrt()[:, :, None, None]
            z = taps.permute(0, 2, 3, 1).flatten(2)
        case Pooling():
            z = node.mix(z)
        case Mixing():
            z = node.mix(z, known, rows)
        case Product() if parts[1].is_shared:
            z = z * others[0].inputs
        case Sum() if parts[1].is_shared:
            z = z if kurtoses else z + others[0].inputs / math.sqrt(z.shape[2])
        case Sum() | Concatenation() if is_gaussian_sum or isinstance(node, Concatenation):
            z = torch.cat([design.inputs for design in designs], 2)
            kurtoses = sum((design.kurtoses for design in designs), ())
        case _:
            raise NoRule
    return Design(z, kurtoses, len(designs) < len(parts) or any(each.is_part for each in designs))


def choose_laws(nodes: Sequence[Node], data: dict[Node, Tensor]) -> None:
    """Gives its real law to each activation of a first layer that is too far from Gaussian.

    That is so if its weights are not Gaussian and few, whatever the samples are, or if few of its
    inputs carry most of a typical sample, as in a one-hot table.
    """
    for node in nodes:
        if isinstance(node, Entrywise) and (design := typical_design(node.inputs[0], data)):
            is_linear = _is_piecewise_linear(calculus_of(node.nonlinearity.value))
            law = FirstLayer(node.inputs[0], design.kurtoses, design.is_part, is_linear)
            # The neurons are few if there are many positions. The law matters less in a sum, and
            # to an activation that does not feel the norm of a neuron's weights.
            leeway = 2 if law.u.positions > 32 or law.is_part or is_linear else 1
            weights = design.kurtoses[: max(len(design.kurtoses) - 1, 1)]  # the last may be a bias
            few = thresholds.FEW_INPUTS_BIAS if set(weights) == {3} else thresholds.FEW_INPUTS
            is_few = leeway * len(weights) <= few
            if is_few or (len(weights) < MOST_INPUTS and _is_far_from_gaussian(design, leeway)):
                node.law = law


def typical_design(u: Node, data: dict[Node, Tensor]) -> Design | None:
    """The design of u on some of the samples, if it has one, with a law that is not Gaussian."""
    some = next(iter(data.values()))
    # A norm scales all of a neuron's inputs alike, so any variance will do for it.
    known = Marginals(data, squares=defaultdict(lambda: some.new_ones(1, some.shape[1])))
    try:
        with torch.no_grad():
            one, kurtoses, _ = design_of(u, known, slice(1))
            if set(kurtoses) <= {3}:
                return None
            return design_of(u, known, slice(0, None, 1 + some.shape[1] * one.numel() // 2**22))
    except NoRule:
        return None


def _is_far_from_gaussian(design: Design, leeway: float) -> bool:
    """Whether u has too large an excess kurtosis. A small bias, which rows share, counts less."""
    z, kurtoses, _ = design
    if not z.numel():
        return False
    is_bias = ((z == z[:1, :1]).all(0).all(0) & (z[0, 0].square() < LARGE_BIAS)).tolist()
    others = tuple(3.0 if b else kurtosis for b, kurtosis in zip(is_bias, kurtoses, strict=True))
    return (
        excess_kurtosis(Design(z, others)) > leeway * thresholds.GAUSSIAN_EXCESS
        or excess_kurtosis(design) > thresholds.GAUSSIAN_EXCESS_BIAS
    )


def excess_kurtosis(design: Design) -> float:
    """The median size of the excess kurtosis of u = Σ w·z, which is Σ (κ − 3)·z⁴/(Σ z²)²."""
    squares = design.inputs.detach().square()
    shares = squares / squares.sum(2, keepdim=True)
    excess = shares.square() @ (squares.new_tensor(design.kurtoses) - 3)
    return float(excess.abs().nanmedian().nan_to_num(0))


@functools.lru_cache(maxsize=256)
def _is_piecewise_linear(sigma: Calculus) -> bool:
    points = torch.linspace(-10, 10, 1000, dtype=torch.float64, device="cpu").sinh()
    return not sigma.curvature(points).any()


@dataclass(frozen=True)
class FirstLayer:
    """The law of the features of `u`, which are linear in parameters of these `kurtoses`.

    `is_part` is as in their `Design`, and `is_linear` tells if the activation is piecewise linear.
    """

    u: Node
    kurtoses: tuple[float, ...]
    is_part: bool
    is_linear: bool

    @property
    def terms(self) -> int:
        """How many of Mehler's series it takes."""
        return _TERMS if self.is_part and not self.is_linear else 1

    @property
    def neurons(self) -> int:
        """How many stand for the law. A kernel of many positions averages over those too.

        The count must not depend on the samples: a cross kernel of other neurons would not match.
        """
        count = min(8 * _MOST_NEURONS >> (self.u.positions - 1).bit_length(), _MOST_NEURONS)
        is_easy = self.terms > 1 and len(self.kurtoses) <= thresholds.FEW_INPUTS
        return max(count // 4 if is_easy else count, _LEAST_NEURONS)

    @property
    def nanoseconds(self) -> float:
        return self.terms * self.neurons * (0.2 if self.u.positions == 1 else 1.0)

    def integrals(
        self,
        sigma: Calculus,
        derivative: bool,
        gaussian: Integrals,
        known: Marginals,
        scales: Tensor,
    ) -> "Cubature":
        """The expectations of σ or σ′, given the Gaussian ones and the standard deviations of u."""
        kinks = Kink.all_of(sigma, derivative, float(scales.detach().max()))
        # The blur is about the angle between neighbouring neurons.
        spacing = max(self.neurons ** (-1 / max(len(self.kurtoses) - 1, 1)), 32 / self.neurons)
        # No law has a kurtosis under 1, so a flat one has room for only a small Gaussian share.
        room = math.sqrt(1 - math.sqrt(max(3 - min(self.kurtoses), 0) / 2))
        most = max(min(room, _MOST_BLUR) * self.is_linear, _MOST_BLUR_OF_A_CURVE)
        blur = min(spacing, most) if kinks or self.is_linear else 0.0
        return Cubature(self, sigma, derivative, kinks, blur, gaussian, known)


class Kink(NamedTuple):
    """A place at which a function jumps by `jump`, and its slope by `bend`."""

    place: float
    jump: float
    bend: float

    @classmethod
    def all_of(cls, sigma: Calculus, derivative: bool, scale: float) -> list["Kink"]:
        """Those of σ or σ′, which is analysed for inputs of up to this scale."""
        f, step, found = sigma.piecewise(scale, derivative=derivative), 1e-6, []
        for place in f.breaks[f.spans == 0].tolist():
            points = place + step * f.breaks.new_tensor([-2, -1, 1, 2])
            a, b, c, d = f.function(points).tolist()
            jump, bend = (2 * c - d) - (2 * b - a), ((d - c) - (b - a)) / step
            if max(abs(jump), abs(bend)) > _NEGLIGIBLE:
                found.append(cls(place, jump, bend))
        return found

    def rounded(self, values: Tensor, u: Tensor, widths: Tensor) -> Tensor:
        """The values of the function at u, once u is blurred here by Gaussians of these widths."""
        reciprocals = math.sqrt(0.5) * (widths > 0) / widths.where(widths > 0, 1)
        scores = ((u - self.place if self.place else u) * reciprocals).clamp(-6, 6)
        steps = scores.erf() - scores.sign()  # twice the blurred unit step less the sharp one
        if abs(self.jump) > _NEGLIGIBLE:
            values = values.add(steps, alpha=self.jump / 2)
        if abs(self.bend) > _NEGLIGIBLE:
            ramps = (scores * -scores).exp().addcmul(scores, steps, value=math.sqrt(math.pi))
            values = values.addcmul(ramps, widths, value=self.bend / math.sqrt(2 * math.pi))
        return values


class _Side(NamedTuple):
    """Some samples' design, with the standard deviations of the `rest` of u and of the blur."""

    inputs: Tensor
    rest: Tensor
    widths: Tensor


@dataclass(frozen=True)
class Cubature:
    """The `Integrals` of σ, or of its `derivative`, over a first layer's law. `blur` is ε."""

    law: FirstLayer
    sigma: Calculus
    derivative: bool
    kinks: Sequence[Kink]
    blur: float
    gaussian: Integrals
    known: Marginals

    def means(self, scales: Tensor) -> Tensor:
        return self._mean(None, [self._side(slice(None), scales)])

    def pair_means(self, pairs: Pairs) -> Tensor:
        tile, covariances, correlations = pairs.tile, pairs.covariances, None
        rows = [tile.rows] if tile.columns in (None, tile.rows) else [tile.rows, tile.columns]
        sides = [self._side(some, pairs.scales) for some in rows]
        if self.law.is_part:
            own = _products(tile, *(side.inputs for side in sides))
            if self.law.is_linear:
                covariances = own
            else:
                sizes = _products(tile, *(side.rest for side in sides))
                correlations = ((covariances - own) / sizes.where(sizes > 0, 1)).clamp(-1, 1)
        means = self._mean(tile, sides, correlations)
        if not self.blur:
            return means
        kept = Pairs(covariances * (1 - self.blur**2), pairs.scales, tile)
        return means + (self.gaussian.pair_means(pairs) - self.gaussian.pair_means(kept))

    def _side(self, rows: slice, scales: Tensor) -> _Side:
        z = design_of(self.law.u, self.known, rows).inputs
        own = z.square().sum(2, keepdim=True)
        whole = scales[:, rows, None].square() if self.law.is_part else own
        blurred = self.blur**2 * whole + self.law.is_linear * (1 - self.blur**2) * (whole - own)
        return _Side(z, standard_deviations(whole - own), standard_deviations(blurred))

    def _mean(
        self, tile: PairTile | None, sides: Sequence[_Side], correlations: Tensor | None = None
    ) -> Tensor:
        """The mean output, or the mean product of outputs on a tile.

        The latest are remembered, since a network's first layer is the same at all its widths.
        """
        z = sides[0].inputs
        if z.requires_grad or not z.is_cpu or len(z) > 1 or self.law.is_part:
            return self._integrated(tile, sides, correlations)
        digests = (hashlib.sha256(side.inputs.numpy().tobytes()).digest() for side in sides)
        what = self.sigma, self.derivative, self.law.kurtoses, self.law.neurons, self.blur
        key = *what, tile and tile.columns is None, *digests
        found = _recent.pop(key) if key in _recent else self._integrated(tile, sides, None)
        _recent[key] = found
        for old in list(_recent)[:-_REMEMBERED]:
            _recent.pop(old, None)
        return found.clone()

    def _integrated(
        self, tile: PairTile | None, sides: Sequence[_Side], correlations: Tensor | None
    ) -> Tensor:
        """Sums over the neurons block by block. Autograd holds one block at a time."""
        z, kept = sides[0].inputs, 1 - self.blur**2
        kurtoses = tuple(max(3 + (kurtosis - 3) / kept**2, 1) for kurtosis in self.law.kurtoses)
        points = cubature(kurtoses, self.law.neurons).to(z.device)
        size = max(_BLOCK // z.shape[:2].numel(), 64) if points.is_cpu else 2**10 // self.law.terms

        def summed(weights: Tensor) -> Tensor:
            *lower, last = zip(*(self._coefficients(side, weights) for side in sides), strict=True)
            if tile is None:
                return (*lower, last)[0][0].sum(2)
            total = _products(tile, *last)
            for outputs in reversed(lower):
                assert correlations is not None
                total = _products(tile, *outputs) + total * correlations
            return total

        if z.requires_grad or sides[0].rest.requires_grad:
            summed = functools.partial(
                checkpoint, summed, use_reentrant=False, preserve_rng_state=False
            )
        first, *others = points.split(size)
        total = summed(first).clone()
        for weights in others:
            total += summed(weights)
        return total / len(points)

    def _coefficients(self, side: _Side, weights: Tensor) -> Sequence[Tensor]:
        """h_0, h_1, … for some neurons. With one term, that is their outputs."""
        factor = math.sqrt(1 - self.blur**2)
        u = side.inputs @ (factor * weights.T)
        if self.law.terms == 1:
            return [self._outputs(u, side.widths)]
        nodes, transform = (part.to(u.device) for part in _gauss_hermite())
        outputs = self._outputs(u + factor * side.rest * nodes[:, None, None, None], side.widths)
        return torch.tensordot(transform, outputs, 1).unbind()

    def _outputs(self, u: Tensor, widths: Tensor) -> Tensor:
        """The function of u, with its kinks rounded."""
        values = self.sigma.attached_slope(u) if self.derivative else self.sigma.value(u)
        for kink in self.kinks:
            values = kink.rounded(values, u, widths)
        return values


@functools.cache
def _gauss_hermite() -> tuple[Tensor, Tensor]:
    """The nodes, and the matrix from values there to Hermite coefficients (Golub–Welsch, 1969)."""
    with torch.inference_mode(False):
        steps = torch.arange(1, _TERMS, dtype=torch.float64, device="cpu").sqrt()
        nodes, vectors = torch.linalg.eigh(steps.diag(-1))
        return nodes, vectors * vectors[0]


def _products(tile: PairTile, left: Tensor, right: Tensor | None = None) -> Tensor:
    """The inner products of two (positions, samples, neurons) tables, on the tile's pairs."""
    (positions, count, _), other = left.shape, left if right is None else right
    if tile.columns is None:
        if len(tile.p) > 4 * positions:
            return (left.transpose(0, 1) @ left.permute(1, 2, 0))[:, tile.p, tile.q].T[:, :, None]
        return (left[tile.p] * left[tile.q]).sum(2, keepdim=True)
    if len(tile.p) * 8 < positions**2:
        chunks = zip(tile.p.split(positions), tile.q.split(positions), strict=True)
        return torch.cat([left[p] @ other[q].mT for p, q in chunks])
    is_symmetric = right is None and not left.requires_grad
    products = gram(left.flatten(0, 1), None if is_symmetric else other.flatten(0, 1))
    return products.view(positions, count, positions, -1)[tile.p, :, tile.q]
