"""The kernels of a network whose batch norms use the statistics of one batch, as in training.

On a batch with mean μ(θ) and deviation σ(θ), a batch norm is γ (z − μ)/σ + β. If μ₀ and σ₀ are
their present values, that equals a batch norm in eval mode,

    a (z − μ₀)/σ₀ + b,  with the scale a = γ σ₀/σ and the shift b = β + γ (μ₀ − μ)/σ.

With every a and b held fixed, the network g(x; θ, a, b) keeps its samples apart, so all the fast
routes apply to it, and it normalises any other sample by the same statistics. The batch enters
through the chain rule alone:

    ∇θ f(x) = ∇θ g(x) + ∇(a, b) g(x) · ∂(a, b)/∂θ.

The last factor is shared by all samples. It has two rows for each channel, and a product with it
is one backward pass through the batch. So the kernel takes as many such passes as there are rows
in that factor, or outputs of all the samples, whichever is fewer.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnrmt.empirical.factors import Pairing, inner, whole
from nnrmt.empirical.gradients import Gradients, KeyedFeatures
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.progress import progress_bar
from nnrmt.numerics.ranks import Ranks
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.tracing.function import Function
from nnrmt.tracing.independence import refusing_a_fixed_batch

_AFFINE = "(batch statistics)"  # the module that holds the fixed a and b, by a name of no layer's
_POSITIONAL: dict[Any, list[str]] = {  # the arguments that each batch norm may get by position
    F.batch_norm: ["input"],
    torch.batch_norm: ["input", "weight", "bias", "mean", "var", "training", "momentum", "eps"],
}


def normalisation_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that keep running statistics, and whose mode therefore decides what they use."""
    return [module for module in model.modules() if hasattr(module, "running_mean")]


@dataclass(frozen=True)
class RecordedStatistics:
    """The mean μ₀ and variance σ₀² at each call of a batch norm, and its a and b, in turn."""

    moments: Sequence[tuple[Tensor, Tensor]]
    affine: Sequence[Tensor]


class BatchNormalised(nn.Module):
    """A model that normalises all samples by the statistics of the first batch that it runs on.

    The model's layers and parameters keep their names. Only a `Function` may run it, since that
    gives the layers their own modes back.
    """

    def __init__(self, model: nn.Module, statistics: RecordedStatistics | None = None) -> None:
        super().__init__()
        self.model, self.statistics = model, statistics
        # Where some layers train and others do not, the user has frozen the others.
        layers = normalisation_layers(model)
        self._is_forced = not any(layer.training for layer in layers)
        self._switched = layers if self._is_forced else []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for layer in self._switched:
            layer.training = True
        with _Normalisation(self.statistics, self._is_forced) as normalisation:
            output = self.model(*args, **kwargs)
        self.statistics = normalisation.finished()
        return output

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self.model.named_modules(*args, **kwargs)
        if self.statistics and isinstance(self.statistics.affine, nn.Module):
            yield _AFFINE, self.statistics.affine

    def get_submodule(self, target: str) -> nn.Module:
        return self.model.get_submodule(target)


class _Normalisation(TorchFunctionMode):
    """For one forward pass, replays the given statistics or, without any, records the batch's.

    With `is_forced` it does so also for a batch norm that asks for its running statistics.
    """

    def __init__(self, given: RecordedStatistics | None, is_forced: bool) -> None:
        super().__init__()
        self._given, self._is_forced, self._calls = given, is_forced, 0
        self._moments: list[tuple[Tensor, Tensor]] = []
        self._affine: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        call = dict(zip(_POSITIONAL.get(func, ()), args, strict=False)) | kwargs
        if func not in _POSITIONAL or not (call["training"] or self._is_forced):
            return func(*args, **kwargs)
        self._calls += 1
        if self._given is None:
            return self._record(call["input"], call["weight"], call["bias"], call["eps"])
        return self._replay(call["input"], self._given, self._calls - 1, call["eps"])

    def finished(self) -> RecordedStatistics:
        if self._given is not None and self._calls != len(self._given.moments):
            raise _other_calls()
        return self._given or RecordedStatistics(self._moments, self._affine)

    def _record(self, z: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        if z.numel() <= z.shape[1]:
            raise InputError(
                "A batch norm sees one value in each channel, which has no variance. With "
                "batch_statistics=True, pass the whole batch as x, and other samples as x2."
            )
        variance, mean = torch.var_mean(z, [0, *range(2, z.ndim)], correction=0)
        deviation, gain = (variance + eps).sqrt(), 1 if weight is None else weight
        shift = gain * (mean.detach() - mean) / deviation
        self._moments.append((mean.detach(), variance.detach()))
        self._affine.append(gain * (deviation.detach() / deviation))
        self._affine.append(shift if bias is None else shift + bias)
        return torch.native_batch_norm(z, weight, bias, None, None, True, 0.0, eps)[0]

    def _replay(self, z: Tensor, given: RecordedStatistics, call: int, eps: float) -> Tensor:
        if call >= len(given.moments) or z.size(1) != len(given.moments[call][0]):
            raise _other_calls()
        tensors = *given.moments[call], given.affine[2 * call], given.affine[2 * call + 1]
        mean, variance, scale, shift = (t if t.dtype == z.dtype else t.to(z.dtype) for t in tensors)
        return F.batch_norm(z, mean, variance, scale, shift, training=False, eps=eps)


def _other_calls() -> InputError:
    return InputError(
        "The model runs other batch norms on a part of the batch than on the whole, as it does if "
        "it splits the batch or routes its samples, so the statistics cannot be matched to them. "
        "Fit the running statistics, call model.eval(), and leave batch_statistics out."
    )


def normalised_by(batch: Samples, function: Function, follow: bool = True) -> Function:
    """`function` with the statistics of `batch`, whatever samples it is given.

    With `follow` its derivatives run through the statistics, so it keeps the batch's graph.
    """
    if len(batch.parts) > 1:
        raise InputError(
            "With batch_statistics=True, x is one batch, but its samples differ in shape. Pad "
            "them to one shape."
        )
    model, names = BatchNormalised(function.model), list(function.leaves)
    normalised = Function(model, names, function.dtype, function.select, function.attached)

    def bytes_for(rows: Batch) -> int:
        model.statistics = None
        normalised.run(rows)
        return normalised.guard.bytes_a_sample * len(rows)

    with refusing_a_fixed_batch(normalised, batch):
        few = batch.probe()
        each = (bytes_for(few[[0, 1, 2] * 2]) - bytes_for(few)) / len(few)
    # Autograd keeps about half of what a pass computes.
    require_memory(
        each * len(batch) / 2,
        f"A batch of {len(batch):,} samples",
        batch.device,
        "pass a smaller batch as x, and the other samples as x2",
    )
    bytes_for(batch.parts[0])
    if not follow and (found := model.statistics):
        model.statistics = RecordedStatistics(found.moments, [v.detach() for v in found.affine])
    return normalised


class Coupling:
    """A model under the statistics of a batch, split into g and the Jacobian ∂(a, b)/∂θ.

    Attributes:
        fixed: The model g, whose parameters include every scale a and shift b.
        affine: The names of those parameters.
        rank: How many numbers they hold.
        upstream: The names of the leaves of `function` on which a scale or a shift depends.
    """

    def __init__(self, function: Function, batch: Samples, ranks: Ranks, progress: bool) -> None:
        self.function, self.ranks, self._progress = normalised_by(batch, function), ranks, progress
        statistics = cast(RecordedStatistics, self.function.model.statistics)
        self._values = list(statistics.affine)
        self._joined = (
            torch.cat(self._values) if self._values else torch.empty(0, device=batch.device)
        )
        copies: Any = nn.ParameterList(value.detach().clone() for value in self._values)
        self.fixed = BatchNormalised(function.model, RecordedStatistics(statistics.moments, copies))
        self.affine = [f"{_AFFINE}.{index}" for index in range(len(copies))]
        self.rank, self.upstream = len(self._joined), self.function.reached(self._joined)

    def bytes_of(self, names: Iterable[str]) -> int:
        """The size of one row of the Jacobian, with respect to `names`."""
        return sum(self.function.leaves[name].nbytes for name in self.upstream.intersection(names))

    def groups(self, rows: int, room: float) -> list[list[str]]:
        """The leaves in runs, each as long as leaves `rows` rows of its Jacobian within `room`."""
        groups, used = [list[str]()], 0
        for name in self.function.leaves:
            size = rows * self.bytes_of([name])
            if size and used and used + size > room:
                groups, used = [*groups, []], 0
            groups[-1].append(name)
            used += size
        return groups

    def jacobian(self, names: Sequence[str]) -> dict[str, Tensor]:
        """∂(a, b)/∂θ for each of `names`, (rank, P)."""
        # A pass from one layer's statistics has only the layers before it to go through.
        units = [(v, unit) for v in self._values for unit in torch.diag(torch.ones_like(v))]
        blocks = self._gradients(names, units, self.ranks.share(range(self.rank)))
        return {name: self.ranks.sum_(block) for name, block in blocks.items()}

    def pull_back(self, names: Sequence[str], u: Tensor) -> dict[str, Tensor]:
        """u · ∂(a, b)/∂θ for each of `names`, (rows, P), by a backward pass for each row."""
        return self._gradients(names, [(self._joined, row) for row in u], range(len(u)))

    def _gradients(
        self, names: Sequence[str], pairs: Sequence[tuple[Tensor, Tensor]], rows: Sequence[int]
    ) -> dict[str, Tensor]:
        """The gradient of the inner product of each pair in `rows`, and 0 for the other pairs."""
        leaves = [self.function.leaves[name] for name in names]
        blocks = [leaf.new_zeros(len(pairs), leaf.numel()) for leaf in leaves]
        with progress_bar(len(rows), "batch statistics", "passes", self._progress) as bar:
            for row in rows:
                value, cotangent = pairs[row]
                gradients = self.function.derivatives(value, leaves, cotangent)
                for block, gradient in zip(blocks, gradients, strict=True):
                    block[row] = gradient.flatten()
                bar.update()
                self.ranks.check_in()
        return dict(zip(names, blocks, strict=True))


class CoupledGradients(Gradients):
    """The per-sample gradients of g, with the chain rule through the batch's statistics added.

    With `tabulate` the Jacobian ∂(a, b)/∂θ is held, and otherwise each output of each sample
    takes a backward pass through the batch.
    """

    def __init__(
        self,
        coupling: Coupling,
        layers: dict[str, str],
        use_tape: bool,
        pairing: Pairing,
        tabulate: bool,
    ) -> None:
        upstream = [name for name in layers if name in coupling.upstream]
        affine = coupling.affine if upstream else []
        dtype, select = coupling.function.dtype, coupling.function.select
        function = Function(coupling.fixed, [*layers, *affine], dtype, select)
        super().__init__(function, layers, use_tape, pairing, coupling.ranks, {*upstream, *affine})
        self._coupling, self._upstream = coupling, upstream
        self._jacobian = coupling.jacobian(upstream) if tabulate and upstream else None

    def of_batch(self, batch: Batch, directions: Tensor, is_checked: bool) -> KeyedFeatures:
        features = super().of_batch(batch, directions, is_checked)
        if not self._upstream:
            return features
        rows = len(batch) * len(directions)

        def take_out(name: str) -> Tensor:
            if (name,) in features:
                return whole(features.pop((name,))).reshape(rows, -1)
            leaf = self.function.leaves[name]
            return leaf.new_zeros(rows, leaf.numel())  # g does not use it, as it does not use γ

        u = torch.cat([take_out(name) for name in self._coupling.affine], 1)
        if self._jacobian is None:
            through = self._coupling.pull_back(self._upstream, u)
        else:
            backend = self.pairing.backend
            through = {name: inner(u, v.T, backend) for name, v in self._jacobian.items()}
        shape = len(batch), len(directions) if self.pairing.full else 1, -1
        for name, term in through.items():
            features[name,] = term.add_(take_out(name)).view(shape)
        return features
