"""The kernels of a graph: first each sample by itself, and then tile by tile over the pairs.

A gradient retraces those two steps in reverse. Each tile is computed again under autograd, so
nothing of it is kept in between.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory, reuse_freed_memory
from nnrmt.numerics.checks import positive
from nnrmt.numerics.products import mirror_
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.samples import even_slices, is_finite
from nnrmt.numerics.tensors import empty
from nnrmt.theory.limits import fusion
from nnrmt.theory.limits.graph import Marginals, Node, SecondMoments, Term, ancestry
from nnrmt.theory.limits.layers.activations import Entrywise
from nnrmt.theory.limits.schedule import Schedule

Tile = tuple[slice, slice]  # the samples of its rows and of its columns

_STRIPS = 16  # a symmetric kernel has at least so many, so that little above its diagonal is done
_LANES = 16  # compiled loops take the columns of a tile so many at a time
_LEAST_TILE = 2**17  # entries, below which calling a rule takes longer than its work


@dataclass(frozen=True)
class Tiling:
    """Tiles of at most height × width that cover the kernel of n samples against the `columns`.

    If those are the same samples, the tiles cover the lower triangle. They are made strip by strip,
    since a large kernel has too many to list.
    """

    n: int
    columns: range
    height: int
    width: int

    def strips(self) -> list[slice]:
        return even_slices(self.n, self.height)

    def pairs(self, strip: slice) -> int:
        return (strip.stop - strip.start) * self._length(strip)

    def walk(self, strips: list[slice], label: str, progress: bool) -> Iterator[Tile]:
        """The tiles of some strips, with a progress bar."""
        with progress_bar(sum(map(self.pairs, strips)), label, "pairs", progress) as bar:
            for rows in strips:
                for some in even_slices(self._length(rows), self.width):
                    yield rows, _shifted(some, self.columns.start)
                    bar.update((rows.stop - rows.start) * (some.stop - some.start))

    def _length(self, strip: slice) -> int:
        return len(self.columns) if self.columns.start else strip.stop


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
        self._terms, self._memory, self._tolerance = terms, positive("memory", memory), tolerance
        self._given, self._data = data, {leaf: x.detach() for leaf, x in data.items()}
        self._like = next(iter(self._data.values()))
        self._count, self._device = self._like.shape[1], self._like.device
        self._roots = {term.node for term in terms.values()}
        self._nodes = ancestry(self._roots, data)
        self._first_layers = {n for n in self._nodes if isinstance(n, Entrywise) and n.law}
        self._measured = self._roots.union(self._first_layers, *(n.measures for n in self._nodes))
        self._schedule = Schedule(self._nodes, self._roots, self._device, self._memory)
        _mark_kinks(self._nodes)

    def kernels(
        self, n: int, progress: bool = True, square: bool = False, ranks: Ranks | None = None
    ) -> dict[str, Tensor]:
        """The kernels between the first n samples and the others, in float64.

        If there are no others, or with `square`, they are the kernels among those n. Gradients pass
        through them to any data that require grad. `ranks` share out the tiles.
        """
        columns = range(n) if square or n == self._count else range(n, self._count)
        require_memory(8 * len(self._terms) * n * len(columns), f"n={n}", self._device)
        forward = partial(self._kernels, n, columns, progress, ranks or Ranks())
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in self._given.values())):
            return forward()
        for schedule in (self._schedule, self._survey):  # refuses now what could not fit later
            schedule.pairs_at_once(self._memory, gradient=True)
        backward = partial(self._gradients, n, columns, progress)
        found = _Recomputed.apply(forward, backward, *self._given.values())
        return dict(zip(self._terms, found, strict=True))

    def seconds(self, n: int) -> float:
        """Roughly how long `kernels` takes on a CPU."""
        return n * (self._count - n or n / 2) * self._schedule.seconds_per_pair

    def diagonals(self, like: "Evaluation | None" = None) -> dict[str, Tensor]:
        """The kernels of each sample with itself, over all the samples.

        `like` lends its marginals. It must be of the same terms and data, up to the nodes' rates.
        """
        diagonals = {name: empty((self._count, 1), self._like) for name in self._terms}
        for rows in self._blocks(self._schedule):
            for name, values in self._on_tile((like or self)._marginals, rows, None).items():
                diagonals[name][rows] = values
        return {name: _finite(diagonal[:, 0]) for name, diagonal in diagonals.items()}

    def diagonal(self, node: Node) -> Tensor:
        """The diagonal of C for the node of a term, over all the samples."""
        return self._marginals.squares[node][0]

    def survey(self) -> Marginals:
        """The marginals of all the samples in one block, through which gradients pass."""
        return self._survey_block(self._given, slice(None))

    def _kernels(self, n: int, columns: range, progress: bool, ranks: Ranks) -> dict[str, Tensor]:
        reuse_freed_memory()
        tiling = self._tiling(n, columns, self._schedule.pairs_at_once(self._memory), ranks.size)
        kernels = {name: empty((n, len(columns)), self._like) for name in self._terms}
        strips = tiling.strips()
        if ranks.size > 1:
            # One entry shows what a digest cannot, such as another choice of parameters.
            ranks.agree(kernels=list(self._terms))
            for name, values in self._on_tile(self._marginals, slice(0, 1), None).items():
                ranks.agree_closely(f"the diagonal of the {name}", self._like.new_zeros(1) + values)
            strips = ranks.share(strips, [*map(tiling.pairs, strips)])
            kernels = {name: kernel.zero_() for name, kernel in kernels.items()}
        rules: fusion.Rules = self._on_tile
        seconds = self._schedule.seconds_per_pair * sum(map(tiling.pairs, strips))
        if fusion.repays(seconds) and fusion.can_fuse(self._nodes, self._marginals):
            rules = fusion.Fused(rules, (tiling.height, tiling.width))
        for rows, others in tiling.walk(
            strips, "infinite-width kernels", progress and not ranks.rank
        ):
            for name, values in rules(self._marginals, rows, others).items():
                kernels[name][rows, _shifted(others, -columns.start)] = values
            ranks.check_in()
        for kernel in kernels.values():
            ranks.sum_(kernel)
            _finite(kernel if columns.start else mirror_(kernel))
        return kernels

    def _gradients(
        self, n: int, columns: range, progress: bool, cotangents: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The gradient of Σ ⟨cotangent, kernel⟩ with respect to the data of each leaf."""
        weights = {k: g for k, g in zip(self._terms, cotangents, strict=True) if g is not None}
        data = {k: x.detach().requires_grad_(x.requires_grad) for k, x in self._given.items()}
        means, squares = (
            {node: table.detach().requires_grad_() for node, table in tables.items()}
            for tables in (self._marginals.means, self._marginals.squares)
        )
        known = Marginals(data, dict(means), squares, tolerance=self._tolerance)
        tiling = self._tiling(n, columns, self._schedule.pairs_at_once(self._memory, gradient=True))
        for tile in tiling.walk(tiling.strips(), "gradient of the kernels", progress):
            self._pull_back_tile(known, tile, weights, columns.start)
        for rows in self._blocks(self._survey, gradient=True):
            self._pull_back_survey(known, rows)
        if not all(x.grad is None or is_finite(x.grad) for x in data.values()):
            raise InputError(
                "The gradient of the infinite-width kernels is not finite: the loss has none, or "
                "the model has no derivative at these samples, as a norm without eps has none at "
                "a sample that is 0. Drop such samples, or give each norm an eps above 0."
            )
        return [x.grad for x in data.values()]

    def _pull_back_tile(
        self, known: Marginals, tile: Tile, cotangents: dict[str, Tensor], start: int
    ) -> None:
        found = self._on_tile(known, *tile)
        _pull_back([(found[name], _weights(g, tile, start)) for name, g in cotangents.items()])

    def _pull_back_survey(self, known: Marginals, rows: slice) -> None:
        """Passes the gradients that the marginals of some samples have gathered on to the data."""
        block = self._survey_block(known.data, rows)
        _pull_back(
            [
                (found[node], table.grad[:, rows])
                for found, tables in [(block.means, known.means), (block.squares, known.squares)]
                for node, table in tables.items()
                if table.grad is not None
            ]
        )

    def _on_tile(
        self, known: Marginals, rows: slice, columns: slice | None
    ) -> dict[str, Tensor | float]:
        found: dict[Node, SecondMoments] = {
            node: moments for node, moments in self._schedule.run(known, rows, columns) if moments
        }
        return {name: term.of(found[term.node]) for name, term in self._terms.items()}

    def _tiling(self, n: int, columns: range, pairs: int, ranks: int = 1) -> Tiling:
        """Tiles of at most so many pairs, with a few strips for each rank if there are several."""
        least = -(-_LEAST_TILE // (self._schedule.breadth * len(columns)))
        # A first layer with a law of its own computes its neurons anew for each row and column.
        is_square = bool(self._first_layers)
        side = math.isqrt(pairs if is_square else pairs // 4)
        height = min(max(side, pairs // len(columns), 1), -(-n // (4 * ranks - 3)))
        if not (columns.start or is_square):
            height = min(height, max(n // _STRIPS, least))
        width = pairs // height
        width -= width % _LANES if width > _LANES else 0
        return Tiling(n, columns, height, min(width, len(columns)))

    def _blocks(self, schedule: Schedule, gradient: bool = False) -> list[slice]:
        return even_slices(self._count, schedule.pairs_at_once(self._memory, gradient))

    @cached_property
    def _survey(self) -> Schedule:
        """The schedule of each sample by itself."""
        return Schedule(self._nodes, self._measured, self._device, self._memory)

    @cached_property
    def _marginals(self) -> Marginals:
        """The means and variances of each sample by itself, which the rules need for the pairs."""
        tables = sum(node.positions for node in self._nodes)
        require_memory(16 * tables * self._count, f"n={self._count}", self._device)
        blocks = [self._survey_block(self._data, rows) for rows in self._blocks(self._survey)]
        if len(blocks) == 1:
            return blocks[0]
        means = {node: torch.cat([b.means[node] for b in blocks], 1) for node in blocks[0].means}
        squares = {node: torch.cat([b.squares[node] for b in blocks], 1) for node in self._measured}
        return Marginals(self._data, means, squares, tolerance=self._tolerance)

    def _survey_block(self, data: dict[Node, Tensor], rows: slice) -> Marginals:
        known = Marginals({leaf: x[:, rows] for leaf, x in data.items()}, tolerance=self._tolerance)
        for node, moments in self._survey.run(known, slice(None), None):
            if moments:
                known.squares[node] = moments.c[:, :, 0]
            known.mean(node)
        return known


class _Recomputed(torch.autograd.Function):
    """Kernels as a function of the data, given the two passes that compute them."""

    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, *data: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = backward
        ctx.save_for_backward(*data)
        ctx.set_materialize_grads(False)
        return tuple(k.detach() for k in forward().values())  # a view could not be changed in place

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise InputError(
                "The infinite-width kernels have first derivatives only: drop create_graph=True."
            )
        _ = ctx.saved_tensors  # which raises if the samples have since been changed in place
        with torch.enable_grad():
            return None, None, *ctx.gradients(cotangents)


def in_dtype(kernel: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A float64 kernel in the caller's dtype and on the caller's device. Overflow is refused."""
    return (kernel if dtype == kernel.dtype else _finite(kernel.to(dtype))).to(device)


def _pull_back(terms: list[tuple[Tensor | float, Tensor]]) -> None:
    """Adds the gradient of Σ ⟨values, cotangent⟩ to the leaves."""
    sums = [(v * g).sum() for v, g in terms if isinstance(v, Tensor) and v.requires_grad]
    if sums:  # what a node has prepared serves the next tile too, so its graph is retained
        torch.stack(sums).sum().backward(retain_graph=True)


def _weights(cotangent: Tensor, tile: Tile, start: int) -> Tensor:
    """The cotangent of a tile. In a symmetric kernel, an entry also stands for its mirror image."""
    rows, columns = tile
    if start:
        return cotangent[rows, _shifted(columns, -start)]
    diagonal = rows.start - columns.start
    return cotangent[rows, columns].tril(diagonal) + cotangent[columns, rows].T.tril(diagonal - 1)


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


def _shifted(samples: slice, offset: int) -> slice:
    return slice(samples.start + offset, samples.stop + offset)
