"""The empirical kernels as operators, which never hold an n × n matrix.

Each is a sum of terms F Gᵀ, whose factors come in tiles of consecutive samples. A tile is kept if
it fits the memory budget, and otherwise made again for each product. In a process group each
rank has the tiles of its part of the rows, and a product sums Gᵀv, then F Gᵀv, over the ranks.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnrmt.empirical.batch_norm import CoupledGradients, Coupling
from nnrmt.empirical.factors import (
    Pairing,
    accumulate,
    footprint,
    gathered,
    laid_out,
    pull,
    push,
    take,
    whole,
    width_of,
)
from nnrmt.empirical.features import LayerFeatures, Pool
from nnrmt.empirical.gradients import Block, Gradients, Key, KeyedFeatures
from nnrmt.empirical.ntk import WORKSPACE, BlockPlan, Method, check_options
from nnrmt.numerics.checks import flag
from nnrmt.numerics.operators import FactorOperator, Operator
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.ranks import Group, Ranks
from nnrmt.numerics.samples import Samples, Source, even_slices
from nnrmt.numerics.spectra import can_diagonalise, eigenpairs, eigenvalues
from nnrmt.numerics.tensors import as_float64
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.inputs import Inputs, Selection, chosen

_REMEDY = "Only the dense kernels take differentiable=True."
_TILE = 2048  # samples, beyond which a product on a CPU gains nothing from a larger tile


def ntk_operator(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    *,
    batch_statistics: bool = False,
    parameters: Selection = None,
    select: Select = None,
    dtype: torch.dtype | None = None,
    method: Method = "auto",
    memory: float = 1e9,
    backend: str = "auto",
    progress: bool = True,
    group: Group = None,
) -> Operator:
    """The neural tangent kernel of more samples than its matrix has room for.

    K v = Σ_c J_c(x) (J_c(x2)ᵀ v), of shape (n, n2), where J_c is the Jacobian of output c. This is
    the kernel of `empirical_ntk` with outputs="sum", and the arguments are the same. It keeps the
    weights that the model has now. As many of the samples' gradients as fit in `memory` bytes are
    held, in factors where they can be, and each product computes the rest again. In a `group`
    each rank holds its part of the rows, so all ranks must make the same calls of the operator.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ntk_operator(torch.nn.Linear(1, 1), torch.ones(100_000, 1))  # all twos
        >>> op.shape, float((op @ torch.ones(100_000))[0])
        ((100000, 100000), 200000.0)
    """

    def operator(gradients: Gradients) -> Operator:
        leaves = sum(leaf.nbytes for leaf in gradients.function.leaves.values())
        most = int(WORKSPACE * memory / 2 / leaves)  # a product sums a gradient for each output
        plan = BlockPlan.of(gradients, inputs.x, inputs.x2, memory, held=1, most_outputs=most)
        ranks.agree(**{"the plan of the work": plan.chunks})
        size = max(plan.batch, min(_TILE, plan.capacity // 8))
        sides = [_shard(samples, size, ranks) for samples in inputs.sets]
        terms = []
        for chunk in plan.chunks:
            directions = plan.directions(chunk, inputs.dtype, inputs.device)
            make = partial(gradients.features, directions=directions, batch_size=plan.batch)
            tiles = [
                [FeatureTile(block.rows, partial(make, block)) for block in side] for side in sides
            ]
            terms.append((tiles[0], tiles[-1]))
        return TiledOperator(terms, inputs, memory, backend, progress, ranks, gradients.in_step)

    with Ranks(group) as ranks:
        check_options(method, memory, backend)
        inputs, progress = Inputs(model, x, x2, dtype), progress and ranks.rank == 0
        inputs.warn_of_detaching(_REMEDY)
        names = chosen(model, parameters)
        ranks.agree(model=model, samples=inputs.sets, dtype=inputs.dtype, parameters=names)
        ranks.agree(options=(batch_statistics, select, method, float(memory)))
        with plain_autograd(inputs.device):
            function = Function(model, names, inputs.dtype, select)
            # With one partner to a sample, building a gradient weighs fully against its factors.
            pairing = Pairing(False, False, 1, int(WORKSPACE * memory), backend)
            layers, use_tape = dict.fromkeys(names, ""), method == "auto"
            if not flag("batch_statistics", batch_statistics):
                return Gradients(function, layers, use_tape, pairing, ranks).run(operator)
            coupling = Coupling(function, inputs.x, ranks, progress)
            table = coupling.rank * coupling.bytes_of(names)
            tabulate = table <= memory / 2
            memory -= tabulate * table
            return CoupledGradients(coupling, layers, use_tape, pairing, tabulate).run(operator)


def ck_operator(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    layer: str | None = None,
    *,
    pool: Pool = "flatten",
    mask: bool = True,
    batch_statistics: bool = False,
    select: Select = None,
    dtype: torch.dtype | None = None,
    memory: float = 1e9,
    progress: bool = True,
    group: Group = None,
) -> Operator:
    """The conjugate kernel of more samples than its matrix has room for.

    K v = H(x) (H(x2)ᵀ v) / size, of shape (n, n2), where the rows of H are the features of
    `empirical_ck`, whose arguments it takes. If a sample has at most n features, the spectrum is
    exact, from the size × size matrix HᵀH, provided that fits in `memory` bytes. Features that do
    not fit are computed again for each product, with the weights that the model has now. A `group`
    holds those in shards, as for `ntk_operator`, and shares the making of features that do fit.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ck_operator(torch.nn.Linear(2, 1), torch.ones(100_000, 2))  # all ones
        >>> round(float(op.top(1)[0]))
        100000
    """

    def make(samples: Samples) -> KeyedFeatures:
        return {(): features(samples, progress=False)[0].mul_(scale)[:, None]}

    with Ranks(group) as ranks:
        inputs, progress = Inputs(model, x, x2, dtype), progress and ranks.rank == 0
        inputs.warn_of_detaching(_REMEDY)
        options = pool, mask, batch_statistics, memory
        ranks.agree(model=model, samples=inputs.sets, dtype=inputs.dtype)
        ranks.agree(options=(layer, select, *options))
        with plain_autograd(inputs.device):
            function = Function(model, [], inputs.dtype, select)
            features = LayerFeatures.of_one(function, inputs, layer, *options)
            ranks.agree_closely("the layer's features", features.sample)
            size, scale = features.sizes[0], 1 / math.sqrt(features.sizes[0])
            held = sum(map(len, inputs.sets)) * size * inputs.dtype.itemsize
            if held <= (1 - WORKSPACE) * memory:
                factors = [features(some, progress, ranks)[0].mul_(scale) for some in inputs.sets]
                inputs.finite(torch.cat([factor.norm(dim=1).square() for factor in factors]))
                operator = FactorOperator(*factors)
                operator.progress = progress
                return operator

        sides = [_shard(samples, features.batch, ranks) for samples in inputs.sets]
        tiles = [[FeatureTile(b.rows, partial(make, b.samples)) for b in side] for side in sides]
        is_narrow = size <= len(inputs.x) and 8 * size**2 <= memory and can_diagonalise(size)
        kind = NarrowOperator if is_narrow else TiledOperator
        return kind([(tiles[0], tiles[-1])], inputs, memory, "auto", progress, ranks)


def _shard(x: Samples, most: int, ranks: Ranks) -> list[Block]:
    """This rank's part of the rows, which may be empty, in blocks of at most `most`."""
    own = range(len(x))[ranks.part(len(x))]
    parts = [slice(own[some].start, own[some].stop) for some in even_slices(len(own), most)]
    return [Block(rows, x[rows]) for rows in parts]


@dataclass(eq=False)
class FeatureTile:
    """The features of some `rows`: those that are `kept`, or else what `make` gives."""

    rows: slice
    make: Callable[[], KeyedFeatures]
    kept: KeyedFeatures | None = None


Term = tuple[list[FeatureTile], list[FeatureTile]]  # F and G, which may be one list


class TiledOperator(Operator):
    """The operator Σ F Gᵀ, which keeps as many tiles of F and G as `memory` allows.

    Every tile is made once at the start, which runs all the checks of the model. That is done in
    the context `making`. The terms hold the tiles of this one of the `ranks`.
    """

    cheap_columns = True

    def __init__(
        self,
        terms: list[Term],
        inputs: Inputs,
        memory: float,
        backend: str,
        progress: bool,
        ranks: Ranks,
        making: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        shape = len(inputs.x), len(inputs.x2)
        super().__init__(shape, inputs.dtype, inputs.device, symmetric=inputs.x2 is inputs.x)
        self._terms, self.progress, self._ranks = terms, progress, ranks
        self._pairing = Pairing(False, False, shape[0], int(WORKSPACE * memory), backend)
        self._width = self._bytes_a_vector = 0
        with making():
            squares = self._prepare(memory)
        self._width = max(ranks.gather(self._width))
        self._bytes_a_vector = max(ranks.gather(self._bytes_a_vector))
        self._squares = inputs.finite(ranks.sum_(squares))

    def _prepare(self, memory: float) -> Tensor:
        """Takes the sizes, keeps the tiles that fit, and returns the rows' squared norms."""
        squares, room, used = self._zeros(max(self.shape), 1, 1, 1), (1 - WORKSPACE) * memory, 0
        tiles = list(dict.fromkeys(tile for term in self._terms for side in term for tile in side))
        for tile, features in self._read(tiles):
            count = len(squares[tile.rows])
            for feature in features.values():
                accumulate(
                    squares[tile.rows], feature, feature, replace(self._pairing, diagonal=True)
                )
            held = count * squares.itemsize * sum(sum(footprint(f)) for f in features.values())
            self._width = max(self._width, sum(map(width_of, features.values())))
            self._bytes_a_vector = max(self._bytes_a_vector, held // 2)
            if held * len(tiles) > room:
                room = memory / 2  # a product will need workspace to make tiles, besides its own
            if used + held <= room:
                tile.kept, used = {key: laid_out(f) for key, f in features.items()}, used + held
        self._bytes_a_vector += 2 * self._width * squares.itemsize
        return squares.flatten()

    def _multiply(self, block: Tensor) -> Tensor:
        step = max(1, self._pairing.workspace // max(1, self._bytes_a_vector))
        with self._ranks as ranks:
            ranks.agree_closely("the vectors that they multiply", block)
            image = self._zeros(block.shape[1], self.shape[0])
            for vectors, out in zip(block.detach().T.split(step), image.split(step), strict=True):
                for left, right in self._terms:
                    tangents = self._pulled(right, vectors.contiguous())
                    for tile, features in self._read(left):
                        for key, feature in features.items():
                            out[:, tile.rows] += push(feature, tangents[key], self._pairing.backend)
            return ranks.sum_(image).T

    def _pulled(self, tiles: list[FeatureTile], vectors: Tensor) -> dict[Key, Tensor]:
        """vectors @ G for each key, summed over the tiles of all ranks."""
        sums: dict[Key, Tensor] = {}
        for tile, features in self._read(tiles):
            for key, feature in features.items():
                term = pull(feature, vectors[:, tile.rows], self._pairing.backend)
                sums[key] = sums[key].add_(term) if key in sums else term
        shapes = self._ranks.gather({key: total.shape for key, total in sums.items()})[-1]
        return {  # the last rank's part is never empty
            key: self._ranks.sum_(sums[key] if key in sums else self._zeros(*shape))
            for key, shape in shapes.items()
        }

    def _diagonal(self) -> Tensor:
        return self._squares

    def columns(self, indices: Tensor) -> Tensor:
        chosen, order = torch.arange(self.shape[1], device=self.device)[indices].unique(
            return_inverse=True
        )
        with self._ranks as ranks:
            ranks.agree(columns=chosen)
            out = self._zeros(len(chosen), 1, self.shape[0], 1)
            for left, right in self._terms:
                picked = self._picked(right, chosen)
                for tile, features in self._read(left):
                    for key, feature in picked.items():
                        accumulate(out[:, :, tile.rows], feature, features[key], self._pairing)
            return ranks.sum_(out)[order, 0, :, 0].T

    def _picked(self, tiles: list[FeatureTile], rows: Tensor) -> KeyedFeatures:
        """The features of these ascending rows, from whichever ranks hold them."""
        among = {t: rows[(t.rows.start <= rows) & (rows < t.rows.stop)] for t in tiles}
        parts = defaultdict(list)
        for tile, features in self._read([tile for tile in tiles if len(among[tile])]):
            for key, feature in features.items():
                parts[key].append(take(feature, among[tile] - tile.rows.start))
        keys = max(self._ranks.gather(list(parts)), key=len)
        return {key: gathered(parts[key], self._ranks, self.device) for key in keys}

    def _read(self, tiles: list[FeatureTile]) -> Iterator[tuple[FeatureTile, KeyedFeatures]]:
        shown = self.progress and any(tile.kept is None for tile in tiles)
        with progress_bar(len(tiles), "features", "tiles", shown) as bar:
            for tile in tiles:
                with plain_autograd(self.device):
                    features = tile.make() if tile.kept is None else tile.kept
                yield tile, features
                bar.update()
                self._ranks.check_in()

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.torch_dtype, device=self.device)


class NarrowOperator(TiledOperator):
    """F Fᵀ for one whole feature with at most n columns, whose spectrum is that of FᵀF."""

    @functools.cached_property
    def _gram(self) -> Tensor:
        with self._ranks as ranks:
            total = as_float64(self._zeros(self._width, self._width))
            for _, factor in self._factors():
                total += factor.T @ factor
            return ranks.sum_(total)

    def _eigenvalues(self) -> np.ndarray:
        return np.sort(np.r_[np.zeros(self.shape[0] - self._width), eigenvalues(self._gram)])

    def _top(self, k: int) -> tuple[Tensor, Tensor]:
        values, vectors = eigenpairs(self._gram)
        with self._ranks as ranks:
            # An eigenvector's sign is a matter of rounding, so all take those of the first rank.
            leading = ranks.sum_(vectors.flip(1)[:, :k] * (ranks.rank == 0))
            images = leading.new_zeros(self.shape[0], leading.shape[1])
            for rows, factor in self._factors():
                images[rows] = factor @ leading
            ranks.sum_(images)
        beyond = 0, k - images.shape[1]
        return F.pad(values.flip(0)[:k], beyond), torch.linalg.qr(F.pad(images, beyond)).Q

    def _norm(self) -> float:
        return float(self._gram.norm())

    def _factors(self) -> Iterator[tuple[slice, Tensor]]:
        for tile, features in self._read(self._terms[0][0]):
            yield tile.rows, as_float64(whole(features[()])[:, 0])
