"""Random weights, gains and biases, and sums and products of independent tensors.

A parameter's `rate` is the square of the factor by which it enters, or 0 if it does not train.
Its `classes` number the positions so that those which share its entries are equal; with None,
all do.
"""

from collections.abc import Sequence

from torch import Tensor

from nnrmt.theory.limits.graph import Marginals, Moments, Node, sharing, total
from nnrmt.theory.pairs import Tile


class Weights(Node):
    """Centred weights of variance v on F inputs, with gain = F·v and rate = F for `nn.Linear`.

    C′ = gain·C and T′ = gain·T + rate·C.
    """

    def __init__(self, h: Node, gain: float, rate: float) -> None:
        super().__init__(h)
        self.gain, self.rate, self.trains = gain, rate, h.trains or rate > 0
        self.sources, self.is_shared = frozenset([self.serial]), False
        self.centre, self.is_centred = 0.0, True

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        ((c, t, parallel),) = inputs
        return Moments(_times(c, self.gain), _tangent(t, self.gain, c, self.rate), parallel)


class Scale(Node):
    """A gain γ that is the same for all features: C′ = γ²C and T′ = γ²T + rate·C."""

    def __init__(
        self, h: Node, factor: float, rate: float = 0.0, classes: Tensor | None = None
    ) -> None:
        super().__init__(h)
        self.factor, self.rate, self.classes = factor, rate, classes
        self.is_centred, self.trains = h.is_centred, h.trains or rate > 0
        if h.centre is not None and not rate:  # a gain's gradient is the feature's own value
            self.centre = factor * h.centre

    def mean(self, known: Marginals) -> Tensor:
        return self.factor * known.mean(self.inputs[0])

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        ((c, t, parallel),) = inputs
        own = c if self.classes is None else c * sharing(tile, self.classes)
        square = self.factor**2
        return Moments(_times(c, square), _tangent(t, square, own, self.rate), parallel)


class Shift(Node):
    """A bias of mean m and variance v: C′ = C + m(μ + μ′) + m² + v, and T′ = T + rate."""

    def __init__(
        self,
        h: Node,
        offset: float,
        variance: float = 0.0,
        rate: float = 0.0,
        classes: Tensor | None = None,
    ) -> None:
        super().__init__(h)
        self.offset, self.variance, self.rate, self.classes = offset, variance, rate, classes
        self.is_centred, self.trains = h.is_centred and not offset, h.trains or rate > 0
        self.centre = None if h.centre is None else h.centre + offset
        if variance:
            self.sources, self.is_shared = h.sources | {self.serial}, False

    def mean(self, known: Marginals) -> Tensor:
        return known.mean(self.inputs[0]) + self.offset

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        ((c, t, parallel),), (h,) = inputs, self.inputs
        shared = sharing(tile, self.classes)
        if self.rate:
            t = (c.new_zeros(()).expand_as(c) if t is None else t) + self.rate * shared
        if not (self.offset or self.variance):
            return Moments(c, t, parallel)
        c = c + (self.offset**2 + self.variance * shared)
        if self.offset and not h.is_centred:
            for mean in tile.sides(known.mean(h)):
                c.add_(mean, alpha=self.offset)
        return Moments(c, t)


class Sum(Node):
    """Two independent tensors: C′ = C₁ + C₂ + μ₁μ₂′ + μ₂μ₁′ and T′ = T₁ + T₂."""

    def __init__(self, first: Node, second: Node) -> None:
        super().__init__(first, second)
        self.is_centred = first.is_centred and second.is_centred
        if first.centre is not None and second.centre is not None:
            self.centre = first.centre + second.centre

    def mean(self, known: Marginals) -> Tensor:
        return known.mean(self.inputs[0]) + known.mean(self.inputs[1])

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        first, second = inputs
        c = first.c + second.c
        if not any(node.is_centred for node in self.inputs):
            (a, a2), (b, b2) = (tile.sides(known.mean(node)) for node in self.inputs)
            c.addcmul_(a, b2).addcmul_(b, a2)
        return Moments(c, total(first.t, second.t))


class Product(Node):
    """Two independent tensors: C′ = C₁C₂ and T′ = T₁C₂ + C₁T₂."""

    def __init__(self, first: Node, second: Node) -> None:
        super().__init__(first, second)
        self.is_centred = first.is_centred or second.is_centred
        for gaussian, other in [(first, second), (second, first)]:
            if gaussian.centre == 0 and other.is_shared and not other.trains:
                self.centre = 0.0

    def mean(self, known: Marginals) -> Tensor:
        return known.mean(self.inputs[0]) * known.mean(self.inputs[1])

    def moments(self, tile: Tile, known: Marginals, inputs: Sequence[Moments]) -> Moments:
        first, second = inputs
        terms = (a.t * b.c for a, b in [(first, second), (second, first)] if a.t is not None)
        return Moments(first.c * second.c, total(*terms))


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _tangent(t: Tensor | None, gain: float, c: Tensor, rate: float) -> Tensor | None:
    """gain·T + rate·C."""
    if t is None:
        return _times(c, rate) if rate else None
    return (t * gain).add_(c, alpha=rate) if rate else _times(t, gain)
