"""`KernelMonitor`: the kernels of a model, followed through the user's own training loop."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from nnrmt.empirical.batch_norm import normalisation_layers
from nnrmt.empirical.ck import empirical_ck, kernels_of
from nnrmt.empirical.features import POOLS, LayerFeatures, Pool
from nnrmt.empirical.measures import measures
from nnrmt.empirical.ntk import empirical_ntk
from nnrmt.empirical.operators import ck_operator, ntk_operator
from nnrmt.empirical.weights import WeightSpectrum, matrices
from nnrmt.errors import AccuracyWarning, InputError
from nnrmt.numerics.capacity import fits_in_memory
from nnrmt.numerics.checks import flag, one_of, several, whole
from nnrmt.numerics.labels import read_labels
from nnrmt.numerics.operators import DenseOperator, Operator, Spectrum, distance
from nnrmt.numerics.samples import Samples, Source, labelled
from nnrmt.numerics.tensors import as_float64, float64_device
from nnrmt.tracing.function import Function, Select, has_unfitted_batch_norm, plain_autograd
from nnrmt.tracing.inputs import Inputs, Selection, chosen

_QUANTILES = (np.arange(1000) + 0.5) / 1000  # which stand for an estimated spectrum in a histogram

Layers = str | None | Sequence[str | None]

_LAST_BUCKET = 1e19  # TensorBoard's histograms drop what passes 1e20, and fail if that is all
_SQUARABLE = 1e140  # beyond this and its inverse, float64 cannot sum a kernel's squared entries
_SPARE = 5  # matrices that a measurement holds besides the initial kernels
_OF_A_WEIGHT = {  # each logged quantity of a weight's own fit, with its column in `weight_spectra`
    "lambda_max": "lambda_max",
    "fitted_edge": "edge",
    "fitted_outliers": "outliers",
    **{name: name for name in ("stable_rank", "tail_exponent", "tail_error", "tail_p_value")},
}


class Writer(Protocol):
    """The part of `torch.utils.tensorboard.SummaryWriter` that the monitor uses."""

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int) -> None: ...

    def add_histogram(self, tag: str, values: Any, global_step: int) -> None: ...


class KernelMonitor:
    """Follows a model's kernels on fixed samples, and its weights' spectra, while you train it.

    Of each kernel it logs λ_min, λ_max, the effective rank, the plain and centred alignment with
    the labels, and the drift ‖K − K₀‖_F/‖K₀‖_F, where K₀ is the kernel when the monitor is made.
    It measures with dropout off, and leaves the model, its gradients and the random state as they
    were.

    Args:
        x: n samples, in any form that `empirical_ntk` takes. They are copied.
        y: their labels, for the alignment; by default those in a data set or loader of pairs.
            Classes become ±1 or one-hot rows.
        writer: gets each number and each spectrum, under kernels/ and weights/.
        kernels: "ck", "ntk" or both; or none, with `weights`.
        every: `log` measures only the steps that are multiples of this.
        layer: the layer of the CK, as in `empirical_ck`. A list gives the kernels "ck_<layer>",
            all from one pass.
        pool: how the CKs take a sample's tokens or pixels, as in `empirical_ck`.
        mask: whether they leave out the padding, as there.
        task: "classification" or "regression", if `y` should not be judged by type and values.
        batch_statistics: whether batch norm uses the statistics of `x`, as one batch, or its
            running ones. By default it does if those were never fitted when the monitor is made.
        parameters: those of the NTK, as in `empirical_ntk`.
        select: takes the NTK's function from what the model returns, as in `empirical_ntk`.
        weights: the matrices whose squared singular values to log beside the Marchenko–Pastur
            edge of their present entries: True for all that train, or as for `parameters`.
        dtype: in which the kernels are made; by default `torch.float64`, if the device has it.
        matrix_free: whether the kernels are operators; by default, if matrices would not fit.
        memory: about how many bytes the making of each kernel may use.

    Attributes:
        batch_statistics: whether the kernels are those under batch statistics.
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
        pool: Pool = "flatten",
        mask: bool = True,
        task: str = "auto",
        batch_statistics: bool | None = None,
        parameters: Selection = None,
        select: Select = None,
        weights: bool | Selection = False,
        dtype: torch.dtype | None = None,
        matrix_free: bool | None = None,
        memory: float = 1e9,
    ) -> None:
        if hasattr(y, "add_scalar"):
            raise InputError("the third argument is the labels: pass the writer as writer=.")
        samples, paired = labelled(x)
        y = paired if y is None else y
        self._y = None if y is None else read_labels(y, task).values
        if self._y is not None and len(self._y) != len(samples):
            raise InputError(
                f"x has {len(samples)} samples and y has {len(self._y)}: make them agree."
            )
        self._writer, self._every = writer, whole("every", every)
        if kernels or weights is False:
            kernels = several("kernels", kernels, partial(one_of, names=("ck", "ntk")))
        self._model, device = model, Inputs(model, samples, dtype=dtype).device
        with torch.inference_mode(False):
            self._x = samples.map(lambda t: t.detach().clone().requires_grad_(t.requires_grad))
        if batch_statistics is None:
            batch_statistics = bool(kernels) and _is_unfitted(model, self._x)
        self.batch_statistics = flag("batch_statistics", batch_statistics)

        layers = _named_layers(layer) if "ck" in kernels else {}
        if matrix_free is None:
            held = len(layers) + max(len(layers) - 1, 0) + ("ntk" in kernels)
            matrix_free = _needs_operators(len(samples), held, device)
        widest = torch.float64 if float64_device(device) == device else torch.float32
        how: dict[str, Any] = {
            "batch_statistics": batch_statistics,
            "dtype": dtype or widest,
            "memory": memory,
        }
        free = flag("matrix_free", matrix_free)
        ck, ntk = (ck_operator, ntk_operator) if free else (empirical_ck, empirical_ntk)
        of_layers: dict[str, Any] = how | {
            "pool": one_of("pool", pool, POOLS),
            "mask": flag("mask", mask),
        }
        self._makers: dict[str, Callable[..., Tensor | Operator]] = {}
        for kernel in kernels:
            if kernel == "ntk":
                names = None if parameters is None else chosen(model, parameters)
                self._makers["ntk"] = partial(ntk, parameters=names, select=select, **how)
                continue
            for name, at in layers.items():
                picked = select if at == "" else None
                self._makers[name] = partial(ck, layer=at, select=picked, **of_layers)
        self._together = {} if free or len(layers) < 2 else layers
        self._of_layers: dict[str, Any] = of_layers | {
            "select": select if "" in layers.values() else None
        }

        names = []
        if weights is not False and weights is not None:
            names = matrices(model, None if weights is True else weights)
        self._variances = {name: WeightSpectrum.of(model, name).variance for name in names}
        made = self._from_one_pass()
        self._initial = {name: self._kernel(name, made) for name in self._makers}
        self.history: dict[int, dict[str, float]] = {}
        self.eigenvalues: dict[int, dict[str, np.ndarray]] = {}
        self.spectra: dict[int, dict[str, Spectrum]] = {}

    def log(self, step: int) -> dict[str, float]:
        """Measures the model as it is now, unless this step is skipped.

        A kernel that can no longer be measured, as after training has diverged, gives a warning
        with the cause. Its numbers are NaN, it has no spectrum, and the training goes on.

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
        spectra: dict[str, np.ndarray | Spectrum] = {}
        for group, name, spectrum, numbers in self._measurements():
            self._write(f"{group}/{name}", spectrum, numbers, step)
            found |= {f"{name}/{quantity}": value for quantity, value in numbers.items()}
            spectra |= {} if spectrum is None else {name: spectrum}
        self.history[step] = found
        self.eigenvalues[step] = {k: s for k, s in spectra.items() if isinstance(s, np.ndarray)}
        self.spectra[step] = {k: s for k, s in spectra.items() if isinstance(s, Spectrum)}
        return found

    def _measurements(self) -> Iterator[tuple[str, str, Any, dict[str, float]]]:
        """The group, the name, the exact or estimated spectrum and the numbers of everything.

        The arguments passed at the start, so an `InputError` means that the model has changed.
        """
        labelled = ["alignment", "centred_alignment"] if self._y is not None else []
        quantities = ["lambda_min", "lambda_max", "effective_rank", *labelled, "drift"]
        made = self._from_one_pass()
        for name, initial in self._initial.items():
            try:
                yield "kernels", name, *self._of_kernel(self._kernel(name, made), initial)
            except InputError as error:
                yield "kernels", name, None, _unmeasured(name, quantities, error)
        for name, variance in self._variances.items():
            try:
                yield "weights", name, *_of_weight(WeightSpectrum.of(self._model, name), variance)
            except InputError as error:
                lost = [*_OF_A_WEIGHT, "edge", "outliers"]
                yield "weights", name, None, _unmeasured(name, lost, error)

    def _from_one_pass(self) -> dict[str, Tensor]:
        """The CKs of several layers. If that fails there are none, and each is then tried alone."""
        with contextlib.suppress(InputError), evaluating(self._model, self.batch_statistics):
            if layers := list(self._together.values()):
                kernels = _dense_cks(self._model, self._x, layers, **self._of_layers)
                return dict(zip(self._together, kernels, strict=True))
        return {}

    def _kernel(self, name: str, made: dict[str, Tensor]) -> Operator:
        with evaluating(self._model, self.batch_statistics), torch.no_grad():
            kernel = made.pop(name) if name in made else self._makers[name](self._model, self._x)
        return DenseOperator(as_float64(kernel)) if isinstance(kernel, Tensor) else kernel

    def _of_kernel(
        self, kernel: Operator, initial: Operator
    ) -> tuple[np.ndarray | Spectrum, dict[str, float]]:
        if not isinstance(kernel, DenseOperator):
            _require_products(kernel)
        spectrum = kernel.spectrum()
        numbers = measures(kernel, spectrum.eigenvalues, self._y)
        if self._y is not None:
            numbers["centred_alignment"] = kernel.alignment(self._y, centred=True)
        numbers["drift"] = distance(kernel, initial) / (initial.frobenius_norm() or math.nan)
        if numbers["lambda_max"] and not 1 / _SQUARABLE < numbers["lambda_max"] < _SQUARABLE:
            numbers |= {ratio: math.nan for ratio in numbers if not ratio.startswith("lambda")}
        return spectrum if spectrum.eigenvalues is None else spectrum.eigenvalues, numbers

    def _write(
        self, tag: str, spectrum: np.ndarray | Spectrum | None, numbers: dict[str, float], step: int
    ) -> None:
        if self._writer is None:
            return
        if spectrum is not None:
            values = spectrum.quantile(_QUANTILES) if isinstance(spectrum, Spectrum) else spectrum
            shown = values[~np.isnan(values)].clip(-_LAST_BUCKET, _LAST_BUCKET)
            if len(shown):
                self._writer.add_histogram(f"{tag}/eigenvalues", shown, step)
        for quantity, value in numbers.items():
            self._writer.add_scalar(f"{tag}/{quantity}", value, step)


def _dense_cks(
    model: nn.Module,
    x: Samples,
    layers: Sequence[str | None],
    select: Select,
    dtype: torch.dtype,
    **options: Any,
) -> list[Tensor]:
    inputs = Inputs(model, x, dtype=dtype)
    with plain_autograd(inputs.device):
        features = LayerFeatures(Function(model, [], dtype, select), inputs, layers, **options)
        return kernels_of(features, inputs, progress=True)


def _of_weight(spectrum: WeightSpectrum, variance: float) -> tuple[np.ndarray, dict[str, float]]:
    """A weight's values and numbers. `edge` and `outliers` are by its initial variance."""
    summary = spectrum.summary()
    numbers = {name: float(summary[column]) for name, column in _OF_A_WEIGHT.items()}
    initial = {"edge": spectrum.edge(variance), "outliers": float(spectrum.outliers(variance))}
    return spectrum.values, numbers | initial


def _unmeasured(name: str, quantities: Sequence[str], error: InputError) -> dict[str, float]:
    warnings.warn(f"{name!r} is logged as NaN. {error}", AccuracyWarning, stacklevel=4)
    return dict.fromkeys(quantities, math.nan)


def _require_products(kernel: Operator) -> None:
    """Refuses an operator whose products, or their squared norms, leave the range of a float."""
    trace, largest = float(as_float64(kernel.diagonal()).sum()), torch.finfo(kernel.torch_dtype).max
    if trace and not 1 / _SQUARABLE < trace < min(_SQUARABLE, largest / kernel.shape[0]):
        raise InputError(f"Its trace is {trace:.1e}, at which an operator's products are lost.")


def _is_unfitted(model: nn.Module, x: Samples) -> bool:
    with evaluating(model, batch_statistics=False):
        return bool(normalisation_layers(model)) and has_unfitted_batch_norm(model, x)


def _named_layers(layer: Layers) -> dict[str, str | None]:
    if layer is None or isinstance(layer, str):
        return {"ck": layer}
    names = several("layer", layer, lambda key, name: name)
    return {"ck" if name is None else f"ck_{name or 'output'}": name for name in names}


def _needs_operators(n: int, kernels: int, device: torch.device) -> bool:
    if not kernels or fits_in_memory(8 * n**2 * (kernels + _SPARE), float64_device(device)):
        return False
    warnings.warn(
        f"the kernels of {n} samples do not fit in memory, so they are measured as operators: "
        "some numbers are estimates, and λ_min is NaN unless the kernel has at most n features. "
        "Pass fewer samples, or matrix_free=True to accept that.",
        AccuracyWarning,
        stacklevel=3,
    )
    return True


@contextlib.contextmanager
def evaluating(model: nn.Module, batch_statistics: bool) -> Iterator[None]:
    """Sets eval mode. Under batch statistics the norms keep their modes, as some may be frozen."""
    kept = set(normalisation_layers(model) if batch_statistics else ())
    modes = {module: module.training for module in model.modules() if module not in kept}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
