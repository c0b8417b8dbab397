"""Samples that have been chosen from a recorded source, and are copied only once they are used."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from nnrmt.numerics.tensors import as_real

_BLOCK = 2**20  # values


@dataclass(frozen=True)
class Pool:
    """The samples are `store[rows]`, in any real dtype, and are at `positions` in their source."""

    positions: np.ndarray
    store: np.ndarray
    rows: np.ndarray
    y: np.ndarray | None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one sample."""
        return self.store.shape[1:]

    @property
    def integer_dtype(self) -> torch.dtype | None:
        dtype = self.store.dtype
        return getattr(torch, dtype.name) if dtype.kind in "iu" else None

    def part(self, start: int, stop: int) -> "Pool":
        """Some of the samples, back in the order of the source."""
        kept = start + self.positions[start:stop].argsort()
        y = None if self.y is None else self.y[kept]
        return replace(self, positions=self.positions[kept], rows=self.rows[kept], y=y)

    def copy_to(self, out: np.ndarray) -> None:
        step = max(_BLOCK // max(math.prod(self.shape), 1), 1)
        for start in range(0, len(self), step):
            block = out[start : start + step]
            block[...] = self.store[self.rows[start : start + step]]
            if not (is_finite := np.isfinite(block)).all():
                row = int(is_finite.reshape(len(block), -1).all(1).argmin())
                where = f"sample {self.positions[start + row]} of the data, at "
                as_real(block[row], where)  # which names the entry
