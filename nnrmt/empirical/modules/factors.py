"""From the tape's readings to the features of the parameters that they use."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.empirical.modules.calls import Operand, Reading
from nnrmt.empirical.modules.features import Feature, Outer, Pairing, as_they_are, compact, whole
from nnrmt.empirical.modules.rules import Layer

Key = tuple[str, ...]  # the parameters that share a feature: one, or a weight and its bias


def factor(readings: list[Reading], layers: dict[str, str], pairing: Pairing) -> dict[Key, Feature]:
    """The features of the parameters in `readings`. `layers` tells which may share one."""
    uses: dict[str, list[tuple[Reading, Operand]]] = defaultdict(list)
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
            and _is_outer(reading, weight)
            and layers[weight.name] == layers[bias.name]
        ):
            features[names] = _outer(reading, weight.scale, bias.scale, pairing.full)
    shared = {name for key in features for name in key}
    for name in uses:
        if name not in shared:
            features[name,] = _sum_of_uses(uses[name], pairing)
    return features


def _sum_of_uses(uses: list[tuple[Reading, Operand]], pairing: Pairing) -> Feature:
    """A reused weight has the sum of its uses' gradients, which is one use at more positions."""
    forms = {(r.call.layer.kind, _is_transposed(r, op), _is_outer(r, op)) for r, op in uses}
    if len(forms) > 1 or not _is_outer(*uses[0]):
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


def _is_outer(reading: Reading, operand: Operand) -> bool:
    layer = reading.call.layer
    return operand is reading.call.weight and layer.kind != "scale" and layer.groups == 1


def _is_transposed(reading: Reading, operand: Operand) -> bool:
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


def _activations(layer: Layer, inputs: Tensor) -> Tensor:
    """(n, rows, ...) -> (n, T, I): the vectors that the weight multiplies."""
    if layer.transform is None:
        return inputs
    return layer.transform(inputs.flatten(0, 1)).unflatten(0, inputs.shape[:2]).flatten(1, 2)


def _gradient(reading: Reading, operand: Operand) -> Tensor:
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
