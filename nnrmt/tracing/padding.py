"""The padding of a batch of sequences: which input masks it, and the batch without it.

A mask is known by its name. An input is padded under it if Hugging Face's names say so, or if it
holds one filler at all the hidden positions. A shape alone shows nothing, since an image or a
second sequence may have the mask's length by chance.
"""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, Samples, even_slices

_MASK = re.compile(r"(.*\.)?mask|(.*[._])?(attention|attn|input|pad|padding|src)_mask")
_STANDARD = "attention_mask", "key_padding_mask"
_OF_TOKENS = re.compile(r"(.*)(input_ids|inputs_embeds|position_ids|token_type_ids)")

Named = dict[str, Tensor]  # a batch's tensors, in its order


@dataclass(frozen=True)
class Padding:
    """The masks among a model's inputs, each with a row of 0s and 1s for every sequence.

    Attributes:
        arguments: The names of the model's positional arguments.
        marks: For the name of each mask, the value that marks a token.
        padded: For each padded input, its mask and its axis of positions. It is empty if the
            padding cannot be cut off safely.
        doubtful: The masks in which either value may mark a token.
    """

    arguments: Sequence[str]
    marks: Mapping[str, bool]
    padded: Mapping[str, tuple[str, int]]
    doubtful: Sequence[str]

    @classmethod
    def of(cls, model: nn.Module, sets: Sequence[Samples]) -> "Padding | None":
        """The masks that hide some position of these samples, or None if there is none."""
        arguments = list(inspect.signature(model.forward).parameters)
        parts = [_named(part, arguments) for samples in sets for part in samples.parts]
        marks, doubtful = {}, []
        for name in filter(_MASK.fullmatch, {name: None for part in parts for name in part}):
            masked = [part for part in parts if name in part]
            found = _marks_of_a_token(name, masked)
            if found and any((part[name] != found[0]).any() for part in masked):
                marks[name] = found[0]
                doubtful += [name] * (len(found) > 1)
        if not marks:
            return None
        return cls(arguments, marks, {} if doubtful else _padded_inputs(parts, marks), doubtful)

    def tokens(self, batch: Batch) -> Named:
        """For each mask, whether each position holds a token, (n, length)."""
        named = _named(batch, self.arguments)
        return {name: named[name] == mark for name, mark in self.marks.items() if name in named}

    def lengths(self, batch: Batch) -> list[tuple[int, ...]]:
        """How far each sample reaches from its first token to its last, under each mask."""
        spans = [_span(tokens)[1].tolist() for tokens in self.tokens(batch).values()]
        return list(zip(*spans, strict=True)) or [()] * len(batch)

    def longest(self, mask: str, sets: Sequence[Samples]) -> int:
        """The greatest of those lengths under one mask."""
        masks = [self.tokens(part).get(mask) for samples in sets for part in samples.parts]
        return max(int(_span(tokens)[1].max()) for tokens in masks if tokens is not None)

    def trimmed(self, batch: Batch) -> Batch:
        """The batch with every sequence moved to the front, and cut after the longest.

        A model counts positions from the front, so padding on the left would shift them.
        """
        named = _named(batch, self.arguments)
        for mask, tokens in self.tokens(batch).items():
            (starts, lengths), width = _span(tokens), tokens.shape[1]
            columns = starts[:, None] + torch.arange(int(lengths.max()), device=tokens.device)
            rows = torch.arange(len(tokens), device=tokens.device)[:, None]
            for name, (owner, axis) in self.padded.items():
                if owner == mask and name in named:
                    cut = named[name].movedim(axis, 1)[rows, columns % width]
                    named[name] = cut.movedim(1, axis).contiguous()
        return batch.with_tensors(list(named.values()))

    def batches(self, part: Batch, size: int, is_exact: bool) -> Iterator[tuple[list[int], Batch]]:
        """Trimmed batches of similar lengths or, with `is_exact`, of one length, and their rows."""
        lengths, groups = self.lengths(part), dict[tuple[int, ...], list[int]]()
        for row in sorted(range(len(part)), key=lengths.__getitem__):
            groups.setdefault(lengths[row] if is_exact else (), []).append(row)
        for rows in groups.values():
            for some in even_slices(len(rows), size):
                yield rows[some], self.trimmed(part[rows[some]])

    def probe(self, samples: Samples) -> Batch:
        """A short, a middle and the longest sample of the part that has the longest.

        The first is the shortest of those whose lengths tell the masks apart best.
        """
        part = max(samples.parts, key=lambda part: max(self.lengths(part)))
        lengths = self.lengths(part)
        rows = sorted(range(len(part)), key=lengths.__getitem__)
        first = max(rows, key=lambda row: len(set(lengths[row])))
        return part[[first, rows[len(rows) // 2], rows[-1]]]


def _marks_of_a_token(name: str, parts: Sequence[Named]) -> list[bool]:
    """The values that may mark a token, of which there is none if the mask is not of padding."""
    masks = [part[name] for part in parts]
    if not all(mask.ndim == 2 and mask.eq(mask != 0).all() for mask in masks):
        return []
    if name.endswith(_STANDARD):
        mark = name.endswith("attention_mask")
        if not all((mask == mark).any(1).all() for mask in masks):
            raise InputError(
                f"{name} hides every position of some sample, since {mark:d} marks a token in "
                "it. Drop that sample, or pass mask=False."
            )
        return [mark]
    marks = [mark for mark in (True, False) if all(_is_flush(mask == mark) for mask in masks)]
    others = [n for n, t in parts[0].items() if n != name and not _is_uniform(t.flatten())]
    filled = [m for m in marks if any(_filled_axes(other, name, m, parts) for other in others)]
    marks = filled or marks
    return marks[:1] if all(mask[:, 0].all() for mask in masks) else marks


def _padded_inputs(parts: Sequence[Named], marks: Mapping[str, bool]) -> dict[str, tuple[str, int]]:
    """Each padded input with its mask and its axis, if every mask has one and all can move."""
    inputs, padded = {n: t for part in parts for n, t in part.items() if n not in marks}, {}
    for name in inputs:
        words = _OF_TOKENS.fullmatch(name)
        own = f"{words[1]}attention_mask" if words else ""
        if own in marks or own in inputs:
            found = [(own, 1)] if own in marks and 1 in _axes(name, own, parts) else []
        else:
            found = [(m, axis) for m in marks for axis in _filled_axes(name, m, marks[m], parts)]
        if len({mask for mask, _ in found}) == 1:
            padded[name] = found[0]
    for mask in marks:
        if all(_is_uniform(inputs[name].flatten()) for name in padded if padded[name][0] == mask):
            # Without a filler, a lone mask of a standard name goes with the first input that fits.
            fits = [(name, axis) for name in inputs for axis in _axes(name, mask, parts)]
            if not (fits and len(marks) == 1 and mask.endswith(_STANDARD)):
                return {}
            padded[fits[0][0]] = mask, fits[0][1]
    moves = any((p[m][:, 0] != mark).any() for m, mark in marks.items() for p in parts if m in p)
    indices = [n for n, t in inputs.items() if t.shape[1:].numel() == 1 and t.dtype == torch.long]
    if moves and any("label" not in name and name not in padded for name in indices):
        return {}  # such an input may point to a position
    return padded | {mask: (mask, 1) for mask in marks}


def _axes(name: str, mask: str, parts: Sequence[Named]) -> list[int]:
    """The axes of an input that are always as long as the mask."""
    pairs = [(part[name], part[mask].shape[1]) for part in parts if name in part and mask in part]
    if not pairs or _is_decoders(name) != _is_decoders(mask):
        return []
    axes = range(1, min(tensor.ndim for tensor, _ in pairs))
    return [axis for axis in axes if all(t.shape[axis] == length for t, length in pairs)]


def _filled_axes(name: str, mask: str, mark: bool, parts: Sequence[Named]) -> list[int]:
    """Those of these axes along which the input holds one filler wherever the mask hides it."""
    pairs = [(part[name], part[mask] != mark) for part in parts if name in part and mask in part]
    return [
        axis
        for axis in _axes(name, mask, parts)
        if all(_is_uniform(tensor.movedim(axis, 1)[hidden]) for tensor, hidden in pairs)
    ]


def _is_uniform(rows: Tensor) -> bool:
    return bool((rows == rows[:1]).all())


def _is_flush(tokens: Tensor) -> bool:
    """Whether each row's tokens are one run, and all begin at the front or all end at the back."""
    is_one_run = (tokens.sum(1) == _span(tokens)[1]).all()
    return bool(is_one_run and (tokens[:, 0].all() or tokens[:, -1].all()))


def _span(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each row's first token, and the length from there to its last."""
    starts = tokens.int().argmax(1)
    return starts, tokens.shape[1] - tokens.flip(1).int().argmax(1) - starts


def _is_decoders(name: str) -> bool:
    return name.rpartition(".")[2].startswith(("decoder_", "tgt"))


def _named(batch: Batch, arguments: Sequence[str]) -> Named:
    """Each of the batch's tensors by its argument, and then its keys, as in "query.input_ids"."""

    def walk(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor) and value.ndim:
            yield name, value
        elif isinstance(value, Mapping | tuple | list):
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from walk(f"{name}.{key}", item)

    names = [*arguments, *map(str, range(len(batch.args)))]
    given = [*zip(names, batch.args, strict=False), *batch.kwargs.items()]
    return dict(pair for name, value in given for pair in walk(name, value))
