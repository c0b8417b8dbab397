"""The kernels of a two-layer network as running sums over its neurons.

`precision="auto"` takes the fastest arithmetic whose rounding does not matter. A pilot sums the
first block of neurons in float64 and in each faster precision. The difference is the rounding
error on this data, activation and hardware, and the spread between the block's two halves is the
sampling noise. Both are then carried to the widths beyond the block.

Where σ or σ′ jumps, rounding now and then carries a pre-activation across the jump. That is too
rare for a pilot to see and too large to ignore, so one such flip is always allowed for.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from nnrmt.activations import Activation, ActivationLike, as_activation, calculus_of
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory, reuse_freed_memory
from nnrmt.numerics.checks import flag, one_of, several, whole
from nnrmt.numerics.products import (
    BACKENDS,
    PRECISIONS,
    GramSum,
    Products,
    gram,
    has_tensor_cores,
    products_for,
)
from nnrmt.numerics.randomness import Entries, Neurons, as_entries
from nnrmt.numerics.ranks import Group, Ranks
from nnrmt.numerics.spectra import rough_norm
from nnrmt.numerics.tensors import Rows, as_float64, as_rows, kernel_dtype

_WORTH_A_BACKEND = 1e10  # operations; a shorter pass stays on torch's own products

SHARE = 0.01  # of the sampling noise, and of λ_min + λ, that rounding may take
_SAFETY = 2  # for other draws than the pilot's, and for the roughness of the norms

# λ_min + λ of a named kernel at a width, for the studies that depend on it.
Margin = Callable[[str, int], float]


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
        matrices = _bytes_of_kernels(self.x, self.x2, self.ntk)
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
        group: Group = None,
    ) -> Iterator[Kernels]:
        """The kernels at each width that is a key of `precisions`, from narrow to wide.

        The neurons that a width adds to the one before it are summed at that width's precision.
        Each rank of a `group` takes its part of them.
        """
        reuse_freed_memory()
        (n, dim), device = self.x.shape, self.device
        rows = as_float64(self.x if self.x2 is None else torch.cat([self.x, self.x2]))
        neurons = Neurons(dim, seed, self.entries, device)
        values = GramSum(len(rows), n, device)
        slopes = GramSum(len(rows), n, device) if self.ntk else None
        overlaps = torch.cat([gram(rows[:n]), gram(rows[n:], rows[:n])]) if self.ntk else 1
        backend = self.backend_for(max(precisions))
        arithmetic = {name: products_for(name, device, backend) for name in precisions.values()}
        inputs = {
            name: rows if name == "float64" else rows.float().to(device) for name in arithmetic
        }

        for start, width in itertools.pairwise([0, *sorted(precisions)]):
            precision = precisions[width]
            products = arithmetic[precision]
            with Ranks(group) as ranks:  # not around the yield, where the caller's code runs
                part = ranks.part(slice(start, width))
                for w, a in neurons.blocks(part.start, part.stop, self.block_size):
                    with torch.autocast(device.type, enabled=False):  # it lowers the precision
                        y, s = self._features(inputs[precision], w, a, products)
                        values.add(products.operand(y), products)
                        if slopes is not None and s is not None:
                            slopes.add(products.operand(s), products)
                    del y, s  # the next block then reuses their memory
                    advance(len(a))
                    ranks.check_in()
                psi = None if slopes is None else slopes.mean(width, ranks).mul_(overlaps)
                kernels = self._snapshot(width, values.mean(width, ranks), psi, precision)
            del psi
            yield kernels
            del kernels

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


def _bytes_of_kernels(x: Tensor, x2: Tensor | None, ntk: bool) -> int:
    """The size of the running sums in float64, and of the kernels made from them."""
    return (7 if ntk else 3) * 8 * len(x) * (len(x) + (0 if x2 is None else len(x2)))


class OverflowInKernel(InputError):
    """The features, or their products, exceed the range of the working precision."""


def _named(width: int, kernels: list[Tensor], cross: Kernels | None) -> Kernels:
    return Kernels(width, **dict(zip(("ck", "ntk", "psi"), kernels, strict=False)), cross=cross)


def stream_kernels(
    activation: ActivationLike,
    x: Rows,
    widths: Sequence[int],
    seed: int = 0,
    ntk: bool = False,
    *,
    x2: Rows | None = None,
    weights: Entries | str = "gaussian",
    dtype: torch.dtype | None = None,
    precision: str | None = None,
    backend: str = "auto",
    block: int | None = None,
    group: Group = None,
) -> Iterator[Kernels]:
    """The kernels of a two-layer network at many widths, in memory that does not grow with them.

    They are those of `TwoLayerNet(dim, width, activation, seed)`, narrowest first, from one pass
    over the neurons. Each has its `.width`, and `.ck` = σ(XWᵀ)σ(XWᵀ)ᵀ/width of shape (n, n).

    Args:
        activation: σ. A name or a function is centred and rescaled, as `Activation` does.
        x: samples of shape (n, dim). The kernels have its device and, by default, its dtype.
        widths: the widths at which to stop and yield.
        seed: fixes the neurons.
        ntk: whether to fill in `.ntk` and `.psi` as well as `.ck`.
        x2: other samples, whose kernels with x go in `.cross`.
        weights: the law of the entries of W and a.
        dtype: `torch.float32` or `torch.float64`, for the work and the kernels, whatever x's is.
        precision: the arithmetic alone: "float64", "float32", "half", or "auto" for the fastest
            whose rounding stays below 1% of the sampling noise. By default, the kernels' dtype.
        backend: "torch" or "onednn", for float32 products on a CPU. "auto" takes the one that
            suits the processor, if the pass is long.
        block: how many neurons are multiplied at once. It changes the result only by rounding.
        group: a `torch.distributed` process group whose ranks share the neurons. Each passes the
            same arguments, and gets all the kernels.

    Examples:
        >>> import torch, nnrmt
        >>> narrow, wide = nnrmt.stream_kernels("relu", torch.eye(3), widths=[100, 100_000])
        >>> wide.width, float((wide.ck - torch.eye(3)).abs().max()) < 0.03
        (100000, True)
    """
    with Ranks(group) as ranks:
        x = as_rows(x).to(dtype=kernel_dtype(dtype))
        x2 = None if x2 is None else as_rows(x2, "x2", x.shape[1]).to(x)
        require_memory(
            _bytes_of_kernels(x, x2, flag("ntk", ntk)),
            f"A pass over n={len(x)} samples",
            x.device,
            "pass fewer samples, or use ck_operator or ntk_operator on a TwoLayerNet",
        )
        widths, seed = several("widths", widths, whole), whole("seed", seed, least=0)
        stream = Stream(
            as_activation(activation),
            x,
            x2,
            ntk,
            as_entries(weights),
            one_of("backend", backend, BACKENDS),
            None if block is None else whole("block", block),
        )
        if precision is None:
            precision = "float64" if x.dtype == torch.float64 else "float32"
        precisions = dict.fromkeys(widths, one_of("precision", precision, ("auto", *PRECISIONS)))
        if ranks.size > 1:
            ranks.agree(samples=(x, x2), options=(precisions, seed, ntk, stream.entries))
            w = Neurons(x.shape[1], seed, stream.entries, x.device).draw(0, 16)[0]
            ranks.agree_closely("the weights that their devices draw from one seed", w)
            ranks.agree_closely("the activation", stream.activation(x @ w.to(x).T))
        if precision == "auto":
            plan = plan_precision(stream, widths, "auto", ("ck", "ntk") if ntk else ("ck",))
            precisions = ranks.gather(plan.precisions)[0]
    return stream.run(precisions, seed, group=group)


@dataclass(frozen=True)
class PrecisionPlan:
    """The precision at each width, and a bound on each kernel's rounding error in norm."""

    precisions: dict[int, str]
    errors: dict[tuple[str, int], float]

    def __str__(self) -> str:
        last_width = {precision: width for width, precision in sorted(self.precisions.items())}
        *narrow, widest = last_width
        return "".join(f"{name} to width {last_width[name]}, then " for name in narrow) + widest


def plan_precision(
    stream: Stream,
    widths: Sequence[int],
    precision: str,
    kernels: Sequence[str],
    margin: Margin = lambda kernel, width: math.inf,
    *,
    emulate_half: bool = False,
) -> PrecisionPlan:
    """Resolve `precision` at each width. A narrower width is never less precise than a wider.

    Without tensor cores half is emulated and slow, so `auto` tries it only if `emulate_half`.
    """
    one_of("precision", precision, ("auto", *PRECISIONS))
    plan = PrecisionPlan(
        dict.fromkeys(widths, "float64"), {(k, w): 0.0 for k in kernels for w in widths}
    )
    if precision == "float64":
        return plan
    faster = PRECISIONS[1:] if has_tensor_cores(stream.device) or emulate_half else PRECISIONS[1:2]
    pilot = _Pilot(stream, widths, kernels)
    for candidate in faster if precision == "auto" else [precision]:
        errors = pilot.rounding_errors(candidate)
        for width in sorted(widths, reverse=True):
            allowed = {k: SHARE * min(pilot.noise(k, width), margin(k, width)) for k in kernels}
            if precision == "auto" and not all(errors[k, width] < allowed[k] for k in kernels):
                break
            plan.precisions[width] = candidate
            plan.errors.update({(k, width): errors[k, width] for k in kernels})
    return plan


class _Pilot:
    def __init__(self, stream: Stream, widths: Sequence[int], kernels: Sequence[str]) -> None:
        block, backend = stream.block_size, stream.backend_for(max(widths))
        self._stream = replace(
            stream, x=as_float64(stream.x), x2=None, block=block, backend=backend, on=stream.device
        )
        self._widths, self._kernels = widths, kernels
        self._size = max(min(max(widths), block), 2)
        # Each width is judged by the last stop before it; sparse stops keep the pilot cheap.
        self._stops = sorted({min(*widths, self._size), self._size // 2, self._size})
        self._exact = self._run("float64")
        half, full = self._exact[self._size // 2], self._exact[self._size]
        self._noise = {k: rough_norm(getattr(full, k) - getattr(half, k)) for k in kernels}
        self._flips = {k: _flip(self._stream, k, full.ck) for k in kernels}

    def noise(self, kernel: str, width: int) -> float:
        """An estimate, from below, of the sampling noise ‖K − EK‖ at this width."""
        # Short of width n the noise falls as 1/width, and only beyond as 1/√width.
        skew = 1 + math.sqrt(len(self._stream.x) / self._size) / 2
        return self._noise[kernel] / skew * math.sqrt(self._size / width)

    def rounding_errors(self, precision: str) -> dict[tuple[str, int], float]:
        cases = [(kernel, width) for kernel in self._kernels for width in self._widths]
        try:
            rounded = self._run(precision)
        except OverflowInKernel:
            return dict.fromkeys(cases, math.inf)
        errors = {}
        for kernel in self._kernels:
            pairs = {
                stop: (getattr(rounded[stop], kernel), getattr(self._exact[stop], kernel))
                for stop in self._stops
            }
            at_stop = {stop: rough_norm(low - exact) for stop, (low, exact) in pairs.items()}
            bias = _diagonal_bias(*pairs[self._size])
            for width in self._widths:
                error = at_stop[max(stop for stop in self._stops if stop <= width)]
                if precision == "half" and width > self._size:
                    # Half rounds each block afresh, so all but a bias averages out.
                    error = error * math.sqrt(self._size / width) + bias
                errors[kernel, width] = _SAFETY * (error + self._flips[kernel] / width)
        return errors

    def _run(self, precision: str) -> dict[int, Kernels]:
        return {k.width: k for k in self._stream.run(dict.fromkeys(self._stops, precision), seed=0)}


def _flip(stream: Stream, kernel: str, ck: Tensor) -> float:
    """The change in norm of the sum over neurons, if one pre-activation crosses a jump."""
    sigma, variance = stream.activation, stream.entries.variance
    reach = 6 * math.sqrt(variance) * float(stream.x.norm(dim=1).max())
    z = torch.linspace(-reach, reach, 2**14, dtype=torch.float64, device="cpu")
    if kernel == "ck":
        return _largest_jump(sigma(z)) * math.sqrt(float(ck.trace()))
    slopes = sigma.derivative(z)
    if not (jump := _largest_jump(slopes)):
        return 0.0
    # It scales with the neuron's a², which is taken at 8 times its mean.
    return 8 * variance * jump * float(slopes.abs().max()) * float(gram(stream.x).norm(dim=1).max())


def _largest_jump(values: Tensor) -> float:
    """The largest step on a fine grid that dwarfs both its neighbours and rounding, or 0."""
    steps = values.diff().abs()
    usual = torch.maximum(steps[:-2], steps[2:]) + 1e-9 * values.abs().max()
    return float(torch.where(steps[1:-1] > 4 * usual, steps[1:-1], 0).max())


def _diagonal_bias(rounded: Tensor, exact: Tensor) -> float:
    """The error in norm if the whole kernel were off by the relative error of its trace."""
    trace = float(exact.trace())
    return abs(float(rounded.trace()) / trace - 1) * rough_norm(exact) if trace else 0.0
