"""`KernelMonitor`: the kernels of a model, followed through the user's own training loop."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from torch import nn

from nnrmt.data.labels import encode_given
from nnrmt.empirical.measures import measures
from nnrmt.empirical.probe import Layers, Probe
from nnrmt.empirical.weights import weight_spectra
from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of, several, whole
from nnrmt.numerics.operators import Operator, Spectrum, distance
from nnrmt.numerics.samples import Source, labelled
from nnrmt.tracing.parameters import Selection
from nnrmt.tracing.selection import Select

_QUANTILES = (np.arange(1000) + 0.5) / 1000  # which stand for an estimated spectrum in a histogram


class Writer(Protocol):
    """The part of `torch.utils.tensorboard.SummaryWriter` that the monitor uses."""

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int) -> None: ...

    def add_histogram(self, tag: str, values: Any, global_step: int) -> None: ...


class KernelMonitor:
    """Follows a model's kernels on fixed samples, and its weights' spectra, while you train it.

    Of each kernel it logs λ_min, λ_max, the effective rank, the plain and centred alignment with
    the labels, and the drift ‖K − K₀‖_F/‖K₀‖_F, where K₀ is the kernel when the monitor is made.
    It measures in float64 and in eval mode, and leaves the model, its gradients and the random
    state as they were.

    Args:
        x: n samples, in any form that `empirical_ntk` takes. They are copied.
        y: their labels, for the alignment; by default those in a data set or loader of pairs.
            Classes become ±1 or one-hot rows.
        writer: gets each number and each spectrum, under kernels/ and weights/.
        kernels: "ck", "ntk" or both; or none, with `weights`.
        every: `log` measures only the steps that are multiples of this.
        layer: the layer of the CK, as in `empirical_ck`. A list gives the kernels "ck_<layer>".
        task: "classification" or "regression", if `y` should not be judged by type and values.
        parameters: those of the NTK, as in `empirical_ntk`.
        select: takes the NTK's function from what the model returns, as in `empirical_ntk`.
        weights: the matrices whose squared singular values to log beside the Marchenko–Pastur
            edge of their present entries: True for all that train, or as for `parameters`.
        matrix_free: whether the kernels are operators; by default, if matrices would not fit.
        memory: about how many bytes the making of each kernel may use.

    Attributes:
        history: what `log` has returned, by step.
        eigenvalues: by step and by the name of the kernel or weight, in ascending order.
        spectra: in their place, the estimated distribution of a kernel known by products alone.

    Examples:
        >>> import torch, nnrmt
        >>> model = torch.nn.Linear(3, 1)
        >>> monitor = nnrmt.KernelMonitor(model, torch.eye(3), [0, 1, 1])
        >>> monitor.log(0)["ntk/drift"], monitor.eigenvalues[0]["ntk"].round(3)
        (0.0, array([1., 1., 4.]))
    """

    def __init__(
        self,
        model: nn.Module,
        x: Source,
        y: Any = None,
        writer: Writer | None = None,
        *,
        kernels: Sequence[str] = ("ck", "ntk"),
        every: int = 1,
        layer: Layers = None,
        task: str = "auto",
        parameters: Selection = None,
        select: Select = None,
        weights: bool | Selection = False,
        matrix_free: bool | None = None,
        memory: float = 1e9,
    ) -> None:
        if hasattr(y, "add_scalar"):
            raise InputError("the third argument is the labels: pass the writer as writer=.")
        samples, paired = labelled(x)
        y = paired if y is None else y
        self._y = None if y is None else encode_given(y, task)
        if self._y is not None and len(self._y) != len(samples):
            raise InputError(
                f"x has {len(samples)} samples and y has {len(self._y)}: make them agree."
            )
        self._writer, self._every = writer, whole("every", every)
        if kernels or weights is False:
            kernels = several("kernels", kernels, partial(one_of, names=("ck", "ntk")))
        self._probe = Probe(model, samples, kernels, layer, parameters, select, matrix_free, memory)
        self._weights = weight_spectra(model, weights)
        self._initial = dict(self._probe.kernels())
        self.history: dict[int, dict[str, float]] = {}
        self.eigenvalues: dict[int, dict[str, np.ndarray]] = {}
        self.spectra: dict[int, dict[str, Spectrum]] = {}

    def log(self, step: int) -> dict[str, float]:
        """Measures the model as it is now, unless this step is skipped.

        Returns:
            The numbers by "<kernel>/<quantity>" and "<weight>/<quantity>", or none.

        Examples:
            >>> import torch, nnrmt
            >>> monitor = nnrmt.KernelMonitor(torch.nn.Linear(3, 1), torch.eye(3), every=10)
            >>> round(monitor.log(0)["ntk/lambda_max"], 3), monitor.log(1)
            (4.0, {})
        """
        if step % self._every:
            return {}
        found: dict[str, float] = {}
        exact, estimated = {}, {}
        for name, kernel in self._probe.kernels():
            spectrum = kernel.spectrum()
            if spectrum.eigenvalues is None:
                estimated[name], values = spectrum, spectrum.quantile(_QUANTILES)
            else:
                exact[name] = values = spectrum.eigenvalues
            numbers = self._numbers(kernel, spectrum, self._initial[name])
            found |= self._written("kernels", name, values, numbers, step)
        for name, weight in self._weights.items():
            exact[name], numbers = weight.measure()
            found |= self._written("weights", name, exact[name], numbers, step)
        self.history[step], self.eigenvalues[step], self.spectra[step] = found, exact, estimated
        return found

    def _numbers(self, kernel: Operator, spectrum: Spectrum, initial: Operator) -> dict[str, float]:
        numbers = measures(kernel, spectrum.eigenvalues, self._y)
        if self._y is not None:
            numbers["centred_alignment"] = kernel.alignment(self._y, centred=True)
        numbers["drift"] = distance(kernel, initial) / (initial.frobenius_norm() or math.nan)
        return numbers

    def _written(
        self, group: str, name: str, values: np.ndarray, numbers: dict[str, float], step: int
    ) -> dict[str, float]:
        """The numbers under their full names, once the writer has had them."""
        tagged = {f"{name}/{quantity}": value for quantity, value in numbers.items()}
        if self._writer is not None:
            self._writer.add_histogram(f"{group}/{name}/eigenvalues", values, step)
            for tag, value in tagged.items():
                self._writer.add_scalar(f"{group}/{tag}", value, step)
        return tagged
