"""The padding of a batch of sequences: which input masks it, and the batch without it."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, Samples, even_slices

_MASK = re.compile(r"mask|(.*_)?(attention|attn|input|pad|padding|src)_mask")


@dataclass(frozen=True)
class Padding:
    """The masks among a model's inputs, each with a row of 0s and 1s for every sequence.

    Attributes:
        arguments: The names of the model's positional arguments.
        marks: For the name of each mask, the value that marks a token.
    """

    arguments: Sequence[str]
    marks: Mapping[str, bool]

    @classmethod
    def of(cls, model: nn.Module, sets: Sequence[Samples]) -> "Padding | None":
        """The masks that hide some position of these samples, or None if there is none."""
        arguments = list(inspect.signature(model.forward).parameters)
        found: dict[str, list[Tensor]] = {}
        for part in (part for samples in sets for part in samples.parts):
            for name, tensor in _named(part, arguments):
                if _MASK.fullmatch(name) and tensor.ndim == 2 and tensor.eq(tensor != 0).all():
                    found.setdefault(name, []).append(tensor != 0)
        marks = {name: _mark_of_a_token(name, masks) for name, masks in found.items()}
        hiding = {
            name: mark
            for name, mark in marks.items()
            if mark is not None and any((mask != mark).any() for mask in found[name])
        }
        return cls(arguments, hiding) if hiding else None

    def tokens(self, batch: Batch) -> dict[str, Tensor]:
        """For each mask, whether each position holds a token, (n, length)."""
        named = _named(batch, self.arguments)
        return {name: (t != 0) == self.marks[name] for name, t in named if name in self.marks}

    def lengths(self, batch: Batch) -> list[tuple[int, ...]]:
        """How far each sample reaches from its first token to its last, under each mask."""
        spans = [_span(tokens)[1].tolist() for tokens in self.tokens(batch).values()]
        return list(zip(*spans, strict=True)) or [()] * len(batch)

    def trimmed(self, batch: Batch) -> Batch:
        """The batch with every sequence moved to the front, and cut after the longest.

        A model counts positions from the front, so padding on the left would shift them.
        """
        tensors, names = list(batch.tensors), [name for name, _ in _named(batch, self.arguments)]
        for mask, tokens in self.tokens(batch).items():
            (starts, lengths), width = _span(tokens), tokens.shape[1]
            columns = starts[:, None] + torch.arange(int(lengths.max()), device=tokens.device)
            rows = torch.arange(len(tokens), device=tokens.device)[:, None]
            for index, tensor in enumerate(batch.tensors):
                is_its_own = _is_decoders(names[index]) == _is_decoders(mask)
                if is_its_own and width in tensor.shape[1:]:
                    axis = tensor.shape.index(width, 1)
                    cut = tensor.movedim(axis, 1)[rows, columns % width]
                    tensors[index] = cut.movedim(1, axis).contiguous()
        return batch.with_tensors(tensors)

    def batches(self, part: Batch, size: int, is_exact: bool) -> Iterator[tuple[list[int], Batch]]:
        """Trimmed batches of similar lengths or, with `is_exact`, of one length, and their rows."""
        lengths, groups = self.lengths(part), dict[tuple[int, ...], list[int]]()
        for row in sorted(range(len(part)), key=lengths.__getitem__):
            groups.setdefault(lengths[row] if is_exact else (), []).append(row)
        for rows in groups.values():
            for some in even_slices(len(rows), size):
                yield rows[some], self.trimmed(part[rows[some]])

    def probe(self, samples: Samples) -> Batch:
        """The shortest, a middle and the longest sample of the part that has the longest."""
        part = max(samples.parts, key=lambda part: max(self.lengths(part)))
        rows = sorted(range(len(part)), key=self.lengths(part).__getitem__)
        return part[[rows[0], rows[len(rows) // 2], rows[-1]]]


def _mark_of_a_token(name: str, masks: Sequence[Tensor]) -> bool | None:
    """Whether 1 or 0 marks a token, or None for a mask that is not one of padding."""
    if name.endswith(("attention_mask", "key_padding_mask")):
        mark = name.endswith("attention_mask")
        if not all((mask == mark).any(1).all() for mask in masks):
            raise InputError(
                f"{name} hides every position of some sample, since {mark:d} marks a token in "
                "it. Drop that sample, or pass mask=False."
            )
        return mark

    def is_one_run(tokens: Tensor) -> bool:
        return bool((tokens.sum(1) == _span(tokens)[1]).all())

    marks = [mark for mark in (True, False) if all(is_one_run(mask == mark) for mask in masks)]
    if len(marks) == 2 and not all(mask[:, 0].all() for mask in masks):
        raise InputError(
            f"{name} may mark the tokens or the padding. Name it attention_mask if 1 marks a "
            "token, or key_padding_mask if 1 marks padding, or pass mask=False."
        )
    return marks[0] if marks else None


def _span(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each row's first token, and the length from there to its last."""
    starts = tokens.int().argmax(1)
    return starts, tokens.shape[1] - tokens.flip(1).int().argmax(1) - starts


def _is_decoders(name: str) -> bool:
    return name.startswith(("decoder_", "tgt"))


def _named(batch: Batch, arguments: Sequence[str]) -> list[tuple[str, Tensor]]:
    """Each of the batch's tensors, with the name of the argument or the key that holds it."""

    def walk(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor) and value.ndim:
            yield name, value
        elif isinstance(value, Mapping | tuple):
            items = value.items() if isinstance(value, Mapping) else ((name, v) for v in value)
            for key, item in items:
                yield from walk(str(key), item)

    positional = zip([*arguments, *[""] * len(batch.args)], batch.args, strict=False)
    return [pair for name, v in [*positional, *batch.kwargs.items()] for pair in walk(name, v)]
