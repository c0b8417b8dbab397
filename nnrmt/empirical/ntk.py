"""The empirical neural tangent kernel of any module.

It is summed from blocks of samples and outputs that fit the memory budget. A quarter of the
budget is workspace, for a backward pass or for a product's temporaries. The rest holds the
gradients of one block of samples, or of two.

In a process group, each rank makes the gradients of its part of a block. The parts then go round
the ring of the ranks, so that each meets all the others, and the ranks' kernels are summed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nnrmt.empirical.batch_norm import CoupledGradients, Coupling, normalised_by
from nnrmt.empirical.factors import Pairing, accumulate, passed_on, take
from nnrmt.empirical.gradients import Block, Gradients, Jacobians, KeyedFeatures
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import flag
from nnrmt.numerics.products import mirror_, resolve_backend
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.ranks import Group, Ranks
from nnrmt.numerics.samples import Samples, Source, even_slices
from nnrmt.numerics.tensors import empty
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.inputs import Inputs, Selection, chosen, layer_of
from nnrmt.tracing.switches import twice_differentiable

Outputs = Literal["sum", "full"]
Method = Literal["auto", "jacobian"]

_USE_AN_OPERATOR = "pass fewer samples, or use ntk_operator, which holds no n × n matrix"
WORKSPACE = 0.25
_FAIR_BATCH = 8  # passes over fewer samples than this waste most of their time
_CACHED = 2**26  # bytes; on a CPU, a pass that takes more outgrows the cache


def empirical_ntk(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    outputs: Outputs = "sum",
    *,
    batch_statistics: bool = False,
    diagonal: bool = False,
    parameters: Selection = None,
    select: Select = None,
    dtype: torch.dtype | None = None,
    differentiable: bool = False,
    method: Method = "auto",
    memory: float = 1e9,
    backend: str = "auto",
    progress: bool = True,
    group: Group = None,
) -> Tensor:
    """The neural tangent kernel of a model: the Gram matrix of its samples' gradients.

    K[i, j, c, e] = ⟨∇θ f_c(x_i), ∇θ f_e(x2_j)⟩, for a model with k outputs a sample.

    Args:
        model: Deterministic, so with its dropout in eval mode. It is not changed.
        x: n samples: a tensor or array (n, ...), a tuple of positional arguments, a mapping of
            keywords, a `Dataset` or a `DataLoader`. The kernel has their device and dtype, or the
            model's dtype if some are integers, and is never narrower than float32.
        x2: n2 samples; by default `x`.
        outputs: "sum" gives Σ_c K[i, j, c, c], (n, n2). "full" gives K, (n, n2, k, k).
        batch_statistics: Whether `x` is one batch by whose statistics every batch norm works,
            as in training. The same statistics then normalise `x2`, and the gradients of
            both flow through them.
        diagonal: Only i = j, (n,) or (n, k, k), at a cost linear in n.
        parameters: Names of parameters or modules, patterns such as "*.bias", or the tensors; by
            default all that require grad.
        select: Takes f from what the model returns: a key, an index, or a function of the
            output, or of the output and the batch.
        dtype: `torch.float32` or `torch.float64`, for the work and the kernel, whatever x's is.
        differentiable: Whether gradients flow from the kernel to `x`, `x2` and the parameters.
            That holds whole Jacobians, whatever `memory` is. By default the kernel is detached.
        method: "auto" takes the cheapest exact route for each parameter. "jacobian" takes plain
            per-sample Jacobians for all of them, as a cross-check.
        memory: About how many bytes to use, besides the result and a few copies of the
            parameters. It changes the speed, and the result only by rounding.
        backend: For float32 products on the CPU: "torch", "onednn", or "auto" for the one that
            suits the processor.
        progress: Whether a call that lasts over two seconds shows a bar.
        group: A `torch.distributed` process group whose ranks share the work. Each passes the same
            arguments, and gets the whole result.

    Raises:
        InputError: If the model is random or couples its samples, or an argument is invalid.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ntk(torch.nn.Linear(2, 1), torch.eye(2))  # XXᵀ, and 1 from the bias
        tensor([[2., 1.],
                [1., 2.]])
    """
    what = outputs, batch_statistics, diagonal, parameters, select
    how = dtype, differentiable, method, memory, backend, progress
    with Ranks(group) as ranks:
        return _kernels(model, x, x2, *(what + how), ranks, by_layer=False)[""]


def empirical_ntk_by_layer(
    model: nn.Module,
    x: Source,
    x2: "Source | None" = None,
    outputs: Outputs = "sum",
    *,
    batch_statistics: bool = False,
    diagonal: bool = False,
    parameters: Selection = None,
    select: Select = None,
    dtype: torch.dtype | None = None,
    differentiable: bool = False,
    method: Method = "auto",
    memory: float = 1e9,
    backend: str = "auto",
    progress: bool = True,
    group: Group = None,
) -> dict[str, Tensor]:
    """Each layer's share of the neural tangent kernel.

    K = Σ_layer K_layer, with the arguments and shapes of `empirical_ntk`. A layer is named as in
    `model.named_modules()`. A parameter of the model itself, or of a `ParameterList` or
    `ParameterDict`, is a layer under its own name. A tied parameter counts once, in the first
    layer that holds it.

    Examples:
        >>> import torch, nnrmt
        >>> nnrmt.empirical_ntk_by_layer(torch.nn.Linear(2, 1), torch.eye(2), diagonal=True)
        {'weight': tensor([1., 1.]), 'bias': tensor([1., 1.])}
    """
    what = outputs, batch_statistics, diagonal, parameters, select
    how = dtype, differentiable, method, memory, backend, progress
    with Ranks(group) as ranks:
        return _kernels(model, x, x2, *(what + how), ranks, by_layer=True)


def check_options(method: str, memory: float, backend: str) -> None:
    if method not in ("auto", "jacobian"):
        raise InputError(f'method must be "auto" or "jacobian", not {method!r}.')
    if not 0 < memory < math.inf:
        raise InputError(f"memory must be a positive number of bytes, such as 1e9, not {memory}.")
    if backend != "auto":
        resolve_backend(backend)


def _kernels(
    model: nn.Module,
    x: Source,
    x2: "Source | None",
    outputs: Outputs,
    batch_statistics: bool,
    diagonal: bool,
    parameters: Selection,
    select: Select,
    dtype: torch.dtype | None,
    differentiable: bool,
    method: Method,
    memory: float,
    backend: str,
    progress: bool,
    ranks: Ranks,
    by_layer: bool,
) -> dict[str, Tensor]:
    check_options(method, memory, backend)
    if outputs not in ("sum", "full"):
        raise InputError(f'outputs must be "sum" or "full", not {outputs!r}.')
    flag("batch_statistics", batch_statistics)
    if diagonal and x2 is not None and x2 is not x:
        raise InputError("diagonal=True pairs each sample of x with itself. Leave x2 out.")
    ranks.refuse_gradients(differentiable)
    inputs, progress = Inputs(model, x, x2, dtype), progress and ranks.rank == 0
    if not differentiable:
        inputs.warn_of_detaching("Pass differentiable=True.")
    layers = {n: layer_of(model, n) if by_layer else "" for n in chosen(model, parameters)}
    ranks.agree(model=model, samples=inputs.sets, dtype=inputs.dtype, parameters=layers)
    ranks.agree(options=(outputs, batch_statistics, diagonal, select, method, float(memory)))
    partners = 1 if diagonal else len(inputs.x2)
    pairing = Pairing(outputs == "full", diagonal, partners, int(WORKSPACE * memory), backend)
    _require_room(inputs, pairing, len(set(layers.values())))

    with plain_autograd(inputs.device):
        function = Function(model, list(layers), inputs.dtype, select)
        if differentiable:
            kernels = _attached_kernels(function, layers, pairing, inputs, batch_statistics)
        elif batch_statistics:
            coupling = Coupling(function, inputs.x, ranks, progress)
            kernels = _coupled_kernels(coupling, layers, method, pairing, inputs, memory, progress)
        else:
            gradients = Gradients(function, layers, method == "auto", pairing, ranks)
            kernels = gradients.run(partial(_blocked_kernels, inputs, memory, progress))

    def shaped(kernel: Tensor) -> Tensor:
        kernel = kernel.transpose(1, 2) if pairing.full else kernel[:, 0, :, 0]
        return inputs.result(kernel[:, 0] if diagonal else kernel)

    return {layer: shaped(kernels.pop(layer)) for layer in list(kernels)}


def _require_room(inputs: Inputs, pairing: Pairing, matrices: int) -> None:
    if not pairing.diagonal:
        size = matrices * len(inputs.x) * len(inputs.x2) * inputs.dtype.itemsize
        kernel = f"The NTK of {len(inputs.x):,} × {len(inputs.x2):,} samples"
        require_memory(size, kernel, inputs.device, _USE_AN_OPERATOR)


@dataclass(frozen=True)
class BlockPlan:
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
    ) -> "BlockPlan":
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
        each = max(s.making(chunk) for s in surveys)
        if x.device.type == "cpu":
            # Every pass reads all the weights, which a large model spreads over more samples.
            weights = sum(p.nbytes for p in gradients.function.state.parameters.values())
            workspace = min(workspace, max(_CACHED, 8 * weights, _FAIR_BATCH * each))
        chunks = [range(k)[part] for part in even_slices(k, chunk)]
        return cls(chunks, capacity, max(1, int(workspace / each)))

    @property
    def outputs(self) -> int:
        return self.chunks[-1].stop

    def directions(self, chunk: range, dtype: torch.dtype, device: torch.device) -> Tensor:
        """The unit vector of each output in `chunk`, as a row."""
        chosen = torch.arange(chunk.start, chunk.stop, device=device)
        return F.one_hot(chosen, self.outputs).to(dtype)


def blocks_of(x: Samples, most: int, ranks: Ranks) -> list[Block]:
    """The rows in blocks, each with this rank's part of their samples, which is at most `most`.

    A rank whose part is empty takes the next sample, so that it has features of the right form.
    """
    blocks = []
    for rows in even_slices(len(x), max(1, most) * ranks.size):
        part = ranks.part(rows)
        blocks.append(Block(rows, x[part.start : max(part.stop, part.start + 1)]))
    return blocks


def _blocked_kernels(
    inputs: Inputs, memory: float, progress: bool, gradients: Gradients
) -> dict[str, Tensor]:
    """Each layer's kernel, (n, r, n2, r), with n2 = 1 for the diagonal."""
    x, x2, ranks = inputs.x, inputs.x2, gradients.ranks
    pairing, dtype = gradients.pairing, gradients.function.dtype
    visiting = ranks.size > 1  # another rank's part of a block, which is held beside our own two
    count = math.ceil((sum(map(len, inputs.sets)) + visiting * len(x2)) / ranks.size)
    plan = BlockPlan.of(gradients, x, x2, memory, 1 if pairing.diagonal else count)
    most = plan.capacity if plan.capacity >= count else plan.capacity // (2 + visiting)
    rows = blocks_of(x, min(most, plan.batch) if pairing.diagonal else most, ranks)
    columns = rows if x2 is x else blocks_of(x2, most, ranks)
    ranks.agree(**{"the plan of the work": (plan, len(rows), len(columns))})
    pairs = list(_pairs(rows, columns, pairing.diagonal))

    r = plan.outputs if pairing.full else 1
    # The full kernel is copied once, to put its samples first.
    _require_room(inputs, pairing, (len(set(gradients.layers.values())) + (r > 1)) * r**2)
    shape = len(x), r, 1 if pairing.diagonal else len(x2), r
    kernels = {
        layer: empty(shape, like=torch.empty(0, dtype=dtype, device=x.device)).zero_()
        for layer in dict.fromkeys(gradients.layers.values())
    }
    # Half of the bar is for making features, and half for their products.
    with progress_bar(2 * len(plan.chunks) * len(pairs), "NTK", "steps", progress) as bar:
        for chunk in plan.chunks:
            directions, held = plan.directions(chunk, dtype, x.device), dict[Block, KeyedFeatures]()
            for pair in pairs:
                held = {block: held[block] for block in pair if block in held}
                with gradients.in_step():
                    for block in pair:
                        if block not in held:
                            held[block] = gradients.features(block, directions, plan.batch)
                bar.update()
                _add(kernels, gradients, pair, held)
                bar.update()
    for kernel in kernels.values():
        ranks.sum_(kernel)
        if x2 is x and not pairing.diagonal:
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
    held: dict[Block, KeyedFeatures],
) -> None:
    """Adds this rank's share of a pair of blocks: its own rows, against each rank's in turn."""
    (left, right), pairing, ranks = pair, gradients.pairing, gradients.ranks
    # Of a block with itself only the lower triangle is needed, which takes half a turn.
    steps = 1 if pairing.diagonal else ranks.size // 2 + 1 if left is right else ranks.size
    for key, step in itertools.product(sorted(held[left]), range(steps)):
        rows, columns = ranks.part(left.rows), ranks.part(right.rows, step)
        feature, sent = held[left][key], held[right][key]
        is_upper = left is right and 0 < step < ranks.size - ranks.rank
        if left is right and 2 * step == ranks.size:
            # Two ranks face each other, and each takes half of the later one's rows.
            if is_upper:
                columns = slice(columns.start, (columns.start + columns.stop) // 2)
            else:
                half = (rows.stop - rows.start) // 2
                sent, feature = take(sent, slice(half)), take(feature, slice(half, None))
                rows = slice(rows.start + half, rows.stop)
        other = passed_on(sent, ranks, step)
        if is_upper:
            rows, feature, columns, other = columns, other, rows, feature
        kernel = kernels[gradients.layers[key[0]]][rows]
        target = kernel if pairing.diagonal else kernel[:, :, columns]
        if target.numel():
            accumulate(target, feature, other, pairing)
        ranks.check_in()


def _coupled_kernels(
    coupling: Coupling,
    layers: dict[str, str],
    method: Method,
    pairing: Pairing,
    inputs: Inputs,
    memory: float,
    progress: bool,
) -> dict[str, Tensor]:
    """Each layer's kernel under batch statistics, summed over groups of the parameters.

    A gradient that runs through the batch is dear, so the parameters are split before the samples
    are, whose blocks would be made many times. Half of the budget goes to each group's Jacobian.
    """
    n, k = sum(map(len, inputs.sets)), coupling.function(inputs.x.probe()).shape[1]
    is_low_rank = coupling.rank < n * k
    held = 0 if pairing.diagonal else n * (k if pairing.full else 1)
    kernels: dict[str, Tensor] = {}
    for names in coupling.groups(coupling.rank if is_low_rank else held, memory / 2):
        table = coupling.rank * coupling.bytes_of(names)
        tabulate, group = is_low_rank and table <= memory / 2, {n: layers[n] for n in names}
        work = partial(_blocked_kernels, inputs, memory - tabulate * table, progress)
        terms = CoupledGradients(coupling, group, method == "auto", pairing, tabulate).run(work)
        for layer, term in terms.items():
            kernels[layer] = kernels[layer].add_(term) if layer in kernels else term
    return kernels


def _attached_kernels(
    detached: Function,
    layers: dict[str, str],
    pairing: Pairing,
    inputs: Inputs,
    batch_statistics: bool,
) -> dict[str, Tensor]:
    """Each layer's kernel, (n, r, n2, r), as a node of the caller's graph, from whole Jacobians."""
    x, x2, function = inputs.x, inputs.x2, detached.variant(attached=True)
    if batch_statistics:
        detached = normalised_by(x, detached)
        with twice_differentiable():
            function = normalised_by(x, function)
    gradients = Gradients(detached, layers, False, pairing, Ranks())  # which checks the model
    jacobians = Jacobians(function, list(layers))

    def of(samples: Samples) -> dict[str, Tensor]:
        gradients.survey(samples)
        parts = []
        for batch in samples.parts:
            k = gradients.checked_outputs(batch)
            parts.append(jacobians(batch, torch.eye(k, dtype=function.dtype, device=x.device)))
        whole = {name: torch.cat([part[name] for part in parts]) for name in function.leaves}
        return {name: j if pairing.full else j.view(len(j), 1, -1) for name, j in whole.items()}

    with twice_differentiable():
        left = of(x)
        right = left if x2 is x else of(x2)
    formula = "irp,isp->irs" if pairing.diagonal else "irp,jsp->irjs"
    terms = defaultdict(list)
    for name, layer in layers.items():
        term = torch.einsum(formula, left[name], right[name])
        terms[layer].append(term.unsqueeze(2) if pairing.diagonal else term)
    return {layer: sum(found[1:], found[0]) for layer, found in terms.items()}
