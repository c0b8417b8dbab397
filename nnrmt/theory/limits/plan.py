"""Which pairs of positions each node must hold, found backwards from what is asked.

An output needs equal positions. A convolution moves both positions together, and only pooling
parts them, by no more than its window. So a layer costs P where it can, and P² where it must.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.tensors import require_memory
from nnrmt.theory.limits.graph import Marginals, Moments, Node
from nnrmt.theory.limits.rules import Gather, Pool
from nnrmt.theory.pairs import Tile
from nnrmt.theory.pairs.fast import RowSums

_TEMPORARIES = 12  # the most tiles that a rule has at once, besides those that await a reader
_BYTES_TO_PLAN_A_TERM = 64


class Plan:
    """The way through the nodes in `order` to the moments of `roots` at equal positions.

    A pair (p, q) of P positions has the code p·P + q.

    Attributes:
        breadth: The most pairs of positions that a node holds.
        bytes_per_pair: The memory that a tile takes for each pair of samples.
    """

    def __init__(
        self, order: Sequence[Node], roots: set[Node], device: torch.device, memory: float
    ) -> None:
        self._order, self._roots, self._device = order, roots, device
        self._held: dict[Node, Tensor] = {}
        self._pairs: dict[Node, tuple[Tensor, Tensor]] = {}
        self._links: dict[tuple[Node, Node], RowSums] = {}
        self._last_reader: dict[Node, Node] = {}
        asked: dict[Node, list[tuple[Node, Tensor, Tensor | None]]] = defaultdict(list)
        for node in reversed(self._order):
            if node in asked or node in self._roots:
                self._hold(node, asked.pop(node, []))
                codes, weights = _request(node, self._held[node], memory)
                for source in node.inputs:
                    asked[source].append((node, codes, weights))
        self.breadth = max(map(len, self._held.values()))
        self.bytes_per_pair = 8 * (_TEMPORARIES * self.breadth + 2 * self._most_waiting())
        _check_fits(self.bytes_per_pair, self.breadth, memory)

    @property
    def seconds_per_pair(self) -> float:
        return 1e-9 * sum(node.nanoseconds * len(held) for node, held in self._held.items())

    def run(
        self, known: Marginals, rows: slice, columns: slice | None
    ) -> Iterator[tuple[Node, Moments | None]]:
        """Every node in turn, with its moments at equal positions if it is a root."""
        waiting: dict[Node, Moments] = {}
        for node in self._order:
            if node in self._held:
                inputs = [self._follow(node, source, waiting[source]) for source in node.inputs]
                for source in set(node.inputs):
                    if self._last_reader[source] is node:
                        del waiting[source]
                tile = Tile(*self._pairs[node], rows, columns)
                waiting[node] = node.moments(tile, known, inputs)
            yield node, self._follow(node, node, waiting[node]) if node in self._roots else None

    def _follow(self, reader: Node, source: Node, moments: Moments) -> Moments:
        link = self._links.get((reader, source))
        if link is None:
            return moments
        return Moments(link(moments.c), None if moments.t is None else link(moments.t))

    def _hold(self, node: Node, requests: list[tuple[Node, Tensor, Tensor | None]]) -> None:
        """Makes the node hold what its readers ask for. A root is also its own reader."""
        if node in self._roots:
            equal = torch.arange(node.positions, device="cpu") * (node.positions + 1)
            requests = [*requests, (node, equal, None)]
        every = torch.cat([codes.flatten() for _, codes, _ in requests])
        held, places = every.unique(return_inverse=True)
        self._held[node], self._last_reader[node] = held, requests[0][0]
        pairs = held.to(self._device)
        self._pairs[node] = pairs // node.positions, pairs % node.positions
        sizes = [codes.numel() for _, codes, _ in requests]
        for (reader, codes, weights), rows in zip(requests, places.split(sizes), strict=True):
            if weights is not None or len(codes) < len(held):
                weights = torch.ones_like(codes)[:, None].double() if weights is None else weights
                link = RowSums(rows.view_as(weights), weights, len(held), self._device)
                self._links[reader, node] = link

    def _most_waiting(self) -> int:
        """The most pairs of positions that await a reader at one time."""
        now = most = 0
        for node in reversed(self._held):
            now += len(self._held[node])
            most = max(most, now)
            done = {source for source in node.inputs if self._last_reader[source] is node}
            now -= sum(len(self._held[source]) for source in done)
        return most


def _request(node: Node, held: Tensor, memory: float) -> tuple[Tensor, Tensor | None]:
    """The codes that a node needs of its inputs, and their weights if it mixes them."""
    if not isinstance(node, Gather):
        return held, None
    positions, terms = node.inputs[0].positions, len(held) * node.terms
    if isinstance(node, Pool):  # the usual way to outgrow the memory, caught before it is spent
        breadth = min(terms, positions**2)
        _check_fits(8 * _TEMPORARIES * breadth, breadth, memory)
    require_memory(_BYTES_TO_PLAN_A_TERM * terms, f"Pooling over {positions} positions")
    p, q, weights = node.old_pairs(held // node.positions, held % node.positions)
    return (p * positions + q).masked_fill_(weights == 0, 0), weights


def _check_fits(size: int, breadth: int, memory: float) -> None:
    if size > memory:
        raise InputError(
            f"One pair of samples has {breadth:,} pairs of positions, which need at least "
            f"{size:.2g} bytes, but memory={memory:.2g}. Raise memory=, or use smaller samples."
        )
