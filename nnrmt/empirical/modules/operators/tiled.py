"""The operator Σ F Gᵀ, from features that come in tiles of consecutive samples."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.empirical.modules.blocking import WORKSPACE
from nnrmt.empirical.modules.features import Pairing, accumulate, footprint, whole
from nnrmt.empirical.modules.gradients import Features
from nnrmt.empirical.modules.joining import concatenate, take
from nnrmt.empirical.modules.operators.products import laid_out, pull, push, width_of
from nnrmt.numerics.float64 import as_float64
from nnrmt.numerics.operators import Operator
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.tracing.function import plain_autograd
from nnrmt.tracing.inputs import Inputs


@dataclass(eq=False)
class Tile:
    """The features of some `rows`: those that are `kept`, or else what `make` gives."""

    rows: slice
    make: Callable[[], Features]
    kept: Features | None = None


Term = tuple[list[Tile], list[Tile]]  # the tiles of F and of G, which may be one list


class TiledOperator(Operator):
    """It makes every tile once, which runs all the checks, and keeps as many as `memory` allows."""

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

    def _read(self, tiles: list[Tile]) -> Iterator[tuple[Tile, Features]]:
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
