"""The features of many layers from one pass, pooled over each sample's tokens or pixels.

Under a mask they are the features of each sequence without its padding. The sequences are moved to
the front and batched by length. If the shortest then fares otherwise than it does alone, the model
lets padding in, and only sequences of one length share a batch.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nnrmt.empirical.batch_norm import normalised_by
from nnrmt.errors import InputError
from nnrmt.numerics.checks import flag, one_of, positive
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.samples import Batch, Samples, even_slices
from nnrmt.numerics.tensors import as_float64
from nnrmt.tracing.blocks import Calls
from nnrmt.tracing.capture import Capture
from nnrmt.tracing.function import SHAPE_ERRORS, Function
from nnrmt.tracing.independence import agree, refusing_a_fixed_batch
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.padding import Padding

Pool = Literal["mean", "first", "last", "flatten"]

POOLS = "mean", "first", "last", "flatten"
_BATCHES = 8, 2048  # the fewest and the most samples in a forward pass


class Positions(NamedTuple):
    """A layer's features, (n, positions, width), and which positions are tokens, if not all."""

    values: Tensor
    tokens: Tensor | None = None

    @property
    def weights(self) -> Tensor:
        """The weight of each position in its sample's mean, (n, positions)."""
        present = torch.ones_like(self.values[..., 0]) if self.tokens is None else self.tokens
        return present.to(self.values.dtype) / present.sum(1, keepdim=True)

    def signal(self) -> tuple[Tensor, Tensor]:
        """Each sample's mean square, and the mean cosine between two of its tokens, in float64.

        The cosine is NaN for a sample with fewer than two tokens that are not 0.
        """
        values, weights = as_float64(self.values), as_float64(self.weights)
        lengths = torch.linalg.vector_norm(values, dim=2)
        present = (weights > 0) & (lengths > 0)
        sums, counts = (
            (torch.where(present, 1 / lengths, 0)[:, None] @ values)[:, 0],
            present.sum(1),
        )
        cosines = (sums.square().sum(1) - counts) / (counts * (counts - 1))
        squares = (weights * lengths.square()).sum(1) / values.shape[2]
        return squares, cosines.masked_fill(counts < 2, torch.nan)

    def pooled(self, pool: str, length: int = 0) -> Tensor:
        """A row for each sample. Flattened tokens are spread over `length` positions.

        Their scale makes the product of two rows, over its size, a mean over each one's tokens.
        """
        values, tokens = self
        if tokens is None:
            if pool in ("first", "last"):
                return values[:, 0 if pool == "first" else -1]
            return values.mean(1) if pool == "mean" else values.flatten(1)
        if pool == "mean":
            return (self.weights[:, None] @ values)[:, 0]
        if pool == "flatten":
            scaled = values * (length * self.weights[..., None]).sqrt()
            missing = max(length - values.shape[1], 0)
            return torch.nn.functional.pad(scaled, (0, 0, 0, missing)).flatten(1)
        counts = tokens.cumsum(1)
        places = (counts < (1 if pool == "first" else counts[:, -1:])).sum(1)
        return values[torch.arange(len(values), device=values.device), places]


class LayerFeatures:
    """The features h(x) of some layers, each from n samples to (n, size).

    Args:
        layers: As `Capture` names them, or a function that chooses them from the model's `Calls`.
        is_thorough: As for `Capture`.
        needs_positions: Whether a caller reads the positions, though they are flattened.

    Attributes:
        layers: Their names.
        axes: The axis of each one's features, unless they are only flattened.
        is_padded: Whether a mask hides some position.
        sizes: The number of features of each, after pooling.
        sample: The last layer's features for a few samples.
        batch: The most samples in a forward pass.
    """

    def __init__(
        self,
        function: Function,
        inputs: Inputs,
        layers: Sequence[str | None] | Callable[[Calls], Sequence[str]],
        pool: str,
        mask: bool,
        batch_statistics: bool,
        memory: float,
        is_thorough: bool = True,
        needs_positions: bool = False,
    ) -> None:
        self._pool, model = one_of("pool", pool, POOLS), function.model
        self._padding = Padding.of(model, inputs.sets) if flag("mask", mask) else None
        self.is_padded = self._padding is not None
        room = positive("memory", memory) / 4
        if flag("batch_statistics", batch_statistics):
            function = normalised_by(inputs.x, function, follow=function.attached)
        probes = [self._padding.probe(s) if self._padding else s.probe() for s in inputs.sets]
        self._is_trimmed = False
        if self._padding and _takes_any_length(function, self._padding, probes):
            self._is_trimmed, probes = True, list(map(self._padding.trimmed, probes))
        with refusing_a_fixed_batch(function, inputs.x):
            if callable(layers):
                layers = layers(Calls(model, function, probes[0]))
            self.layers: list[Any] = list(layers)
        self._capture = Capture(function, *layers, is_thorough=is_thorough)
        reads_positions = pool != "flatten" or self.is_padded or needs_positions
        self.batch, seen = _BATCHES[1], []
        for samples, probe in zip(inputs.sets, probes, strict=True):
            with refusing_a_fixed_batch(function, samples):
                blocks, each, axes = self._capture.probe(probe, reads_positions)
            seen.append(blocks)
            self.axes = axes if reads_positions else None
            self.batch = max(min(self.batch, int(room / each)), _BATCHES[0])

        self._masks: list[str | None] = [None] * len(layers)
        self._is_exact, self._lengths = False, [0] * len(layers)
        if self._padding:
            self._learn_padding(self._padding, inputs.sets, probes, seen)
        pooled = self._pooled(self._positions(probes[-1], seen[-1]))
        self.sizes, self.sample = [h.shape[1] for h in pooled], pooled[-1].detach()

    @classmethod
    def of_one(
        cls, function: Function, inputs: Inputs, layer: str | None, *options: Any
    ) -> "LayerFeatures":
        """The features of the CK: of `layer`, or of what the function's `select` takes."""
        if function.select is not None and layer:
            raise InputError(
                f"layer={layer!r} and select= both say where the features are. Pass one of them: "
                "select= takes them from what the model returns."
            )
        return cls(function, inputs, [layer if function.select is None else ""], *options)

    def __call__(
        self,
        x: Samples,
        progress: bool,
        ranks: Ranks | None = None,
        visit: Callable[[list[Positions]], object] | None = None,
    ) -> list[Tensor]:
        """The features of each layer. `visit` is shown every batch's, before they are pooled."""
        ranks, dtype = ranks or Ranks(), self._capture.function.dtype
        features = [torch.zeros(len(x), n, dtype=dtype, device=x.device) for n in self.sizes]
        rows = range(len(x))[ranks.part(len(x))]
        own = x if ranks.size == 1 else x[rows.start : rows.stop]
        with progress_bar(len(rows), "CK", "samples", progress and not ranks.rank) as bar:
            for places, batch in self._batches(own, rows.start) if rows else ():
                positions = self._positions(batch, self._capture(batch))
                if visit:
                    visit(positions)
                for whole, block in zip(features, self._pooled(positions), strict=True):
                    if block.shape[1] != whole.shape[1]:
                        raise self._unpaired(whole.shape[1], block.shape[1])
                    whole[places] = block
                bar.update(len(batch))
                ranks.check_in()
        return [ranks.sum_(whole) for whole in features]

    def _batches(self, x: Samples, start: int) -> Iterator[tuple[slice | list[int], Batch]]:
        for part in x.parts:
            if self._padding and self._is_trimmed:
                for rows, batch in self._padding.batches(part, self.batch, self._is_exact):
                    yield [start + row for row in rows], batch
            else:
                for some in even_slices(len(part), self.batch):
                    yield slice(start + some.start, start + some.stop), part[some]
            start += len(part)

    def _positions(self, batch: Batch, blocks: list[Tensor]) -> list[Positions]:
        if self.axes is None:
            return [Positions(block.reshape(len(batch), 1, -1)) for block in blocks]
        tokens, found = self._padding.tokens(batch) if self._padding else {}, []
        for block, axis, mask in zip(blocks, self.axes, self._masks, strict=True):
            moved = block.movedim(axis if -axis < block.ndim else -1, -1)
            values = moved.reshape(len(batch), -1, moved.shape[-1])
            own = tokens.get(mask or "")
            if mask and (own is None or own.shape != values.shape[:2]):  # then nothing is padded
                own = torch.ones_like(values[..., 0], dtype=torch.bool)
            found.append(Positions(values, own))
        return found

    def _pooled(self, positions: list[Positions]) -> list[Tensor]:
        return [h.pooled(self._pool, n) for h, n in zip(positions, self._lengths, strict=True)]

    def _learn_padding(
        self,
        padding: Padding,
        sets: Sequence[Samples],
        probes: list[Batch],
        blocks: list[list[Tensor]],
    ) -> None:
        """Finds the layers with a position for each token, and whether padding reaches them."""
        alone = [padding.trimmed(probe[[0]]) for probe in probes if self._is_trimmed]
        batches, blocks = probes + alone, blocks + list(map(self._capture, alone))
        counts = [[h.values.shape[1] for h in hs] for hs in map(self._positions, batches, blocks)]
        masks = list(map(padding.tokens, batches))
        for index, seen in enumerate(zip(*counts, strict=True)):
            fits = [
                name
                for name in padding.marks
                if all(m[name].shape[1] == n for m, n in zip(masks, seen, strict=True) if name in m)
            ]
            if len(fits) > 1 and not self._is_trimmed:
                raise InputError(
                    f"The positions of layer {self.layers[index]!r} may be those of "
                    f"{' or of '.join(fits)}. Pad them to different lengths, or pass mask=False."
                )
            if fits and fits[0] in padding.doubtful:
                raise InputError(
                    f"{fits[0]} may mark the tokens or the padding. Name it attention_mask if 1 "
                    "marks a token, or key_padding_mask if 1 marks padding, or pass mask=False."
                )
            if fits:
                self._masks[index] = fits[0]
                self._lengths[index] = max(*seen, padding.longest(fits[0], sets))
        pooled = [self._pooled(hs) for hs in map(self._positions, batches, blocks)]
        for probe, padded, bare in zip(probes, pooled, pooled[len(probes) :], strict=False):
            is_tested = len(padding.marks) == 1 and len(set(padding.lengths(probe))) > 1
            is_obeyed = all(agree(a[:1], b) for a, b in zip(padded, bare, strict=True))
            self._is_exact |= not (is_tested and is_obeyed)

    def _unpaired(self, size: int, other: int) -> InputError:
        remedy = "pass mask=False" if self._padding else "pad the samples to one shape"
        return InputError(
            f"A layer has {size} features for some samples and {other} for others, so they cannot "
            f"be paired. Pool them with pool= or select=, or {remedy}."
        )


def _takes_any_length(function: Function, padding: Padding, probes: list[Batch]) -> bool:
    """Whether the model runs on the shortest sequences alone. If not, its padding has to stay."""
    if not padding.padded:
        return False
    try:
        for probe in probes:
            function.run(padding.trimmed(probe[[0, 0]]))
    except SHAPE_ERRORS:
        return False
    return True
