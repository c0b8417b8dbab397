"""Per-sample gradients of a model, each parameter by the cheapest route that is shown to hold."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.empirical.factors import (
    Collector,
    Feature,
    Outer,
    Pairing,
    as_they_are,
    compact,
    expansion,
    footprint,
    whole,
)
from nnrmt.empirical.rules import LayerCall
from nnrmt.empirical.tape import Reading, ScaledParameter, Tape, Unproven
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import reuse_freed_memory
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.tracing.function import Function
from nnrmt.tracing.independence import check_independence, refusing_a_fixed_batch, repeats
from nnrmt.tracing.switches import plain_attention

Key = tuple[str, ...]  # the parameters that share a feature: one, or a weight and its bias
KeyedFeatures = dict[Key, Feature]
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
    """The per-sample gradients of `function`'s leaves, by the tape or else by Jacobians.

    Args:
        layers: Maps each leaf to the name of the kernel that it adds to.
        use_tape: Whether to try the tape at all.
        ranks: The processes that share the samples. They all take the same routes.
        unfactored: The leaves whose gradients must come whole, in the order of their entries.

    Attributes:
        taped: The leaves for which the tape has not failed yet.
    """

    def __init__(
        self,
        function: Function,
        layers: dict[str, str],
        use_tape: bool,
        pairing: Pairing,
        ranks: Ranks,
        unfactored: Collection[str] = (),
    ) -> None:
        self.function, self.layers, self.pairing, self.ranks = function, layers, pairing, ranks
        self._unfactored = unfactored
        self._outputs: int | None = None
        reuse_freed_memory()
        self._route(set(function.leaves) if use_tape else set())

    def _route(self, taped: set[str]) -> None:
        untaped = [name for name in self.function.leaves if name not in taped]
        self.taped, self._jacobians = taped, Jacobians(self.function, untaped)
        self._forms: set[tuple[Key, frozenset[object]]] | None = None

    def run(self, work: Callable[["Gradients"], Result]) -> Result:
        """`work(self)`, begun again with fewer parameters on the tape whenever it loses some."""
        while True:
            try:
                return work(self)
            except Unproven as failure:
                if not failure.names & self.taped:
                    raise
                self._route(self.taped - failure.names)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A context for making features, after which all ranks have lost what any of them has."""
        lost: set[str] = set()
        try:
            yield
        except Unproven as failure:
            lost = failure.names
        if lost := set().union(*self.ranks.gather(lost)):
            raise Unproven(lost)

    def survey(self, x: Samples) -> Survey:
        """Checks the model on three of the largest samples, and takes its sizes from them."""
        batch, untaped = x.probe(), self._jacobians.names
        with refusing_a_fixed_batch(self.function, x):
            tape, outputs = self._forward(batch)
            graph, is_proven = self.function.guard.bytes_a_sample, self._is_proven(outputs)
            features = self._read(tape, outputs, torch.ones_like(outputs[:1]))
            if not (is_proven and repeats(outputs, self.function(batch))):
                check_independence(self.function, batch)
        self.ranks.agree_closely("the model's outputs", outputs)

        size = outputs.itemsize
        if untaped:  # Jacobians hold the scores of attention, and their softmax
            graph += 2 * self.function.guard.scores_a_sample * size
        signals = sum(call.tap.numel() for call in tape.calls) * size // len(batch)
        patches = max((call.expanded for call in tape.calls), default=0) * size // len(batch)
        fixed = sum(footprint(feature)[0] for feature in features.values()) * size
        fixed += max(map(expansion, features.values()), default=0) * size
        each = sum(footprint(feature)[1] for feature in features.values()) * size
        each += sum(self.function.leaves[name].nbytes for name in untaped)
        backward = 2 * signals + 2 * each + (graph if untaped else 0)
        making = Bytes(graph + signals + patches, backward)
        return Survey(outputs.shape[1], making, Bytes(fixed, each))

    def features(self, block: Block, directions: Tensor, batch_size: int) -> KeyedFeatures:
        """The gradients of ⟨direction, f(sample)⟩, made `batch_size` samples at a time."""
        parts: dict[Key, Collector] = defaultdict(lambda: Collector(len(block.samples)))
        for batch in block.samples.batches(batch_size):
            for key, feature in self.of_batch(batch, directions, block.is_checked).items():
                parts[key].add(feature)
            self.ranks.check_in()
        block.is_checked = True
        return {key: parts.pop(key).joined() for key in list(parts)}

    def checked_outputs(self, batch: Batch) -> int:
        """The number of outputs, once the batch has passed every check."""
        outputs = self._forward(batch)[1]
        if not self._is_proven(outputs):
            check_independence(self.function, batch)
        return outputs.shape[1]

    def of_batch(self, batch: Batch, directions: Tensor, is_checked: bool) -> KeyedFeatures:
        """The features of one batch, which is tested for coupling unless it `is_checked`."""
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

    def _read(self, tape: Tape, outputs: Tensor, directions: Tensor) -> KeyedFeatures:
        readings = tape.read(outputs, directions, self._is_proven(outputs))
        with torch.no_grad():
            features = _features_of(readings, self.layers, self.pairing, self._unfactored)

        # Features from two batches can be paired only if the same kinds of layer made them.
        forms = {(key, tape.forms(key[0])) for key in features}
        if self._forms is not None and forms != self._forms:
            raise Unproven(name for key, _ in forms ^ self._forms for name in key)
        self._forms = forms
        return features


class Jacobians:
    """∇θ ⟨direction, f(sample)⟩ for each of the parameters `names`, (n, k, P).

    Unless the function is attached, it must have run on the batch last, so that its guard tells
    what the model does.
    """

    def __init__(self, function: Function, names: list[str]) -> None:
        self.function, self.names, self._needs_loops = function, names, False

    def __call__(self, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        if not self.names:
            return {}
        # Under vmap no sample requires grad, and a layer norm's second derivatives are wrong.
        self._needs_loops |= self.function.attached or self.function.guard.differentiates
        if not self._needs_loops:
            try:
                return self._vectorised(batch, directions)
            except RuntimeError:  # vmap rejects RNNs, and control flow that reads the data
                self._needs_loops = True
        return self._looped(batch, directions)

    def _vectorised(self, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        function = self.function
        constants = {name: value.detach() for name, value in function.state.parameters.items()}

        def jacobian(tensors: list[Tensor]) -> dict[str, Tensor]:
            sample = batch.with_tensors([tensor[None] for tensor in tensors])
            pullback = torch.func.vjp(
                lambda values: function.outputs(sample, constants | values)[0],
                {name: constants[name] for name in self.names},
            )[1]
            return torch.vmap(pullback)(directions)[0]

        with torch.no_grad(), plain_attention(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            gradients = torch.vmap(jacobian)(batch.tensors)
        shape = len(batch), len(directions), -1
        return {name: gradient.reshape(shape).contiguous() for name, gradient in gradients.items()}

    def _looped(self, batch: Batch, directions: Tensor) -> dict[str, Tensor]:
        function = self.function
        leaves = [function.leaves[name] for name in self.names]
        blocks = [leaf.new_empty(len(batch), len(directions), leaf.numel()) for leaf in leaves]
        for i in range(len(batch)):
            output = function.outputs(batch[i : i + 1])[0]
            for c, direction in enumerate(directions):
                gradients = function.derivatives(output, leaves, direction)
                for block, gradient in zip(blocks, gradients, strict=True):
                    block[i, c] = gradient.flatten()
        return dict(zip(self.names, blocks, strict=True))


def _features_of(
    readings: list[Reading], layers: dict[str, str], pairing: Pairing, unfactored: Collection[str]
) -> KeyedFeatures:
    """The features of the parameters in `readings`. `layers` tells which may share one."""
    uses: dict[str, list[tuple[Reading, ScaledParameter]]] = defaultdict(list)
    for reading in readings:
        for operand in filter(None, (reading.call.weight, reading.call.bias)):
            uses[operand.name].append((reading, operand))

    features: dict[Key, Feature] = {}
    for reading in readings:
        # A bias is a weight on a constant input, so the two can share the Gram matrix DDᵀ.
        weight, bias, names = reading.call.weight, reading.call.bias, reading.call.names
        rows, positions = reading.signals.shape[2::2]
        is_once = rows == positions == 1 and all(len(uses[name]) == 1 for name in names)
        if (
            weight
            and bias
            and is_once
            and not any(name in unfactored for name in names)
            and _is_outer(reading, weight)
            and layers[weight.name] == layers[bias.name]
        ):
            features[names] = _outer(reading, weight.scale, bias.scale, pairing.full)
    shared = {name for key in features for name in key}
    for name in uses:
        if name not in shared:
            features[name,] = _sum_of_uses(uses[name], pairing, name in unfactored)
    return features


def _sum_of_uses(
    uses: list[tuple[Reading, ScaledParameter]], pairing: Pairing, is_whole: bool
) -> Feature:
    """A reused weight has the sum of its uses' gradients, which is one use at more positions."""
    forms = {(r.call.layer.kind, _is_transposed(r, op), _is_outer(r, op)) for r, op in uses}
    if is_whole or len(forms) > 1 or not _is_outer(*uses[0]):
        gradients = [_gradient(reading, operand) for reading, operand in uses]
        total = sum(gradients[1:], gradients[0]).contiguous()
        return total if pairing.full else total.view(len(total), 1, -1)
    first, *others = [_outer(reading, op.scale, None, pairing.full) for reading, op in uses]
    if others:
        first = replace(
            first,
            signals=torch.cat([outer.signals for outer in (first, *others)], 2),
            inputs=torch.cat([outer.activations() for outer in (first, *others)], 1),
            expand=first.expand and as_they_are,
        )
    return compact(first, pairing)


def _is_outer(reading: Reading, operand: ScaledParameter) -> bool:
    layer = reading.call.layer
    return operand is reading.call.weight and layer.kind != "scale" and layer.groups == 1


def _is_transposed(reading: Reading, operand: ScaledParameter) -> bool:
    return reading.call.layer.transposed != operand.transposed


def _outer(reading: Reading, scale: float, constant: float | None, full: bool) -> Outer:
    layer, inputs = reading.call.layer, reading.inputs
    signals = reading.signals.mT  # (n, k, rows, S, O)
    if layer.padding_idx is not None:
        signals = signals * (inputs != layer.padding_idx)[:, None, :, None, None]
    if scale != 1 and constant is None:
        signals = signals * scale
    signals = signals.flatten(2, 3)
    signals = signals.contiguous() if full else signals.transpose(1, 2).flatten(2)[:, None]
    assert layer.weight is not None
    width = layer.weight.numel() // layer.channels
    if layer.kind == "lookup":
        return Outer(signals, inputs, width, None)
    expand = partial(_activations, replace(layer, rows=layer.rows.new_empty(0)))
    if constant is None:
        return Outer(signals, inputs, width, expand)
    inputs = F.pad(expand(inputs) * scale if scale != 1 else expand(inputs), (0, 1), value=constant)
    return Outer(signals, inputs, width + 1, as_they_are)


def _activations(layer: LayerCall, inputs: Tensor) -> Tensor:
    """(n, rows, ...) -> (n, T, I): the vectors that the weight multiplies."""
    if layer.transform is None:
        return inputs
    return layer.transform(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2]).flatten(1, 2)


def _gradient(reading: Reading, operand: ScaledParameter) -> Tensor:
    """The gradients from one use, (n, k, P), in the order in which the parameter is stored."""
    layer, signals = reading.call.layer, reading.signals
    if _is_outer(reading, operand):
        outer = _outer(reading, operand.scale, None, full=True)
        gradient = whole(outer).unflatten(2, (layer.channels, -1))
        return (gradient.mT if _is_transposed(reading, operand) else gradient).flatten(2)
    if operand is reading.call.bias:
        gradient = signals.sum((2, 4))
    elif layer.kind == "scale":
        assert layer.transform is not None
        normalised = layer.transform(reading.inputs.flatten(0, 1))
        gradient = (signals * normalised.reshape(signals[:, :1].shape)).sum((2, 4))
    else:
        patches = _activations(layer, reading.inputs).unflatten(2, (layer.groups, -1))
        grouped = signals.mT.flatten(2, 3).unflatten(3, (layer.groups, -1))
        gradient = torch.einsum("nktgo,ntgi->nkgoi", grouped, patches).flatten(2)
    return gradient * operand.scale
