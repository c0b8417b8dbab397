"""`KernelMonitor`: the kernels of a model, followed through the user's own training loop."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.data.labels import encode_labels
from nnrmt.empirical.measures import measures
from nnrmt.empirical.modules import empirical_ck, empirical_ntk
from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of, several, whole
from nnrmt.numerics.spectra import eigenvalues


class Writer(Protocol):
    """The part of `torch.utils.tensorboard.SummaryWriter` that the monitor uses."""

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int) -> None: ...

    def add_histogram(self, tag: str, values: Any, global_step: int) -> None: ...


class KernelMonitor:
    """Measures a model's kernels on fixed samples, and their drift ‖K − K₀‖_F/‖K₀‖_F.

    K₀ is the kernel when the monitor is made. Each measurement is in float64 and in eval mode,
    and leaves the model, its gradients and the random state as they were.

    Args:
        x: the samples, of shape (n, ...).
        y: their labels, for the alignment. Class labels become ±1 or one-hot.
        writer: gets each number as kernels/<kernel>/<quantity>, and the eigenvalues.
        every: `log` measures only the steps that are multiples of this.
        layer: the layer of the CK, as in `empirical_ck`.
        task: "classification" or "regression", if `y` should not be judged by its values.

    Attributes:
        history: what `log` has returned, by step.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Tensor | np.ndarray,
        y: Tensor | np.ndarray | None = None,
        writer: Writer | None = None,
        *,
        kernels: Sequence[str] = ("ck", "ntk"),
        every: int = 1,
        layer: str | None = None,
        task: str = "auto",
    ) -> None:
        x = torch.as_tensor(x).detach().clone()
        self._model, self._x = model, x.double() if x.is_floating_point() else x
        if hasattr(y, "add_scalar"):
            raise InputError("the third argument is the labels: pass the writer as writer=.")
        labels = y.double().numpy(force=True) if isinstance(y, Tensor) else y
        self._y = None if labels is None else encode_labels(np.asarray(labels), task).values
        if self._y is not None and len(self._y) != len(x):
            raise InputError(f"x has {len(x)} samples and y has {len(self._y)}: make them agree.")
        self._writer, self._every = writer, whole("every", every)
        known = {"ck": partial(empirical_ck, layer=layer), "ntk": partial(empirical_ntk)}
        names = several("kernels", kernels, partial(one_of, names=known))
        self._measure = {name: known[name] for name in names}
        self._initial = self._kernels()
        self.history: dict[int, dict[str, float]] = {}

    def log(self, step: int) -> dict[str, float]:
        """The measurements by "<kernel>/<quantity>", or none if this step is skipped."""
        if step % self._every:
            return {}
        found: dict[str, float] = {}
        for name, kernel in self._kernels().items():
            spectrum, initial = eigenvalues(kernel), self._initial[name]
            drift = float((kernel - initial).norm() / initial.norm())
            numbers = {**measures(kernel, spectrum, self._y), "drift": drift}
            found |= {f"{name}/{quantity}": value for quantity, value in numbers.items()}
            if self._writer is not None:
                self._writer.add_histogram(f"kernels/{name}/eigenvalues", spectrum, step)
                for quantity, value in numbers.items():
                    self._writer.add_scalar(f"kernels/{name}/{quantity}", value, step)
        self.history[step] = found
        return found

    def _kernels(self) -> dict[str, Tensor]:
        with _evaluating(self._model):
            return {name: of(self._model, self._x).double() for name, of in self._measure.items()}


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
