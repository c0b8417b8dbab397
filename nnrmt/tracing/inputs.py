"""The caller's model, samples and choice of parameters, checked and put in one form."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import reduce
from itertools import chain

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Samples, Source, is_finite
from nnrmt.numerics.tensors import kernel_dtype, warn_of_detaching
from nnrmt.numerics.torch_internals import is_torchscript, uncompiled_name

Selection = str | Tensor | Iterable[str | Tensor] | None

_LISTED = 30  # names in an error message


class Inputs:
    """The samples `x` and `x2`, ready for the model, and the way back to the caller's dtype.

    The work is done on the model's device, in `dtype` or else in the widest of float32 and the
    dtypes of the samples and the model. For a square kernel `x2` is `x` itself, and `sets` holds
    it once.
    """

    def __init__(
        self,
        model: nn.Module,
        x: Source,
        x2: "Source | None" = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_model(model)
        dtype = kernel_dtype(dtype)
        given = [Samples.of(x)] + ([] if x2 is None or x2 is x else [Samples.of(x2, "x2")])
        tensors = [tensor for samples in given for tensor in samples.parts[0].tensors]
        state = [t for t in chain(model.parameters(), model.buffers()) if t.is_floating_point()]
        self.dtype = dtype or _widest(tensors + state)
        self.device = (state or tensors)[0].device
        self.sets = [samples.to(self.device) for samples in given]
        self.x, self.x2 = self.sets[0], self.sets[-1]
        self._given = {
            name: s.parts[0].tensors for name, s in zip(("x", "x2"), given, strict=False)
        }

        own = given[0].parts[0].tensors
        self.result_device = own[0].device
        is_floating = all(tensor.is_floating_point() for tensor in own)
        self.result_dtype = dtype or (_widest(own) if is_floating else self.dtype)

    def warn_of_detaching(self, remedy: str = "") -> None:
        """Tells a caller who may mean to backpropagate through a kernel that is detached."""
        warn_of_detaching("the kernel", remedy, **self._given)

    def result(self, kernel: Tensor) -> Tensor:
        """`kernel` with the device and dtype of the caller's `x`, and at least in float32."""
        return self.finite(kernel.to(self.result_device, self.result_dtype).contiguous())

    @staticmethod
    def finite(kernel: Tensor) -> Tensor:
        """`kernel` itself, which is refused if it holds a NaN or an infinity."""
        if not is_finite(kernel):
            raise InputError(
                f"The kernel is not finite in {kernel.dtype}: the model overflows, holds NaN "
                "weights or has no derivative at these samples. Check model(x), or pass x in "
                "float64."
            )
        return kernel


def _widest(tensors: list[Tensor]) -> torch.dtype:
    dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    return reduce(torch.promote_types, dtypes, torch.float32)


def check_model(model: nn.Module) -> None:
    """Refuses anything but a module with real parameters whose layers can be observed."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not {type(model).__name__}.")
    if any(map(is_torchscript, model.modules())):
        raise InputError(
            "The model holds TorchScript, whose layers cannot be observed. Pass the module that "
            "it was scripted or traced from."
        )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(f"{name!r} is lazy and has no values yet. Call model(x) once first.")
        if parameter.is_complex():
            raise InputError(
                f"{name!r} is complex, and the kernels are defined for real parameters. Store "
                "its real and imaginary parts, and join them with torch.view_as_complex."
            )


def chosen(model: nn.Module, parameters: Selection) -> list[str]:
    """The names of the chosen parameters, each once, as `named_parameters` gives them."""
    named = dict(model.named_parameters())
    if parameters is None:
        ids = {id(p) for p in named.values() if p.requires_grad}
    else:
        items = [parameters] if isinstance(parameters, str | Tensor) else parameters
        aliases = {uncompiled_name(n): p for n, p in model.named_parameters(remove_duplicate=False)}
        ids = {id(p) for item in items for p in _matches(aliases, item)}
    if not ids:
        raise InputError(
            "There is no parameter to differentiate: the model has none that requires grad, or "
            "`parameters` is empty. Name some with parameters=[...]; frozen ones are accepted."
        )
    return [name for name, p in named.items() if id(p) in ids]


def layer_of(model: nn.Module, parameter: str) -> str:
    """The module that owns `parameter`, or its own name where that module is no layer."""
    owner = parameter.split(".parametrizations.")[0]
    if owner == parameter:
        owner = parameter.rpartition(".")[0]
    is_container = isinstance(model.get_submodule(owner), nn.ParameterList | nn.ParameterDict)
    layer = uncompiled_name(owner)
    return uncompiled_name(parameter) if is_container or not layer else layer


def _matches(named: dict[str, nn.Parameter], item: str | Tensor) -> list[nn.Parameter]:
    if isinstance(item, str):
        prefix = uncompiled_name(item).removesuffix(".") + "."
        found = [p for name, p in named.items() if f"{name}.".startswith(prefix)]
        found = found or [p for name, p in named.items() if _fits(name, prefix)]
    else:
        found = [p for p in named.values() if p is item]
    if not found:
        what = repr(item) if isinstance(item, str) else f"a {type(item).__name__}"
        names = [*named] if len(named) <= _LISTED else [*[*named][:_LISTED], "…"]
        raise InputError(
            f"`parameters` holds {what}, which matches no parameter of the model. Pass the "
            "model's own tensors, names of its modules, patterns such as '*.bias', or some of: "
            f"{', '.join(names)}."
        )
    return found


def _fits(name: str, prefix: str) -> bool:
    """Whether a pattern fits a parameter or a module around it. `*.bias` fits `bias` too."""
    return any(fnmatchcase(f"{root}{name}.", f"{prefix}*") for root in ("", "."))
