"""What a study may ask of an architecture."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from nnrmt.activations import Activation
from nnrmt.data.task import Task
from nnrmt.empirical.batch_norm import BatchNormalised
from nnrmt.empirical.monitor import evaluating
from nnrmt.empirical.operators import ck_operator, ntk_operator
from nnrmt.empirical.two_layer import Margin
from nnrmt.errors import InputError
from nnrmt.numerics.operators import Operator
from nnrmt.numerics.randomness import Entries
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.numerics.spectra import rounding_floor
from nnrmt.theory.chain import Chain
from nnrmt.theory.predictor import Description
from nnrmt.tracing.function import Select, selected
from nnrmt.tracing.guard import BatchStatistics


class NotApplicable(InputError):
    """A study has no meaning for this model or data, though others may."""


@dataclass(frozen=True)
class Compute:
    """Which kernels to compute, and how. `is_thorough` allows the costly theory."""

    kernels: tuple[str, ...]
    device: torch.device
    precision: str
    backend: str
    is_thorough: bool
    progress: bool
    memory: float

    @property
    def needs_ntk(self) -> bool:
        return self.kernels != ("ck",)

    @property
    def dtype(self) -> torch.dtype:
        """A module has no pilot to show that less than float64 is safe, so `auto` stays there."""
        return torch.float64 if self.precision in ("auto", "float64") else torch.float32


class Network(NamedTuple):
    """One module, with the rows as it takes them.

    Attributes:
        x: The training rows: one tensor, or `Samples` if they are a tuple or a mapping.
        layer: The module whose output gives the CK, if that is named. "" is the model itself.
        batch_statistics: Whether its batch norms take their statistics from the rows `x`.
        select: Picks the output from what the module returns.
    """

    module: nn.Module
    x: Tensor | Samples
    x_test: Tensor | Samples
    layer: str | None = None
    batch_statistics: bool = False
    select: Select = None

    @property
    def ck_options(self) -> dict[str, Any]:
        """The keywords that make `empirical_ck` or `ck_operator` give this network's CK."""
        select = self.select if self.layer == "" else None
        return self.ntk_options | {"layer": self.layer, "select": select}

    @property
    def ntk_options(self) -> dict[str, Any]:
        """The keywords that make `empirical_ntk` or `ntk_operator` give this network's NTK."""
        return {"batch_statistics": self.batch_statistics, "select": self.select}

    def batch(self, rows: Tensor | slice | None = None, test: bool = False) -> Batch:
        """The module's arguments on the training or the test rows, or on some of them."""
        x = self.x_test if test else self.x
        batch = x.parts[0] if isinstance(x, Samples) else Batch((x,), {})
        return batch.map(Tensor.clone) if rows is None else batch[rows].map(Tensor.clone)

    def outputs(self, rows: Tensor | slice | None = None, test: bool = False) -> Tensor:
        """The selected output on those rows.

        Under batch statistics, training rows are one batch, and test rows are normalised by the
        statistics of all the training rows.
        """
        batch, module = self.batch(rows, test), self.module
        with ExitStack() as stack:
            if self.batch_statistics and test:
                stack.enter_context(evaluating(module, batch_statistics=False))
                module, training = BatchNormalised(module), self.batch()
                module(*training.args, **training.kwargs)
            elif self.batch_statistics:
                stack.enter_context(BatchStatistics())
            return selected(module(*batch.args, **batch.kwargs), batch, self.select)


class Footprint(NamedTuple):
    """A network's parameters, one sample's features in all layers, and its known dense layers."""

    parameters: int = 0
    features: int = 0
    layers: int = 0


class Draw(NamedTuple):
    """One network's float64 kernels by name: of the rows, and between them and the test rows."""

    trial: int
    width: int
    square: Mapping[str, Tensor]
    cross: Mapping[str, Tensor]


class DrawnOperator(NamedTuple):
    """One kernel of one network as operators: of the rows, and from them to the test rows."""

    trial: int
    width: int
    name: str
    square: Operator
    cross: Operator | None


@dataclass(frozen=True)
class Draws:
    """The kernels of each trial at each width, computed as they are read."""

    each: Iterator[Draw]
    precision: str
    errors: dict[tuple[str, int], float] = field(default_factory=dict)
    eps: float = math.ulp(1.0)

    def __iter__(self) -> Iterator[Draw]:
        return self.each

    def resolution(self, kernel: str, width: int, norm: float, n: int) -> float:
        """How far rounding may move an eigenvalue of a kernel of this norm."""
        return max(self.errors.get((kernel, width), 0.0), rounding_floor(norm, n, self.eps))


@dataclass(kw_only=True, eq=False)
class Architecture(ABC):
    """A family of networks, with a member for each width and seed."""

    name: ClassVar[str]
    is_lazy: ClassVar[bool] = True  # whether it is scaled so that a wide one keeps its NTK
    takes_arguments: ClassVar[bool] = False  # whether a sample may be a tuple or a mapping
    is_streamed: ClassVar[bool] = False  # whether `draws` never holds a whole network

    activation: Activation
    weights: Entries
    compute: Compute

    @abstractmethod
    def build(self, task: Task, width: int, seed: int) -> AbstractContextManager[Network]:
        """One network, which may be trained for as long as the context lasts."""

    @abstractmethod
    def draws(
        self,
        task: Task,
        widths: Sequence[int],
        seeds: Sequence[int],
        *,
        test: bool = False,
        hidden: bool = False,
        margin: Margin | None = None,
    ) -> Draws:
        """`test` adds the cross terms, and `hidden` the CKs of any earlier layers that it knows.

        `margin` guides `precision=auto`.
        """

    def operators(
        self, task: Task, widths: Sequence[int], seeds: Sequence[int], *, test: bool = False
    ) -> Iterator[DrawnOperator]:
        """The kernels of `draws`, known only by their products."""
        for width, (trial, seed) in self._cases(widths, seeds):
            with self.build(task, width, seed) as network:
                for name in self.compute.kernels:
                    square = self._operator(name, network, test=False)
                    cross = self._operator(name, network, test=True) if test else None
                    yield DrawnOperator(trial, width, name, square, cross)

    @abstractmethod
    def description(self, task: Task, seed: int) -> Description:
        """What the theory is told. `seed` fixes any networks that are drawn to be read."""

    def notes(self) -> list[str]:
        """What a reader should know of the networks that have been built so far."""
        return []

    @property
    def has_width(self) -> bool:
        return True

    @property
    def is_random(self) -> bool:
        """Whether the seed changes the network."""
        return True

    @property
    def fixed_by(self) -> str | None:
        """What stops it from being drawn at random at any width, if anything does."""
        return None

    @property
    def idle_keys(self) -> list[str]:
        """The config keys that it takes no notice of."""
        return []

    def footprint(self, dim: int, width: int) -> Footprint:
        """The size of a network, where that is known without building one."""
        return Footprint()

    def ladder(self, n: int, width: int) -> list[int]:
        """Doublings up to `width` that pass through n, where a dense layer's CK gets full rank."""
        least = max(min(n / 4, width / 8), 1)
        rungs = (n * 2.0**power for power in range(-40, 64))
        return sorted({round(rung) for rung in rungs if least <= rung < width} | {width})

    def require_fresh_draws(self, task: Task, width: int, study: str) -> None:
        """For a study whose trials stand for independent networks of any width."""
        if self.fixed_by:
            raise NotApplicable(
                f"study={study} draws model={self.name} afresh at each width, but "
                f"{self.fixed_by}: use study=kernels."
            )

    def paper_network(self, dim: int, width: int, study: str) -> Chain:
        """The network, for a study that draws σ(XWᵀ) itself from `activation` and `weights`."""
        raise NotApplicable(
            f"study={study} is about one random layer, and model={self.name} is not one: "
            "use model=two_layer, or study=kernels."
        )

    def _cases(
        self, widths: Sequence[int], seeds: Sequence[int]
    ) -> list[tuple[int, tuple[int, int]]]:
        """Each width with each trial and its seed. A fixed network has only one trial."""
        return list(itertools.product(widths, enumerate(seeds if self.is_random else seeds[:1])))

    def _operator(self, name: str, network: Network, test: bool) -> Operator:
        if network.batch_statistics and test:
            raise NotApplicable(
                "without the matrices, test rows cannot be normalised by the training batch's "
                "statistics: choose an n for which they fit, or fit the batch norm's running ones."
            )
        compute = self.compute
        x, x2 = (network.x_test, network.x) if test else (network.x, None)
        how: dict[str, Any] = {"dtype": compute.dtype, "memory": compute.memory}
        how["progress"] = compute.progress
        if name == "ck":
            return ck_operator(network.module, x, x2, **network.ck_options, **how)
        how |= {"parameters": ["W"] if name == "psi" else None, "backend": compute.backend}
        return ntk_operator(network.module, x, x2, **network.ntk_options, **how)
