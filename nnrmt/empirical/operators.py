"""The empirical kernels as operators, which never hold an n × n matrix.

Each is a sum of terms F Gᵀ, whose factors come in tiles of consecutive samples. A tile is kept if
it fits the memory budget, and otherwise made again for each product.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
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
    concatenate,
    footprint,
    laid_out,
    pull,
    push,
    take,
    whole,
    width_of,
)
from nnrmt.empirical.features import LayerFeatures, Pool
from nnrmt.empirical.gradients import Gradients, KeyedFeatures
from nnrmt.empirical.ntk import WORKSPACE, BlockPlan, Method, blocks_of, check_options
from nnrmt.numerics.checks import flag
from nnrmt.numerics.operators import FactorOperator, Operator
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import Samples, Source
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.numerics.tensors import as_float64
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.inputs import Inputs, Selection, chosen

_REMEDY = "Only the dense kernels take differentiable=True."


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
) -> Operator:
    """The neural tangent kernel of more samples than its matrix has room for.

    K v = Σ_c J_c(x) (J_c(x2)ᵀ v), of shape (n, n2), where J_c is the Jacobian of output c. This is
    the kernel of `empirical_ntk` with outputs="sum", and the arguments are the same. It keeps the
    weights that the model has now. As many of the samples' gradients as fit in `memory` bytes are
    held, in factors where they can be, and each product computes the rest again.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ntk_operator(torch.nn.Linear(1, 1), torch.ones(100_000, 1))  # all twos
        >>> op.shape, float((op @ torch.ones(100_000))[0])
        ((100000, 100000), 200000.0)
    """
    check_options(method, memory, backend)
    inputs = Inputs(model, x, x2, dtype)
    inputs.warn_of_detaching(_REMEDY)
    names = chosen(model, parameters)

    def operator(gradients: Gradients) -> Operator:
        leaves = sum(leaf.nbytes for leaf in gradients.function.leaves.values())
        most = int(WORKSPACE * memory / 2 / leaves)  # a product sums a gradient for each output
        plan = BlockPlan.of(gradients, inputs.x, inputs.x2, memory, held=1, most_outputs=most)
        sides = [blocks_of(samples, plan.batch) for samples in inputs.sets]
        terms = []
        for chunk in plan.chunks:
            directions = plan.directions(chunk, inputs.dtype, inputs.device)
            make = partial(gradients.features, directions=directions, batch_size=plan.batch)
            tiles = [
                [FeatureTile(block.rows, partial(make, block)) for block in side] for side in sides
            ]
            terms.append((tiles[0], tiles[-1]))
        return TiledOperator(terms, inputs, memory, backend, progress)

    with plain_autograd(inputs.device):
        function = Function(model, names, inputs.dtype, select)
        # With one partner to a sample, building a gradient weighs fully against its factors.
        pairing = Pairing(False, False, 1, int(WORKSPACE * memory), backend)
        layers, use_tape = dict.fromkeys(names, ""), method == "auto"
        if not flag("batch_statistics", batch_statistics):
            return Gradients(function, layers, use_tape, pairing).run(operator)
        coupling = Coupling(function, inputs.x, progress)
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
) -> Operator:
    """The conjugate kernel of more samples than its matrix has room for.

    K v = H(x) (H(x2)ᵀ v) / size, of shape (n, n2), where the rows of H are the features of
    `empirical_ck`, whose arguments it takes. If a sample has at most n features, the spectrum is
    exact, from the size × size matrix HᵀH, provided that fits in `memory` bytes. Features that do
    not fit are computed again for each product, with the weights that the model has now.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> op = nnrmt.ck_operator(torch.nn.Linear(2, 1), torch.ones(100_000, 2))  # all ones
        >>> round(float(op.top(1)[0]))
        100000
    """
    inputs = Inputs(model, x, x2, dtype)
    inputs.warn_of_detaching(_REMEDY)
    with plain_autograd(inputs.device):
        function = Function(model, [], inputs.dtype, select)
        features = LayerFeatures.of_one(
            function, inputs, layer, pool, mask, batch_statistics, memory
        )
        size, scale = features.sizes[0], 1 / math.sqrt(features.sizes[0])
        if sum(map(len, inputs.sets)) * size * inputs.dtype.itemsize <= (1 - WORKSPACE) * memory:
            factors = [features(samples, progress)[0].mul_(scale) for samples in inputs.sets]
            inputs.finite(torch.cat([factor.norm(dim=1).square() for factor in factors]))
            operator = FactorOperator(*factors)
            operator.progress = progress
            return operator

    def make(samples: Samples) -> KeyedFeatures:
        return {(): features(samples, progress=False)[0].mul_(scale)[:, None]}

    sides = [blocks_of(samples, features.batch) for samples in inputs.sets]
    tiles = [
        [FeatureTile(block.rows, partial(make, block.samples)) for block in side] for side in sides
    ]
    kind = NarrowOperator if size <= len(inputs.x) and 8 * size**2 <= memory else TiledOperator
    return kind([(tiles[0], tiles[-1])], inputs, memory, "auto", progress)


@dataclass(eq=False)
class FeatureTile:
    """The features of some `rows`: those that are `kept`, or else what `make` gives."""

    rows: slice
    make: Callable[[], KeyedFeatures]
    kept: KeyedFeatures | None = None


Term = tuple[list[FeatureTile], list[FeatureTile]]  # F and G, which may be one list


class TiledOperator(Operator):
    """The operator Σ F Gᵀ, which keeps as many tiles of F and G as `memory` allows.

    Every tile is made once at the start, which runs all the checks of the model.
    """

    cheap_columns = True

    def __init__(
        self, terms: list[Term], inputs: Inputs, memory: float, backend: str, progress: bool
    ) -> None:
        shape = len(inputs.x), len(inputs.x2)
        super().__init__(shape, inputs.dtype, inputs.device, symmetric=inputs.x2 is inputs.x)
        self._terms, self.progress = terms, progress
        self._pairing = Pairing(False, False, shape[0], int(WORKSPACE * memory), backend)
        self._width = self._bytes_a_vector = 0
        self._squares = inputs.finite(self._prepare(memory))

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
        image, backend = self._zeros(block.shape[1], self.shape[0]), self._pairing.backend
        step = max(1, self._pairing.workspace // max(1, self._bytes_a_vector))
        for vectors, out in zip(block.detach().T.split(step), image.split(step), strict=True):
            vectors = vectors.contiguous()
            for left, right in self._terms:
                tangents: dict[object, Tensor] = {}
                for tile, features in self._read(right):
                    for key, feature in features.items():
                        term = pull(feature, vectors[:, tile.rows], backend)
                        tangents[key] = tangents[key].add_(term) if key in tangents else term
                for tile, features in self._read(left):
                    for key, feature in features.items():
                        out[:, tile.rows] += push(feature, tangents[key], backend)
        return image.T

    def _diagonal(self) -> Tensor:
        return self._squares

    def columns(self, indices: Tensor) -> Tensor:
        chosen, order = torch.arange(self.shape[1], device=self.device)[indices].unique(
            return_inverse=True
        )
        out = self._zeros(len(chosen), 1, self.shape[0], 1)
        for left, right in self._terms:
            among = {t: chosen[(t.rows.start <= chosen) & (chosen < t.rows.stop)] for t in right}
            parts = defaultdict(list)
            for tile, features in self._read([t for t in right if len(among[t])]):
                for key, feature in features.items():
                    parts[key].append(take(feature, among[tile] - tile.rows.start))
            picked = {key: concatenate(found) for key, found in parts.items()}
            for tile, features in self._read(left):
                for key, feature in picked.items():
                    accumulate(out[:, :, tile.rows], feature, features[key], self._pairing)
        return out[order, 0, :, 0].T

    def _read(self, tiles: list[FeatureTile]) -> Iterator[tuple[FeatureTile, KeyedFeatures]]:
        shown = self.progress and any(tile.kept is None for tile in tiles)
        with progress_bar(len(tiles), "features", "tiles", shown) as bar:
            for tile in tiles:
                with plain_autograd(self.device):
                    features = tile.make() if tile.kept is None else tile.kept
                yield tile, features
                bar.update()

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.torch_dtype, device=self.device)


class NarrowOperator(TiledOperator):
    """F Fᵀ for one whole feature with at most n columns, whose spectrum is that of FᵀF."""

    @functools.cached_property
    def _gram(self) -> Tensor:
        return functools.reduce(Tensor.add_, (factor.T @ factor for factor in self._factors()))

    def _eigenvalues(self) -> np.ndarray:
        return np.sort(np.r_[np.zeros(self.shape[0] - self._width), eigenvalues(self._gram)])

    def _top(self, k: int) -> tuple[Tensor, Tensor]:
        values, vectors = torch.linalg.eigh(self._gram)
        images = torch.cat([factor @ vectors.flip(1)[:, :k] for factor in self._factors()])
        beyond = 0, k - images.shape[1]
        return F.pad(values.flip(0)[:k], beyond), torch.linalg.qr(F.pad(images, beyond)).Q

    def _norm(self) -> float:
        return float(self._gram.norm())

    def _factors(self) -> Iterator[Tensor]:
        for _, features in self._read(self._terms[0][0]):
            yield from (as_float64(whole(feature)[:, 0]) for feature in features.values())
