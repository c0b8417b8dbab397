"""The features of several batches as one."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nnrmt.empirical.modules.features import Feature, Outer, whole


class Collector:
    """Joins the features of n samples as they come, so that they are never held twice."""

    def __init__(self, n: int) -> None:
        self._room: Feature | None = None
        self._n, self._filled, self._others = n, 0, list[Feature]()

    def add(self, feature: Feature) -> None:
        count = len(_arrays(feature)[0])
        if self._room is None and count < self._n:
            empty = [array.new_empty(self._n, *array.shape[1:]) for array in _arrays(feature)]
            self._room = _with_arrays(feature, empty)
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


def _arrays(feature: Feature) -> list[Tensor]:
    return [feature] if isinstance(feature, Tensor) else [feature.signals, feature.inputs]


def _with_arrays(feature: Feature, arrays: list[Tensor]) -> Feature:
    if isinstance(feature, Tensor):
        return arrays[0]
    return replace(feature, signals=arrays[0], inputs=arrays[1])


def _shapes(feature: Feature) -> tuple[torch.Size, ...]:
    return tuple(array.shape[1:] for array in _arrays(feature))
