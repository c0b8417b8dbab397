"""Which pairs of positions each node of a graph must hold, and the rules applied to one tile.

An output needs C and T only at equal positions. A convolution moves both positions together, and
only pooling parts them, by no more than its window. The schedule finds, backwards from the kernels,
which pairs each node must hold, so a layer of P positions costs P where it can, and P² otherwise.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.graph import Affine, Marginals, Node, SecondMoments
from nnrmt.theory.limits.layers.pooling import Gather, Pooling, RowSums

_TEMPORARIES = 12  # the most tiles that a rule has at once, besides those that await a reader
_SAVED = 8  # the most tiles that autograd keeps for a rule
_BYTES_TO_PLAN_A_TERM = 64


class Schedule:
    """The pairs of positions that each node holds, so that `roots` have their equal positions.

    The nodes are evaluated in `order`. A pair (p, q) of P positions has the code p·P + q.

    Attributes:
        breadth: The most pairs of positions that a node holds.
        bytes_per_pair: The memory that a tile takes for each pair of samples.
        bytes_with_gradient: The same in the backward pass, where no node's result is freed.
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
        self._affine = self._join_affine_rules()
        self.breadth = max(map(len, self._held.values()))
        self.bytes_per_pair = 8 * (_TEMPORARIES * self.breadth + 2 * self._most_waiting())
        saved = _SAVED * sum(map(len, self._held.values()))
        self.bytes_with_gradient = 8 * (2 * _TEMPORARIES * self.breadth + saved)
        _check_fits(self.bytes_per_pair, self.breadth, memory)

    @property
    def seconds_per_pair(self) -> float:
        return 1e-9 * sum(node.nanoseconds * len(held) for node, held in self._held.items())

    def pairs_at_once(self, memory: float, gradient: bool = False) -> int:
        """The pairs of samples in a tile, which on a CPU should stay in the cache.

        On a GPU each step of a rule is one launch, so a tile is as large as the memory allows.
        """
        size = self.bytes_with_gradient if gradient else self.bytes_per_pair
        _check_fits(size, self.breadth, memory)
        is_cpu = self._device.type == "cpu"
        best = max(2**18 // self.breadth, 32) if is_cpu else 2**25 // self.breadth
        return max(min(best, int(memory // size)), 1)

    def run(
        self, known: Marginals, rows: slice, columns: slice | None
    ) -> Iterator[tuple[Node, SecondMoments | None]]:
        """Evaluates one tile. Yields every node in turn, and with a root its C and T."""
        waiting: dict[Node, SecondMoments] = {}
        for node in self._order:
            if node in self._held:
                inputs = [self._follow(node, source, waiting[source]) for source in node.inputs]
                for source in set(node.inputs):
                    if self._last_reader[source] is node:
                        del waiting[source]
                if node in self._affine:
                    waiting[node] = self._affine[node].apply(inputs[0])
                else:
                    tile = PairTile(*self._pairs[node], rows, columns)
                    waiting[node] = node.moments(tile, known, inputs)
            yield node, self._follow(node, node, waiting[node]) if node in self._roots else None

    def _follow(self, reader: Node, source: Node, moments: SecondMoments) -> SecondMoments:
        """C and T of a source at the pairs of positions that its reader asks for."""
        link = self._links.get((reader, source))
        if link is None:
            return moments
        return SecondMoments(link(moments.c), None if moments.t is None else link(moments.t))

    def _hold(self, node: Node, requests: list[tuple[Node, Tensor, Tensor | None]]) -> None:
        """Makes the node hold what its readers ask for. A root is also its own reader."""
        if node in self._roots:
            equal = torch.arange(node.positions, device="cpu") * (node.positions + 1)
            requests = [*requests, (node, equal, None)]
        every = torch.cat([codes.flatten() for _, codes, _ in requests])
        held, places = _distinct(every, node.positions**2)
        self._held[node], self._last_reader[node] = held, requests[0][0]
        pairs = held.to(self._device)
        self._pairs[node] = pairs // node.positions, pairs % node.positions
        sizes = [codes.numel() for _, codes, _ in requests]
        for (reader, codes, weights), rows in zip(requests, places.split(sizes), strict=True):
            if weights is not None or len(codes) < len(held):
                weights = torch.ones_like(codes)[:, None].double() if weights is None else weights
                link = RowSums(rows.view_as(weights), weights, len(held), self._device)
                self._links[reader, node] = link

    def _join_affine_rules(self) -> dict[Node, Affine]:
        """The affine rules. To spare passes, one that only another reads is left to that one."""
        readers = Counter([*self._roots, *(source for n in self._held for source in n.inputs)])
        rules: dict[Node, Affine] = {}
        for node in reversed(self._held):
            if (rule := node.affine()) is not None:
                (source,) = node.inputs
                if source in rules and readers[source] == 1:
                    rule, rules[source] = rules[source].then(rule), Affine()
                rules[node] = rule
        return rules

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
    if node.needs_all_pairs:
        breadth = node.inputs[0].positions ** 2
        _check_fits(8 * _TEMPORARIES * breadth, breadth, memory)
        return torch.arange(breadth, device="cpu"), None
    if not isinstance(node, Gather):
        return held, None
    positions, terms = node.inputs[0].positions, len(held) * node.terms
    if isinstance(node, Pooling):  # the usual way to outgrow the memory, caught before it is spent
        breadth = min(terms, positions**2)
        _check_fits(8 * _TEMPORARIES * breadth, breadth, memory)
    require_memory(_BYTES_TO_PLAN_A_TERM * terms, f"Pooling over {positions} positions")
    p, q, weights = node.old_pairs(held // node.positions, held % node.positions)
    return (p * positions + q).masked_fill_(weights == 0, 0), weights


def _distinct(codes: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """The sorted distinct codes and the place of each code, without a sort if they are dense."""
    if bound > len(codes):
        return codes.unique(return_inverse=True)
    is_held = codes.new_zeros(bound).index_fill_(0, codes, 1)
    return is_held.nonzero()[:, 0], (is_held.cumsum(0) - 1).index_select(0, codes)


def _check_fits(size: int, breadth: int, memory: float) -> None:
    if size > memory:
        raise InputError(
            f"One pair of samples has {breadth:,} pairs of positions, which need at least "
            f"{size:.2g} bytes, but memory={memory:.2g}. Raise memory=, or use smaller samples."
        )
