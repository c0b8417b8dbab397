"""The smallest eigenvalue of the CK and of the NTK at a finite width.

It lies just inside the left edge of the spectrum, which is the largest E such that the equations
for the mean resolvent have a positive solution at the ridge λ = −E. With one hidden layer that edge
has a `closed_form`. The `general` solver finds it at any depth.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Polynomial
from scipy.optimize import brentq, minimize_scalar
from scipy.special import expit
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.finite_width import diagnostics, omissions
from nnrmt.theory.finite_width.bordered import square
from nnrmt.theory.finite_width.equations import Equations, fixed_point
from nnrmt.theory.finite_width.ladder import Ladder
from nnrmt.theory.finite_width.moments import FiniteKernel, KernelLimit
from nnrmt.theory.finite_width.neurons import NeuronOutputs
from nnrmt.theory.finite_width.omissions import Omissions
from nnrmt.theory.tracy_widom import Extreme, at_edge, at_turning_point

_ZERO = Extreme(0.0, 0.0)
_NEAR_ZERO = "it is too near to 0"
_STEP_BACK = 0.5  # from the edge, as a share of it, to where the omissions are measured
_SATURATION = 0.03  # the missed loss beyond which it counts by its logarithm
_REACH = 0.15  # in log t: how far from its own t the pencil's eigendecomposition is used
_SWEEPS = 22  # that the general solver usually takes
_STRIDE = 0.4  # of its climb, in log Tr R
_MOST_POINTS, _MOST_STEPS = 24, 14  # of the climb, and of the iteration at each of its points
_NEAR = 0.025  # the share of E that is left to extrapolation, and that again for each setback


def closed_form(ladder: Ladder, name: str, width: int) -> Extreme:
    """λ_min of a kernel with one hidden layer, as a sample covariance plus a fixed matrix.

    The fixed matrix is 0 for the CK. For the NTK it is the mean of the first layer's part, and so
    the formula refuses where that part's own noise matters.
    """
    kernel = ladder.kernel(name, width)
    diagnostics.require_one_layer(kernel)
    if _is_singular(kernel):
        return _ZERO
    if kernel.limit.is_tangent:
        ladder.charge_checks()
        return _least_of_ntk(ladder, name, kernel)
    return _least_of_ck(kernel)


def general(ladder: Ladder, name: str, width: int) -> Extreme:
    """λ_min of any kernel of a chain, from the left edge of the self-consistent equations."""
    kernel = ladder.kernel(name, width)
    limit = kernel.limit
    ladder.charge_checks()
    if _is_singular(kernel):
        return _ZERO
    _require_spare_features(kernel)
    ladder.charge_sweeps(kernel, _SWEEPS)
    equations, values = Equations(kernel), limit.eigenpairs[0]
    if (start := ladder.warm_start(name, width)) is None:  # the level, and then the state
        level = (1.3 * (1 / (values - values[0] / 2)).mean()).log()
        start = torch.cat([level[None], equations.undamped()])
    least, (first, _, last) = _climb(equations, float(start[0]), start[1:])
    ladder.keep_start(name, width, torch.cat([start.new_tensor([first.level]), first.state]))
    omitted = partial(Omissions.of_equations, kernel, equations, last.state)
    # As in the closed form, one more feature in the edge matches Wishart matrices.
    least = least.times((1 + 1 / (kernel.features - limit.n)) ** 2)
    return _corrected(kernel, least, omitted, last.resolvent)


def _is_singular(kernel: FiniteKernel) -> bool:
    """Whether λ_min is exactly 0. It refuses if the integrals cannot tell."""
    values, n = kernel.limit.eigenpairs[0], kernel.limit.n
    if kernel.features < n or values[0] <= rounding_floor(float(values[-1]), n):
        return True
    is_resolved = bool(values[0] > thresholds.RESOLVED_LAMBDA_MIN * values.mean())
    require(is_resolved, _NEAR_ZERO, "the integrals do not resolve the limit's")
    return False


def _require_spare_features(kernel: FiniteKernel) -> None:
    has_spare = kernel.features > thresholds.LEAST_FEATURES_A_ROW * kernel.limit.n
    require(has_spare, _NEAR_ZERO, "the rank is barely full")


def _corrected(
    kernel: FiniteKernel, least: Extreme, omitted_at: Callable[[Tensor], Omissions], edge: Tensor
) -> Extreme:
    """λ_min with its whole spread, corrected for what is omitted. `edge` is the resolvent there."""
    limit = kernel.limit
    is_sharp = least.std < thresholds.LAMBDA_MIN_SPREAD * least.mean
    require(is_sharp, _NEAR_ZERO, "the law has no clear edge")
    omitted = omitted_at(_stepped_back(edge, least.mean))
    # The more eigenvalues lie near the edge, the further the layers' noise pushes the least.
    crowding = 1 + least.mean * float(edge.trace()) / limit.n * (limit.family == "deep ntk")
    # A large loss of first order overstates the true one, which the damping bounds.
    loss = _SATURATION * math.asinh(omitted.missed_loss / _SATURATION)
    effects = Omissions(crowding * omitted.scatter, loss, omitted.bottleneck)
    factor = omissions.correction("lambda_min", limit.family, effects)
    # In simulations this much of the scatter moves the edge as a whole.
    shared = omitted.scatter / (3 if limit.is_tangent else 8)
    return Extreme(least.mean, math.sqrt(least.std**2 + shared * least.mean**2)).times(factor)


def _stepped_back(resolvent: Tensor, edge: float) -> Tensor:
    """The resolvent a step below the edge, at which itself a first-order loss would diverge."""
    pulled = _STEP_BACK * edge * resolvent
    pulled.diagonal().add_(1)
    return torch.linalg.solve(pulled, resolvent)


# ── The closed form ──


class Pencil:
    """The left edge of K + F, for a sample covariance K of mean Φ and a fixed matrix F.

    With (a_k, u_k) the eigenpairs of tΦ + F, let z(t) < min a_k solve

        Σ_k u_kᵀΦu_k/(a_k − z) = width·(1/t − 1),

    which is the equation of Silverstein and Bai (1995) on the real line. The edge is the largest
    z(t) over t in (0, 1). The a_k are kept to first order around one t, which nearby widths share.
    For F = 0 that is exact, and the edge is that of the law MP(n/width) ⊠ spec Φ.

    Attributes:
        vectors: The u_k, in columns.
        slopes: u_kᵀΦu_k, the derivative of a_k in t.
    """

    def __init__(self, limit: KernelLimit) -> None:
        self._limit, self._t = limit, 1.0
        self._expand(*limit.eigenpairs)

    def turning_point(self, width: int) -> float:
        """The logit of the t at which z(t) is largest."""
        best = self._best(width)
        for _ in range(8 * self._limit.is_tangent):
            if abs(math.log(expit(best) / self._t)) < _REACH:
                break
            self._t, limit = float(expit(best)), self._limit
            self._expand(*torch.linalg.eigh(square(self._t * limit.top + limit.rest, limit.n)))
            best = self._best(width)
        return best

    def at(self, logit: float, width: int) -> tuple[float, np.ndarray]:
        """z(t) and the gaps a_k − z(t), which are the inverse eigenvalues of the mean resolvent."""
        values = self._intercepts + expit(logit) * self.slopes
        least, goal = values.min(), width * math.exp(-logit)
        above, farthest = values - least, self.slopes.sum() / goal + 1e-200

        def excess(log_gap: float) -> float:
            return (self.slopes / (above + farthest * math.exp(log_gap))).sum() - goal

        # Where Φ vanishes on the lowest u_k, the left side stays finite and z(t) sticks to a_k.
        gap = farthest * math.exp(brentq(excess, -60, 1) if excess(-60) > 0 else -60)
        return float(least - gap), above + gap

    def least(self, logit: float, width: int) -> Extreme:
        """The eigenvalue beside the edge at this turning point, by Tracy and Widom's law."""

        def curve(logit: float) -> tuple[float, float]:
            z, gaps = self.at(logit, width)
            return z, float(np.mean(1 / gaps))

        edge, gaps = self.at(logit, width)
        if not (pulls := self.slopes / gaps).any():  # nothing is random, as in Ψ alone
            return Extreme(edge, 0.0)
        return at_turning_point(curve, logit, pulls / pulls.max(), side=-1)[0]

    def _best(self, width: int) -> float:
        found = minimize_scalar(lambda logit: -self.at(logit, width)[0], bounds=(-14, 24))
        return float(found.x)

    def _expand(self, values: Tensor, vectors: Tensor) -> None:
        limit, slopes = self._limit, values
        if limit.is_tangent:
            slopes = ((square(limit.top, limit.n) @ vectors) * vectors).sum(0).clamp_min(0)
        self.vectors, self.slopes = vectors, slopes.numpy()
        self._intercepts = values.numpy() - self._t * self.slopes


def _least_of_ntk(ladder: Ladder, name: str, kernel: FiniteKernel) -> Extreme:
    """The pencil's least eigenvalue, if the first layer's own noise takes little from it."""
    _require_spare_features(kernel)
    limit, (width,) = kernel.limit, kernel.widths
    pencil = ladder.closed_form(name, limit, lambda: Pencil(limit))
    edge, gaps = pencil.at(logit := pencil.turning_point(width), width)
    gaps = gaps.clip(1e-12 * abs(edge))
    resolvent = (pencil.vectors / torch.from_numpy(gaps)) @ pencil.vectors.T
    require(edge > 0, diagnostics.TANGENT_NOISE)

    def omitted_at(resolvent: Tensor) -> Omissions:
        omitted = Omissions.of_closed_form(kernel, resolvent, float(expit(logit)))
        most = thresholds.CLOSED_EDGE * ladder.leeway
        evidence = f"it takes about {omitted.missed_loss:.0%} of the weakest directions"
        require(omitted.missed_loss < most, diagnostics.TANGENT_NOISE, evidence)
        return omitted

    return _corrected(kernel, pencil.least(logit, width), omitted_at, resolvent)


def _least_of_ck(kernel: FiniteKernel) -> Extreme:
    """The pencil's edge, moved inwards by Tracy and Widom's law, and corrected for y's true law."""
    limit, width = kernel.limit, kernel.features
    # One more neuron in the edge, and a wider spread, match Wishart matrices down to width n.
    pencil, neurons, spare = Pencil(limit), width + 1, width + 1 - limit.n
    logit = pencil.turning_point(neurons)
    (mean, std), gaps = pencil.least(logit, neurons), pencil.at(logit, neurons)[1]
    shift, spread = _shift_of_edge(limit.moments.first_outputs, width, limit.scale / gaps)
    # Where the neurons' dampings hardly vary, the shift shows as spread alone.
    correction = limit.scale * shift / mean * min(3.5 * spread, 1)
    is_slight = abs(correction) < thresholds.CK_EDGE_CORRECTION
    evidence = f"in the CK's weakest directions, by {max(abs(correction), spread):.0%}"
    require(
        is_slight and spread < thresholds.CK_EDGE_LOAD_SPREAD,
        diagnostics.FAR_FROM_GAUSSIAN,
        evidence,
    )
    return Extreme(mean * math.exp(correction), std * (1 + 1.2 / spare))


def _shift_of_edge(outputs: NeuronOutputs, width: int, r: np.ndarray) -> tuple[float, float]:
    """How far y's true law moves the left edge of yyᵀ's mean, and the spread of 1 + the load.

    At the edge the resolvent R has the eigenvalues r, and a neuron counts as yyᵀ/(1 + q) for its
    load q = yᵀRy/width. The shift is that term's mean along R², less a Gaussian vector's.
    """
    x, direction = outputs.population, r**2 / (r @ r)
    unbiased = x / outputs.squares.mean(0).clip(1e-300)  # the squares' means are known exactly
    loads, along = (outputs.squares @ (unbiased * each) for each in (r / width, direction))
    parts = x * r / width
    mean = 1 + parts.sum()
    gaussian = x @ direction * (1 + 2 * (parts @ parts) / mean**2)
    gaussian -= 2 * (x * direction) @ parts / mean
    return float((along / (1 + loads)).mean() - gaussian / mean), float(loads.std() / mean)


# ── The general solver ──


class _Foothold(NamedTuple):
    """The solution at λ = −energy that has R positive and log(Tr R/n) = level."""

    level: float
    energy: float
    state: Tensor
    resolvent: Tensor


def _climb(equations: Equations, level: float, start: Tensor) -> tuple[Extreme, list[_Foothold]]:
    """λ_min and the three solutions that gave it, from a level below the edge's.

    The solutions fold back at the edge, where they are slow to find. So Tr R is held fixed instead,
    and E follows from it as a smooth function with one maximum. That is climbed from below and
    finished by extrapolation, as just beyond it the NTK's equations jump to a spurious solution.
    """
    points: list[_Foothold] = []
    stride, setbacks = _STRIDE, 0
    for _ in range(_MOST_POINTS):
        point = _solve_at_level(equations, level, points[-1].state if points else start)
        if point and (not points or point.energy > points[-1].energy):
            points = [*points[-2:], point]
        elif len(points) < 2:  # the start was beyond the edge
            points, level = [], level - 3 * _STRIDE
            continue
        else:
            stride, setbacks = stride / 2, setbacks + 1
        if len(points) == 3:
            distance, rise, bend = (_top_of_parabola if setbacks else _top_of_law)(points)
            if rise < _NEAR * (1 + setbacks) * abs(points[-1].energy):
                steepness = math.exp(points[-1].level + distance) / math.sqrt(bend)
                return at_edge(points[-1].energy + rise, steepness, equations.n, side=-1), points
            stride = min(stride, 0.7 * distance)
        level = points[-1].level + stride
    raise AccuracyError("the finite-width equations show no edge")


def _top_of_law(points: list[_Foothold]) -> tuple[float, float, float]:
    """How far the top of E lies beyond the last point's level and above its E, and −E″/2 there.

    With T = Tr R/n, 1/(E + 1/T) is linear in T for Marchenko and Pastur's law. Here it is taken
    for a parabola.
    """
    last, transforms = points[-1], np.exp([point.level for point in points])
    energies = np.array([point.energy for point in points])
    parabola = Polynomial.fit(transforms, 1 / (energies + 1 / transforms), 2)
    distances, step = np.linspace(-_STRIDE, 2 * _STRIDE, 61, retstep=True)
    transforms = np.exp(last.level + distances)
    energies = 1 / parabola(transforms) - 1 / transforms
    top = int(np.argmax(np.diff(energies) < 0))
    if not top:
        return math.inf, math.inf, 0.0
    bend = -np.diff(energies[top - 1 : top + 2], 2).item() / (2 * step**2)
    return distances[top], energies[top] - last.energy, bend


def _top_of_parabola(points: list[_Foothold]) -> tuple[float, float, float]:
    """Estimates what `_top_of_law` does by a parabola in the level, which is safer near the top."""
    levels = [point.level - points[-1].level for point in points]
    curvature, slope, _ = np.polyfit(levels, [point.energy for point in points], 2)
    if curvature >= 0:
        return math.inf, math.inf, 0.0
    return -slope / (2 * curvature), -(slope**2) / (4 * curvature), -curvature


def _solve_at_level(equations: Equations, level: float, start: Tensor) -> _Foothold | None:
    """The solution at this level, or None if the sweeps do not settle, as beyond the edge."""
    last: list[_Foothold] = []

    def sweep(state: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(equations.equivalent(state))
        energy = _energy_at(values.numpy(), math.exp(level))
        last[:] = [_Foothold(level, energy, state, (vectors / (values - energy)) @ vectors.T)]
        return equations.following(state, last[0].resolvent)

    try:
        state = fixed_point(sweep, start, 4e-3, most_steps=_MOST_STEPS)
    except AccuracyError:
        return None
    return last[0]._replace(state=state)


def _energy_at(values: np.ndarray, transform: float) -> float:
    """The E below the eigenvalues at which the mean of 1/(value − E) is `transform`."""
    above, ends = transform * (values - values[0]), (0.5 / len(values), 2.0)
    return values[0] - brentq(lambda gap: np.mean(1 / (above + gap)) - 1, *ends) / transform
