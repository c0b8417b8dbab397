"""What the tape records of a layer, and what it reads from it."""

from dataclasses import dataclass

from torch import Tensor

from nnrmt.empirical.modules.rules import Layer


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
