"""One kernel of a chain at its widths: its parts, its equations, and how much it scatters."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.finite_width.old_bordered import square
from nnrmt.theory.finite_width.old_equations import Equations
from nnrmt.theory.finite_width.old_moments import Moments
from nnrmt.theory.finite_width.old_neurons import directions_of
from nnrmt.theory.finite_width.tangents import Tangent, inputs


@dataclass(frozen=True, eq=False)
class Kernel:
    """scale·K_L + offset + Σ A_l ⊙ B_l, where only a kernel with `unevenness` has the sum.

    unevenness: for each layer, the variance of the w of its `Tangent`.
    """

    moments: Moments
    hidden: tuple[Dense, ...]
    scale: float
    offset: float = 0.0
    unevenness: tuple[float, ...] = ()

    @classmethod
    def named(cls, name: str, chain: Chain, moments: Moments) -> "Kernel":
        """One of ck, ck_1, ck_2, …, ntk, or psi for the NTK without the read-out's part."""
        if name.startswith("ck"):
            return cls(moments, chain.hidden[: int(name[3:] or len(chain.hidden))], chain.ck_scale)
        top, depth = chain.read_out, len(chain.hidden)
        # Below the last layer the gradient is a long sum, and so Gaussian.
        unevenness = (*[2 / top.width] * (depth - 1), (top.kurtosis - 1) / top.width)
        outputs = top.width * (name == "ntk")
        rates = outputs * top.weight_rate, outputs * top.bias_rate
        return cls(moments, chain.hidden, *rates, unevenness)

    @property
    def n(self) -> int:
        return self.moments.n

    @property
    def depth(self) -> int:
        return len(self.hidden)

    @property
    def features(self) -> int:
        """How many features the kernel is the Gram matrix of, which bounds its rank."""
        count = self.hidden[-1].width * bool(self.scale) + bool(self.offset)
        fans = [self.moments.dim, *(dense.width for dense in self.hidden)]
        for dense, fan in zip(self._trained, fans, strict=False):
            count += dense.width * (fan * bool(dense.weight_rate) + bool(dense.bias_rate))
        return count

    @property
    def cost(self) -> float:
        """Roughly that of one sweep of the equations, in eigendecompositions of size n."""
        first = min((self.moments.dim + 1) / self.n, 1)
        return 0.3 + 0.2 * self.depth + 1.8 * (self.depth - 1 + first) * bool(self.unevenness)

    @property
    def top(self) -> Tensor:
        """scale·Φ_L."""
        return self.scale * self.moments.kernels[self.depth]

    @property
    def rest(self) -> Tensor | None:
        """The other parts at infinite width, if there are any."""
        if not self.unevenness:
            return None
        parts = zip(self._inputs, self.moments.backward, strict=True)
        return torch.stack([a * b for a, b in parts]).sum(0) + self.offset

    @cached_property
    def limit(self) -> Tensor:
        """The kernel at infinite width."""
        rest = self.rest
        return self.top if rest is None else self.top + rest

    @cached_property
    def eigenpairs(self) -> tuple[Tensor, Tensor]:
        """Those of the limit on the training rows."""
        values, vectors = torch.linalg.eigh(square(self.limit, self.n))
        return values, vectors

    def has_limit_of(self, other: "Kernel") -> bool:
        """Whether this kernel at another width has the same parts at infinite width."""
        return (self.moments, self.scale, self.offset) == (other.moments, other.scale, other.offset)

    def equations(self, test: bool = False) -> Equations:
        """On the training rows, or with the test rows too."""
        moments, tangents = self.moments, []
        for index, (dense, w) in enumerate(zip(self._trained, self.unevenness, strict=True)):
            matrices = moments.backward[index], moments.coherent[index]
            tangent = Tangent(dense, w, *matrices, None if index else moments.first_root, self.n)
            tangents.append(tangent if test else tangent.on_training_rows())
        layers = (moments.layers if test else moments.training_layers)[: self.depth]
        widths = [dense.width for dense in self.hidden]
        return Equations(layers, widths, self.scale, self.offset, tangents)

    def scatter(self, resolvent: Tensor) -> float:
        """The relative variance of eᵀKe between draws, for R's `directions_of` e or single rows."""
        return max(self._scatter(directions_of(resolvent)), self.scatter_of_rows)

    @cached_property
    def scatter_of_rows(self) -> float:
        return self._scatter(directions_of(torch.eye(self.n, device="cpu").to(self.limit)))

    def _scatter(self, e: Tensor) -> float:
        """A layer's outputs scale the parts above it, and its slopes those up to its own."""
        moments = self.moments

        def size(part: Tensor) -> Tensor:
            return (square(part, self.n) @ e * e).sum(0).clamp_min(1e-200)

        whole = size(self.limit)
        share, total = torch.zeros_like(whole), 0.0
        for index, dense in enumerate(self.hidden):
            neurons = moments.neurons[index]
            outputs = (neurons.values @ e).square() / size(moments.kernels[index + 1])
            second = outputs.square()
            if self.unevenness:
                share += size(self._inputs[index] * moments.backward[index]) / whole
                one, other = (neurons.gradients @ e).square()
                gain = share / size(self._inputs[index] * moments.slopes[index])
                second = (1 - share) ** 2 * second + (1 - share) * gain * outputs * (one + other)
                second += (1 + self.unevenness[index]) * gain**2 * one * other
            total += max(float(second.mean()) - 1, 0) / dense.width
        return total

    def unrest(self, resolvent: Tensor) -> float:
        """The relative variance of the last layer's loads yᵀRy, times their damping 1 − s."""
        outputs = self.moments.neurons[self.depth - 1].values
        loads = self.scale * (outputs @ resolvent * outputs).sum(1) / self.hidden[-1].width
        return float(loads.var() / loads.mean() / (1 + loads.mean()))

    def missed_loss(self, resolvent: Tensor) -> float:
        """The share of Tr KR that the last layer's tangent loses beyond what the equations say.

        They give every neuron the mean τ, whereas of close rows only a few tell the difference.
        """
        one, other = self.moments.neurons[-1].gradients
        tau, gain = self._last_tau(resolvent)
        excess = (gain * (one @ resolvent * other).sum(1)).square().mean() - (tau * tau.T).sum()
        loss = (1 + self.unevenness[-1]) * excess / self.hidden[-1].width
        return float(loss / ((square(self.limit, self.n) * resolvent).sum() + 1e-300))

    def displacement(self, resolvent: Tensor) -> float:
        """The relative change that the first weights' true law makes to the limit, as R sees it.

        On few inputs uniform weights leave the entries right, yet halve the smallest eigenvalues.
        """
        if self.hidden[0].is_gaussian:
            return 0.0
        n, moments = self.n, self.moments
        shift = self.scale * moments.shifts[self.depth - 1]
        if self.unevenness:
            shift += square(self._inputs[0], n) * moments.backward_shift
            above = zip(self.hidden[1:], moments.shifts, moments.backward[1:], strict=False)
            shift += sum(dense.weight_rate * below * square(b, n) for dense, below, b in above)
        moved, whole = shift @ resolvent, square(self.limit, n) @ resolvent
        return math.sqrt(abs((moved * moved.T).sum()) / ((whole * whole.T).sum() + 1e-300))

    def saturation(self, resolvent: Tensor) -> float:
        """A typical eigenvalue of the last layer's τ. It is above 1 around the NTK's peak."""
        tau, _ = self._last_tau(resolvent)
        return float((tau * tau.T).sum() / (tau.trace() + 1e-300)) / self.hidden[-1].width

    def _last_tau(self, resolvent: Tensor) -> tuple[Tensor, Tensor]:
        """A matrix similar to width·τ, and the factor between the layer's B and its slopes."""
        n, moments = self.n, self.moments
        slopes, backward = square(moments.slopes[-1], n), square(moments.backward[-1], n)
        gain = backward.trace() / (slopes.trace() + 1e-300)
        return gain * square(self._inputs[-1], n) @ (slopes * resolvent), gain

    def loss_of_rest(self, resolvent: Tensor, weights: Tensor) -> float:
        """The share of Tr(K·weights) that the first layer's own noise takes, to first order."""
        n, dense = self.n, self.hidden[0]
        root, backward = self.moments.first_root[:n], square(self.moments.backward[0], n)
        tau, along = (root.T @ (backward * each) @ root for each in (resolvent, weights))
        loss = (1 + self.unevenness[0]) * (tau * along).sum() / dense.width
        return float(loss / (square(self.limit, n) * weights).sum())

    @property
    def _trained(self) -> tuple[Dense, ...]:
        return self.hidden if self.unevenness else ()

    @cached_property
    def _inputs(self) -> list[Tensor]:
        return [inputs(*pair) for pair in zip(self.hidden, self.moments.kernels, strict=False)]
