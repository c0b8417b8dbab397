"""Per-sample gradients of a parameter, whole or factored, and their products.

The gradients of n samples are a feature, of shape (n, r, ...), and two features give a kernel of
shape (n, r, n2, r). For the full kernel r is the number of outputs. For their sum r = 1, with the
outputs laid side by side. A weight's gradient is a sum of outer products d aᵀ, of a layer's output
gradients and its inputs, and in that form its kernel is (AAᵀ) ⊙ (DDᵀ).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.numerics.products import Operand, leaf_size, lower_tiles, products_for, resolve_backend
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.tensors import CPU, empty

_WORTH_A_BACKEND = 2**21  # multiply-adds in one product
Tile = tuple[slice, slice]

# An elementwise pass over memory costs about as much as this many multiply-adds in a GEMM.
_PASS = 32


def inner(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """The product a bᵀ, on the CPU back end that the caller chooses if it is large.

    oneDNN reads `b` as it lies, by rows or by columns, but `a` only by rows.
    """
    if not _takes_onednn(a, b, backend):
        return a @ b.T
    return products_for("float32", a.device, "onednn").multiply(Operand(a), Operand(b))


def _each_inner(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """The product a[i] b[i]ᵀ for each i. oneDNN takes them one at a time."""
    if not _takes_onednn(a[0], b[0], backend):
        return a @ b.mT
    out = empty((*a.shape[:2], b.shape[1]), like=a)
    for product, left, right in zip(out, a, b, strict=True):
        product.copy_(inner(left, right, backend))
    return out


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str) -> Tensor:
    """`F.linear`. With a constant weight, its products both ways may take the back end."""
    is_plain = input.ndim > 1 and weight.ndim == 2 and not weight.requires_grad
    if not (is_plain and _takes_onednn(input, weight, backend)):
        return F.linear(input, weight, bias)
    output = _ConstantWeight.apply(input, weight, backend)
    return output if bias is None else output.add_(bias)


def _takes_onednn(a: Tensor, b: Tensor, backend: str) -> bool:
    is_large = a.is_cpu and a.numel() * len(b) >= _WORTH_A_BACKEND
    is_dense = a.is_contiguous() and (b.is_contiguous() or b.T.is_contiguous())
    is_float32 = a.dtype == b.dtype == torch.float32
    return is_large and is_dense and is_float32 and resolve_backend(backend) == "onednn"


class _ConstantWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.backend = backend
        return inner(input, weight, backend).detach()  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return inner(gradient, weight.T, ctx.backend), None, None


@dataclass(frozen=True)
class Pairing:
    """Which inner products are wanted, and how many bytes their temporaries may take."""

    full: bool
    diagonal: bool
    partners: int  # how many samples each sample meets
    workspace: int
    backend: str

    def gram(self, a: Tensor, b: Tensor) -> Tensor:
        """(n, s, F), (m, t, F) -> (n, s, m, t), or (n, s, 1, t) for the diagonal."""
        if self.diagonal:
            return (a @ b.mT).unsqueeze(2)
        product = inner(a.flatten(0, 1), b.flatten(0, 1), self.backend)
        return product.view(*a.shape[:2], *b.shape[:2])

    def tiles(self, kernel: Tensor, r: int, row_bytes: int, lower: bool) -> Iterator[Tile]:
        """Rows and columns of the tiles that cover a block of the kernel, or its lower triangle."""
        height, cover = max(1, self.workspace // row_bytes), [(slice(0, len(kernel)), slice(None))]
        if lower and not self.diagonal:
            leaf = max(leaf_size(kernel.device) // r, 1)
            cover = list(lower_tiles(0, len(kernel), leaf, panel=max(leaf // 8, 1)))
        for some, columns in cover:
            for start in range(some.start, some.stop, height):
                rows = slice(start, min(start + height, some.stop))
                yield rows, rows if self.diagonal else columns


@dataclass(frozen=True)
class Outer:
    """The gradient Σ_t d_t a_tᵀ of a weight that a sample meets at T positions.

    `signals` holds the d_t, (n, r, T, O). `expand(inputs)` gives the a_t, (n, T, I), which for a
    convolution take many times the room of `inputs`. Without `expand` they are one-hot, and
    `inputs` holds their indices, (n, T).
    """

    signals: Tensor
    inputs: Tensor
    width: int  # I
    expand: Callable[[Tensor], Tensor] | None

    def activations(self) -> Tensor:
        return self.expand(self.inputs) if self.expand else self.inputs

    def padded(self, positions: int) -> "Outer":
        margin = 0, 0, 0, positions - self.signals.shape[2]
        inputs = F.pad(self.activations(), margin if self.expand else margin[2:])
        return Outer(F.pad(self.signals, margin), inputs, self.width, self.expand and as_they_are)

    def multiplied(
        self, activations: Tensor, backend: str, channels: slice = slice(None)
    ) -> Tensor:
        """The gradient itself, (n, r, O, I), or some of its O channels."""
        signals = self.signals[..., channels].mT
        n, r, height, positions = signals.shape
        if self.expand:
            products = _each_inner(signals.reshape(n, -1, positions), activations.mT, backend)
            return products.view(n, r, height, -1)
        table = signals.new_zeros(n, r, height, self.width)
        return table.scatter_add_(3, activations[:, None, None].expand_as(signals), signals)

    def prefers_factors(self, pairing: Pairing) -> bool:
        """Whether (AAᵀ) ⊙ (DDᵀ) costs less than the gradients and their Gram matrix."""
        _, r, positions, height = self.signals.shape
        overlap = self.width if self.expand else _PASS
        factored = positions**2 * (overlap + r * r * (height + _PASS))
        building = (positions if self.expand else 0) + _PASS
        whole = r * height * self.width * (r + building / pairing.partners)
        return positions == 1 or factored < whole


Feature = Tensor | Outer  # a tensor is the gradients themselves, (n, r, P)


def whole(feature: Feature, backend: str = "torch") -> Tensor:
    if isinstance(feature, Tensor):
        return feature
    return feature.multiplied(feature.activations(), backend).flatten(2)


def compact(feature: Outer, pairing: Pairing) -> Feature:
    """The form in which to hold a gradient: factors, if they save either time or much room."""
    _, r, _, height = feature.signals.shape
    is_small = 2 * sum(footprint(feature)) < r * height * feature.width
    return (
        feature if is_small or feature.prefers_factors(pairing) else whole(feature, pairing.backend)
    )


def footprint(feature: Feature) -> tuple[int, int]:
    """The numbers in a sample's feature: those that all outputs share, and the rest."""
    if isinstance(feature, Tensor):
        return 0, feature[0].numel()
    return feature.inputs[0].numel(), feature.signals[0].numel()


def expansion(feature: Feature) -> int:
    """The numbers that a sample's inputs take for a while, when its feature is multiplied."""
    if isinstance(feature, Tensor) or not feature.expand:
        return 0
    return feature.signals.shape[2] * feature.width


def as_they_are(activations: Tensor) -> Tensor:
    return activations


def accumulate(kernel: Tensor, left: Feature, right: Feature, pairing: Pairing) -> None:
    """kernel += ⟨left, right⟩. If they are one object, only the lower triangle is complete."""
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        _add_whole(kernel, whole(left), whole(right), pairing)
        return
    a = left.activations()
    b = a if right is left else right.activations()
    if left.prefers_factors(pairing):
        _add_factored(kernel, (a, left.signals), (b, right.signals), pairing)
        return
    n, r, _, height = left.signals.shape
    step = max(1, pairing.workspace // ((n + len(b)) * r * left.width * kernel.itemsize))
    for start in range(0, height, step):
        channels = slice(start, start + step)
        u = left.multiplied(a, pairing.backend, channels).flatten(2)
        v = u if right is left else right.multiplied(b, pairing.backend, channels).flatten(2)
        _add_whole(kernel, u, v, pairing)


def _add_whole(kernel: Tensor, u: Tensor, v: Tensor, pairing: Pairing) -> None:
    for rows, columns in pairing.tiles(kernel, u.shape[1], kernel[0].nbytes, u is v):
        target = kernel[rows] if pairing.diagonal else kernel[rows, :, columns]
        target += pairing.gram(u[rows], v[columns])


def _add_factored(
    kernel: Tensor, left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor], pairing: Pairing
) -> None:
    """kernel[i, c, j, e] += Σ_ts ⟨a_it, b_js⟩ ⟨d_ict, g_jes⟩."""
    (a, d), (b, g) = left, right
    (_, r, t, _), s = d.shape, g.shape[2]
    for rows, columns in pairing.tiles(kernel, r * t, 2 * t * s * kernel[0].nbytes, d is g):
        if a.is_floating_point():
            overlap = pairing.gram(a[rows], b[columns])
        else:
            overlap = a[rows, :, None, None] == (
                b[rows, None, None] if pairing.diagonal else b[columns]
            )
        product = pairing.gram(d[rows].flatten(1, 2), g[columns].flatten(1, 2))
        product, overlap = product.view(len(product), r, t, -1, r, s), overlap[:, None, :, :, None]
        target = kernel[rows] if pairing.diagonal else kernel[rows, :, columns]
        if t * s > 1:
            target += product.mul_(overlap).sum((2, 5))
        else:
            target.addcmul_(product[:, :, 0, :, :, 0], overlap[:, :, 0, :, :, 0])


class Collector:
    """Joins the features of n samples as they come, so that they are never held twice."""

    def __init__(self, n: int) -> None:
        self._room: Feature | None = None
        self._n, self._filled, self._others = n, 0, list[Feature]()

    def add(self, feature: Feature) -> None:
        count = len(_arrays(feature)[0])
        if self._room is None and count < self._n:
            rooms = [empty((self._n, *array.shape[1:]), array) for array in _arrays(feature)]
            self._room = _with_arrays(feature, rooms)
        if self._room is None or self._others or _shapes(self._room) != _shapes(feature):
            self._others.append(feature)
            return
        for room, array in zip(_arrays(self._room), _arrays(feature), strict=True):
            room[self._filled : self._filled + count] = array
        self._filled += count

    def joined(self) -> Feature:
        first = [] if self._room is None else [take(self._room, slice(self._filled))]
        return concatenate(first + self._others)


def concatenate(parts: Sequence[Feature]) -> Feature:
    """The features of several batches as one. Shorter samples get positions with no signal."""
    outers = [part for part in parts if isinstance(part, Outer)]
    if len(parts) == 1:
        return parts[0]
    if len(outers) < len(parts):
        return torch.cat([whole(part) for part in parts])
    if len(set(map(_shapes, outers))) > 1:
        longest = max(part.signals.shape[2] for part in outers)
        outers = [part.padded(longest) for part in outers]
    return _with_arrays(outers[0], list(map(torch.cat, zip(*map(_arrays, outers), strict=True))))


def take(feature: Feature, rows: Tensor | slice) -> Feature:
    return _with_arrays(feature, [array[rows].contiguous() for array in _arrays(feature)])


def passed_on(feature: Feature, ranks: Ranks, step: int) -> Feature:
    """The same parameter's feature on the rank `step` places after this one."""
    if step == 0:
        return feature
    shapes = set(ranks.gather(_shapes(feature)))
    if len(shapes) > 1:  # the ranks' samples differ in size
        feature = _expanded(feature) if len(set(map(len, shapes))) == 1 else whole(feature)
    return _with_arrays(feature, [ranks.shift(array, step) for array in _arrays(feature)])


def gathered(parts: list[Feature], ranks: Ranks, device: torch.device) -> Feature:
    """The features in all the ranks' `parts`, as one. Some ranks may have none."""

    def moved(feature: Feature, device: torch.device) -> Feature:
        return _with_arrays(feature, [array.to(device) for array in _arrays(feature)])

    if ranks.size > 1:
        found = ranks.gather([moved(_expanded(part), CPU) for part in parts])
        parts = [moved(part, device) for some in found for part in some]
    return concatenate(parts)


def _expanded(feature: Feature) -> Feature:
    """The feature in a form that does not depend on the layer which made it."""
    if isinstance(feature, Tensor) or not feature.expand:
        return feature
    return replace(feature, inputs=feature.activations(), expand=as_they_are)


def _arrays(feature: Feature) -> list[Tensor]:
    return [feature] if isinstance(feature, Tensor) else [feature.signals, feature.inputs]


def _with_arrays(feature: Feature, arrays: list[Tensor]) -> Feature:
    if isinstance(feature, Tensor):
        return arrays[0]
    return replace(feature, signals=arrays[0], inputs=arrays[1])


def _shapes(feature: Feature) -> tuple[torch.Size, ...]:
    return tuple(array.shape[1:] for array in _arrays(feature))


def pull(feature: Feature, vectors: Tensor, backend: str) -> Tensor:
    """vectors @ F, (m, n) -> (m, P), where the rows of F are the gradients. F is never formed."""
    if isinstance(feature, Tensor):
        return inner(vectors.contiguous(), feature[:, 0].T, backend)
    signals = _channels_first(feature)
    weighted = signals.new_empty(len(vectors), *signals.shape)  # by rows, as the back end needs
    weighted = torch.mul(signals, vectors[:, None, :, None], out=weighted).flatten(2).flatten(0, 1)
    inputs = feature.activations().flatten(0, 1)
    if feature.expand:
        return inner(weighted, inputs.T, backend).view(len(vectors), -1)
    table = weighted.new_zeros(len(weighted), feature.width)
    return table.index_add_(1, inputs, weighted).view(len(vectors), -1)


def push(feature: Feature, tangents: Tensor, backend: str) -> Tensor:
    """tangents @ Fᵀ, (m, P) -> (m, n), where the rows of F are the gradients."""
    if isinstance(feature, Tensor):
        return inner(tangents, feature[:, 0], backend)
    signals, inputs = _channels_first(feature), feature.activations().flatten(0, 1)
    weights = tangents.reshape(-1, feature.width)
    changes = inner(weights, inputs, backend) if feature.expand else weights[:, inputs]
    return changes.view(-1, *signals.shape).mul_(signals).sum((1, 3))


def laid_out(feature: Feature) -> Feature:
    """A feature with its memory in the order in which `pull` and `push` read it."""
    if isinstance(feature, Tensor):
        return feature
    signals = _channels_first(feature).contiguous()
    return replace(feature, signals=signals.permute(1, 2, 0)[:, None])


def width_of(feature: Feature) -> int:
    """The length P of a sample's gradient."""
    if isinstance(feature, Tensor):
        return feature.shape[2]
    return feature.signals.shape[3] * feature.width


def _channels_first(feature: Outer) -> Tensor:
    """The signals as (O, n, T)."""
    return feature.signals[:, 0].permute(2, 0, 1)
