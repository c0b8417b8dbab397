"""A row of dense layers: the graph of a `Chain`, and the `Chain` of a graph that is such a row."""

import functools
import math
from dataclasses import replace
from functools import partial
from typing import Literal, cast

import torch
from torch import Tensor

from nnrmt.numerics.tensors import as_float64
from nnrmt.theory.chain import Chain, Dense, Norm
from nnrmt.theory.limits.evaluation import Evaluation
from nnrmt.theory.limits.first_layer import choose_laws, design_of
from nnrmt.theory.limits.graph import Endpoint, Marginals, Node, Term
from nnrmt.theory.limits.layers.activations import Composition, Entrywise, Nonlinearity, unwind
from nnrmt.theory.limits.layers.arithmetic import Product, Scale, Shift, Sum
from nnrmt.theory.limits.layers.inputs import Vectors
from nnrmt.theory.limits.layers.linear import Weights
from nnrmt.theory.limits.layers.normalisation import Statistic
from nnrmt.theory.limits.layers.pooling import Patches, Pooling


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
    activations: list[Node] = []
    for dense in chain.hidden:
        assert dense.activation is not None
        u = _normalised(pre_activations(dense, layers[-1]), dense.norm_before)
        responses = tuple((response, None) for response in dense.responses * trains)
        activations.append(
            Entrywise(u, partial(Nonlinearity, dense.activation, responses), bool(responses))
        )
        layers.append(_normalised(activations[-1], dense.norm_after))
    top, output = chain.read_out, pre_activations(chain.read_out, layers[-1])
    terms = {f"ck_{depth}": Term(h, chain.ck_scale) for depth, h in enumerate(layers)} | {
        "ck": Term(layers[-1], chain.ck_scale),
        "psi": Term(layers[-1], top.width * top.gain, is_tangent=True),
        "ntk": Term(output, top.width, is_tangent=True),
        "nngp": Term(output),
    }
    rows = [as_float64(part.detach(), x.device) for part in (x, x2) if part is not None]
    data = {layers[0]: torch.cat(rows)[None]}
    choose_laws(activations, data)
    return terms, data


def _normalised(h: Node, norm: Norm | None) -> Node:
    if norm is None:
        return h
    h = Sum(h, Scale(Statistic.mean_of(h), -1.0)) if norm.centres else h
    square = Statistic.mean_square_of(h)
    return Product(h, Statistic(lambda known: (known.mean(square) + norm.eps).rsqrt(), square))


def layer_expectations(
    chain: Chain,
    x: Tensor,
    x_test: Tensor,
    of: Literal["values", "slopes", "responses"] = "values",
    tolerance: float = 1e-10,
) -> list[tuple[Tensor, Tensor]]:
    """Φ_0, …, Φ_L of a chain, or E σ′(u)σ′(u)ᵀ of each hidden layer, or that of each response.

    A slope includes the scales of the layer's norms. Each comes as its n × (n + n_test) matrix and
    its diagonal over all the rows, in float64 on the CPU. Under Gaussian weights the entries are
    right to `tolerance` of the diagonal.
    """
    terms, data = chain_graph(chain, x.cpu(), x_test, trains=False)
    nodes = [terms[f"ck_{depth}"].node for depth in range(len(chain.hidden) + 1)]
    if of != "values":
        pairs = zip(chain.hidden, nodes[1:], strict=True)
        nodes = [node for pair in pairs for node in _derivatives(*pair, of == "slopes")]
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


def cubature_size(chain: Chain, x: Tensor) -> int:
    """The number of points that integrate the first layer, or 0 if it is taken as Gaussian."""
    first = _below_norm(chain_graph(chain, x, None, trains=False)[0]["ck_1"].node)[0]
    return first.law.neurons if isinstance(first, Entrywise) and first.law else 0


def _derivatives(dense: Dense, output: Node, is_slope: bool) -> list[Node]:
    """The derivative of a layer's output by its pre-activation, or else by each gain and bias."""
    h, scales = _below_norm(output)[0], [*output.inputs[1:]]
    assert isinstance(h, Entrywise)
    (u,) = h.inputs
    found = [Entrywise(u, partial(Nonlinearity, response)) for response in dense.responses]
    for node in found:
        node.law = h.law
    if is_slope:
        found, scales = [h.slope()], [*scales, *u.inputs[1:]]
    return [functools.reduce(Product, scales, cast(Node, node)) for node in found]


def as_chain(features: Endpoint, output: Endpoint) -> Chain | None:
    """The graph as a row of dense layers on the flattened samples, or None if it is anything else.

    The layers are found from the read-out back to the input.
    """
    (last, ck_factor), h, width = _unscaled(features.node), output.node, output.size
    layers: list[Dense] = []
    after = None  # the norm that follows the layer's activation
    scales: list[float] = []
    while not isinstance(h, Vectors):
        if not (found := unwind([h], lambda node: node.centre == 0)):
            return None
        composition, (u, before) = Composition.of(*found), _below_norm(found[0])
        if (any(composition.trained()) and not before) or not (affine := _affine(u, width)):
            return None
        dense, weights = affine
        if layers:
            activation, responses = composition.nonlinearity()
            dense = replace(dense, activation=activation, norm_before=before, norm_after=after)
            dense = replace(dense, responses=tuple(response for response, _ in responses))
        elif composition.steps or before:
            return None
        h, factor = _unscaled(weights.inputs[0])
        if not layers and h is not last:
            return None
        dense = replace(dense, gain=factor * dense.gain, weight_rate=factor * dense.weight_rate)
        dense, h, after = _with_norm_below(dense, h)
        layers.append(dense)
        scales.append(factor)
        width = weights.features
    is_chain = len(layers) > 1 and h.is_sample and not after
    hidden, inner = tuple(layers[:0:-1]), tuple(scales[-2:0:-1])
    return Chain(hidden, layers[0], ck_factor, inner) if is_chain else None


def as_pooled_chain(features: Endpoint, data: dict[Node, Tensor]) -> Chain | None:
    """The CK as that of one convolution with global pooling, or None if it is anything else."""
    pooling, ck_factor = _unscaled(features.node)
    if not (isinstance(pooling, Pooling) and isinstance(h := pooling.inputs[0], Entrywise)):
        return None
    if features.size != features.width or not (affine := _affine(h.inputs[0], features.width)):
        return None
    (dense, weights), known = affine, Marginals(data)
    (below,) = weights.inputs
    if not (isinstance(below, Patches) and isinstance(below.inputs[0], Vectors)):
        return None

    def patches(count: int) -> tuple[Tensor, Tensor]:
        z = design_of(below, known, slice(count)).inputs.cpu()[pooling.index[0]]
        return z.transpose(0, 1) * math.sqrt(z.shape[2]), pooling.weights[0]

    hidden = replace(dense, activation=h.nonlinearity.value)
    return Chain((hidden,), Dense(1, 0.0, 0.0, 0.0, 0.0), ck_factor, patches=patches)


def _below_norm(node: Node) -> tuple[Node, Norm | None]:
    """The input of a layer norm or an RMS norm with that norm, or else the node itself."""
    if not (isinstance(node, Product) and isinstance(scale := node.inputs[1], Statistic)):
        return node, None
    h = node.inputs[0]
    squares = torch.tensor([[1e-3, 1.0, 1e3]], dtype=torch.float64, device="cpu")
    try:  # the scale is a norm's if it is (the mean square + eps)^−½, and depends on nothing else
        excess = (Marginals({}, squares={h: squares}).mean(scale) ** -2 - squares)[0].tolist()
    except (KeyError, StopIteration):
        return node, None
    if not all(math.isclose(each, excess[0], abs_tol=1e-9) for each in excess):
        return node, None
    eps = round(excess[0], 15)
    if isinstance(h, Sum) and isinstance(negated := h.inputs[1], Scale) and negated.factor == -1:
        (mean,) = negated.inputs
        if isinstance(mean, Statistic) and mean.needs() == h.inputs[:1] and not mean.measures:
            return h.inputs[0], Norm(eps, centres=True)
    return h, Norm(eps, centres=False)


def _with_norm_below(dense: Dense, h: Node) -> tuple[Dense, Node, Norm | None]:
    """The layer with the rates of the gain and the bias of a norm at h, that norm's input, and it.

    A gain of 1 adds gain·C to the layer's tangent kernel, and a bias of 0 adds gain.
    """
    node, rates = h, {Scale: 0.0, Shift: 0.0}
    if isinstance(node, Shift) and not (node.offset or node.variance):
        rates[Shift], (node,) = node.rate, node.inputs
    if isinstance(node, Scale) and node.factor == 1:
        rates[Scale], (node,) = node.rate, node.inputs
    below, norm = _below_norm(node)
    if norm is None:
        return dense, h, None
    weight_rate = dense.weight_rate + dense.gain * rates[Scale]
    bias_rate = dense.bias_rate + dense.gain * rates[Shift]
    return replace(dense, weight_rate=weight_rate, bias_rate=bias_rate), below, norm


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
