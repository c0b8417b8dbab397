"""One pass of a model on a few samples, and the graph that it leaves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch
from nnrmt.theory.limits.graph import Node
from nnrmt.theory.limits.pooling import Pooling
from nnrmt.theory.limits.reading.book import Book, Place
from nnrmt.theory.limits.reading.layout import FEATURE, PART, flattened
from nnrmt.theory.limits.reading.operations.entrywise import require_no_padding
from nnrmt.theory.limits.reading.operations.weights import require_features
from nnrmt.theory.limits.reading.reader import Reader
from nnrmt.theory.limits.reading.values import (
    Data,
    Entries,
    Expression,
    Fixed,
    Refusal,
    Unreadable,
    Value,
)
from nnrmt.tracing.function import Function
from nnrmt.tracing.guard import describe
from nnrmt.tracing.independence import first_tensor
from nnrmt.tracing.readout import Readout
from nnrmt.tracing.selection import describe_output


@dataclass(frozen=True)
class End:
    """A tensor whose kernel is wanted: a node of one position, with a sample's `size` entries as
    its features. They hold `width` different ones."""

    node: Node
    size: int
    width: int


class Network:
    """A model as it was read on the `probe`. The book's `pooling` corrects its variances."""

    def __init__(
        self, function: Function, probe: Batch, layer: str | None, pooling: Pooling
    ) -> None:
        self.book = Book(len(probe), pooling)
        self._function, self._layer = function, layer
        self._reader = reader = Reader(self.book, self._place)
        self._features: Value | None = None
        for index, tensor in enumerate(probe.tensors):
            given = Expression(index)
            reader.bind(tensor, Data(given, given, Entries(tensor.shape)))
        for name, tensor in function.state.parameters.items():
            rate = float(name in function.leaves)
            reader.bind(tensor, Fixed(frozenset([id(tensor)]), Entries(tensor.shape), name, rate))
        self._readout = Readout(function)
        with reader, self._readout:
            self._output = function.run(probe, listener=self._listen)
        if layer == "" and (first := first_tensor(self._output)) is not None:
            self._features = reader.value(first)
        elif layer is None:
            found = self._readout.features
            self._features = reader.value(found.values) if found else self.book.latest_input

    def features(self) -> End:
        """The tensor of `empirical_ck`, or else the input of the last weights."""
        if self._features is None:
            cause = "No linear layer" if self._layer is None else f"No layer {self._layer!r}"
            raise InputError(
                f"{cause} gives a tensor in the forward pass, so there is no CK. Name a layer that "
                "runs with layer=, from model.named_modules()."
            )
        return self._end(self._features, "The layer of the CK")

    def output(self) -> End:
        if not isinstance(self._output, Tensor) or not self._output.is_floating_point():
            raise InputError(
                f"The model returns {describe_output(self._output)}, not a floating-point tensor. "
                "Pick the tensor whose kernel you want with select=."
            )
        return self._end(self._reader.value(self._output), "The model's output")

    def _end(self, value: Value, subject: str) -> End:
        if isinstance(value, Unreadable):
            raise InputError(value.reason)
        if isinstance(value, Fixed):
            raise InputError(f"{subject} does not depend on x, so it has no kernel.")
        with _said_of(subject):
            h = self.book.as_hidden(value, -1)
            require_features(h)
            require_no_padding(h)
            node, size = flattened(h, self.book.samples)
        features = PART.put(PART.of(h.labels)) | FEATURE.of(h.labels)
        return End(node, size, len(torch.unique(features)))

    def _listen(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._readout.listen(name, module, inputs, output)
        is_wanted = self._layer and module is self._function.model.get_submodule(self._layer)
        if is_wanted and (tensor := first_tensor(output)) is not None:
            self._features = self._reader.value(tensor)

    def _place(self) -> Place:
        guard = getattr(self._function, "guard", None)  # there is none while the state is copied
        name = guard.running[-1] if guard else ""
        return Place(name, describe(self._function.model, name))


@contextmanager
def _said_of(subject: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise InputError(f"{subject} {refusal}") from None
