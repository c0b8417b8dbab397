"""The kernel, summed from blocks of samples and outputs that fit the memory budget.

A quarter of the budget is workspace, for a backward pass or for a product's temporaries. The
rest holds the features of one block of samples, or of two.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.empirical.modules.features import accumulate
from nnrmt.empirical.modules.gradients import Block, Features, Gradients
from nnrmt.numerics.gram import mirror_
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.samples import Samples, even_slices

WORKSPACE = 0.25
_FAIR_BATCH = 8  # passes over fewer samples than this waste most of their time
_CACHED_BATCH = 2048  # and on a CPU, passes over more outgrow its cache


@dataclass(frozen=True)
class Plan:
    """The outputs in chunks, and how many samples' features can be held, and made at once."""

    chunks: list[range]
    capacity: int
    batch: int

    @classmethod
    def of(
        cls,
        gradients: Gradients,
        x: Samples,
        x2: Samples,
        memory: float,
        held: int,
        most_outputs: float = math.inf,
    ) -> "Plan":
        """A plan under which the features of `held` samples fit, if any can have them fit.

        Splitting the outputs repeats only the forward pass, whereas splitting the samples repeats
        everything, a number of times that grows with them. So the outputs go first.
        """
        surveys = [gradients.survey(samples) for samples in ([x] if x2 is x else [x, x2])]
        workspace, room = WORKSPACE * memory, (1 - WORKSPACE) * memory
        k = chunk = surveys[0].outputs
        for s in [] if gradients.pairing.full else surveys:
            fitting = (
                s.holding.outputs_in(room / held),
                s.making.outputs_in(workspace / _FAIR_BATCH),
            )
            chunk = int(min(chunk, *fitting, max(1, most_outputs)))
        capacity = int(room / max(s.holding(chunk) for s in surveys))
        batch = int(workspace / max(s.making(chunk) for s in surveys))
        most = _CACHED_BATCH if x.device.type == "cpu" else len(x) + len(x2)
        return cls(
            [range(k)[part] for part in even_slices(k, chunk)], capacity, min(max(1, batch), most)
        )

    @property
    def outputs(self) -> int:
        return self.chunks[-1].stop

    def directions(self, chunk: range, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The unit vectors of those outputs."""
        chosen = torch.arange(chunk.start, chunk.stop, device=device)
        return F.one_hot(chosen, self.outputs).to(dtype)


def blocks_of(x: Samples, most: int) -> list[Block]:
    return [Block(rows, x[rows]) for rows in even_slices(len(x), max(1, most))]


def blocked_kernels(
    gradients: Gradients, x: Samples, x2: Samples, memory: float, progress: bool
) -> dict[str, Tensor]:
    """Each layer's kernel, (n, r, n2, r), with n2 = 1 for the diagonal."""
    pairing, dtype = gradients.pairing, gradients.function.dtype
    count = len(x) if x2 is x else len(x) + len(x2)
    plan = Plan.of(gradients, x, x2, memory, 1 if pairing.diagonal else count)
    most = plan.capacity if plan.capacity >= count else plan.capacity // 2
    rows = blocks_of(x, min(most, plan.batch) if pairing.diagonal else most)
    columns = rows if x2 is x else blocks_of(x2, most)
    pairs = list(_pairs(rows, columns, pairing.diagonal))

    r = plan.outputs if pairing.full else 1
    shape = len(x), r, 1 if pairing.diagonal else len(x2), r
    kernels = {
        layer: torch.zeros(shape, dtype=dtype, device=x.device)
        for layer in dict.fromkeys(gradients.layers.values())
    }
    # Half of the bar is for making features, and half for their products.
    with progress_bar(2 * len(plan.chunks) * len(pairs), "NTK", "steps", progress) as bar:
        for chunk in plan.chunks:
            directions, held = plan.directions(chunk, dtype, x.device), dict[Block, Features]()
            for pair in pairs:
                held = {block: held[block] for block in pair if block in held}
                for block in pair:
                    if block not in held:
                        held[block] = gradients.features(block, directions, plan.batch)
                bar.update()
                _add(kernels, gradients, pair, held)
                bar.update()
    if x2 is x and not pairing.diagonal:
        for kernel in kernels.values():
            mirror_(kernel.view(len(x) * r, -1))
    return kernels


def _pairs(
    rows: list[Block], columns: list[Block], diagonal: bool
) -> Iterator[tuple[Block, Block]]:
    """A lower triangle is walked up each column, to end on the block that the next one needs."""
    for i, block in enumerate(rows):
        if columns is rows:
            yield block, block
            yield from ((below, block) for below in ([] if diagonal else rows[:i:-1]))
        elif not diagonal:
            yield from ((block, other) for other in columns[::-1])


def _add(
    kernels: dict[str, Tensor],
    gradients: Gradients,
    pair: tuple[Block, Block],
    held: dict[Block, Features],
) -> None:
    (left, right), pairing = pair, gradients.pairing
    for key, feature in held[left].items():
        kernel = kernels[gradients.layers[key[0]]][left.rows]
        target = kernel if pairing.diagonal else kernel[:, :, right.rows]
        accumulate(target, feature, held[right][key], pairing)
