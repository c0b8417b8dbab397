"""The kernels of a graph: first each sample by itself, and then tile by tile over the pairs.

An output needs C and T only at equal positions. A convolution moves both positions together, and
only pooling parts them, by no more than its window. The schedule finds, backwards from the kernels,
which pairs each node must hold, so a layer of P positions costs P where it can, and P² otherwise.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import positive
from nnrmt.numerics.products import mirror_
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import even_slices, is_finite
from nnrmt.theory.gaussian import PairTile
from nnrmt.theory.limits.graph import Marginals, Node, SecondMoments, Term, ancestry
from nnrmt.theory.limits.layers.activations import Entrywise
from nnrmt.theory.limits.layers.pooling import Gather, Pooling, RowSums

_TEMPORARIES = 12  # the most tiles that a rule has at once, besides those that await a reader
_BYTES_TO_PLAN_A_TERM = 64


class Evaluation:
    """Evaluates named terms of a graph on the `data` of its leaves: the samples of x, then of x2.

    `memory` bounds the bytes of a tile, and `tolerance` overrides the error that the rules allow in
    a Gaussian expectation.
    """

    def __init__(
        self,
        terms: Mapping[str, Term],
        data: dict[Node, Tensor],
        memory: float = 1e9,
        tolerance: float | None = None,
    ) -> None:
        self._tolerance = tolerance
        self._terms, self._data, self._memory = terms, data, positive("memory", memory)
        some = next(iter(data.values()))
        self._count, self._device = some.shape[1], some.device
        self._roots = {term.node for term in terms.values()}
        self._nodes = ancestry(self._roots)
        self._schedule = Schedule(self._nodes, self._roots, self._device, self._memory)
        _mark_kinks(self._nodes)

    def kernels(self, n: int, progress: bool = True, square: bool = False) -> dict[str, Tensor]:
        """The kernels between the first n samples and the others, in float64.

        If there are no others, or with `square`, they are the kernels among those n.
        """
        start, stop = (0, n) if square or n == self._count else (n, self._count)
        shape = n, stop - start
        require_memory(8 * len(self._terms) * math.prod(shape), f"n={n}", self._device)
        kernels = {
            name: torch.empty(shape, dtype=torch.float64, device=self._device)
            for name in self._terms
        }
        side = math.isqrt(self._pairs_at_once(self._schedule))
        tiles = [
            part
            for rows in _blocks(0, n, side)
            for columns in _blocks(start, stop, side)
            if start or columns.start <= rows.start
            for part in _needed(rows, columns)
        ]
        with progress_bar(len(tiles), "infinite-width kernels", "tiles", progress) as bar:
            for rows, columns in tiles:
                found = {
                    node: m for node, m in self._schedule.run(self._marginals, rows, columns) if m
                }
                place = rows, slice(columns.start - start, columns.stop - start)
                for name, term in self._terms.items():
                    kernels[name][place] = term.of(found[term.node])
                bar.update()
        return {name: _finite(k if start else mirror_(k)) for name, k in kernels.items()}

    def seconds(self, n: int) -> float:
        """Roughly how long `kernels` takes on a CPU."""
        return n * (self._count - n or n / 2) * self._schedule.seconds_per_pair

    def diagonal(self, node: Node) -> Tensor:
        """The diagonal of C for the node of a term, over all the samples."""
        return self._marginals.squares[node][0]

    @property
    def _is_cpu(self) -> bool:
        return self._device.type == "cpu"

    def _pairs_at_once(self, schedule: "Schedule") -> int:
        """The pairs of samples in a tile, which on a CPU should stay in the cache."""
        best = max(2**18 // schedule.breadth, 64) if self._is_cpu else 2**25 // schedule.breadth
        return max(min(best, int(self._memory // schedule.bytes_per_pair)), 1)

    @cached_property
    def _marginals(self) -> Marginals:
        """The means and variances of each sample by itself, which the rules need for the pairs."""
        measured = self._roots.union(*(node.measures for node in self._nodes))
        tables = sum(node.positions for node in self._nodes)
        require_memory(16 * tables * self._count, f"n={self._count}", self._device)
        schedule = Schedule(self._nodes, measured, self._device, self._memory)
        blocks = [
            self._survey_block(schedule, {leaf: x[:, rows] for leaf, x in self._data.items()})
            for rows in _blocks(0, self._count, self._pairs_at_once(schedule))
        ]
        if len(blocks) == 1:
            return blocks[0]
        means = {node: torch.cat([b.means[node] for b in blocks], 1) for node in blocks[0].means}
        squares = {node: torch.cat([b.squares[node] for b in blocks], 1) for node in measured}
        return Marginals(self._data, means, squares, tolerance=self._tolerance)

    def _survey_block(self, schedule: "Schedule", data: dict[Node, Tensor]) -> Marginals:
        known = Marginals(data, tolerance=self._tolerance)
        for node, moments in schedule.run(known, slice(None), None):
            if moments:
                known.squares[node] = moments.c[:, :, 0]
            known.mean(node)
        return known


def in_dtype(kernel: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A float64 kernel in the caller's dtype and on the caller's device. Overflow is refused."""
    return (kernel if dtype == kernel.dtype else _finite(kernel.to(dtype))).to(device)


class Schedule:
    """The pairs of positions that each node holds, so that `roots` have their equal positions.

    The nodes are evaluated in `order`. A pair (p, q) of P positions has the code p·P + q.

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
    ) -> Iterator[tuple[Node, SecondMoments | None]]:
        """Evaluates one tile. Yields every node in turn, and with a root its C and T."""
        waiting: dict[Node, SecondMoments] = {}
        for node in self._order:
            if node in self._held:
                inputs = [self._follow(node, source, waiting[source]) for source in node.inputs]
                for source in set(node.inputs):
                    if self._last_reader[source] is node:
                        del waiting[source]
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
    if isinstance(node, Pooling):  # the usual way to outgrow the memory, caught before it is spent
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


def _finite(kernel: Tensor) -> Tensor:
    if not is_finite(kernel):
        wider = "" if kernel.dtype == torch.float64 else "pass x in float64, or "
        raise InputError(
            f"The infinite-width kernel overflows {kernel.dtype}, or is NaN: {wider}use fewer "
            "layers, smaller weights or smaller data."
        )
    return kernel


def _mark_kinks(nodes: Sequence[Node]) -> None:
    """Tells each activation whether a later one has a kink, which magnifies its error."""
    is_later = False
    for node in reversed(nodes):
        if isinstance(node, Entrywise):
            node.precedes_a_kink = is_later
            is_later = is_later or not node.is_smooth


def _needed(rows: slice, columns: slice) -> list[tuple[slice, slice]]:
    """The parts of a tile to compute. A large one on the diagonal skips its upper quarter."""
    if rows != columns or rows.stop - rows.start <= 256:
        return [(rows, columns)]
    middle = (rows.start + rows.stop) // 2
    top, bottom = slice(rows.start, middle), slice(middle, rows.stop)
    return [(top, top), (bottom, top), (bottom, bottom)]


def _blocks(start: int, stop: int, most: int) -> list[slice]:
    return [slice(start + s.start, start + s.stop) for s in even_slices(stop - start, most)]
