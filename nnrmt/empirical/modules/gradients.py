"""Per-sample gradients of a model, each parameter by the cheapest route that is shown to hold."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from nnrmt.empirical.modules.factors import Key, factor
from nnrmt.empirical.modules.features import Feature, Pairing, expansion, footprint
from nnrmt.empirical.modules.jacobian import Jacobians
from nnrmt.empirical.modules.joining import Collector
from nnrmt.empirical.modules.tape import Tape, Unproven
from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.tracing.function import Function
from nnrmt.tracing.independence import check_independence, refusing_a_fixed_batch, repeats

Features = dict[Key, Feature]
Result = TypeVar("Result")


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


@dataclass(eq=False)
class Block:
    """Some `rows` of the samples, and whether they have been shown to stay apart."""

    rows: slice
    samples: Samples
    is_checked: bool = False


class Gradients:
    """The features of `function`'s leaves: the `taped` ones by the tape, the rest by Jacobians.

    `layers` maps each leaf to the name of the kernel that it adds to.
    """

    def __init__(
        self, function: Function, layers: dict[str, str], taped: set[str], pairing: Pairing
    ) -> None:
        self.function, self.layers, self.taped, self.pairing = function, layers, taped, pairing
        self._jacobians = Jacobians(function, [n for n in function.leaves if n not in taped])
        self._forms: set[tuple[Key, frozenset[object]]] | None = None
        self._outputs: int | None = None

    def run(self, work: Callable[["Gradients"], Result]) -> Result:
        """`work(self)`, begun again with fewer parameters on the tape whenever it loses some."""
        try:
            return work(self)
        except Unproven as failure:
            if not failure.names & self.taped:
                raise
            taped = self.taped - failure.names
        return Gradients(self.function, self.layers, taped, self.pairing).run(work)

    def survey(self, x: Samples) -> Survey:
        """Takes sizes from three of the largest samples."""
        batch, untaped = x.probe(), self._jacobians.names
        with refusing_a_fixed_batch(self.function, x):
            tape, outputs = self._forward(batch)
            graph, is_proven = self.function.guard.bytes_a_sample, self._is_proven(outputs)
            features = self._read(tape, outputs, torch.ones_like(outputs[:1]))
            if not (is_proven and repeats(outputs, self.function(batch))):
                check_independence(self.function, batch)

        size = outputs.itemsize
        signals = sum(call.tap.numel() for call in tape.calls) * size // len(batch)
        patches = max((call.expanded for call in tape.calls), default=0) * size // len(batch)
        fixed = sum(footprint(feature)[0] for feature in features.values()) * size
        fixed += max(map(expansion, features.values()), default=0) * size
        each = sum(footprint(feature)[1] for feature in features.values()) * size
        each += sum(self.function.leaves[name].nbytes for name in untaped)
        backward = 2 * signals + 2 * each + (graph if untaped else 0)
        making = Bytes(graph + signals + patches, backward)
        return Survey(outputs.shape[1], making, Bytes(fixed, each))

    def features(self, block: Block, directions: Tensor, batch_size: int) -> Features:
        """The gradients of ⟨direction, f(sample)⟩, made `batch_size` samples at a time."""
        parts: dict[Key, Collector] = defaultdict(lambda: Collector(len(block.samples)))
        for batch in block.samples.batches(batch_size):
            for key, feature in self._of_batch(batch, directions, block.is_checked).items():
                parts[key].add(feature)
        block.is_checked = True
        return {key: parts.pop(key).joined() for key in list(parts)}

    def checked_outputs(self, batch: Batch) -> int:
        """The number of outputs, once the batch has passed every check."""
        outputs = self._forward(batch)[1]
        if not self._is_proven(outputs):
            check_independence(self.function, batch)
        return outputs.shape[1]

    def _of_batch(self, batch: Batch, directions: Tensor, is_checked: bool) -> Features:
        tape, outputs = self._forward(batch)
        is_checked = is_checked or self._is_proven(outputs)
        features = self._read(tape, outputs, directions)
        del tape, outputs
        for name, block in self._jacobians(batch, directions).items():
            features[name,] = block if self.pairing.full else block.view(len(batch), 1, -1)
        if not is_checked:
            check_independence(self.function, batch)
        return features

    def _forward(self, batch: Batch) -> tuple[Tape, Tensor]:
        with Tape(self.function, self.taped, len(batch), self.pairing.backend) as tape:
            outputs = self.function.outputs(batch)
        if used_elsewhere := self.function.reached(outputs) & self.taped:
            raise Unproven(used_elsewhere)
        self._outputs = self._outputs or outputs.shape[1]
        if outputs.shape[1] != self._outputs:
            raise InputError(
                f"The model gives {self._outputs} outputs for some samples and "
                f"{outputs.shape[1]} for others, so they cannot be paired. Pad the samples to "
                "one shape, or pool the outputs with select=."
            )
        return tape, outputs

    def _is_proven(self, outputs: Tensor) -> bool:
        return outputs in self.function.guard.rows

    def _read(self, tape: Tape, outputs: Tensor, directions: Tensor) -> Features:
        readings = tape.read(outputs, directions, self._is_proven(outputs))
        with torch.no_grad():
            features = factor(readings, self.layers, self.pairing)

        # Features from two batches can be paired only if the same kinds of layer made them.
        forms = {(key, tape.forms(key[0])) for key in features}
        if self._forms is not None and forms != self._forms:
            raise Unproven(name for key, _ in forms ^ self._forms for name in key)
        self._forms = forms
        return features
