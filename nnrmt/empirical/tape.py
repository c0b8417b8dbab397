"""Records the layers that use each parameter, and reads their output gradients sample by sample.

Nothing is assumed from a module's type. Three facts are established on every batch:

- A parameter has no use besides those recorded. They are given a detached copy of it, so any
  other use leaves it in the autograd graph.
- The model does not differentiate a recorded call, which would use that copy a second time.
- Each row of a layer belongs to the sample that it is credited to. `tracing.rowwise` proves it,
  or else `_find_stride` finds it from the derivatives of all the rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.overrides import TorchFunctionMode

from nnrmt.empirical.factors import linear
from nnrmt.empirical.rules import RULES, LayerCall, input_of
from nnrmt.numerics.torch_internals import is_transformed, version_of
from nnrmt.tracing.function import Function
from nnrmt.tracing.guard import BACKWARD
from nnrmt.tracing.independence import noise, tolerance

_TRANSPOSES = {torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_SUMS = {torch.add, Tensor.add, Tensor.__add__}
_QUOTIENTS = {torch.div, Tensor.div, Tensor.__truediv__}


@dataclass(frozen=True)
class ScaledParameter:
    """A tensor known to be `scale` times the parameter `name`, or times its transpose."""

    name: str
    scale: float = 1.0
    transposed: bool = False


@dataclass(frozen=True)
class TapedCall:
    """A layer that used a followed parameter. `tap` is a zero that was added to its output."""

    layer: LayerCall
    weight: ScaledParameter | None
    bias: ScaledParameter | None
    tap: Tensor
    version: int  # of the input, as autograd counts changes in place

    @property
    def is_intact(self) -> bool:
        return version_of(self.layer.rows) == self.version

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(operand.name for operand in (self.weight, self.bias) if operand)

    @property
    def expanded(self) -> int:
        """How many numbers the inputs take once a convolution has cut them into patches."""
        layer = self.layer
        if layer.kind != "product" or layer.weight is None:
            return 0
        return self.tap.numel() * layer.weight.numel() * layer.groups // layer.channels**2


@dataclass(frozen=True)
class Reading:
    """A call, sorted by sample: inputs (n, rows, ...) and output gradients (n, k, rows, O, S)."""

    call: TapedCall
    inputs: Tensor
    signals: Tensor


class Unproven(Exception):
    """The tape cannot vouch for these parameters, so the work must start again without it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)


@dataclass(frozen=True)
class _SharedLookup:
    """Embeddings that all samples share, such as those of the positions."""

    layer: LayerCall
    weight: ScaledParameter
    output: Tensor
    grad_fn: Any


class Tape(TorchFunctionMode):
    """While active, records in `calls` each function with a rule that uses one of `names`."""

    def __init__(self, function: Function, names: Iterable[str], n: int, backend: str) -> None:
        super().__init__()
        self.calls: list[TapedCall] = []
        self._function, self._n, self._linear = function, n, partial(linear, backend=backend)
        self._shared: dict[int, _SharedLookup] = {}
        # Holding a tensor keeps its id unique, and its grad_fn tells if it was changed in place.
        self._known: dict[int, tuple[ScaledParameter, Tensor, Any]] = {
            id(function.leaves[name]): (ScaledParameter(name), function.leaves[name], None)
            for name in names
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in BACKWARD and self.calls:
            raise Unproven(name for call in self.calls for name in call.names)
        if func in _SUMS and not kwargs and (total := self._record_sum(func, args)) is not None:
            return total
        given = [*args, *kwargs.values()]
        if not any(id(arg) in self._known for arg in given) or not _is_plain(given):
            return func(*args, **kwargs)
        if func in RULES and (output := self._record(func, args, kwargs)) is not None:
            return output
        result = func(*args, **kwargs)
        if not kwargs and (operand := self._derive(func, args)):
            self._known[id(result)] = operand, result, result.grad_fn
        return result

    def read(self, outputs: Tensor, directions: Tensor, rowwise: bool) -> list[Reading]:
        """For each call, the gradients of outputs · directionsᵀ.

        `rowwise` says that the rows are already known to follow the order of the samples.
        """
        if not self.calls:
            return []
        n, signals = len(outputs), self._signals(outputs, directions)
        strides: list[int | None] = [len(signal) // n for signal in signals]
        if not rowwise:
            weights = noise(outputs, n, len(directions))
            probes = self._backward(outputs, weights @ directions)
            strides = [_find_stride(s, p, weights) for s, p in zip(signals, probes, strict=True)]
        readings, lost = [], list[str]()
        for call, signal, stride in zip(self.calls, signals, strides, strict=True):
            if stride and call.is_intact:
                inputs = _by_sample(call.layer.rows, n, stride)
                signal = _by_sample(signal, n, stride).transpose(1, 2)
                readings.append(
                    Reading(call, inputs, signal.unflatten(3, (call.layer.channels, -1)))
                )
            else:
                lost += call.names
        if lost:
            raise Unproven(lost)
        return readings

    def forms(self, name: str) -> frozenset[object]:
        """The ways in which a parameter was used as a weight."""
        return frozenset(
            (call.layer.kind, call.layer.transposed != call.weight.transposed)
            for call in self.calls
            if call.weight and call.weight.name == name
        )

    def _signals(self, outputs: Tensor, directions: Tensor) -> list[Tensor]:
        """The output gradients of each call, (R, k, O·S)."""
        if len(directions) == 1:
            return [gradient[:, None] for gradient in self._backward(outputs, directions[0])]
        signals: list[Tensor] = []
        for c, direction in enumerate(directions):
            gradients = self._backward(outputs, direction)
            signals = signals or [
                g.new_empty(len(g), len(directions), g.shape[1]) for g in gradients
            ]
            for signal, gradient in zip(signals, gradients, strict=True):
                signal[:, c] = gradient
        return signals

    def _backward(self, outputs: Tensor, cotangent: Tensor) -> list[Tensor]:
        gradients = self._function.derivatives(outputs, [c.tap for c in self.calls], cotangent)
        rows = [len(call.layer.rows) for call in self.calls]
        return [gradient.reshape(size, -1) for gradient, size in zip(gradients, rows, strict=True)]

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        input = input_of(func, args, kwargs)
        if input is None or input.numel() == 0 or id(input) in self._known:
            return None
        layer = RULES[func](*args, **kwargs)
        if layer is None or layer.weight is layer.bias:
            return None
        weight, bias = self._operand(layer.weight), self._operand(layer.bias)
        followed = [operand for operand in (weight, bias) if operand]
        if not followed or (layer.kind == "scale" and any(op.transposed for op in followed)):
            return None

        if layer.kind == "lookup" and weight and self._is_shared(input):
            output = func(*args, **kwargs)
            self._shared[id(output)] = _SharedLookup(
                replace(layer, rows=layer.rows.clone()), weight, output, output.grad_fn
            )
            return output

        def cut(arg: Any) -> Any:
            is_followed = (weight and arg is layer.weight) or (bias and arg is layer.bias)
            return arg.detach() if is_followed else arg

        run = self._linear if func is F.linear else func
        output = run(*map(cut, args), **{key: cut(arg) for key, arg in kwargs.items()})
        return self._tapped(output, layer, weight, bias)

    def _is_shared(self, indices: Tensor) -> bool:
        """Whether indices lack a row for each sample. A wrong guess only costs time."""
        return self._n > 1 and (indices.shape[:1] == (1,) or indices.numel() % self._n > 0)

    def _record_sum(self, func: Any, args: Any) -> Tensor | None:
        """Shared embeddings become a layer where a sum spreads them over the samples."""
        found = next((self._shared[id(arg)] for arg in args if id(arg) in self._shared), None)
        if not found or found.output.grad_fn is not found.grad_fn or args[0] is args[1]:
            return None
        if not _is_plain(args) or found.output.shape[-1] == 1:
            return None
        total = func(*(arg.detach() if arg is found.output else arg for arg in args))
        rows = found.layer.rows.view(found.output.shape[:-1]).expand(total.shape[:-1]).flatten()
        return self._tapped(total, replace(found.layer, rows=rows), found.weight, None)

    def _tapped(
        self,
        output: Tensor,
        layer: LayerCall,
        weight: ScaledParameter | None,
        bias: ScaledParameter | None,
    ) -> Tensor:
        # A tap of its own keeps the gradient readable whatever is done to the output in place.
        tap = output.new_zeros(()).expand(output.shape).requires_grad_()
        self.calls.append(TapedCall(layer, weight, bias, tap, version_of(layer.rows)))
        return output.add_(tap)

    def _operand(self, value: Any) -> ScaledParameter | None:
        if id(value) not in self._known:
            return None
        operand, _, grad_fn = self._known[id(value)]
        return operand if value.grad_fn is grad_fn else None

    def _derive(self, func: Any, args: Any) -> ScaledParameter | None:
        """Follows a parameter through W.T, W * number and W / number."""
        operand = self._operand(args[0])
        if operand and func in _TRANSPOSES and args[0].ndim == 2:
            return replace(operand, transposed=not operand.transposed)
        if operand and len(args) == 2 and isinstance(args[1], int | float):
            if func in _PRODUCTS:
                return replace(operand, scale=operand.scale * args[1])
            if func in _QUOTIENTS:
                return replace(operand, scale=operand.scale / args[1])
        return None


def _is_plain(args: list[Any]) -> bool:
    """Whether a call is one that autograd records, and that nothing else differentiates."""
    if not torch.is_grad_enabled() or is_transformed():
        return False
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    return all(t.layout is torch.strided and unpack_dual(t).tangent is None for t in tensors)


def _find_stride(signals: Tensor, probe: Tensor, weights: Tensor) -> int | None:
    """The stride under which every row feeds the outputs of its own sample alone, if there is one.

    The rows are taken to lie as (outer, n, stride), which covers a batch on any axis, and a batch
    folded together with other axes. Weighting the outputs of each sample at random must then
    weight the gradients of its rows alike (Freivalds' test). Each sample is held to its own scale,
    however small that is.

    Args:
        signals: The gradients of k outputs at the R rows, (R, k, size).
        probe: The gradient of the weighted sum of all outputs, (R, size).
        weights: Those weights, (n, k).
    """
    (n, k), mixture = weights.shape, noise(probe, probe.shape[1])
    sketch, found = signals @ mixture, probe @ mixture
    norms = torch.linalg.vector_norm(signals, dim=(1, 2))
    each = 0 if len(probe) % n else len(probe) // n
    for stride in (size for size in range(each, 0, -1) if each % size == 0):
        expected = (sketch.reshape(-1, n, stride, k) * weights[:, None]).sum(3)
        gaps = (expected - found.view_as(expected)).abs().amax((0, 2))
        # No route can cure a NaN, so it passes, and is reported with the kernel.
        if not (gaps > tolerance(probe) * norms.view_as(expected).amax((0, 2))).any():
            return stride
    return None


def _by_sample(rows: Tensor, n: int, stride: int) -> Tensor:
    """Rows that lie as (outer, n, stride), sorted by sample: (R, ...) -> (n, R / n, ...)."""
    return rows.unflatten(0, (-1, n, stride)).transpose(0, 1).flatten(1, 2)
