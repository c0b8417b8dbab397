"""Records the layers that use each parameter, and reads their output gradients sample by sample.

Nothing is assumed from a module's type. Two facts are established on every batch:

- A parameter has no use besides those recorded. They are given a detached copy of it, so any
  other use leaves it in the autograd graph.
- Each row of a layer belongs to the sample that it is credited to. Reweighting the samples in
  one more backward pass must reweight the rows' gradients alike.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnrmt.empirical.modules.function import derivatives, noise
from nnrmt.empirical.modules.independence import agree
from nnrmt.empirical.modules.linear import linear
from nnrmt.empirical.modules.rules import RULES, Layer

_TRANSPOSES = {torch.t, Tensor.t, Tensor.T.__get__, Tensor.mT.__get__}  # type: ignore[attr-defined]
_PRODUCTS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
_QUOTIENTS = {torch.div, Tensor.div, Tensor.__truediv__}


@dataclass(frozen=True)
class Operand:
    """A tensor known to be `scale` times the parameter `name`, or times its transpose."""

    name: str
    scale: float = 1.0
    transposed: bool = False


@dataclass(frozen=True)
class Call:
    """A layer that used a followed parameter. `tap` is a zero that was added to its output."""

    layer: Layer
    weight: Operand | None
    bias: Operand | None
    tap: Tensor
    version: int  # of the input, as autograd counts changes in place

    @property
    def is_intact(self) -> bool:
        return self.layer.rows._version == self.version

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

    call: Call
    inputs: Tensor
    signals: Tensor


class Tape(TorchFunctionMode):
    """While active, records in `calls` each function with a rule that uses one of `leaves`."""

    def __init__(self, leaves: dict[str, Tensor]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        # Holding a tensor keeps its id unique, and its grad_fn tells if it was changed in place.
        self._known: dict[int, tuple[Operand, Tensor, Any]] = {
            id(leaf): (Operand(name), leaf, None) for name, leaf in leaves.items()
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        given = [*args, *kwargs.values()]
        if not any(id(arg) in self._known for arg in given) or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        if func in RULES and (output := self._record(func, args, kwargs)) is not None:
            return output
        result = func(*args, **kwargs)
        if not kwargs and (operand := self._derive(func, args)):
            self._known[id(result)] = operand, result, result.grad_fn
        return result

    def read(self, outputs: Tensor, directions: Tensor, rowwise: bool) -> list[Reading | None]:
        """For each call, the gradients of outputs · directionsᵀ, or None if they are of no use.

        `rowwise` says that the rows are already known to follow the order of the samples.
        """
        if not self.calls:
            return []
        n = len(outputs)
        weights = noise(outputs, n, len(directions))
        if not rowwise:
            probes = [_sketch(g) for g in self._backward(outputs, weights @ directions)]
        readings = []
        for index, signals in enumerate(self._signals(outputs, directions)):
            call = self.calls[index]
            inner = (
                len(signals) // n if rowwise else _stride(_sketch(signals), probes[index], weights)
            )
            readings.append(
                _by_sample(call, signals, n, inner) if inner and call.is_intact else None
            )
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
        gradients = derivatives(outputs, [call.tap for call in self.calls], cotangent)
        rows = [len(call.layer.rows) for call in self.calls]
        return [gradient.reshape(size, -1) for gradient, size in zip(gradients, rows, strict=True)]

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        if not args or args[0].numel() == 0 or id(args[0]) in self._known:
            return None
        layer = RULES[func](*args, **kwargs)
        if layer is None or layer.weight is layer.bias:
            return None
        weight, bias = self._operand(layer.weight), self._operand(layer.bias)
        followed = [operand for operand in (weight, bias) if operand]
        if not followed or (layer.kind == "scale" and any(op.transposed for op in followed)):
            return None

        def cut(arg: Any) -> Any:
            is_followed = (weight and arg is layer.weight) or (bias and arg is layer.bias)
            return arg.detach() if is_followed else arg

        run = linear if func is F.linear else func
        output = run(*map(cut, args), **{key: cut(arg) for key, arg in kwargs.items()})
        # A tap of its own keeps the gradient readable whatever is done to the output in place.
        tap = output.new_zeros(()).expand(output.shape).requires_grad_()
        self.calls.append(Call(layer, weight, bias, tap, layer.rows._version))
        return output.add_(tap)

    def _operand(self, value: Any) -> Operand | None:
        if id(value) not in self._known:
            return None
        operand, _, grad_fn = self._known[id(value)]
        return operand if value.grad_fn is grad_fn else None

    def _derive(self, func: Any, args: Any) -> Operand | None:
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


def _sketch(gradients: Tensor) -> Tensor:
    """One number for each row, so that rows can be compared in a single pass."""
    return gradients @ noise(gradients, gradients.shape[-1])


def _stride(sketch: Tensor, probe: Tensor, weights: Tensor) -> int | None:
    """The `inner` of the layout (outer, n, inner) of the rows that explains the reweighted pass.

    Those layouts cover a batch on any axis, and a batch folded together with other axes.
    """
    n, k = weights.shape
    each = 0 if len(sketch) % n else len(sketch) // n
    for inner in (size for size in range(each, 0, -1) if each % size == 0):
        expected = (sketch.view(-1, n, inner, k) * weights[:, None]).sum(3).flatten()
        # No route can cure a NaN, so it goes on to be reported with the kernel.
        if agree(probe, expected) or expected.isnan().any():
            return inner
    return None


def _by_sample(call: Call, signals: Tensor, n: int, inner: int) -> Reading:
    inputs, signals = (
        tensor.unflatten(0, (-1, n, inner)).transpose(0, 1).flatten(1, 2)
        for tensor in (call.layer.rows, signals)
    )
    return Reading(call, inputs, signals.transpose(1, 2).unflatten(3, (call.layer.channels, -1)))
