"""The kernels of a two-layer network as running sums over its neurons."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nnrmt.activations import Activation, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.entries import Entries, Neurons
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.gram import GramSum, gram
from nnrmt.numerics.products import Products, products_for
from nnrmt.numerics.tensors import require_memory

_WORTH_A_BACKEND = 1e10  # operations; below this, timing the back ends costs more than it saves


@dataclass(frozen=True)
class Kernels:
    """The kernels at one width: K, H, and the first layer's part of H, which is H − K.

    `cross` holds the same kernels between x and x2, of shape (n, n2), if x2 was given.
    """

    width: int
    ck: Tensor
    ntk: Tensor | None = None
    psi: Tensor | None = None
    cross: "Kernels | None" = None


@dataclass(frozen=True)
class Stream:
    """Everything that fixes a pass over the neurons, but for its seed and its widths."""

    activation: Activation
    x: Tensor
    x2: Tensor | None = None
    ntk: bool = False
    entries: Entries = field(default_factory=Entries)
    backend: str = "auto"
    block: int | None = None
    on: torch.device | None = None

    def __post_init__(self) -> None:
        n, dim = self.x.shape
        matrices = (7 if self.ntk else 3) * 8 * self._height * n
        workspace = 8 * self.block_size * (4 * self._height + 2 * dim)
        require_memory(matrices + workspace, f"n={n}", self.device)
        if self.ntk:
            calculus_of(self.activation).require_derivative()

    @property
    def device(self) -> torch.device:
        """Where the neurons are drawn and multiplied: with x, unless `on` names another place."""
        return self.on or self.x.device

    @property
    def block_size(self) -> int:
        """Neurons at a time: enough for fast products, few enough for a small workspace."""
        if self.block:
            return self.block
        entries, least = (2**22, 512) if self.device.type == "cpu" else (2**25, 2048)
        fitting = max(entries // max(self._height, self.x.shape[1]), least)
        return min(2 ** (fitting.bit_length() - 1), 16 * least)

    def backend_for(self, width: int) -> str:
        """The back end to ask for in a pass up to this width."""
        operations = self._height * sum(self.x.shape) * width
        return "torch" if self.backend == "auto" and operations < _WORTH_A_BACKEND else self.backend

    @property
    def _height(self) -> int:
        return len(self.x) + (0 if self.x2 is None else len(self.x2))

    def run(
        self,
        precisions: Mapping[int, str],
        seed: int,
        advance: Callable[[int], object] = lambda neurons: None,
    ) -> Iterator[Kernels]:
        """The kernels at each width that is a key of `precisions`, from narrow to wide.

        The neurons that a width adds to the one before it are summed at that width's precision.
        """
        (n, dim), device = self.x.shape, self.device
        rows = as_float64(self.x if self.x2 is None else torch.cat([self.x, self.x2]))
        neurons = Neurons(dim, seed, self.entries, device)
        values = GramSum(len(rows), n, device)
        slopes = GramSum(len(rows), n, device) if self.ntk else None
        overlaps = torch.cat([gram(rows[:n]), gram(rows[n:], rows[:n])]) if self.ntk else None
        backend = self.backend_for(max(precisions))
        arithmetic = {name: products_for(name, device, backend) for name in precisions.values()}
        inputs = {
            name: rows if name == "float64" else rows.float().to(device) for name in arithmetic
        }

        start = 0
        for width in sorted(precisions):
            precision = precisions[width]
            products = arithmetic[precision]
            for w, a in neurons.blocks(start, width, self.block_size):
                with torch.autocast(device.type, enabled=False):  # it would lower the precision
                    y, s = self._features(inputs[precision], w, a, products)
                    values.add(products.operand(y), products)
                    if slopes is not None and s is not None:
                        slopes.add(products.operand(s), products)
                del y, s  # the next block then reuses their memory
                advance(len(a))
            start = width
            psi = None if slopes is None or overlaps is None else slopes.mean(width).mul_(overlaps)
            yield self._snapshot(width, values.mean(width), psi, precision)

    def _features(
        self, inputs: Tensor, w: Tensor, a: Tensor, products: Products
    ) -> tuple[Tensor, Tensor | None]:
        """Y = σ(XWᵀ) and, for the NTK, S = σ′(XWᵀ) diag(a)."""
        sigma, a = self.activation, a.to(inputs.device).to(products.dtype)
        operands = products.operand(inputs), products.operand(w.to(inputs.device))
        if calculus_of(sigma).raw is torch.tanh:
            # On AMD processors torch's tanh takes a tenth of the whole pass; fused, it is free.
            raw = products.multiply_tanh(*operands)
            gain = 1 / sigma.raw_std if sigma.normalize else 1.0  # tanh has no mean to remove
            slope = torch.ops.aten.tanh_backward(gain * a, raw) if self.ntk else None
            return raw.mul_(gain), slope
        z = products.multiply(*operands)
        return calculus_of(sigma).value_and_slope(z, a) if self.ntk else (sigma(z), None)

    def _snapshot(self, width: int, ck: Tensor, psi: Tensor | None, precision: str) -> Kernels:
        kernels = [ck] if psi is None else [ck, ck + psi, psi]
        kernels = [kernel.to(self.x.dtype).to(self.x.device) for kernel in kernels]
        # A sum is one quick pass, and is finite only if every term is.
        if not all(kernel.sum().isfinite() or kernel.isfinite().all() for kernel in kernels):
            raise OverflowInKernel(
                f"activation={self.activation.name} overflows at precision={precision}: "
                "use float64, or scale the data down."
            )
        n, cross = len(self.x), None
        if self.x2 is not None:
            cross = _named(width, [kernel[n:].T for kernel in kernels], None)
        return _named(width, [kernel[:n] for kernel in kernels], cross)


class OverflowInKernel(InputError):
    """The features, or their products, exceed the range of the working precision."""


def _named(width: int, kernels: list[Tensor], cross: Kernels | None) -> Kernels:
    return Kernels(width, **dict(zip(("ck", "ntk", "psi"), kernels, strict=False)), cross=cross)
