"""The infinite-width limit at many layers of one network, each with its tokens or pixels."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from nnrmt.theory.answers import require
from nnrmt.theory.limits.calls import POSITION, SAMPLE, Hidden
from nnrmt.theory.limits.evaluation import Evaluation
from nnrmt.theory.limits.graph import Node, Term, ancestry
from nnrmt.theory.limits.layers.activations import Entrywise, Nonlinearity
from nnrmt.theory.limits.layers.arithmetic import Product
from nnrmt.theory.limits.layers.normalisation import Statistic
from nnrmt.theory.limits.layers.pooling import Patches, Pooling, at_positions, side_by_side


def with_positions(h: Hidden, axis: int) -> Node:
    """A tensor as a node whose features lie along `axis`, with one sample's positions in order."""
    node, sites = side_by_side(h, [axis % h.labels.ndim])
    return at_positions(node, POSITION.of(sites[SAMPLE.of(sites) == 0]))


class LayerLimits:
    """The limits of what `study=layers` measures, by the name of the layer.

    Args:
        layers: The node of each layer, as `with_positions` gives it.
        ntk: The term of the NTK, if that was read.
        parameters: The names of the parameters that each node uses. A `Chain` has none.
    """

    def __init__(
        self,
        layers: Mapping[str, Node],
        data: dict[Node, Tensor],
        ntk: Term | None,
        parameters: Mapping[Node, Collection[str]],
        memory: float,
    ) -> None:
        self._layers, self._data, self._memory = layers, data, memory
        self._ntk, self._parameters = ntk, parameters

    def kernels(self, pool: str) -> Evaluation:
        """The evaluation of each layer's pooled CK, which may take long."""
        return self._evaluation({name: _pooled(h, pool) for name, h in self._layers.items()})

    def squared_norms(self) -> dict[str, float]:
        """The mean square of each layer's entries."""
        evaluation = self.kernels("flatten")
        return {name: float(squares.mean()) for name, squares in evaluation.diagonals().items()}

    def token_cosines(self) -> dict[str, float]:
        """The mean cosine between two positions of one sample, in each layer that has several.

        For P unit vectors with the mean m, it is (P‖m‖² − 1)/(P − 1).
        """
        layers = {name: h for name, h in self._layers.items() if h.positions > 1}
        means = {name: _pooled(_unit(h), "mean") for name, h in layers.items()}
        squares = self._evaluation(means).diagonals() if means else {}
        return {
            name: (h.positions * float(squares[name].mean()) - 1) / (h.positions - 1)
            for name, h in layers.items()
        }

    def ntk_shares(self, owners: Mapping[str, Sequence[str]]) -> dict[str, float]:
        """The share of the NTK's trace that comes from each layer's parameters.

        T is a sum over the parameters, so a share is the trace with all the others frozen.
        """
        assert self._ntk is not None
        terms, left = {"": self._ntk}, set(filter(_has_parameters, ancestry([self._ntk.node])))
        trained, traces, whole = set(left), {}, Evaluation(terms, self._data, self._memory)
        # An activation keeps its responses with the marginals, which then serve one trace only.
        like = None if any(isinstance(node, Entrywise) for node in trained) else whole

        def trace(nodes: set[Node]) -> float:
            with _frozen(trained - nodes):
                return float(Evaluation(terms, self._data, self._memory).diagonals(like)[""].sum())

        total = float(whole.diagonals()[""].sum())
        require(total > 0, "no parameter of the model trains")
        for layer, names in owners.items():
            if self._parameters:
                own = {node for node in left if set(self._parameters.get(node, ())) & set(names)}
            else:
                own = left & set(ancestry([self._layers.get(layer, self._ntk.node)]))
            traces[layer], left = trace(own), left - own
        require(abs(sum(traces.values()) / total - 1) < 1e-6, "the layers cannot be set apart")
        return {layer: value / total for layer, value in traces.items()}

    def _evaluation(self, nodes: Mapping[str, Node]) -> Evaluation:
        terms = {name: Term(node) for name, node in nodes.items()}
        return Evaluation(terms, self._data, self._memory)


def _pooled(h: Node, pool: str) -> Node:
    every = torch.arange(h.positions, device="cpu")
    if h.positions == 1 or pool in ("first", "last"):
        return at_positions(h, every[:1] if pool == "first" else every[-1:])
    weights = torch.full((1, h.positions), 1 / h.positions, dtype=torch.float64, device="cpu")
    return (Pooling if pool == "mean" else Patches)(h, every[None], weights)


def _unit(h: Node) -> Node:
    """The node with each position scaled to a mean square of 1, unless it has only zeros."""
    scale = Statistic(lambda known: known.squares[h].rsqrt().nan_to_num(0, 0), h)
    scale.measures = (h,)
    return Product(h, scale)


def _has_parameters(node: Node) -> bool:
    """Whether the node adds to T: by its rate, or by the gains and biases inside an activation."""
    if isinstance(node, Entrywise):
        return bool(node.nonlinearity.responses)
    return bool(getattr(node, "rate", 0))


@contextmanager
def _frozen(nodes: Collection[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for node in nodes:
            is_activation = isinstance(node, Entrywise)
            name = "nonlinearity" if is_activation else "rate"
            undo.callback(setattr, node, name, getattr(node, name))
            setattr(node, name, Nonlinearity(node.nonlinearity.value) if is_activation else 0.0)
        yield
