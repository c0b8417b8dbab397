"""The kernels of a graph: first each sample by itself, and then tile by tile over the pairs."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import positive
from nnrmt.numerics.gram import mirror_
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import even_slices, is_finite
from nnrmt.numerics.tensors import require_memory
from nnrmt.theory.limits.graph import Marginals, Moments, Node, ancestry
from nnrmt.theory.limits.plan import Plan
from nnrmt.theory.limits.rules import Entrywise


class Term(NamedTuple):
    """A kernel: `factor` times C, or T if `is_tangent`, of a node with one position."""

    node: Node
    factor: float = 1.0
    is_tangent: bool = False

    def of(self, moments: Moments) -> Tensor | float:
        tile = moments.t if self.is_tangent else moments.c
        return 0.0 if tile is None else self.factor * tile[0]


class Sweep:
    """Named terms on the `data` of their leaves, whose samples are those of x and then of x2."""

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
        self._plan = Plan(self._nodes, self._roots, self._device, self._memory)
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
        side = math.isqrt(self._pairs_at_once(self._plan))
        tiles = [
            part
            for rows in _blocks(0, n, side)
            for columns in _blocks(start, stop, side)
            if start or columns.start <= rows.start
            for part in _needed(rows, columns)
        ]
        with progress_bar(len(tiles), "infinite-width kernels", "tiles", progress) as bar:
            for rows, columns in tiles:
                found = {node: m for node, m in self._plan.run(self._marginals, rows, columns) if m}
                place = rows, slice(columns.start - start, columns.stop - start)
                for name, term in self._terms.items():
                    kernels[name][place] = term.of(found[term.node])
                bar.update()
        return {name: _finite(k if start else mirror_(k)) for name, k in kernels.items()}

    def seconds(self, n: int) -> float:
        """Roughly how long `kernels` takes on a CPU."""
        return n * (self._count - n or n / 2) * self._plan.seconds_per_pair

    def diagonal(self, node: Node) -> Tensor:
        """C of a term's node between each sample and itself."""
        return self._marginals.squares[node][0]

    @property
    def _is_cpu(self) -> bool:
        return self._device.type == "cpu"

    def _pairs_at_once(self, plan: Plan) -> int:
        """A CPU likes tiles that stay in its cache, as long as their rows are not too short."""
        best = max(2**18 // plan.breadth, 64) if self._is_cpu else 2**25 // plan.breadth
        return max(min(best, int(self._memory // plan.bytes_per_pair)), 1)

    @cached_property
    def _marginals(self) -> Marginals:
        measured = self._roots.union(*(node.measures for node in self._nodes))
        tables = sum(node.positions for node in self._nodes)
        require_memory(16 * tables * self._count, f"n={self._count}", self._device)
        plan = Plan(self._nodes, measured, self._device, self._memory)
        blocks = [
            self._survey_block(plan, {leaf: x[:, rows] for leaf, x in self._data.items()})
            for rows in _blocks(0, self._count, self._pairs_at_once(plan))
        ]
        if len(blocks) == 1:
            return blocks[0]
        means = {node: torch.cat([b.means[node] for b in blocks], 1) for node in blocks[0].means}
        squares = {node: torch.cat([b.squares[node] for b in blocks], 1) for node in measured}
        return Marginals(self._data, means, squares, tolerance=self._tolerance)

    def _survey_block(self, plan: Plan, data: dict[Node, Tensor]) -> Marginals:
        known = Marginals(data, tolerance=self._tolerance)
        for node, moments in plan.run(known, slice(None), None):
            if moments:
                known.squares[node] = moments.c[:, :, 0]
            known.mean(node)
        return known


def in_dtype(kernel: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A kernel of a sweep as the caller gets it, unless it overflows."""
    return (kernel if dtype == kernel.dtype else _finite(kernel.to(dtype))).to(device)


def _finite(kernel: Tensor) -> Tensor:
    if not is_finite(kernel):
        wider = "" if kernel.dtype == torch.float64 else "pass x in float64, or "
        raise InputError(
            f"The infinite-width kernel overflows {kernel.dtype}, or is NaN: {wider}use fewer "
            "layers, smaller weights or smaller data."
        )
    return kernel


def _mark_kinks(nodes: Sequence[Node]) -> None:
    is_later = False
    for node in reversed(nodes):
        if isinstance(node, Entrywise):
            node.precedes_a_kink = is_later
            is_later = is_later or not node.is_smooth


def _needed(rows: slice, columns: slice) -> list[tuple[slice, slice]]:
    """A tile, but without its upper quarter if it is large and lies on the diagonal."""
    if rows != columns or rows.stop - rows.start <= 256:
        return [(rows, columns)]
    middle = (rows.start + rows.stop) // 2
    top, bottom = slice(rows.start, middle), slice(middle, rows.stop)
    return [(top, top), (bottom, top), (bottom, bottom)]


def _blocks(start: int, stop: int, most: int) -> list[slice]:
    return [slice(start + s.start, start + s.stop) for s in even_slices(stop - start, most)]
