"""The test that a sample's result does not depend on the other samples in its batch.

A batch is split at random into two, and every sample must fare the same in its half. So
coupling among only m of its samples is missed with a chance of at most 2¹⁻ᵐ.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.samples import Batch, Samples, first_tensor
from nnrmt.numerics.torch_internals import unwrapped
from nnrmt.tracing.function import SHAPE_ERRORS, Function
from nnrmt.tracing.guard import describe, eval_advice


def tolerance(like: Tensor) -> float:
    """The relative difference that rounding explains."""
    if like.dtype == torch.float64:
        return 1e-10
    return 5e-3 if like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32" else 1e-4


def agree(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors differ by rounding alone, relative to the largest entry."""
    return a.shape == b.shape and bool((a - b).abs().max() <= tolerance(a) * a.abs().max())


def noise(like: Tensor, *shape: int) -> Tensor:
    """Fixed Gaussian numbers for the probes, drawn without the global generator."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(like.device, like.dtype)


def halves(n: int) -> list[list[int]]:
    """n ≥ 2 rows, shuffled and cut in two so that the first and the last are parted."""
    generator = torch.Generator().manual_seed(n)
    order = [0, *(torch.randperm(n - 2, generator=generator, device="cpu") + 1).tolist(), n - 1]
    return [order[: n // 2], order[n // 2 :]]


def repeats(outputs: Tensor, again: Tensor) -> bool:
    """Whether a second run shows the model to be deterministic, which zeros cannot.

    `Guard` sees only torch's own generators, and a proof of `rowwise` is about one run.
    """
    return bool(outputs.any()) and agree(outputs.detach(), again.detach())


def check_independence(function: Function, batch: Batch) -> None:
    """Compares a random mixture of all the samples' gradients, in the batch and in its halves.

    Outputs alone would not do: a readout may start at zero, or two terms may cancel.
    """
    if len(batch) == 1:
        return
    leaves, outputs = list(function.leaves.values()), function.outputs(batch)
    weights = noise(outputs, *outputs.shape)
    gaps = function.derivatives(outputs, leaves, weights)
    size = _squared_norm(gaps)
    for rows in halves(len(batch)):
        outputs = function.outputs(batch[rows])
        if outputs.shape[1] != weights.shape[1]:
            raise coupling_error(function, batch)
        apart = function.derivatives(outputs, leaves, weights[rows])
        gaps = [gap - part for gap, part in zip(gaps, apart, strict=True)]
    # A NaN passes here, and is reported as what it is when it reaches the kernel.
    if _squared_norm(gaps) > tolerance(weights) ** 2 * size:
        if function.dtype == torch.float64 or weights.is_mps:
            raise coupling_error(function, batch)
        # Rounding may have crossed a kink of the activation.
        check_independence(function.variant(torch.float64), batch)


def is_blend(mixed: Tensor, first: Tensor, second: Tensor) -> bool:
    """Whether each entry computed from samples (a, b) is the one from (a, a) or from (b, b).

    That holds for any tensor in a model that keeps its samples apart, whatever its layout.
    """
    if not mixed.shape == first.shape == second.shape or mixed.numel() == 0:
        return True
    gap = torch.minimum((mixed - first).abs(), (mixed - second).abs())
    return not gap.max() > tolerance(mixed) * mixed.abs().max()


def coupling_error(function: Function, batch: Batch) -> InputError:
    """The refusal of a model that has failed the test, naming the first layer at fault."""
    runs = [_traffic(function, batch[rows]) for rows in ([0, -1], [0, 0], [-1, -1])]
    faults = (
        name
        for (name, mixed), (_, first), (_, second) in zip(*runs, strict=False)
        if not is_blend(mixed, first, second)
    )
    return InputError(
        f"{describe(function.model, next(faults, ''))} couples the samples or is random: a "
        "sample's result changes with the batch around it. Do any centring over the batch before "
        "the model, write batch norm with nn.BatchNorm or F.batch_norm, and give sequence layers "
        f"batch_first=True. {eval_advice(function.model)}"
    )


@contextmanager
def refusing_a_fixed_batch(function: Function, x: Samples) -> Iterator[None]:
    """Explains the failure of a model that runs on the whole of `x` and on nothing less."""
    try:
        yield
    except SHAPE_ERRORS as error:
        whole = x.parts[0]
        other = whole[[0] * (3 if len(whole) == 2 else 2)]
        if _has_rows(function, other) or not _has_rows(function, whole):
            raise
        raise InputError(
            f"The model runs on all {len(whole)} samples but not on a subset ({cause_of(error)}). "
            "If its batch size is fixed, as by view(64, -1) or torch.export without "
            "dynamic_shapes, let that vary. Otherwise it holds something with a row for each "
            "sample, such as a graph's adjacency matrix, or `select` does. Keep a graph and its "
            "features in the model, and pass the indices of the nodes, x = torch.arange(n):\n"
            "    def forward(self, nodes):\n"
            "        hidden = self.body(self.features, self.adjacency)\n"
            "        return self.head(hidden[nodes])\n"
            "For the mask of the batch, let select take two arguments, (output, inputs)."
        ) from error


def _has_rows(function: Function, batch: Batch) -> bool:
    """Whether the model runs on `batch`, and returns a row for each sample."""
    try:
        output = first_tensor(function.run(batch))
    except SHAPE_ERRORS:
        return False
    return output is not None and output.shape[:1] == (len(batch),)


def _squared_norm(tensors: Sequence[Tensor]) -> float:
    return sum(float(torch.linalg.vector_norm(tensor)) ** 2 for tensor in tensors)


def _traffic(function: Function, batch: Batch) -> list[tuple[str, Tensor]]:
    """What enters and leaves each layer, in order, with the name of the layer that made it."""
    events: list[tuple[str, Tensor]] = []

    def listen(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for maker, value in (name.rpartition(".")[0], inputs), (name, output):
            tensor = first_tensor(value)
            if tensor is not None and tensor.is_floating_point():
                events.append((maker, tensor.clone()))

    function.run(batch, listener=listen)
    return [(maker, unwrapped(tensor).detach()) for maker, tensor in events]
