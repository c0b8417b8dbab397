"""Training as the theory sees it: one course of descent, and the ensemble of lazy networks."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative
from nnrmt.numerics.samples import Samples, Source
from nnrmt.ridge.direct import dense_solver
from nnrmt.ridge.solver import SampleBlocks
from nnrmt.ridge.targets import Targets
from nnrmt.theory import thresholds
from nnrmt.theory.limits import Limit
from nnrmt.tracing.function import Function, Select, plain_autograd
from nnrmt.tracing.inputs import Inputs, Selection


@dataclass(frozen=True, eq=False)
class Descent:
    """A course of training, as the theory is told of it. Networks of any width may share one.

    The optimiser is PyTorch's of that name. With a richness γ, the outputs are
    (f − f₀)/(γ√width), and its gradient g is γ²·width times that of the objective. SGD is then
    v ← momentum·v + g + weight_decay·θ and θ ← θ − rate·v, and Adam steps at γ times `rate`.

    Attributes:
        labels: Those of the training rows, (n, k), in float64 on the CPU. The network has k
            outputs. Two classes are one column of ±1, and more are one-hot.
        test_labels: Those of the test rows.
        measured: The steps at which all but the loss is asked for. The last ends the training.
        rate: η.
        richness: γ, or None if the network is trained as it is.
        loss: "squared_error", whose objective is half the mean over all entries, or
            "cross_entropy", whose objective is the mean over the rows.
        optimizer: "sgd" or "adam".
        momentum: For Adam it is β₁.
        rates: The factor on `rate` of each parameter, by name, where it is not 1.
        parameters: The size of each one that trains, by name, in the model's order.
        batches: Starts the endless sequence of each step's rows. None stands for all the rows.
        ranks: How many of the top eigenvalues are asked for.
    """

    labels: Tensor
    test_labels: Tensor
    measured: tuple[int, ...]
    rate: float
    richness: float | None = None
    loss: str = "squared_error"
    optimizer: str = "sgd"
    momentum: float = 0.0
    weight_decay: float = 0.0
    rates: Mapping[str, float] = field(default_factory=dict)
    parameters: Mapping[str, int] = field(default_factory=dict)
    batches: Callable[[], Iterator[Tensor]] | None = None
    ranks: int = 5

    @property
    def steps(self) -> int:
        return self.measured[-1]

    def gradient(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The derivative of a batch's objective with respect to its outputs, (rows, k)."""
        if self.loss == "squared_error":
            return (outputs - labels) / labels.numel()
        if labels.shape[1] == 1:
            return -labels * torch.sigmoid(-labels * outputs) / len(labels)
        return (outputs.softmax(1) - labels) / len(labels)

    def error(self, outputs: Tensor, labels: Tensor) -> float:
        """The mean squared error or the mean cross-entropy, as a table reports it."""
        if self.loss == "squared_error":
            return float((outputs - labels).square().mean())
        if labels.shape[1] == 1:
            return float(functional.softplus(-labels * outputs).mean())
        return float(-(labels * outputs.log_softmax(1)).sum(1).mean())


class Ensemble(NamedTuple):
    """The Gaussian law of trained networks' outputs at the test rows."""

    mean: Tensor
    covariance: Tensor


def trained_ensemble(
    model: nn.Module,
    x: Source,
    y: Any,
    x_test: Source,
    time: float = math.inf,
    ridge: float = 0,
    *,
    task: str = "auto",
    select: Select = None,
    parameters: Selection = None,
    memory: float = 1e9,
) -> Ensemble:
    """The mean and the covariance, over initialisations, of infinitely wide trained networks.

    Let Θ be the NTK of one output and K the NNGP kernel, as `limit_kernels` reads them. Gradient
    flow on half the *sum* of the squared errors gives f₀(x) + A(y − f₀(X)), where
    A = Θ(x, X)(Θ + λI)⁻¹(I − exp(−t(Θ + λI))). So the mean is Ay, and the covariance is
    K(x, x) − AK(X, x) − K(x, X)Aᵀ + AK(X, X)Aᵀ (Lee et al., 2019).

    Args:
        model: As it was initialised, and in eval mode. It is not changed.
        x: The n training samples, in any form that `limit_kernels` takes.
        y: Their labels, as for `KernelRegression`. Classes are fitted as ±1 or as one-hot rows.
        x_test: The n_test samples at which to predict.
        time: t. So s steps at a small rate η on half the mean of n·k squared errors take sη/nk.
        ridge: λ, for the penalty λ‖θ − θ₀‖²/2. It is not multiplied by n.
        task: "classification" or "regression", to say what `y` holds.
        select: Picks the tensor from what the model returns.
        parameters: Those that train; by default all that require grad.
        memory: About how many bytes the making of the kernels may use.

    Returns:
        The mean, of shape (n_test,) or (n_test, k) as the labels are, and the (n_test, n_test)
        covariance, in float64. The outputs are independent, and all have that covariance.

    Raises:
        InputError: If the model has no infinite-width kernels, or an argument is invalid.
        AccuracyError: If Θ + λI is so nearly singular that the kernels' error decides the result.

    Examples:
        >>> import torch, nnrmt
        >>> model, x = nnrmt.TwoLayerNet(2, 1000, "tanh"), torch.eye(2)
        >>> mean, covariance = nnrmt.trained_ensemble(model, x, [1.0, 2.0], x[:1])
        >>> round(float(mean), 6), bool(covariance.abs() < 1e-9)  # every network fits its labels
        (1.0, True)
    """
    time = time if time == math.inf else non_negative("time", time)
    ridge, inputs = non_negative("ridge", ridge), Inputs(model, x, x_test)
    n, rows = len(inputs.x), Samples([*inputs.x.parts, *inputs.x2.parts])
    require_memory(64 * len(rows) ** 2, f"An ensemble on {len(rows):,} rows", inputs.device)
    targets = Targets(y, SampleBlocks(n), task)
    limit = Limit(model, rows, kernels=["ntk", "nngp"], select=select, parameters=parameters)
    if limit.unavailable:
        raise InputError(limit.unavailable["nngp"])
    for caveat in limit.caveats:
        warnings.warn(caveat, AccuracyWarning, stacklevel=2)
    with plain_autograd(inputs.device):
        outputs = Function(model, [], inputs.dtype, select).outputs(rows.probe()).shape[1]
    _require_centred(model, outputs)
    kernels = limit.square(memory)
    ntk, nngp = kernels["ntk"] / outputs, kernels["nngp"]

    error = thresholds.RESOLVED_LIMIT / 10 * float(ntk.diagonal().mean())  # their tolerance
    solver = dense_solver(ntk[:n, :n], SampleBlocks(n), [ridge], error=error)
    solver.require_resolved(None, ridge, time)
    cross = ntk[:n, n:]
    gain = (solver.solve(cross, ridge) if time == math.inf else solver.flow(cross, ridge, time)).T
    noise = nngp[n:] - gain @ nngp[:n]
    covariance = noise[:, n:] - noise[:, :n] @ gain.T
    mean = targets.shaped(gain @ targets.values.to(gain))
    return Ensemble(mean, (covariance + covariance.T) / 2)


def _require_centred(model: nn.Module, outputs: int) -> None:
    """The NNGP kernel is a second moment, so it would take a constant last bias for noise."""
    for name, last in list(model.named_parameters())[-1:]:
        values = last.detach().flatten().tolist() if last.numel() == outputs else [0]
        is_chosen = outputs > 1 or math.isclose(values[0], round(values[0], 3), rel_tol=1e-7)
        if name.endswith("bias") and len(set(values)) == 1 and values[0] and is_chosen:
            raise InputError(
                f"{name!r} starts at the constant {values[0]:g}: set it to 0, take that from the "
                "labels, and add it to the mean."
            )
