"""Per-sample gradients of a model, each parameter by the cheapest route that is shown to hold."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from nnrmt.empirical.modules import jacobian
from nnrmt.empirical.modules.factors import Key, factor
from nnrmt.empirical.modules.features import Feature, Pairing, accumulate, concatenate, footprint
from nnrmt.empirical.modules.function import Function, noise
from nnrmt.empirical.modules.independence import (
    check_last_row,
    checked_gradient,
    gradient,
    squared_norm,
    tolerance,
)
from nnrmt.empirical.modules.tape import Tape


class Unproven(Exception):
    """The tape cannot vouch for these parameters, so the kernel must start again without it."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)


@dataclass(frozen=True)
class Bytes:
    """The memory that a sample needs, as a function of how many outputs are taken at once."""

    fixed: int
    per_output: int

    def __call__(self, outputs: int) -> int:
        return max(1, self.fixed + outputs * self.per_output)

    def outputs_in(self, room: float) -> int:
        """How many outputs fit in `room` bytes; at least one."""
        return max(1, int((room - self.fixed) / max(1, self.per_output)))


@dataclass(frozen=True)
class Survey:
    """The number of outputs, and a sample's needs while its features are made, and then held."""

    outputs: int
    making: Bytes
    holding: Bytes


class Gradients:
    """The features of `function`'s leaves: the `taped` ones by the tape, the rest by Jacobians.

    `layers` maps each leaf to the name of the kernel that it adds to.
    """

    def __init__(
        self, function: Function, layers: dict[str, str], taped: set[str], pairing: Pairing
    ) -> None:
        self.function, self.layers, self.taped, self.pairing = function, layers, taped, pairing
        self._untaped = [name for name in function.leaves if name not in taped]
        self._jacobian = jacobian.vectorised
        self._forms: set[tuple[Key, frozenset[object]]] | None = None

    def survey(self, x: Tensor) -> Survey:
        """Checks the model and the tape against autograd on three samples, and takes sizes."""
        batch = x[[0, len(x) // 2, -1]]
        with _saved_storages() as storages:
            tape, outputs = self._forward(batch)
        k = outputs.shape[1]
        features = self._read(tape, outputs, noise(outputs, k)[None])
        if not self.function.rowwise:
            self._check(batch, outputs, features)

        for parameter in self.function.copies.values():
            storages.pop(parameter.untyped_storage().data_ptr(), None)
        size = outputs.itemsize
        graph = sum(storages.values()) // len(batch)
        signals = sum(call.tap.numel() for call in tape.calls) * size // len(batch)
        rows = sum(call.layer.rows.nbytes for call in tape.calls) // len(batch)
        patches = max((call.expanded for call in tape.calls), default=0) * size // len(batch)
        fixed = sum(footprint(feature)[0] for feature in features.values()) * size
        each = sum(footprint(feature)[1] for feature in features.values()) * size
        each += sum(self.function.leaves[name].nbytes for name in self._untaped)
        backward = 2 * signals + 2 * each + (graph if self._untaped else 0)
        making = Bytes(graph + rows + signals + patches, backward)
        return Survey(k, making, Bytes(fixed + patches, each))

    def features(self, x: Tensor, directions: Tensor, batch_size: int) -> dict[Key, Feature]:
        """The gradients of ⟨direction, f(sample)⟩, made `batch_size` samples at a time."""
        parts: dict[Key, list[Feature]] = defaultdict(list)
        for batch in x.tensor_split(-(-len(x) // batch_size)):
            for key, feature in self._of_batch(batch, directions).items():
                parts[key].append(feature)
        features = {}
        for key in list(parts):
            joined = concatenate(parts.pop(key))
            if joined is None:
                raise Unproven(key)
            features[key] = joined
        return features

    def _of_batch(self, batch: Tensor, directions: Tensor) -> dict[Key, Feature]:
        tape, outputs = self._forward(batch)
        check_last_row(self.function, batch, outputs)
        features = self._read(tape, outputs, directions)
        del tape, outputs
        for name, block in self._jacobians(batch, directions).items():
            features[name,] = block if self.pairing.full else block.view(len(batch), 1, -1)
        return features

    def _forward(self, batch: Tensor) -> tuple[Tape, Tensor]:
        with Tape({name: self.function.leaves[name] for name in self.taped}) as tape:
            outputs = (
                self.function(batch) if len(batch) > 1 else self.function.alone(batch[0])[None]
            )
        if used_elsewhere := self.function.reached(outputs) & self.taped:
            raise Unproven(used_elsewhere)
        return tape, outputs

    def _read(self, tape: Tape, outputs: Tensor, directions: Tensor) -> dict[Key, Feature]:
        try:
            readings = tape.read(outputs, directions, self.function.rowwise)
        except CheckpointError:  # the recomputation happens where the tape cannot follow
            raise Unproven(self.taped) from None
        if shared := [call for call, found in zip(tape.calls, readings, strict=True) if not found]:
            raise Unproven(name for call in shared for name in call.names)
        with torch.no_grad():
            features = factor(list(filter(None, readings)), self.layers, self.pairing)

        # Features from two batches can be paired only if the same kinds of layer made them.
        forms = {(key, tape.forms(key[0])) for key in features}
        if self._forms is not None and forms != self._forms:
            raise Unproven(name for key, _ in forms ^ self._forms for name in key)
        self._forms = forms
        return features

    def _jacobians(self, batch: Tensor, directions: Tensor) -> dict[str, Tensor]:
        if not self._untaped:
            return {}
        try:
            return self._jacobian(self.function, self._untaped, batch, directions)
        except RuntimeError:
            if self._jacobian is jacobian.looped:
                raise
        self._jacobian = jacobian.looped
        return self._jacobians(batch, directions)

    def _check(self, batch: Tensor, outputs: Tensor, features: dict[Key, Feature]) -> None:
        """If the tape on a batch agrees with autograd on a sample alone, both are vindicated.

        The middle sample is taken, because coupling may run in either direction.
        """
        check_last_row(self.function, batch, outputs)
        single = self.function.alone(batch[1])
        if self._untaped or self._mismatches(features, gradient(self.function, single)):
            exact = checked_gradient(self.function, batch, 1)
            if wrong := self._mismatches(features, exact):
                raise Unproven(wrong)

    def _mismatches(self, features: dict[Key, Feature], exact: dict[str, Tensor]) -> list[str]:
        """The parameters whose gradient for the middle sample is not as long as autograd's."""
        squares = {name: squared_norm(exact[name]) for name in self.taped}
        floor = 1e-3 * sum(squares.values())  # some gradients are zero but for rounding
        wrong: list[str] = []
        for key, feature in features.items():
            diagonal = exact[key[0]].new_zeros(3, 1, 1, 1)
            accumulate(diagonal, feature, feature, replace(self.pairing, diagonal=True))
            square = sum(squares.pop(name) for name in key)
            if abs(float(diagonal[1]) - square) > 10 * tolerance(diagonal) * (square + floor):
                wrong += key
        return wrong + [name for name, square in squares.items() if square > 0]


@contextmanager
def _saved_storages() -> Iterator[dict[int, int]]:
    """The bytes, by address, that autograd keeps for the backward pass."""
    storages: dict[int, int] = {}

    def pack(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield storages
