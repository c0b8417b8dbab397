"""`precision=auto`: the fastest arithmetic whose rounding does not matter, found by a pilot.

The pilot sums the first block of neurons in float64 and in each faster precision. The difference
is the rounding error on this data, activation and hardware, and the spread between the block's
two halves is the sampling noise. Both are then carried to the widths beyond the block.

Where σ or σ′ jumps, rounding now and then carries a pre-activation across the jump. That is too
rare for a pilot to see and too large to ignore, so one such flip is always allowed for.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nnrmt.empirical.stream import Kernels, OverflowInKernel, Stream
from nnrmt.numerics.checks import one_of
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.gram import gram
from nnrmt.numerics.products import PRECISIONS, has_tensor_cores
from nnrmt.numerics.spectra import rough_norm

SHARE = 0.01  # of the sampling noise, and of λ_min + λ, that rounding may take
_SAFETY = 2  # for other draws than the pilot's, and for the roughness of the norms

# λ_min + λ of a named kernel at a width, for the studies that depend on it.
Margin = Callable[[str, int], float]


@dataclass(frozen=True)
class Plan:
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
) -> Plan:
    """Resolve `precision` at each width. A narrower width is never less precise than a wider.

    Without tensor cores half is emulated and slow, so `auto` tries it only if `emulate_half`.
    """
    one_of("precision", precision, ("auto", *PRECISIONS))
    plan = Plan(dict.fromkeys(widths, "float64"), {(k, w): 0.0 for k in kernels for w in widths})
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
        """An estimate of ‖K − EK‖ from below."""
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
