"""What one hidden layer's parameters add to the NTK: A ⊙ B, where A = αK + β for the K below it."""

import math
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.chain import Dense
from nnrmt.theory.finite_width.old_bordered import outer, sandwich, square


@dataclass(frozen=True)
class Tangent:
    """Each neuron weighs in with w, the mean square of its outgoing weights over their variance.

    unevenness: the variance of w.
    backward: B, the expected product of the gradients at the layer's pre-activations.
    coherent: B's rank-one part, through which the NTK feels single neurons below.
    root: that of A where K is not random, as for the first layer.
    """

    dense: Dense
    unevenness: float
    backward: Tensor
    coherent: Tensor
    root: Tensor | None
    n: int

    def on_training_rows(self) -> "Tangent":
        n, root = self.n, self.root
        backward, coherent = square(self.backward, n), square(self.coherent, n)
        root = None if root is None else root[:n]
        return replace(self, backward=backward, coherent=coherent, root=root)

    def damped(self, below: Tensor, resolvent: Tensor) -> Tensor:
        """B ⊙ A^½ f(τ) A^½, with f(τ) = E w/(1 + τw) and τ = A^½ (B ⊙ R) A^½/width."""
        root, factors, shares = self._modes(below, resolvent)
        root = root * (factors @ shares).sqrt()
        return self.backward * outer(root.T, root.T, self.n)

    def unfelt(self, loss: Tensor) -> Tensor:
        """What B averages away of a loss in K: a diagonal B sees only K's diagonal, which is sure.

        B's incoherent part counts as diagonal by (its effective rank/n)², which fits simulations.
        """
        rest = (self.backward - self.coherent)[: self.n, : self.n]
        share = rest.trace() ** 2 / (self.n * rest.square().sum() + 1e-300)
        return share**2 * self.at_stake(loss)

    def at_stake(self, loss: Tensor) -> Tensor:
        """The most that can be `unfelt`: all that reaches the NTK by B's incoherent part."""
        return self.dense.weight_rate * (self.backward - self.coherent) * loss

    def derivative(self, below: Tensor, resolvent: Tensor, weights: Tensor) -> Tensor:
        """That of `damped` on the training rows, as R moves along `weights`."""
        n, (root, factors, shares) = self.n, self._modes(below, resolvent)
        change = sandwich(root, self.backward * weights, n) / self.dense.width
        change *= (factors * shares) @ factors.T  # minus the divided differences of f
        return -self.backward[:n, :n] * (root[:n] @ change @ root[:n].T)

    def _modes(self, below: Tensor, resolvent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A root of A that makes τ diagonal, and w/(1 + τw) with its weights, at nodes w."""
        n = self.n
        root = _root(inputs(self.dense, below), n) if self.root is None else self.root
        tau, turn = torch.linalg.eigh(sandwich(root[:n], self.backward[:n, :n] * resolvent, n))
        w, shares = _gamma_rule(self.unevenness)
        return root @ turn, w / (1 + tau.clamp_min(0)[:, None] * w / self.dense.width), shares


def inputs(dense: Dense, below: Tensor) -> Tensor:
    """A."""
    return dense.weight_rate * below + dense.bias_rate


def thin_root(kernel: Tensor, n: int) -> Tensor:
    """L with LLᵀ = kernel but for the pairs of test rows, and no more columns than its rank."""
    values, vectors = torch.linalg.eigh(kernel[:n, :n])
    kept = values > rounding_floor(float(values[-1]), n)
    return kernel[:n].T @ (vectors[:, kept] / values[kept].sqrt())


def rank_one(matrix: Tensor, n: int) -> Tensor:
    """The ppᵀ that best fits a matrix off its diagonal."""
    off = matrix[:n].clone().fill_diagonal_(0)
    p = off.abs().mean(0).sqrt()
    for _ in range(30):
        others = p[:n] @ p[:n] - torch.cat([p[:n].square(), p.new_zeros(len(p) - n)])
        p = (p + (p[:n] @ off / others).nan_to_num(0, 0, 0)) / 2
    return outer(p[None], p[None], n)


def _root(kernel: Tensor, n: int) -> Tensor:
    lower, failed = torch.linalg.cholesky_ex(kernel[:n, :n])
    if failed:
        return thin_root(kernel, n)
    return torch.cat([lower, torch.linalg.solve_triangular(lower, kernel[:n, n:], upper=False).T])


@cache
def _gamma_rule(variance: float) -> tuple[Tensor, Tensor]:
    """Nodes and weights for a gamma variable of mean 1: the trapezoid rule in its logarithm."""
    spread = math.sqrt(max(variance, 1e-8))
    ends = -12 * spread * (1 + spread), 6 * spread
    logs = torch.linspace(*ends, 96, dtype=torch.float64, device="cpu")
    shares = torch.softmax((logs - logs.exp()) / spread**2, 0)
    return logs.exp() / (shares @ logs.exp()), shares
