"""A row of dense layers: the graph of a `Chain`, and the `Chain` of a graph that is such a row."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from nnrmt.numerics.tensors import as_float64
from nnrmt.theory.chain import Chain, Dense
from nnrmt.theory.limits.evaluation import Evaluation
from nnrmt.theory.limits.first_layer import choose_laws
from nnrmt.theory.limits.graph import Endpoint, Node, Term
from nnrmt.theory.limits.layers.activations import Composition, Entrywise, Nonlinearity, unwind
from nnrmt.theory.limits.layers.arithmetic import Scale, Shift
from nnrmt.theory.limits.layers.inputs import Vectors
from nnrmt.theory.limits.layers.linear import Weights


def chain_graph(
    chain: Chain, x: Tensor, x2: Tensor | None, trains: bool
) -> tuple[dict[str, Term], dict[Node, Tensor]]:
    """The graph of a chain: every kernel that it has, by name, and the rows at its leaf.

    "ck_1", "ck_2", … are the CKs of the hidden layers, "ck_0" is that of the inputs, and "psi" is
    the NTK without the read-out's own parameters. Unless the chain `trains`, both NTKs are 0, and
    the activations need no derivative.
    """

    def pre_activations(dense: Dense, h: Node) -> Node:
        product = Weights(h, dense.gain, trains * dense.weight_rate, kurtosis=dense.kurtosis)
        kurtosis = round(3 + dense.bias_cumulant / (dense.bias or 1) ** 2, 12)
        return Shift(product, 0.0, dense.bias, trains * dense.bias_rate, kurtosis=kurtosis)

    layers: list[Node] = [Vectors(1, x.shape[1])]
    for dense in chain.hidden:
        assert dense.activation is not None
        u = pre_activations(dense, layers[-1])
        layers.append(Entrywise(u, partial(Nonlinearity, dense.activation)))
    top, output = chain.read_out, pre_activations(chain.read_out, layers[-1])
    terms = {f"ck_{depth}": Term(h, chain.ck_scale) for depth, h in enumerate(layers)} | {
        "ck": Term(layers[-1], chain.ck_scale),
        "psi": Term(layers[-1], top.width * top.gain, is_tangent=True),
        "ntk": Term(output, top.width, is_tangent=True),
        "nngp": Term(output),
    }
    rows = [as_float64(part.detach(), x.device) for part in (x, x2) if part is not None]
    data = {layers[0]: torch.cat(rows)[None]}
    choose_laws(layers, data)
    return terms, data


def layer_expectations(
    chain: Chain, x: Tensor, x_test: Tensor, derivative: bool = False, tolerance: float = 1e-10
) -> list[tuple[Tensor, Tensor]]:
    """Φ_0, …, Φ_L of a chain or, with `derivative`, E σ′(u)σ′(u)ᵀ of its L hidden layers.

    Each comes as its n × (n + n_test) matrix and its diagonal over all the rows, in float64 on the
    CPU. The entries are right to `tolerance` of the diagonal.
    """
    terms, data = chain_graph(chain, x.cpu(), x_test, trains=False)
    nodes = [terms[f"ck_{depth}"].node for depth in range(len(chain.hidden) + 1)]
    if derivative:
        nodes = [node.slope() for node in nodes if isinstance(node, Entrywise)]
    evaluation = Evaluation(
        {str(i): Term(node) for i, node in enumerate(nodes)}, data, tolerance=tolerance
    )
    matrices = list(evaluation.kernels(len(x), progress=False, square=True).values())
    if len(x_test):
        crosses = evaluation.kernels(len(x), progress=False).values()
        matrices = [torch.cat(pair, dim=1) for pair in zip(matrices, crosses, strict=True)]
    return [
        (matrix, evaluation.diagonal(node)) for matrix, node in zip(matrices, nodes, strict=True)
    ]


def as_chain(features: Endpoint, output: Endpoint) -> Chain | None:
    """The graph as a row of dense layers on the flattened samples, or None if it is anything else.

    The layers are found from the read-out back to the input.
    """
    (last, ck_factor), h, width = _unscaled(features.node), output.node, output.size
    layers: list[Dense] = []
    scales: list[float] = []
    while not isinstance(h, Vectors):
        if not (found := unwind([h], lambda node: node.centre == 0)):
            return None
        composition = Composition.of(*found)
        if any(composition.trained()) or not (affine := _affine(found[0], width)):
            return None
        dense, weights = affine
        if layers:
            dense = replace(dense, activation=composition.nonlinearity().value)
        elif composition.steps:
            return None
        h, factor = _unscaled(weights.inputs[0])
        if not layers and h is not last:
            return None
        gain, rate = factor * dense.gain, factor * dense.weight_rate
        layers.append(replace(dense, gain=gain, weight_rate=rate))
        scales.append(factor)
        width = weights.features
    is_chain = len(layers) > 1 and h.is_sample
    hidden, inner = tuple(layers[:0:-1]), tuple(scales[-2:0:-1])
    return Chain(hidden, layers[0], ck_factor, inner) if is_chain else None


def _unscaled(node: Node) -> tuple[Node, float]:
    """The node of which this one is a fixed multiple, and the square of the factor."""
    square = 1.0
    while isinstance(node, Scale) and not node.rate:
        square *= node.factor**2
        (node,) = node.inputs
    return node, square


def _affine(node: Node, width: int) -> tuple[Dense, Weights] | None:
    """The layer that a node is, if it is weights followed by fixed factors and centred biases."""
    square, bias, bias_rate, cumulant = 1.0, 0.0, 0.0, 0.0
    while True:
        node, factor = _unscaled(node)
        square *= factor
        if isinstance(node, Weights):
            dense = Dense(width, square * node.gain, bias, square * node.rate, bias_rate)
            return replace(dense, kurtosis=node.kurtosis, bias_cumulant=cumulant), node
        if not isinstance(node, Shift) or node.offset or node.classes is not None:
            return None
        bias, bias_rate = bias + square * node.variance, bias_rate + square * node.rate
        if node.variance:
            cumulant += (square * node.variance) ** 2 * (node.kurtosis - 3)
        (node,) = node.inputs
