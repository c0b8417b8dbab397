"""The kernel, summed from blocks of samples and outputs that fit the memory budget.

A quarter of the budget is workspace, for a backward pass or for a product's temporaries. The
rest holds the features of one block of samples, or of two.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from nnrmt.empirical.modules.factors import Key
from nnrmt.empirical.modules.features import Feature, accumulate
from nnrmt.empirical.modules.gradients import Gradients, Survey
from nnrmt.errors import InputError

WORKSPACE = 0.25
_FAIR_BATCH = 8  # passes over fewer samples than this waste most of their time


def blocked_kernels(
    gradients: Gradients, x: Tensor, x2: Tensor, memory: float
) -> dict[str, Tensor]:
    """Each layer's kernel, (n, r, n2, r), with n2 = 1 for the diagonal."""
    pairing, is_square = gradients.pairing, x2 is x
    surveys = [gradients.survey(samples) for samples in ([x] if is_square else [x, x2])]
    k = surveys[0].outputs
    if surveys[-1].outputs != k:
        raise InputError(
            f"The model gives {k} outputs a sample on x and {surveys[-1].outputs} on x2, so they "
            "cannot be paired. Pad the samples to one shape."
        )
    count = len(x) if is_square else len(x) + len(x2)
    chunk, block, batch = _plan(surveys, 1 if pairing.diagonal else count, pairing.full, memory)

    r = k if pairing.full else 1
    shape = len(x), r, 1 if pairing.diagonal else len(x2), r
    kernels = {
        layer: torch.zeros(shape, dtype=gradients.function.dtype, device=x.device)
        for layer in dict.fromkeys(gradients.layers.values())
    }
    for outputs in torch.arange(k, device=x.device).split(chunk):
        directions = F.one_hot(outputs, k).to(gradients.function.dtype)
        _sweep(kernels, gradients, (x, x2), directions, block, batch)
    if is_square and not pairing.diagonal:
        for kernel in kernels.values():
            _mirror(kernel.view(len(x) * r, -1))
    return kernels


def _plan(surveys: list[Survey], count: int, full: bool, memory: float) -> tuple[int, int, int]:
    """How many outputs to take at once, and how many samples to a block and to a batch.

    Splitting the outputs repeats only the forward pass, whereas splitting the `count` samples
    repeats everything, a number of times that grows with them. So the outputs go first.
    """
    workspace, room = WORKSPACE * memory, (1 - WORKSPACE) * memory
    chunk = surveys[0].outputs
    for s in [] if full else surveys:
        fitting = s.holding.outputs_in(room / count), s.making.outputs_in(workspace / _FAIR_BATCH)
        chunk = min(chunk, *fitting)
    capacity = int(room / max(s.holding(chunk) for s in surveys))
    block = capacity if capacity >= count else capacity // 2
    batch = int(workspace / max(s.making(chunk) for s in surveys))
    return chunk, max(1, block), max(1, batch)


def _sweep(
    kernels: dict[str, Tensor],
    gradients: Gradients,
    samples: tuple[Tensor, Tensor],
    directions: Tensor,
    block: int,
    batch: int,
) -> None:
    """Adds the part of the kernels that comes from the outputs `directions`."""
    x, x2 = samples
    pairing = gradients.pairing

    def add(rows: slice, columns: slice, a: dict[Key, Feature], b: dict[Key, Feature]) -> None:
        for key in a:
            kernel = kernels[gradients.layers[key[0]]]
            accumulate(kernel[rows, :, columns], a[key], b[key], pairing)

    blocks, right = _blocks(len(x), block), None
    for i, rows in enumerate(blocks):
        # Columns run backwards, so that in a triangle the last of them is the next block of rows.
        left = right if right is not None and x2 is x else None
        right = None
        if left is None:
            left = gradients.features(x[rows], directions, batch)
        if x2 is x:
            add(rows, slice(None) if pairing.diagonal else rows, left, left)
        if pairing.diagonal:
            continue
        for columns in reversed(blocks[i + 1 :] if x2 is x else _blocks(len(x2), block)):
            right = None  # freed before its successor is made
            right = gradients.features(x2[columns], directions, batch)
            add(rows, columns, left, right)


def _blocks(n: int, most: int) -> list[slice]:
    count = -(-n // most)
    return [slice(i * n // count, (i + 1) * n // count) for i in range(count)]


def _mirror(matrix: Tensor, step: int = 256) -> None:
    """Copies the upper triangle over the lower, in strips that stay in cache."""
    for start in range(0, len(matrix), step):
        strip, rest = slice(start, start + step), slice(start + step, None)
        square = matrix[strip, strip]
        square.copy_(square.triu() + square.triu(1).T)
        matrix[rest, strip] = matrix[strip, rest].T
