"""Monte Carlo means of tensors with their standard errors, in memory that the draws do not grow."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.tensors import as_float64


class RunningMean:
    """The means of named tensors over draws, in float64, by Welford's (1962) update.

    Attributes:
        scatter: Σ ‖K − mean‖² over the draws, in Frobenius norm, which is one number for each name.
    """

    def __init__(self) -> None:
        self.count = 0
        self.means: dict[str, Tensor] = {}
        self.scatter: dict[str, float] = {}

    def add(self, draw: Mapping[str, Tensor]) -> None:
        self.count += 1
        for name, kernel in draw.items():
            if self.count == 1:
                self.means[name], self.scatter[name] = as_float64(kernel).clone(), 0.0
                continue
            if kernel.shape != self.means[name].shape:
                raise InputError("The draws differ in shape. Build one architecture every time.")
            step = as_float64(kernel) - self.means[name]
            self.means[name].add_(step, alpha=1 / self.count)
            self.scatter[name] += (1 - 1 / self.count) * float(step.norm()) ** 2

    def error(self, name: str) -> float:
        """The standard error of a mean over its size, both in Frobenius norm."""
        if not self.scatter[name]:
            return 0.0
        variance = self.scatter[name] / (self.count * (self.count - 1))
        return math.sqrt(variance) / (float(self.means[name].norm()) or math.ulp(0.0))

    def draws_for(self, tolerance: float, names: Iterable[str]) -> float:
        """How many draws bring these errors to `tolerance`, since they fall as 1/√draws."""
        ratio = max(map(self.error, names)) / tolerance if tolerance else math.inf
        return math.ceil(self.count * ratio**2) if ratio < 1e100 else math.inf


def sampled_mean(
    draw: Callable[[int], Mapping[str, Tensor]],
    needed: Callable[[RunningMean], float],
    ranks: Ranks,
    progress: bool,
) -> RunningMean:
    """The mean of draws 0, 1, 2, …, until there are as many as `needed` asks for after the last.

    The ranks make one draw each at a time, and all add them in order. So they stop at the same
    draw as one process does.
    """
    mean = RunningMean()
    with progress_bar(1, "mean kernels", "draws", progress and ranks.rank == 0) as bar:
        while mean.count < bar.total:
            if (turn := mean.count % ranks.size) == 0:
                mine = draw(mean.count + ranks.rank)
            mean.add(mine if ranks.size == 1 else _draw_of(turn, mine, ranks))
            bar.total = needed(mean)
            bar.update()
    return mean


def _draw_of(rank: int, mine: Mapping[str, Tensor], ranks: Ranks) -> dict[str, Tensor]:
    """The latest draw of one rank, in one message, since each message makes all the ranks wait."""
    parts = [as_float64(tensor) for tensor in mine.values()]
    message = torch.cat([part.flatten().to(parts[0].device) for part in parts])
    pieces = ranks.sum_(message if rank == ranks.rank else message.zero_())
    pairs = zip(pieces.split([part.numel() for part in parts]), parts, strict=True)
    return dict(zip(mine, (piece.view_as(part).to(part) for piece, part in pairs), strict=True))
