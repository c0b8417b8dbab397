"""A model's kernels on fixed samples, as often as they are asked for."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from nnrmt.empirical.modules import empirical_ck, empirical_ntk
from nnrmt.empirical.modules.operators import ck_operator, ntk_operator
from nnrmt.errors import AccuracyWarning
from nnrmt.numerics.checks import flag, several
from nnrmt.numerics.float64 import as_float64, float64_device
from nnrmt.numerics.operators import DenseOperator, Operator
from nnrmt.numerics.samples import Samples
from nnrmt.numerics.tensors import fits_in_memory
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.parameters import Selection, chosen
from nnrmt.tracing.selection import Select

Layers = str | None | Sequence[str | None]

_SPARE = 5  # matrices that a measurement holds besides the initial kernels


class Probe:
    """Makes each kernel of the model as it then is: in eval mode, and in float64 if it can."""

    def __init__(
        self,
        model: nn.Module,
        x: Samples,
        kernels: Sequence[str],
        layer: Layers,
        parameters: Selection,
        select: Select,
        matrix_free: bool | None,
        memory: float,
    ) -> None:
        self._model, device = model, Inputs(model, x).device
        layers = _named_layers(layer) if "ck" in kernels else {}
        if matrix_free is None:
            matrix_free = _needs_operators(len(x), len(layers) + ("ntk" in kernels), device)
        free = flag("matrix_free", matrix_free)
        ck, ntk = (ck_operator, ntk_operator) if free else (empirical_ck, empirical_ntk)

        self._makers: dict[str, Callable[..., Tensor | Operator]] = {}
        for kernel in kernels:
            if kernel == "ntk":
                names = None if parameters is None else chosen(model, parameters)
                self._makers["ntk"] = partial(ntk, parameters=names, select=select)
            else:
                for name, at in layers.items():
                    self._makers[name] = partial(ck, layer=at, select=select if at == "" else None)
        dtype = torch.float64 if float64_device(device) == device else torch.float32
        with torch.inference_mode(False):
            self._x = x.map(lambda t: t.detach().clone().requires_grad_(t.requires_grad))
        self._options = {"dtype": dtype, "memory": memory}

    def kernels(self) -> Iterator[tuple[str, Operator]]:
        """One at a time, so that they need not all fit in memory."""
        for name, make in self._makers.items():
            with _evaluating(self._model), torch.no_grad():
                kernel = make(self._model, self._x, **self._options)
            yield name, DenseOperator(as_float64(kernel)) if isinstance(kernel, Tensor) else kernel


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
        stacklevel=4,
    )
    return True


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
