"""The course of one network's training, and of its linearisation's, measured along the way."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnrmt.architectures import Network, NotApplicable
from nnrmt.empirical.ck import empirical_ck
from nnrmt.empirical.linearized import Jacobian, Linearized, unfused
from nnrmt.empirical.measures import ranked
from nnrmt.empirical.monitor import KernelMonitor
from nnrmt.empirical.ntk import empirical_ntk
from nnrmt.empirical.training import Method, Outputs, Trainer, sharpness, shuffled_batches
from nnrmt.errors import InputError, cause_of
from nnrmt.models import give_outputs, wide_axes
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.labels import accuracy
from nnrmt.numerics.operators import SMALL
from nnrmt.numerics.products import gram
from nnrmt.numerics.samples import Samples
from nnrmt.numerics.spectra import eigenvalues
from nnrmt.numerics.tensors import as_float64
from nnrmt.studies.findings import Findings
from nnrmt.studies.study import Setup
from nnrmt.theory import thresholds
from nnrmt.theory.answers import Refusal
from nnrmt.tracing.inputs import chosen

_SHARE_OF_CRITICAL, _ADAMS_RATE = 0.1, 1e-3


class Series(NamedTuple):
    """One number that is followed through training."""

    kernel: str
    quantity: str
    ridge: float | None = None
    rank: int | None = None


Curves = dict[Series, dict[int, float]]  # by step
LOSS = Series("ntk", "loss")


@dataclass(frozen=True)
class Plan:
    """The study's keys, checked. The last of the `measured` steps ends the training."""

    method: Method
    measured: tuple[int, ...]
    rate: float | None
    batch_size: int | None  # None for all the rows
    patterns: Mapping[str, float]
    ranks: int

    def batches(self, setup: Setup, trial: int) -> Callable[[], Iterator[Tensor]] | None:
        """What starts a trial's sequence of batches, unless every step takes all the rows."""
        n, size = len(setup.task.x), self.batch_size
        return partial(shuffled_batches, n, size, setup.seed, trial) if size else None


@dataclass
class Course:
    """What one network did in training, and what its linearisation did.

    Attributes:
        parameters: The size of each one that trains, by name.
        critical_rate: The largest that is stable at the start, on all the rows. Adam has none.
        lazy_until: The last step up to which the linearised network predicts the real one.
        doubt: Why it does not beyond that.
    """

    labels: tuple[Tensor, Tensor]
    method: Method
    parameters: Mapping[str, int]
    rate: float
    critical_rate: float
    real: Curves = field(default_factory=partial(defaultdict, dict))
    linear: Curves = field(default_factory=partial(defaultdict, dict))
    lazy_until: int = -1
    doubt: Refusal | None = None

    @property
    def keeps_its_kernels(self) -> bool:
        """Whether it would at infinite width, in the NTK parametrisation (Lee et al., 2019)."""
        is_plain = not (self.method.richness or self.method.weight_decay)
        return is_plain and self.rate < self.critical_rate


class Run:
    """Trains one network twice from the same weights: linearised, and as it is."""

    def __init__(
        self,
        setup: Setup,
        findings: Findings,
        plan: Plan,
        network: Network,
        width: int,
        trial: int,
    ) -> None:
        self.setup, self.findings, self.plan, self.network = setup, findings, plan, network
        self.width, self.trial, module, compute = width, trial, network.module, setup.compute
        self.labels = setup.task.labels(setup.seed, trial)
        self.is_drawn_lazy = setup.architecture.is_lazy and setup.architecture.is_random
        if self.is_drawn_lazy:
            columns, weights = self.labels[0].shape[1], setup.architecture.weights
            give_outputs(module, columns, setup.seeds[trial], weights)
        with torch.no_grad():
            self.start = network.outputs().reshape(len(network.x), -1)
        self.labels = _for_outputs(self.labels, self.start.shape[1], setup.task.is_classification)
        self.y, self.y_test = (y.to(compute.device, compute.dtype) for y in self.labels)
        self.parameters = {name: module.get_parameter(name) for name in chosen(module, None)}
        self.method = replace(plan.method, factors=_factors(module, plan.patterns))
        self.leaves: list[Tensor] = list(self.parameters.values())
        self.factors = [self.method.factors.get(name, 1.0) for name in self.parameters]
        self.how: dict[str, Any] = {"memory": compute.memory, "progress": False}
        options: dict[str, Any] = dict(
            network.ntk_options, layer=network.layer, memory=compute.memory
        )
        self.monitor = KernelMonitor(
            module, network.x, self.y, kernels=compute.kernels, task="regression", **options
        )

    def course(self) -> Course:
        critical, rate = math.nan, self.plan.rate or _ADAMS_RATE
        if self.method.optimizer == "sgd":
            initial = self._sharpness(0 * self.start if self.method.richness else self.start)
            critical = 2 * (1 + self.method.momentum) / initial if initial else math.inf
            rate = self.plan.rate or _SHARE_OF_CRITICAL * self._stable_rate(initial)
        sizes = {name: parameter.numel() for name, parameter in self.parameters.items()}
        course = Course(self.labels, self.method, sizes, rate, critical)
        linear = Linearized(_Outputs(self.network))
        try:
            self._train_linearised(course, linear)
        except InputError as error:
            course.linear, course.lazy_until = {}, -1
            course.doubt = Refusal("the model cannot be linearised", cause_of(error).rstrip("."))
        linear.reset()
        self._train(course)
        return course

    def _steps(self, outputs: Outputs, rate: float, curves: Curves) -> Iterator[tuple[int, Tensor]]:
        """Trains, and follows the outputs. It stops at each measured step, with those."""
        plan, setup, measured = self.plan, self.setup, set(self.plan.measured)
        axes = wide_axes(self.network.module) if self.method.richness else None
        trainer = Trainer(outputs, self.parameters, self.y, self.method, rate, self.width, axes)
        batches = plan.batches(setup, self.trial)
        for step, loss in enumerate(trainer.descend(plan.measured[-1], batches and batches())):
            curves[LOSS][step] = loss
            if step not in measured:
                continue
            with torch.no_grad():
                train = trainer.outputs()
                test = trainer.outputs(test=True) if len(self.y_test) else None
            found = {"train_accuracy": accuracy(train, self.y)}
            if test is not None:
                found["test_error"] = float(self.method.error(test, self.y_test))
                found["test_accuracy"] = accuracy(test, self.y_test)
            for quantity, value in found.items():
                if setup.task.is_classification or quantity == "test_error":
                    curves[Series("ntk", quantity)][step] = value
            yield step, train

    def _train_linearised(self, course: Course, linear: Linearized) -> None:
        """Trains the linearised network, and finds how long it stands for the real one."""
        on_all_rows = linear.expansion()

        def outputs(rows: Tensor | None, test: bool) -> Tensor:
            if test or (rows is not None and self.network.batch_statistics):
                return linear(rows, test)
            return on_all_rows() if rows is None else on_all_rows()[rows]

        is_proven = self.is_drawn_lazy and course.keeps_its_kernels
        is_proven &= self.method.loss == "squared_error"
        is_lazy, losses = not self.method.richness, course.linear[LOSS]
        for step, _ in self._steps(outputs, course.rate, course.linear):
            if is_lazy and step and not is_proven:
                is_fitted = losses[step] < thresholds.LAZY_FITTED * losses[0]
                is_lazy = self._expansion_holds(on_all_rows(), is_fitted)
            course.lazy_until = step if is_lazy else course.lazy_until
        if course.lazy_until < self.plan.measured[-1]:
            cause = "the linearised network is only the `limit`"
            if len(losses) <= self.plan.measured[-1]:
                cause = "at this rate the linearised network blows up"
            cause = f"training is not lazy, and {cause}; a lower rate is lazier"
            course.doubt = Refusal(cause, f"after step {course.lazy_until}")

    def _expansion_holds(self, expanded: Tensor, is_fitted: bool) -> bool:
        """Whether the real network is like the linearised one at the latter's present weights.

        Its outputs must be near, and so must the speed rᵀHr at which its NTK would reduce the
        residuals r, while any are left. The check never sees the real network's training.
        """
        both = [each.reshape_as(self.y) for each in (expanded, self.network.outputs())]
        linear, real = (each.detach() for each in both)
        rounding = 100 * torch.finfo(real.dtype).eps * linear.norm()
        allowed = thresholds.LAZY_REMAINDER * (linear - self.start).norm() + rounding
        is_near = bool((real - linear).norm() <= allowed)
        if is_fitted or not is_near:
            return is_near
        (r,) = torch.autograd.grad(self.method.error(linear.requires_grad_(), self.y), linear)
        speeds = []
        for outputs in both:
            pulled = torch.autograd.grad((outputs * r).sum(), self.leaves, materialize_grads=True)
            pairs = zip(self.factors, pulled, strict=True)
            speeds.append(sum(factor * float(each.square().sum()) for factor, each in pairs))
        return max(speeds) <= thresholds.LAZY_SPEED * min(speeds)

    def _train(self, course: Course) -> None:
        network, kernels = self.network, self.setup.compute.kernels
        for step, outputs in self._steps(network.outputs, course.rate, course.real):
            numbers = ((tag.split("/"), value) for tag, value in self.monitor.log(step).items())
            found = {Series(kernel, quantity): value for (kernel, quantity), value in numbers}
            with contextlib.suppress(InputError):  # of an overflow, which the monitor reports
                found |= self._of_the_ck() if "ck" in kernels else {}
                found |= self._of_the_weights()
                if "ntk" in kernels and self.method.optimizer == "sgd":
                    found[Series("ntk", "sharpness")] = self._sharpness(outputs)
            for series, value in found.items():
                course.real[series][step] = value
        for step in range(len(course.real[LOSS]), self.plan.measured[-1] + 1):
            course.real[LOSS][step] = math.inf
        for step in self.plan.measured if len(self.y_test) else ():
            course.real[Series("ntk", "test_error")].setdefault(step, math.inf)

    def _of_the_ck(self) -> dict[Series, float]:
        network, how = self.network, self.how | self.network.ck_options
        how["dtype"] = dtype = self.setup.compute.dtype
        both = [network.batch(), network.batch(test=True)] if len(self.y_test) else None
        kernel = empirical_ck(network.module, network.x, Samples(both) if both else None, **how)
        square, cross = kernel.tensor_split([len(kernel)], dim=1)
        found = {
            Series("ck", quantity, rank=rank): value
            for quantity, values in ranked(square, self.y, self.plan.ranks).items()
            for rank, value in enumerate(values, start=1)
        }
        if len(self.y_test):
            cross = as_float64(cross)
            y, y_test = (labels.to(cross.device) for labels in self.labels)
            rounding = {"eps": torch.finfo(dtype).eps}
            fits = self.findings.fits("ck", self.setup.ridges, rounding, as_float64(square), y)
            for ridge, fit in fits.items():
                error = (cross.T @ fit.coefficients - y_test).square().mean() if fit else math.nan
                found[Series("ck", "ridge_test_error", ridge)] = float(error)
        return found

    def _of_the_weights(self) -> dict[Series, float]:
        """The top eigenvalues of WᵀW/width, for the first layer's W of shape (width, dim)."""
        if (first := _first_matrix(self.network.module, self.setup.task.x.shape[1])) is None:
            return {}
        w = as_float64(first.detach())
        values = eigenvalues(gram(w if len(w) < w.shape[1] else w.T))[::-1][: self.plan.ranks]
        return {
            Series("weights", "eigenvalue", rank=rank): value / len(w)
            for rank, value in enumerate(values, start=1)
        }

    def _sharpness(self, outputs: Tensor) -> float:
        """From the NTK of all the outputs, or from products with it where that is much dearer."""
        if outputs.shape[1] > 1 and outputs.numel() > SMALL:
            with contextlib.suppress(InputError):  # the products need second derivatives
                return sharpness(self._ntk_products(), outputs, self.method.loss)
        size = f"The sharpness at n={len(outputs)} with {outputs.shape[1]} outputs"
        require_memory(40 * outputs.numel() ** 2, size, outputs.device)
        return sharpness(self._ntk(), outputs, self.method.loss)

    def _ntk(self, diagonal: bool = False) -> Tensor:
        """The NTK of all the outputs, with each parameter's share weighted by its rate's factor."""
        groups, network = defaultdict(list), self.network
        for name, factor in zip(self.parameters, self.factors, strict=True):
            groups[factor].append(name)
        how = self.how | network.ntk_options
        how |= {"outputs": "full", "diagonal": diagonal, "dtype": self.y.dtype}
        ntk = partial(empirical_ntk, network.module, network.x, **how)
        terms = (factor * ntk(parameters=names) for factor, names in groups.items() if factor)
        return functools.reduce(torch.add, terms)

    def _ntk_products(self) -> Callable[[Tensor], Tensor]:
        with unfused(self.network.module):
            outputs = self.network.outputs().reshape_as(self.y)
        jacobian = Jacobian([outputs], self.leaves)

        def times(v: Tensor) -> Tensor:
            pulled = zip(self.factors, jacobian.transposed_times([v]), strict=True)
            return jacobian.times([factor * each for factor, each in pulled])[0].detach()

        return times

    def _stable_rate(self, curvature: float) -> float:
        """Random batches curve more, by one row's share of a batch, which momentum adds up."""
        if not curvature:
            raise InputError("the model's NTK is 0 on these rows: give study.learning_rate.")
        if size := self.plan.batch_size:
            row = float(self._ntk(diagonal=True).diagonal(dim1=1, dim2=2).max())
            curvature += row / (size * (1 - self.method.momentum))
        return 2 / curvature


class _Outputs(nn.Module):
    """A network's outputs as a module, so that all that leads to them is linearised."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.module, self.forward = network.module, network.outputs


def _for_outputs(labels: tuple[Tensor, Tensor], outputs: int, are_classes: bool) -> Any:
    """The labels with a column for each output. Two classes may have one output, or two."""
    columns = labels[0].shape[1]
    if are_classes and (columns, outputs) == (1, 2):
        return tuple(torch.cat([y < 0, y > 0], 1).double() for y in labels)
    if columns != outputs:
        raise NotApplicable(
            f"study=training needs an output for each column of labels, but there are {outputs} "
            f"and {columns}: change the model, or choose the classes by data.classes=[a,b]."
        )
    return labels


def _first_matrix(module: nn.Module, dim: int) -> Tensor | None:
    """A built-in network's first weights, or the first that take the flat rows, or any first."""
    matrices = {name: p.flatten(1) for name, p in module.named_parameters() if p.ndim > 1}
    fitting = [w if w.shape[1] == dim else w.T for w in matrices.values() if dim in w.shape]
    fitting.sort(key=len, reverse=True)  # at the width dim, a read-out fits too
    return matrices.get("W.0", next(iter([*fitting, *matrices.values()]), None))


def _factors(module: nn.Module, patterns: Mapping[str, float]) -> dict[str, float]:
    """The factors by the name of each parameter. Of two patterns that fit one, the later holds."""
    factors: dict[str, float] = {}
    for pattern, factor in patterns.items():
        try:
            factors |= dict.fromkeys(chosen(module, pattern), factor)
        except InputError as error:
            raise InputError(str(error).replace("`parameters`", "study.rate_factors")) from None
    if not any(factors.get(name, 1) for name in chosen(module, None)):
        raise InputError("study.rate_factors leaves nothing to train: give some factor above 0.")
    return {name: factor for name, factor in factors.items() if factor != 1}
