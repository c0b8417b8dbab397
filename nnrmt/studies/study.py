"""What a study is: a function of the run's `Setup`, which declares its needs beside its code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnrmt.architectures import Architecture, Compute, NotApplicable
from nnrmt.architectures.base import Footprint
from nnrmt.data.task import Recipe, Task
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import fits_in_memory, require_memory
from nnrmt.numerics.randomness import derive, gaussian
from nnrmt.numerics.spectra import can_diagonalise, require_diagonalisable
from nnrmt.numerics.tensors import CPU
from nnrmt.theory.predictor import Theory
from nnrmt.theory.sampled import Expected

if TYPE_CHECKING:
    from nnrmt.studies.charts import Figure
    from nnrmt.studies.findings import Findings

_POINTS_OF_A_CURVE = 33
_SHARE_OF_THE_CK = 0.85  # of the matrices of a run with both kernels
_COPIES_IN_AN_OPERATOR = 3  # of the parameters
_WORKSPACE = 1e8  # bytes

STUDIES: dict[str, "Study"] = {}


@dataclass(frozen=True)
class Setup:
    """The fields from `n` to `seed` are the config keys of those names, checked.

    Attributes:
        defers_figures: Whether a figure's curves may wait until it is drawn, if it ever is.
    """

    architecture: Architecture
    data: Recipe
    n: int | None
    n_test: int | None
    dim: int | None
    width: int
    widths: tuple[int, ...] | None
    ridges: tuple[float, ...]
    trials: int
    seed: int
    is_matrix_free: bool = False
    defers_figures: bool = False

    @property
    def compute(self) -> Compute:
        return self.architecture.compute

    @cached_property
    def task(self) -> Task:
        task = self.data.make(self.n, self.n_test, self.dim, self.seed)
        if task.arguments and not self.architecture.takes_arguments:
            raise InputError(
                f"model={self.architecture.name} takes one array, and the data is a tuple or a "
                "dict of them: give x or (x, y), or a model of your own."
            )
        return task

    @cached_property
    def theory(self) -> Theory:
        task, compute = self.task, self.compute
        description = self.architecture.description(task, self.seed)
        how: dict[str, Any] = {"memory": compute.memory, "progress": compute.progress}
        return Theory(description, task.x, task.x_test, is_thorough=compute.is_thorough, **how)

    def reference(self, width: int) -> Expected | None:
        """The kernels to measure against: the exact expected ones, or else a sampled mean."""
        return self.theory.expected(width)

    def margin(self, kernel: str, width: int) -> float:
        """A size that λ_min + λ stays above, which tells how much rounding a fit can bear."""
        return min(self.ridges) + self.theory.margin(kernel, width)

    @property
    def notes(self) -> list[str]:
        """What the networks and the theory have had to say, to all the studies so far."""
        return self.architecture.notes() + (self.theory.notes if "theory" in vars(self) else [])

    @property
    def has_task(self) -> bool:
        """Whether a study has asked for the rows. `outliers` streams its own."""
        return "task" in vars(self)

    @property
    def seeds(self) -> list[int]:
        """The seed of each trial's weights."""
        return [derive(self.seed, "weights", trial) for trial in range(self.trials)]

    @property
    def ladder(self) -> list[int]:
        if self.architecture.fixed_by:
            return [self.width]
        return sorted(self.widths or self.architecture.ladder(len(self.task.x), self.width))

    @property
    def between(self) -> list[int]:
        """Widths inside the ladder for the theory's curves, which are closer around a peak."""
        ladder, (n, dim) = self.ladder, self.task.x.shape
        near = np.geomspace(0.8, 1.25, 9)
        widths = np.r_[
            np.geomspace(ladder[0], ladder[-1], _POINTS_OF_A_CURVE), n * near, n / dim * near
        ]
        return sorted({w for w in map(round, widths) if ladder[0] < w < ladder[-1]} - set(ladder))

    def smoothed(
        self, expect: Callable[[Sequence[int]], None], describe: Callable[[], "Figure"]
    ) -> "Figure | Deferred":
        """The figure that `describe` gives, once `expect` has had the widths `between`."""
        if self.is_matrix_free or not self.between:
            return describe()
        if self.defers_figures:
            return Deferred(self, expect, describe)
        expect(self.between)
        return describe()

    def require_trials(self, study: str) -> None:
        if not self.trials:
            raise NotApplicable(f"study={study} has nothing to say at trials=0: give at least 1.")


class Deferred:
    """A figure whose further widths are solved when it is first drawn, with no network built."""

    def __init__(
        self,
        setup: Setup,
        expect: Callable[[Sequence[int]], None],
        describe: Callable[[], "Figure"],
    ) -> None:
        self._setup, self._expect, self._describe = setup, expect, describe
        self._activation = self._sampled_activation()

    def __call__(self) -> "Figure":
        # A user's activation may read a variable that has changed since the run, as a loop's does.
        if self._sampled_activation().equal(self._activation):
            with torch.inference_mode(False):
                self._setup.theory.interpolate(self._setup.compute.kernels)
                self._expect(self._setup.between)
        return self._describe()

    def release(self) -> None:
        """Frees the theory's matrices, for a figure that may wait long."""
        self._setup.theory.release()

    def _sampled_activation(self) -> Tensor:
        return self._setup.architecture.activation(gaussian((16,), 0, "activation"))


class Peak(NamedTuple):
    """How many float64 arrays of each size a study holds at once, with both the CK and the NTK.

    tests/studies/peaks.py measures these counts. They leave out the finite-width theory, which is
    withheld where it finds no room, and a model of the user's, whose size is unknown.
    """

    square: int  # n × n
    cross: int = 0  # n_test × n
    per_layer: int = 0  # n × n, for each of the model's dense layers
    rows: int = 4  # copies of the data
    parameters: int = 2
    features: int = 3
    is_one_batch: bool = False  # whether the rows pass through any network all at once
    other: Callable[[Setup], float] = lambda setup: 0  # the count of any further values


@dataclass(frozen=True)
class Study:
    """A study's function, and all that the rest of the package needs to know of it.

    Attributes:
        function: It takes a `Setup` and the study's own keys, and returns `Findings`.
        memory: What it holds at its peak, so that a run which cannot fit is refused at the start.
        streamed: What it holds in place of that for a model whose neurons are streamed.
        labels: The axis label of each of its quantities whose name does not say enough.
        limits: The largest value of each of its own keys that has one.
        climbs_widths: Whether it runs at each of `widths`, and not at `width` alone.
        fits_ridges: Whether it reads `ridges`.
        takes_test_rows: Whether it reads `n_test` and `test_data`.
        spares_training_rows: Whether its test takes only the rows that are left, unless asked.
        can_be_matrix_free: Whether it can do without n × n matrices.
    """

    function: Callable[..., "Findings"]
    memory: Peak
    streamed: Peak | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, float] = field(default_factory=dict)
    climbs_widths: bool = False
    fits_ridges: bool = False
    takes_test_rows: bool = False
    spares_training_rows: bool = False
    can_be_matrix_free: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    def fits_densely(self, setup: Setup) -> bool:
        """Whether the study can hold its kernels as n × n matrices, and diagonalise them."""
        size, (n, _) = self.dense_size(setup), setup.data.sizes(setup.n, setup.n_test)
        devices = CPU, setup.compute.device
        return all(fits_in_memory(size, each) and can_diagonalise(n, each) for each in devices)

    def require_room(self, setup: Setup) -> None:
        n, n_test = setup.data.sizes(setup.n, setup.n_test)
        sizes = [f"n={n}", *[f"n_test={n_test}"] * (n_test > n)]
        sizes += [f"dim={setup.dim}"] * bool(setup.dim) + [f"width={self._widest(setup)}"]
        if setup.is_matrix_free:
            size = 8.0 * _COPIES_IN_AN_OPERATOR * self._footprint(setup).parameters
        else:
            size = self.dense_size(setup)
        for device in (CPU, setup.compute.device):
            require_memory(size, f"study={self.name} at {', '.join(sizes)}", device)
        if self.memory.square and not setup.is_matrix_free:
            remedy = "choose a smaller n" + ", or matrix_free=true" * self.can_be_matrix_free
            require_diagonalisable(n, f"study={self.name} at n={n}", remedy)

    def dense_size(self, setup: Setup) -> float:
        """The bytes that the study holds at its peak, found without loading any rows."""
        n, n_test = setup.data.sizes(setup.n, setup.n_test)
        if setup.architecture.is_streamed and self.streamed:
            peak, model = self.streamed, Footprint()
        else:
            peak, model = self.memory, self._footprint(setup)
        squares = peak.square + peak.per_layer * model.layers
        values: float = n * (squares * n + peak.cross * n_test)
        values *= 1 if setup.compute.needs_ntk else _SHARE_OF_THE_CK
        values += peak.rows * (n + n_test) * setup.data.columns(setup.dim)
        values += peak.parameters * model.parameters + peak.other(setup)
        if model.layers or peak.is_one_batch:
            values += peak.features * (n + n_test) * model.features
        return 8 * values + _WORKSPACE

    def _footprint(self, setup: Setup) -> Footprint:
        return setup.architecture.footprint(setup.data.columns(setup.dim), self._widest(setup))

    def _widest(self, setup: Setup) -> int:
        climbs = self.climbs_widths and not setup.architecture.fixed_by
        return max(setup.widths) if climbs and setup.widths else setup.width


def study(memory: Peak, **needs: Any) -> Callable[[Callable[..., "Findings"]], Study]:
    """Declares the decorated function a study of its own name. `needs` are fields of `Study`."""

    def declare(function: Callable[..., "Findings"]) -> Study:
        declared = STUDIES[function.__name__] = Study(function, memory, **needs)
        return declared

    return declare


def label_of(quantity: str) -> str:
    """A quantity as a figure's axis names it."""
    labels = {name: label for each in STUDIES.values() for name, label in each.labels.items()}
    return labels.get(quantity, quantity.replace("_", " "))
