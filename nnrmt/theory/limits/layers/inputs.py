"""The leaves of the graph: the samples, as vectors or as tokens.

The model is traced on a few samples only. Whatever it does to them before they meet a weight is
recorded, and is redone here on all the samples. That is done in batches of the traced size, since a
recorded call may hold the size as a number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.samples import tensors_in
from nnrmt.theory.gaussian import PairTile, row_products
from nnrmt.theory.limits.calls import (
    MIXES_SAMPLES,
    POSITION,
    SAMPLE,
    Data,
    Expression,
    Hidden,
    TorchCall,
    Trace,
    distinct_rows,
    in_rows,
    with_features,
)
from nnrmt.theory.limits.graph import Marginals, Node, NoRule, SecondMoments

_FEW = 4  # up to so many features, a sum of outer products is quicker than a matrix product
_MOST_CHECKED = 256


class Vectors(Node):
    """Data with a vector of features at each position: C = xᵀx′/features.

    If `is_sample`, that vector is the whole sample, as the caller gave it.
    """

    def __init__(self, positions: int, features: int, is_sample: bool = True) -> None:
        super().__init__()
        self.is_sample = is_sample
        self.positions, self.features, self.is_shared = positions, features, features == 1
        self.sources = frozenset() if self.is_shared else frozenset(["data"])

    def mean(self, known: Marginals) -> Tensor:
        return known.data[self].mean(2)

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        x = known.data[self]
        if self.positions == 1 and tile.columns is None:
            return SecondMoments(x[:, tile.rows].norm(dim=2, keepdim=True).square() / self.features)
        if self.positions == 1:
            rows = x[0, tile.rows]
            columns = rows if tile.columns == tile.rows else x[0, tile.columns]
            products, parallel = row_products(rows, columns)
            return SecondMoments(products.div_(self.features), parallel=parallel)
        if tile.columns and self.features > _FEW and len(tile.p) == self.positions:
            left, right = tile.sides(x)
            return SecondMoments((left[:, :, 0] @ right[:, 0].mT).div_(self.features))
        return SecondMoments(tile.products(x).div_(self.features))


class Tokens(Node):
    """Indices as one-hot vectors: C = 1/vocabulary where they are equal. A negative one is 0."""

    def __init__(self, positions: int, vocabulary: int) -> None:
        super().__init__()
        self.positions, self.vocabulary = positions, vocabulary

    def mean(self, known: Marginals) -> Tensor:
        return (known.data[self][:, :, 0] >= 0).double() / self.vocabulary

    def moments(
        self, tile: PairTile, known: Marginals, inputs: Sequence[SecondMoments]
    ) -> SecondMoments:
        left, right = tile.sides(known.data[self][:, :, 0])
        return SecondMoments(((left == right) & (left >= 0)).double().div_(self.vocabulary))


@dataclass(frozen=True)
class Preprocessing:
    """Computes the data of a leaf, by redoing what the model does to x before any weight.

    The leaf holds the `entries`, (positions, features), of each sample's flattened row of `origin`.
    Tokens have a `vocabulary`, and the one at the `padding_index` becomes −1.
    """

    origin: Expression
    entries: Tensor
    vocabulary: int | None = None
    padding_index: int | None = None

    def __call__(self, tensors: Sequence[Tensor], batch: int | None) -> Tensor:
        """The data as (positions, samples, features), in the dtype that the model gave them.

        They are computed on batches of this size, or with None on all the nodes of a graph at once.
        """
        if self.origin.function is None:
            flat = tensors[self.origin.index].reshape(len(tensors[0]), -1)
        elif batch is None:
            flat = _evaluate(self.origin, list(tensors), {}).reshape(len(tensors[0]), -1)
        else:
            flat = self._redone(tensors, batch)
        if not self.entries.flatten().equal(torch.arange(flat.shape[1], device="cpu")):
            flat = flat.index_select(1, self.entries.flatten().to(flat.device))
        if self.vocabulary and not 0 <= flat.min() <= flat.max() < self.vocabulary:
            raise InputError(
                f"x holds tokens from {flat.min()} to {flat.max()}, but the embedding has rows "
                f"for 0 to {self.vocabulary - 1} only."
            )
        if self.padding_index is not None:
            flat = flat.masked_fill(flat == self.padding_index, -1)
        return flat.reshape(-1, *self.entries.shape).transpose(0, 1)

    def _redone(self, tensors: Sequence[Tensor], batch: int) -> Tensor:
        """Evaluates `origin`, and checks that it does not depend on how the samples are batched."""
        samples = torch.arange(len(tensors[0]), device=tensors[0].device)
        others = samples[:_MOST_CHECKED].repeat_interleave(3).flip(0)
        try:
            flat, again = (self._on(tensors, rows, batch) for rows in (samples, others))
        except (IndexError, RuntimeError) as error:
            raise InputError(
                f"The model's work on x before its first weights fails on other samples "
                f"({cause_of(error)}). Do that work beforehand, and pass its result as x."
            ) from error
        noise = 1e-5 * float(again.detach().float().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(flat[others].float(), again.float(), 0, noise, equal_nan=True):
            raise InputError(
                "The model mixes different samples before its first weights, moves the batch off "
                "the first axis there, or hides some of that work in TorchScript. Do the "
                "work beforehand, and pass its result as x."
            )
        return flat

    def _on(self, tensors: Sequence[Tensor], rows: Tensor, batch: int) -> Tensor:
        filled = torch.cat([rows, rows[-1:].expand(-len(rows) % batch)])
        results = [
            _evaluate(self.origin, [tensor[some] for tensor in tensors], {}).reshape(batch, -1)
            for some in filled.split(batch)
        ]
        return torch.cat(results)[: len(rows)]


def hidden(call: TorchCall, tensor: Tensor, axis: int) -> Hidden:
    """An operand of the call as a hidden tensor. If it is data, its features lie along the axis."""
    return as_hidden(call.trace, call.traced(tensor), axis)


def as_hidden(trace: Trace, value: Data | Hidden, axis: int | None) -> Hidden:
    """Makes data a leaf of the graph, with their features along the axis, or with one feature."""
    if isinstance(value, Hidden):
        return value
    entries, sites = entries_of(trace, value, [] if axis is None else [axis])
    every = torch.arange(trace.sample_size, device="cpu")[None]
    leaf = Vectors(
        len(entries),
        entries.shape[1],
        value.origin.function is None and entries.sort().values.equal(every),
    )
    trace.preprocessing[leaf] = Preprocessing(value.origin, entries)
    return Hidden((leaf,), sites if axis is None else with_features(sites, leaf.features, axis))


def entries_of(trace: Trace, data: Data, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A sample's entries as (positions, features along the axes), and the site of each row."""
    rows, shape = in_rows(data.entries.indices(), axes)
    size, rest = divmod(data.entries.shape.numel(), trace.samples)
    owners = rows // max(size, 1)
    if rest or not owners.eq(owners[:, :1]).all():
        raise NoRule(MIXES_SAMPLES)
    entries, positions = distinct_rows(rows % size)
    return entries, (SAMPLE.put(owners[:, 0]) | POSITION.put(positions)).view(shape)


def _evaluate(expression: Any, tensors: list[Tensor], done: dict[Expression, Tensor]) -> Any:
    """The value of a recorded expression, or of its arguments, on another batch of samples."""
    if type(expression) in (list, tuple):
        return type(expression)(_evaluate(item, tensors, done) for item in expression)
    if type(expression) is dict:
        return {key: _evaluate(item, tensors, done) for key, item in expression.items()}
    if not isinstance(expression, Expression):
        return expression
    if expression.function is None:
        return tensors[expression.index]
    if expression not in done:
        args, kwargs = _evaluate(expression.arguments, tensors, done)
        done[expression] = [*tensors_in(expression.function(*args, **kwargs))][expression.index]
    return done[expression]
