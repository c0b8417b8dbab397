"""`Setup`: the arguments that all studies share, checked, and what they compute from them once."""

from dataclasses import dataclass
from functools import cached_property, partial

import torch

from nnrmt.activations import Activation
from nnrmt.data.task import Recipe, Task
from nnrmt.errors import InputError
from nnrmt.numerics.checks import flag, non_negative, one_of, several, whole
from nnrmt.numerics.entries import Entries
from nnrmt.numerics.products import BACKENDS, PRECISIONS
from nnrmt.numerics.seeds import derive
from nnrmt.numerics.tensors import CPU, require_memory
from nnrmt.studies.models.base import Model
from nnrmt.theory.approximations import KERNELS
from nnrmt.theory.two_layer import TwoLayerTheory


class NotApplicable(InputError):
    """A study has no meaning for this model or data, though others may."""


@dataclass
class Setup:
    """The fields from `n` on are the config keys of those names."""

    activation: Activation
    model: Model
    data: Recipe
    weights: Entries = Entries()
    n: int | None = 400
    n_test: int = 400
    dim: int | None = 400
    width: int = 12800
    widths: tuple[int, ...] | None = None
    ridges: tuple[float, ...] = (0.001,)
    kernels: tuple[str, ...] = ("ck", "ntk")
    trials: int = 3
    seed: int = 0
    device: torch.device = CPU
    precision: str = "auto"
    backend: str = "auto"
    progress: bool = True

    def __post_init__(self) -> None:
        self.n = None if self.n is None else whole("n", self.n)
        self.dim = None if self.dim is None else whole("dim", self.dim)
        self.n_test, self.seed = whole("n_test", self.n_test, 0), whole("seed", self.seed, 0)
        self.width, self.trials = whole("width", self.width), whole("trials", self.trials)
        self.widths = None if self.widths is None else several("widths", self.widths, whole)
        self.ridges = several("ridges", self.ridges, non_negative)
        self.kernels = several("kernels", self.kernels, partial(one_of, names=KERNELS))
        one_of("precision", self.precision, ("auto", *PRECISIONS))
        one_of("backend", self.backend, BACKENDS)
        flag("progress", self.progress)
        self.model.check(self)

    @cached_property
    def task(self) -> Task:
        n = self.n or 0
        require_memory(8 * n * (14 * n + 12 * self.n_test), f"n={n}" + self._and_test)
        return self.data.make(self.n, self.n_test, self.dim, self.seed)

    @cached_property
    def theory(self) -> TwoLayerTheory:
        """Weights of variance v act as unit ones on rows that are √v times longer."""
        stretch = self.weights.variance**0.5
        x, x_test = self.task.x * stretch, self.task.x_test * stretch
        return TwoLayerTheory(self.activation, x, x_test, self.needs_ntk)

    @property
    def has_task(self) -> bool:
        """Whether a study has asked for the rows. `outliers` streams its own."""
        return "task" in vars(self)

    @property
    def needs_ntk(self) -> bool:
        return self.kernels != ("ck",)

    @property
    def ladder(self) -> list[int]:
        """`widths`, or else doublings up to `width`. For dense networks one of them is n."""
        if self.widths is not None:
            return sorted(self.widths)
        anchor = len(self.task.x) if self.model.is_dense else self.width
        least = max(min(anchor / 4, self.width / 8), 1)
        rungs = (anchor * 2.0**power for power in range(-40, 64))
        return sorted({round(rung) for rung in rungs if least <= rung < self.width} | {self.width})

    def weight_seed(self, trial: int) -> int:
        return derive(self.seed, "weights", trial)

    def require_any_width(self, study: str) -> None:
        if reason := self.model.fixed_by:
            raise NotApplicable(
                f"study={study} draws model={self.model.name} afresh at each width, but {reason}: "
                "use study=kernels."
            )

    @property
    def _and_test(self) -> str:
        return f" with n_test={self.n_test}" if self.n_test > (self.n or 0) else ""
