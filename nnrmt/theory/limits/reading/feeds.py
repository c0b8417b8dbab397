"""The data at the leaves of the graph, for all the samples.

The model runs on a few samples only. What it does to them before they meet a weight is recorded,
and redone here on batches of that size, since a recorded call may hold the size as a number.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnrmt.errors import InputError, cause_of
from nnrmt.theory.limits.reading.values import Expression, map_leaves, tensors_in

_MOST_CHECKED = 256


@dataclass(frozen=True)
class Feed:
    """The `entries`, (positions, features), of each sample's flat share of `origin`.

    Tokens have a `vocabulary`, and the one at the `padding_index` becomes −1.
    """

    origin: Expression
    entries: Tensor
    vocabulary: int | None = None
    padding_index: int | None = None

    def values(self, tensors: Sequence[Tensor], batch: int) -> Tensor:
        """Of shape (positions, samples, features), in the dtype that the model gave them."""
        if self.origin.function is None:
            flat = tensors[self.origin.index].reshape(len(tensors[0]), -1)
        else:
            with torch.no_grad():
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
        """The values, which must not change when the samples are batched in another way."""
        samples = torch.arange(len(tensors[0]), device=tensors[0].device)
        others = samples[:_MOST_CHECKED].repeat_interleave(3).flip(0)
        try:
            flat, again = (self._on(tensors, rows, batch) for rows in (samples, others))
        except (IndexError, RuntimeError) as error:
            raise InputError(
                f"The model's work on x before its first weights fails on other samples "
                f"({cause_of(error)}). Do that work beforehand, and pass its result as x."
            ) from error
        noise = 1e-5 * float(again.float().nan_to_num(0, 0, 0).abs().max())
        if not torch.allclose(flat[others].float(), again.float(), 0, noise, equal_nan=True):
            raise InputError(
                "The model mixes different samples before its first weights, or moves the batch "
                "off the first axis there. Do that work beforehand, and pass its result as x."
            )
        return flat

    def _on(self, tensors: Sequence[Tensor], rows: Tensor, batch: int) -> Tensor:
        filled = torch.cat([rows, rows[-1:].expand(-len(rows) % batch)])
        results = [
            _evaluate(self.origin, [tensor[some] for tensor in tensors], {}).reshape(batch, -1)
            for some in filled.split(batch)
        ]
        return torch.cat(results)[: len(rows)]


def _evaluate(expression: Any, tensors: list[Tensor], done: dict[Expression, Tensor]) -> Any:
    if not isinstance(expression, Expression):
        return expression
    if expression.function is None:
        return tensors[expression.index]
    if expression not in done:
        args, kwargs = map_leaves(lambda arg: _evaluate(arg, tensors, done), expression.arguments)
        done[expression] = tensors_in(expression.function(*args, **kwargs))[expression.index]
    return done[expression]
