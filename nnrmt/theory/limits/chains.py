"""A graph that is a row of dense layers, as the `Chain` that the finite-width theory takes."""

from dataclasses import replace

import torch

from nnrmt.numerics.samples import Batch
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.limits.graph import Node, ancestry
from nnrmt.theory.limits.reading import checks
from nnrmt.theory.limits.reading.book import Book
from nnrmt.theory.limits.reading.formula import Formula, unwind
from nnrmt.theory.limits.reading.network import Network
from nnrmt.theory.limits.rules import Rows, Scale, Shift, Weights


def as_chain(network: Network, samples: Batch) -> Chain | None:
    """The layers are found from the read-out back to the input."""
    book, features, output = network.book, network.features(), network.output()
    checks.require_rules(book, ancestry([output.node]))
    (last, ck_factor), h, width = _unscaled(features.node), output.node, output.size
    layers: list[Dense] = []
    while not isinstance(h, Rows):
        if not (found := unwind([h], book.steps, lambda node: node.centre == 0)):
            return None
        formula = Formula.of(*found)
        if any(formula.trained()) or not (affine := _affine(book, found[0], width)):
            return None
        dense, weights = affine
        if layers:
            dense = replace(dense, activation=formula.curves().value)
        elif formula.steps:
            return None
        h, factor = _unscaled(weights.inputs[0])
        if not layers and h is not last:
            return None
        gain, rate = factor * dense.gain, factor * dense.weight_rate
        layers.append(replace(dense, gain=gain, weight_rate=rate))
        width = book.widths[weights]
    is_chain = len(layers) > 1 and _is_whole_sample(book, h, samples)
    return Chain(tuple(layers[:0:-1]), layers[0], ck_factor) if is_chain else None


def _unscaled(node: Node) -> tuple[Node, float]:
    """What the node is a fixed multiple of, and the square of the factor."""
    square = 1.0
    while isinstance(node, Scale) and not node.rate:
        square *= node.factor**2
        (node,) = node.inputs
    return node, square


def _affine(book: Book, node: Node, width: int) -> tuple[Dense, Weights] | None:
    """The node as weights, followed by nothing but fixed factors and centred biases."""
    square, bias, bias_rate, cumulant = 1.0, 0.0, 0.0, 0.0
    while True:
        node, factor = _unscaled(node)
        square *= factor
        if isinstance(node, Weights):
            dense = Dense(width, square * node.gain, bias, square * node.rate, bias_rate)
            return replace(dense, kurtosis=_kurtosis(book, node), bias_cumulant=cumulant), node
        if not isinstance(node, Shift) or node.offset or node.classes is not None:
            return None
        bias, bias_rate = bias + square * node.variance, bias_rate + square * node.rate
        if node.variance:
            cumulant += (square * node.variance) ** 2 * (_kurtosis(book, node) - 3)
        (node,) = node.inputs


def _kurtosis(book: Book, node: Weights | Shift) -> float:
    """One draw counts as Gaussian unless it shows otherwise."""
    (use,) = book.uses[node]
    return book.pooling.kurtosis(use.fixed.name) or 3 + book.laws[node].excess


def _is_whole_sample(book: Book, leaf: Node, samples: Batch) -> bool:
    feed, (x, *others) = book.feeds[leaf], samples.tensors
    every = torch.arange(x[0].numel(), device="cpu")[None]
    return not others and feed.origin.function is None and feed.entries.sort().values.equal(every)
