"""The expected kernels of any model, as a mean over its initialisations with a standard error."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.empirical.batch_norm import normalisation_layers
from nnrmt.empirical.ck import empirical_ck
from nnrmt.empirical.features import Pool
from nnrmt.empirical.monitor import evaluating
from nnrmt.empirical.ntk import Method, Outputs, empirical_ntk
from nnrmt.errors import AccuracyWarning, InputError, cause_of
from nnrmt.numerics.checks import flag, non_negative, one_of, several, whole
from nnrmt.numerics.randomness import derive, seeded_globals
from nnrmt.numerics.ranks import Group, Ranks
from nnrmt.numerics.running_mean import RunningMean, sampled_mean
from nnrmt.numerics.samples import Samples, Source
from nnrmt.numerics.tensors import as_float64
from nnrmt.tracing.function import Function, Select, has_unfitted_batch_norm, plain_autograd
from nnrmt.tracing.inputs import Inputs, Selection

KERNELS = ("ck", "ntk", "nngp")
_LEAST_DRAWS = 8  # from fewer, the standard error is itself too uncertain to stop by
# The NNGP's two estimates differ if their gap is over so many standard errors after so many draws.
_DEVIATIONS, _DRAWS_TO_DIFFER = 5, 64

Kernels = dict[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class MeanKernels:
    """A model's kernels averaged over initialisations, each None if it was not asked for.

    Attributes:
        ck: The mean of `empirical_ck`.
        ntk: The mean of `empirical_ntk`.
        nngp: E f(x)f(x′) of one output, averaged over the outputs.
        errors: Each kernel's standard error over its size, both in Frobenius norm, by name.
        draws: How many initialisations were averaged.
    """

    ck: Tensor | None
    ntk: Tensor | None
    nngp: Tensor | None
    errors: dict[str, float]
    draws: int

    @property
    def error(self) -> float:
        """The larger of the CK's and the NTK's `errors`, or the NNGP's if it stands alone."""
        return max(self.errors[name] for name in _judged(self.errors))

    def __repr__(self) -> str:
        kernels = ", ".join(f"{name} ± {error:.2%}" for name, error in self.errors.items())
        return f"<Means of {self.draws} draws: {kernels}>"


def mean_kernels(
    build: Callable[[], nn.Module],
    x: Source,
    x2: "Source | None" = None,
    tolerance: float = 0.02,
    *,
    max_draws: int = 1000,
    seed: int = 0,
    kernels: Sequence[str] = KERNELS,
    layer: str | None = None,
    pool: Pool = "flatten",
    mask: bool = True,
    outputs: Outputs = "sum",
    batch_statistics: bool | None = None,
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
) -> MeanKernels:
    """The CK, the NTK and the NNGP kernel of any model, as a mean over its initialisations.

    It draws models until the standard error of the CK and of the NTK is at most `tolerance` of the
    kernel, in Frobenius norm, and holds one model at a time. Dropout is off. The other arguments
    are those of `empirical_ck` and `empirical_ntk`.

    Args:
        build: Takes no arguments, and returns a model with fresh random weights.
        x: n samples, in any form that `empirical_ntk` takes.
        x2: n2 samples; by default `x`.
        tolerance: The relative standard error to reach. At 0 it takes `max_draws` draws.
        max_draws: The most models to draw. If that allows, it draws at least 8.
        seed: Fixes every draw. The global generators are seeded for `build`, and then restored.
        kernels: Those to compute.
        layer: The module whose output gives the CK; by default the last linear layer's input does.
            With "" the CK is that of the model's output.
        batch_statistics: Whether `x` is one batch by whose statistics every batch norm works. By
            default it is if `build` leaves a fresh batch norm in training mode, as PyTorch does.
        parameters: The names or patterns of those of the NTK; by default all that require grad.
        select: Takes f from what the model returns, for the NTK and the NNGP.
        differentiable: Whether gradients flow from the kernels to `x` and `x2`. The backward pass
            draws the same models again, so it too holds only one.
        group: A `torch.distributed` process group whose ranks share the draws. Each passes the same
            arguments, and gets the whole result.

    Returns:
        An object with the tensors `ck`, `ntk` and `nngp`, their `error`, and the count of `draws`.

    Raises:
        InputError: If `build` gives the same model every time, or the empirical kernels refuse it.

    Warns:
        AccuracyWarning: If `max_draws` is reached before `tolerance`.

    Examples:
        >>> import torch, nnrmt
        >>> from torch import nn
        >>> def build():
        ...     return nn.Sequential(nn.Linear(3, 200), nn.MaxPool1d(2), nn.Linear(100, 1))
        >>> mean = nnrmt.mean_kernels(build, torch.eye(3), tolerance=0.05)
        >>> tuple(mean.ntk.shape), mean.error <= 0.05
        ((3, 3), True)
    """
    with Ranks(group) as ranks:
        names = several("kernels", kernels, partial(one_of, names=KERNELS))
        tolerance, most = non_negative("tolerance", tolerance), whole("max_draws", max_draws, 2)
        ranks.refuse_gradients(flag("differentiable", differentiable))
        if diagonal and x2 is not None and x2 is not x:
            raise InputError("diagonal=True pairs each sample of x with itself. Leave x2 out.")
        first = [_drawn(build, seed, 0)]
        inputs = Inputs(first[0], x, x2, dtype)
        if not differentiable:
            inputs.warn_of_detaching("Pass differentiable=True.")
        how = {"dtype": inputs.dtype, "memory": memory, "progress": False}
        how["batch_statistics"] = _uses_batch_statistics(first[0], inputs.x, batch_statistics)
        of_ck: dict[str, Any] = {"layer": layer, "pool": pool, "mask": mask}
        of_ntk: dict[str, Any] = {"outputs": outputs, "parameters": parameters, "select": select}
        of_ntk |= {"diagonal": diagonal, "method": method, "backend": backend}
        options = names, tolerance, most, how, of_ck, of_ntk
        ranks.agree(model=first[0], samples=inputs.sets, options=options)
        read_out = None
        if "nngp" in names or group is not None:
            read_out = _read_out(first[0], inputs, select, bool(how["batch_statistics"]), ranks)
        measure = _Measurement(names, read_out, how, of_ck, of_ntk)

        def draw(index: int) -> Kernels:
            model = first.pop() if first and index == 0 else _drawn(build, seed, index)
            first.clear()
            with torch.no_grad():
                return measure(model, inputs.sets) | {"weights": _signature(model)}

        def needed(mean: RunningMean) -> float:
            if mean.count == 2 and not any(mean.scatter.values()):
                raise InputError(
                    "`build` gives the same model every time, so there is no mean to take. Make "
                    "the model inside it, and do not seed it or load it there."
                )
            is_in_doubt = "gap" in mean.means and _estimates_differ(mean)
            least = _DRAWS_TO_DIFFER if is_in_doubt else _LEAST_DRAWS
            return min(max(mean.draws_for(tolerance, _judged(names)), least), most)

        mean = sampled_mean(draw, needed, ranks, progress)

    chosen = {name: name for name in names}
    if "gap" in mean.means and not _estimates_differ(mean):
        chosen["nngp"] = "conditional"
    means = [mean.means[key] for key in chosen.values()]
    if differentiable:
        again = partial(_gradients, partial(_drawn, build, seed), measure, mean.count, inputs.sets)
        backward = partial(again, list(chosen.values()))
        means = _Replayed.apply(backward, means, *_tensors(inputs.sets))
    found = dict(zip(names, map(inputs.result, means), strict=True))
    errors = {name: mean.error(key) for name, key in chosen.items()}
    result = MeanKernels(found.get("ck"), found.get("ntk"), found.get("nngp"), errors, mean.count)
    if result.error > tolerance > 0:
        enough = mean.draws_for(tolerance, _judged(names))
        warnings.warn(
            f"After max_draws={most} the standard error is {result.error:.2g}, and tolerance="
            f"{tolerance:g} needs about {enough} draws. Raise one of them, or widen the model.",
            AccuracyWarning,
            stacklevel=2,
        )
    return result


@dataclass(frozen=True)
class _Measurement:
    """The kernels of one model.

    One draw's f(x)f(x′) is as far from the NNGP as that is from 0, at any width. If a linear
    read-out's weights are centred and independent of its input h, the mean over those weights is
    known: v_w·⟨h(x), h(x′)⟩ + v_b. This `conditional` estimate scatters only as the CK does, and
    its `gap` to the plain one tests the assumption.
    """

    names: Sequence[str]
    read_out: str | None
    how: Mapping[str, Any]
    of_ck: Mapping[str, Any]
    of_ntk: Mapping[str, Any]

    def __call__(self, model: nn.Module, sets: Sequence[Samples], attach: bool = False) -> Kernels:
        how, found = {**self.how, "differentiable": attach}, {}

        def ck(layer: str | None, **pooling: Any) -> Tensor:
            select = self.of_ntk["select"] if layer == "" else None
            kernel = empirical_ck(model, sets[0], sets[-1], layer, select=select, **pooling, **how)
            return kernel.diagonal() if self.of_ntk["diagonal"] else kernel

        with evaluating(model, how["batch_statistics"]):
            if "ck" in self.names:
                found["ck"] = ck(**self.of_ck)
            if "ntk" in self.names:
                found["ntk"] = empirical_ntk(model, sets[0], sets[-1], **self.of_ntk, **how)
            if "nngp" in self.names:
                found["nngp"] = ck("", mask=self.of_ck["mask"])
            if "nngp" in self.names and self.read_out is not None:
                last: Any = model.get_submodule(self.read_out)
                squares = [float(as_float64(p.detach()).square().mean()) for p in last.parameters()]
                inner = found["ck"] if "ck" in found and self.of_ck["layer"] is None else ck(None)
                found["conditional"] = last.in_features * squares[0] * inner + sum(squares[1:])
                found["gap"] = found["nngp"] - found["conditional"]
        return found


def _judged(names: Iterable[str]) -> list[str]:
    """The kernels whose error `tolerance` bounds."""
    return [name for name in names if name != "nngp"] or ["nngp"]


def _estimates_differ(mean: RunningMean) -> bool:
    return mean.error("gap") < 1 / _DEVIATIONS and bool(mean.means["gap"].any())


def _drawn(build: Callable[[], nn.Module], seed: int, index: int) -> nn.Module:
    if isinstance(build, nn.Module) or not callable(build):
        raise InputError(
            f"`build` is a {type(build).__name__}, but a mean needs many models. Pass a function "
            "that makes a fresh one, as in `lambda: Net(width=256)`."
        )
    try:
        with seeded_globals(derive(seed, "draw", index)), torch.inference_mode(False):
            return build()
    except TypeError as error:
        raise InputError(
            f"`build` fails ({cause_of(error)}). It gets no arguments, so bind them, as in "
            "`lambda: Net(width=256)`."
        ) from error


def _signature(model: nn.Module) -> Tensor:
    """A number that differs between two draws of the model's parameters."""
    norms = [float(as_float64(parameter.detach()).norm()) for parameter in model.parameters()]
    return torch.tensor([sum(norms)], dtype=torch.float64, device="cpu")


def _uses_batch_statistics(model: nn.Module, x: Samples, given: bool | None) -> bool:
    if given is not None:
        return flag("batch_statistics", given)
    trains = any(layer.training for layer in normalisation_layers(model))
    with evaluating(model, batch_statistics=False):
        return trains and has_unfitted_batch_norm(model, x)


def _read_out(
    model: nn.Module, inputs: Inputs, select: Select, batch_statistics: bool, ranks: Ranks
) -> str | None:
    """The name of the `nn.Linear` that gives the output, if it runs once and shares no weight."""
    calls: list[tuple[str, nn.Module, Tensor]] = []

    def listen(name: str, module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        if isinstance(module, nn.Linear):
            calls.append((name, module, output.clone()))

    batch = inputs.x.parts[0] if batch_statistics else inputs.x.probe()
    with evaluating(model, batch_statistics), plain_autograd(inputs.device), torch.no_grad():
        function = Function(model, [], inputs.dtype, select, batch_statistics=batch_statistics)
        output = function.run(batch, listener=listen)
    if not isinstance(output, Tensor):
        return None  # the kernels that need a tensor refuse it
    ranks.agree_closely("the model's outputs", output)
    if not calls:
        return None
    name, last, values = calls[-1]
    uses = [each for _, each in model.named_parameters(remove_duplicate=False)]
    is_alone = sum(each is last.weight for each in uses) == sum(m is last for _, m, _ in calls) == 1
    is_output = values.ndim == 2 and values.flatten().equal(output.flatten())
    return name if type(last) is nn.Linear and is_alone and is_output else None


def _tensors(sets: Sequence[Samples]) -> list[Tensor]:
    return [t for each in sets for part in each.parts for t in part.tensors if t.requires_grad]


def _gradients(
    drawn: Callable[[int], nn.Module],
    measure: _Measurement,
    count: int,
    sets: Sequence[Samples],
    keys: Sequence[str],
    cotangents: Sequence[Tensor | None],
) -> list[Tensor]:
    """The derivative of Σ ⟨cotangent, mean kernel⟩ in each sample tensor that requires grad."""
    sets = [each.map(lambda t: t.detach().requires_grad_(t.requires_grad)) for each in sets]
    leaves, mean = _tensors(sets), RunningMean()
    used = {key: each for key, each in zip(keys, cotangents, strict=True) if each is not None}
    measure = replace(measure, names=[key if key in KERNELS else "nngp" for key in used])
    for index in range(count):
        with torch.enable_grad():
            kernels = measure(drawn(index), sets, attach=True)
            scalars = [(as_float64(kernels[key]) * used[key]).sum() for key in used]
        gradients = torch.autograd.grad(scalars, leaves, materialize_grads=True)
        mean.add({str(place): gradient for place, gradient in enumerate(gradients)})
    return [each.to(leaf) for each, leaf in zip(mean.means.values(), leaves, strict=True)]


class _Replayed(torch.autograd.Function):
    """Attaches finished kernels to the samples, by a function that gives their gradients."""

    @staticmethod
    def forward(ctx: Any, gradients: Any, kernels: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.clone, kernels))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients(cotangents)
