"""The self-consistent equations for a deterministic equivalent K̃ of a random kernel K.

K̃ is the fixed matrix whose resolvent R = (K̃ + λ)⁻¹ is the mean of K's. A neuron with outputs y
loads its layer by yᵀRy/width, and counts in K̃ damped by s = 1/(1 + its load). With one layer of
Gaussian features that is the equation of Marchenko and Pastur (1967). The extension to several
layers and to the NTK is heuristic, and docs/finite_width.md derives it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import AccuracyError
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory import thresholds
from nnrmt.theory.answers import require
from nnrmt.theory.chain import Dense
from nnrmt.theory.finite_width.bordered import cholesky_root, outer, sandwich, square
from nnrmt.theory.finite_width.kinds import KINDS, InnerKinds, Kinds
from nnrmt.theory.finite_width.moments import FiniteKernel, tangent_inputs

_MEMORY = 8  # the earlier steps that Anderson's method combines
_RETREATS = 12  # the times that a step may be halved
_STEP = 3e-5  # of a finite difference
_NO_SOLUTION = "the finite-width equations have no positive solution"


@dataclass(frozen=True)
class TangentPart:
    """What one hidden layer's parameters add to the NTK: A ⊙ B, where A = αK + β for the K below.

    Each neuron counts with the weight w, the mean square of its outgoing weights, scaled to mean 1.

    Attributes:
        dense: The layer, at its real width.
        outgoing_variance: The variance of w.
        backward: B, the expected product of the gradients at the layer's pre-activations.
        coherent: B's rank-one part, through which the NTK depends on single neurons below.
        root: A square root of A if K is not random, as for the first layer.
        n: The number of training rows.
    """

    dense: Dense
    outgoing_variance: float
    backward: Tensor
    coherent: Tensor
    root: Tensor | None
    n: int

    def on_training_rows(self) -> "TangentPart":
        n, root = self.n, self.root
        backward, coherent = square(self.backward, n), square(self.coherent, n)
        root = None if root is None else root[:n]
        return replace(self, backward=backward, coherent=coherent, root=root)

    def damped(self, below: Tensor, resolvent: Tensor) -> Tensor:
        """B ⊙ A^½ f(τ) A^½, with f(τ) = E w/(1 + τw) and τ = A^½ (B ⊙ R) A^½/width."""
        root, factors, shares = self._modes(below, resolvent)
        root = root * (factors @ shares).sqrt()
        return self.backward * outer(root.T, root.T, self.n)

    def derivative(self, below: Tensor, resolvent: Tensor, weights: Tensor) -> Tensor:
        """The derivative of `damped` on the training rows, as R moves along `weights`."""
        n, (root, factors, shares) = self.n, self._modes(below, resolvent)
        change = sandwich(root, self.backward * weights, n) / self.dense.width
        change *= (factors * shares) @ factors.T  # minus the divided differences of f
        return -self.backward[:n, :n] * (root[:n] @ change @ root[:n].T)

    def incoherent_loss(self, loss: Tensor) -> Tensor:
        """What a loss Φ − K̃ in the layer below takes from the NTK, by way of B − `coherent`."""
        return self.dense.weight_rate * (self.backward - self.coherent) * loss

    def averaged_out(self, loss: Tensor) -> Tensor:
        """The part of the `incoherent_loss` that the NTK does not suffer.

        The loss comes from the noise in K's entries. A diagonal B would multiply only K's diagonal,
        which has next to none. B − `coherent` counts as diagonal to the degree (its effective
        rank/n)², a form that fits simulations.
        """
        rest = (self.backward - self.coherent)[: self.n, : self.n]
        share = rest.trace() ** 2 / (self.n * rest.square().sum() + 1e-300)
        return share**2 * self.incoherent_loss(loss)

    def _modes(self, below: Tensor, resolvent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A root of A that makes τ diagonal, w/(1 + τw) at the nodes w, and the nodes' weights."""
        n, root = self.n, self.root
        if root is None:
            root = cholesky_root(tangent_inputs(self.dense, below), n)
        tau, turn = torch.linalg.eigh(sandwich(root[:n], self.backward[:n, :n] * resolvent, n))
        w, shares = _gamma_rule(self.outgoing_variance)
        return root @ turn, w / (1 + tau.clamp_min(0)[:, None] * w / self.dense.width), shares


@cache
def _gamma_rule(variance: float) -> tuple[Tensor, Tensor]:
    """Nodes and weights for a gamma variable of mean 1: the trapezoid rule in its logarithm."""
    spread = math.sqrt(max(variance, 1e-8))
    ends = -12 * spread * (1 + spread), 6 * spread
    logs = torch.linspace(*ends, 96, dtype=torch.float64, device="cpu")
    shares = torch.softmax((logs - logs.exp()) / spread**2, 0)
    return logs.exp() / (shares @ logs.exp()), shares


class LoadedLayer(NamedTuple):
    """One layer at a state of the equations, under some weights W on the kernel's entries.

    Attributes:
        dampings: The factor s of each kind.
        below: K̃ of the layer's inputs.
        weights: As much of W as reaches the layer's outputs.
        traces: The sum of the products of those weights with each kind's moments.
    """

    kinds: Kinds
    dampings: Tensor
    below: Tensor
    weights: Tensor
    traces: Tensor


class Equations:
    """The equations of one kernel, on the training rows or, if `test`, on the test rows too.

    A state is one vector: log s for each layer and kind of neuron, and for the NTK also log ‖R‖ and
    R/‖R‖. In that form a change of 1e-3 is one of 0.1% in any part.
    """

    def __init__(self, kernel: FiniteKernel, test: bool = False) -> None:
        limit, moments = kernel.limit, kernel.limit.moments
        self.n, self._widths = limit.n, kernel.widths
        self._scale, self._fixed = limit.scale, limit.fixed
        if isinstance(self._fixed, Tensor) and not test:
            self._fixed = square(self._fixed, self.n)
        layers = moments.kinds if test else moments.kinds_on_training_rows
        self._layers = layers[: limit.depth]
        self._tangents: list[TangentPart] = []
        self._latest: tuple[Tensor | None, list[Tensor]] = None, []
        for index, variance in enumerate(limit.outgoing_variances):
            dense = replace(limit.layers[index], width=kernel.widths[index])
            matrices = moments.backward[index], moments.coherent[index]
            root = None if index else moments.first_root
            part = TangentPart(dense, variance, *matrices, root, self.n)
            self._tangents.append(part if test else part.on_training_rows())

    def undamped(self) -> Tensor:
        """The state at infinite width."""
        s = self._layers[0].below.new_ones(len(self._layers), KINDS)
        return self._packed(s, s.new_full((self.n, self.n), 1e-30))

    def dampings(self, state: Tensor) -> Tensor:
        """The factors s of a state, of shape (layers, kinds)."""
        return state[: len(self._layers) * KINDS].exp().view(-1, KINDS)

    def equivalent(self, state: Tensor) -> Tensor:
        """The K̃ of a state."""
        hidden, resolvent = self._hidden(state), self._resolvent(state)
        kernel = self._scale * hidden[-1] + self._fixed
        for tangent, layer, below in zip(self._tangents, self._layers, hidden, strict=False):
            kernel += tangent.damped(below, resolvent)
            if below is not layer.below:
                kernel += tangent.averaged_out(layer.below - below)
        return kernel

    def following(self, state: Tensor, resolvent: Tensor, extra: Tensor | float = 0.0) -> Tensor:
        """The next state, from the resolvent of this one's K̃. `extra` is added to the loads."""
        following = self._packed(1 / (1 + self.loads(state, resolvent) + extra), resolvent)
        if not following.isfinite().all():
            raise AccuracyError(_NO_SOLUTION)
        return following

    def loads(self, state: Tensor, weights: Tensor) -> Tensor:
        """Tr(P̃R)/width for each layer and kind, if `weights` is R."""
        pairs = zip(self.loaded(state, weights), self._widths, strict=True)
        return torch.stack([layer.traces / width for layer, width in pairs])

    def loaded(self, state: Tensor, weights: Tensor) -> list[LoadedLayer]:
        """Carries the weights down the layers, by the transpose of the map that carries K̃ up."""
        found, pulled = list[LoadedLayer](), self._scale * weights
        layers = zip(self._layers, self.dampings(state), self._hidden(state), strict=False)
        for index, (kinds, s, below) in reversed([*enumerate(layers)]):
            found.append(LoadedLayer(kinds, s, below, pulled, kinds.traces(below, pulled)))
            if isinstance(kinds, InnerKinds):
                pulled = kinds.pulled_back(s, pulled)
                for tangent in self._tangents[index : index + 1]:
                    pulled.addcmul_(tangent.coherent, weights, value=tangent.dense.weight_rate)
        return found[::-1]

    def tangent_derivative(self, state: Tensor, weights: Tensor) -> Tensor:
        """The derivative of K̃'s tangent parts on the training rows, as R moves along `weights`."""
        resolvent = self._resolvent(state)
        pairs = zip(self._tangents, self._hidden(state), strict=False)
        parts = (tangent.derivative(below, resolvent, weights) for tangent, below in pairs)
        return sum(parts, start=weights.new_zeros(self.n, self.n))

    def doubtful_loss(self, state: Tensor, weights: Tensor) -> float:
        """The part of Tr(K̃·weights) that rests on the fitted form of `TangentPart.averaged_out`."""
        parts = [*zip(self._tangents, self._layers, self._hidden(state), strict=False)][1:]
        losses = (tangent.incoherent_loss(layer.below - below) for tangent, layer, below in parts)
        return sum(float((loss * weights).sum()) for loss in losses)

    def _hidden(self, state: Tensor) -> list[Tensor]:
        """K̃_0, …, K̃_L. A sweep asks twice, so those of the latest state are kept."""
        if self._latest[0] is not state:
            kernels = [self._layers[0].below]
            for layer, s in zip(self._layers, self.dampings(state), strict=True):
                kernels.append(layer.output(s, kernels[-1]))
            self._latest = state, kernels
        return self._latest[1]

    def _packed(self, s: Tensor, resolvent: Tensor) -> Tensor:
        if not self._tangents:
            return s.log().flatten()
        size = resolvent.norm()
        return torch.cat([s.log().flatten(), size.log()[None], resolvent.flatten() / size])

    def _resolvent(self, state: Tensor) -> Tensor:
        rest = state[len(self._layers) * KINDS :]
        return rest[0].exp() * rest[1:].view(self.n, self.n) if self._tangents else rest


class MeanResolvent:
    """The equations solved at one ridge λ ≥ 0, from `start`, the state of a nearby solution.

    Attributes:
        ridge: The ridge that was solved at, which stands in for one too small to resolve.
        size: The mean of the infinite-width kernel's diagonal.
        null_space: The eigenvectors of the infinite-width kernel's eigenvalue 0, in columns.
        state: The solution.
        matrix: R = (K̃ + ridge)⁻¹, outside that null space.
    """

    def __init__(
        self,
        kernel: FiniteKernel,
        ridge: float,
        start: Tensor | None = None,
        tolerance: float = 5e-3,
    ) -> None:
        values, vectors = kernel.limit.eigenpairs
        self.size = size = float(values.mean())
        is_null = values <= rounding_floor(float(values[-1]), len(values))
        self.ridge = max(ridge, thresholds.LEAST_RIDGE * size)
        margin = thresholds.LEAST_RIDGE_MARGIN * self.ridge
        require(
            ridge == self.ridge or float(values[~is_null][0]) > margin,
            "the ridge is too small to resolve beside a kernel so near to singular; raise it",
            f"it needs {self.ridge:.0e}",
        )
        # No draw of the kernel reaches the limit's null space, so that is lifted out of the way.
        self.null_space = vectors[:, is_null]
        self._shift = size * self.null_space @ self.null_space.T
        self._shift.diagonal().add_(self.ridge)
        self.equations = Equations(kernel)
        start = self.equations.undamped() if start is None else start
        self.state = fixed_point(self._sweep, start, tolerance)
        self._equivalent = self.equations.equivalent(self.state)
        self.matrix = self._resolve(self._equivalent)

    @property
    def effective_dimension(self) -> float:
        """The mean of Tr K(K + λ)⁻¹."""
        return float((self._equivalent * self.matrix).sum())

    def response(self, shift: Tensor, loads: Tensor | float) -> tuple[Tensor, float]:
        """The derivative of K̃ + h·shift as the loads gain h·loads, and how feedback amplifies it.

        The fixed point is differentiated implicitly, by finite differences of single sweeps.
        """
        equations, state = self.equations, self.state
        base = equations.following(state, self.matrix)

        def change(moved: Tensor, kernel: Tensor, h: float) -> Tensor:
            resolvent = self._resolve(kernel + h * shift)
            return (equations.following(moved, resolvent, h * loads) - base) / h

        # About how far h = 1 moves the state, which sets the scale of the differences.
        push = float((self.matrix @ shift).norm() + (equations.dampings(state) * loads).norm())
        push += 1e-100
        source = change(state, self._equivalent, _STEP / push)
        size = float(source.norm()) + 1e-3 * push

        def along(direction: Tensor) -> tuple[Tensor, Tensor, float]:
            h = _STEP / (size + float(direction.norm()))
            return (moved := state + h * direction), equations.equivalent(moved), h

        direction = fixed_point(lambda v: change(*along(v)), source, 2e-2 * size, reach=math.inf)
        _, kernel, h = along(direction)
        return shift + (kernel - self._equivalent) / h, float(direction.norm()) / size

    def _sweep(self, state: Tensor) -> Tensor:
        return self.equations.following(state, self._resolve(self.equations.equivalent(state)))

    def _resolve(self, kernel: Tensor) -> Tensor:
        lower, failed = torch.linalg.cholesky_ex(kernel + self._shift)
        if failed:
            raise AccuracyError(_NO_SOLUTION)
        return torch.cholesky_inverse(lower)


def fixed_point(
    step: Callable[[Tensor], Tensor],
    start: Tensor,
    tolerance: float,
    reach: float = 1.5,
    most_steps: int = 120,
) -> Tensor:
    """The vector x = step(x), by Anderson's (1965) acceleration, which on an affine map is GMRES.

    The iteration ends once neither the step nor its extrapolation moves x by `tolerance`. No
    extrapolation goes further than `reach`. One that leaves the domain of `step`, which then raises
    an `AccuracyError`, is drawn back.
    """
    x, residual = start, step(start) - start
    moves, changes = (start.new_zeros(_MEMORY, len(start)) for _ in range(2))
    for count in range(most_steps):
        move = _extrapolated(residual, moves[:count], changes[:count], reach)
        if max(move.norm(), residual.norm()) < tolerance:
            return x + move
        move, following = _accepted(step, x, move)
        moves[count % _MEMORY], changes[count % _MEMORY] = move, following - residual
        x, residual = x + move, following
    raise AccuracyError(f"the finite-width equations did not settle in {most_steps} steps")


def _extrapolated(residual: Tensor, moves: Tensor, changes: Tensor, reach: float) -> Tensor:
    """The move that would cancel the residual, if the earlier moves changed it linearly."""
    if not len(moves):
        return residual
    products = changes @ changes.T
    scales = products.diagonal().sqrt() + 1e-300
    inverse = torch.linalg.pinv(products / scales / scales[:, None], rtol=1e-11, hermitian=True)
    weights = inverse @ (changes @ residual / scales) / scales
    leap = -(weights @ moves + weights @ changes)
    return residual + leap * min(1.0, reach / float(leap.norm() + 1e-300))


def _accepted(step: Callable[[Tensor], Tensor], x: Tensor, move: Tensor) -> tuple[Tensor, Tensor]:
    """The move, halved until `step` accepts it, and the residual there."""
    for _ in range(_RETREATS):
        try:
            return move, step(x + move) - (x + move)
        except AccuracyError:
            move = move / 2
    return move, step(x + move) - (x + move)
