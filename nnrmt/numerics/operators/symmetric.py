"""What the iterations know of a kernel."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nnrmt.numerics.seeds import gaussian

WORKSPACE = 2**29  # bytes that an iteration may keep, such as a Lanczos basis
SMALL = 512  # rows, up to which the matrix itself costs fewer products than an iteration


@dataclass(frozen=True)
class Symmetric:
    """A symmetric n × n matrix that multiplies float64 blocks on `device`, with rounding `eps`."""

    times: Callable[[Tensor], Tensor]
    n: int
    device: torch.device
    eps: float
    progress: bool

    def signs(self, count: int, seed: int, *path: str | int) -> Tensor:
        """An (n, count) block of independent ±1."""
        return gaussian((self.n, count), seed, *path).sign_().to(self.device)
