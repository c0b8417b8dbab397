"""The user's own model: a function that builds one, or one that is built already."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from nnrmt.architectures.base import Network
from nnrmt.architectures.modules import given_shape
from nnrmt.architectures.traced import TracedArchitecture
from nnrmt.data.task import Task
from nnrmt.empirical.ck import layer_kernels
from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.samples import Samples, tensors_in
from nnrmt.numerics.torch_internals import graph_of, leaf_of
from nnrmt.tracing.function import Select, describe_output, has_unfitted_batch_norm, selected


@dataclass(kw_only=True, eq=False)
class _Users(TracedArchitecture):
    name = "custom"
    is_lazy = False
    takes_arguments = True
    input_shape: Sequence[int] | None
    layer: str | int | None
    select: Select
    _batch_statistics: bool | None = field(default=None, init=False)
    _returned: str | None = field(default=None, init=False)  # if no key says what to select of it

    def notes(self) -> list[str]:
        batch_norm = (
            "The model's batch norm has no fitted running statistics, so it normalises by those of "
            "the training rows, as it does in training. Test rows are normalised by them too."
        )
        output = (
            f"The model returns {self._returned}. Its output is taken to be the first real tensor "
            "there, averaged over any tokens of the attention_mask: select= picks another."
        )
        return [batch_norm] * bool(self._batch_statistics) + [output] * bool(self._returned)

    def _earlier_layers(self, network: Network) -> dict[str, Tensor]:
        """The CKs of a dense network's inner layers: those of its linear layers' inputs."""
        compute = self.compute
        is_wanted = "ck" in compute.kernels and network.layer is None
        if not (inner := _dense_row(network)[1:-1] if is_wanted else []):
            return {}
        how: dict[str, Any] = {"dtype": compute.dtype, "memory": compute.memory, "progress": False}
        how["batch_statistics"] = network.batch_statistics
        found = layer_kernels(network.module, network.x, [f"{name}<" for name in inner], **how)
        return {f"ck_{layer}": ck.double() for layer, ck in enumerate(found.values(), start=1)}

    def _fed(self, module: nn.Module, task: Task) -> Network:
        """The rows in the first shape and dtype that the module takes."""
        failures = []
        for dtype, shape in itertools.product(self._dtypes(task), self._shapes(module, task)):
            network = self._with_arguments(self._shaped(module, task, shape, dtype), task)
            batch = network.batch(slice(2))
            try:
                returned = module(*batch.args, **batch.kwargs)
            except Exception as error:  # a model refuses its input in any way that it likes
                failures.append((dtype, shape, error))
                continue
            select = self.select
            if select is None and not isinstance(returned, Tensor):
                select, self._returned = _main_output, describe_output(returned)
            if not isinstance(output := selected(returned, batch, select), Tensor):
                raise InputError(
                    f"model=custom gives {describe_output(output)}, and a study needs one tensor: "
                    "pick it with select=, which takes a key, an index or a function."
                )
            if self._batch_statistics is None:
                self._batch_statistics = has_unfitted_batch_norm(module, network.x)
            layer = None if self.layer is None else str(self.layer)
            return Network(module, network.x, network.x_test, layer, self._batch_statistics, select)
        raise _refusal(module, *failures[0]) from failures[0][-1]

    def _with_arguments(self, network: Network, task: Task) -> Network:
        """The rows as the first of the module's arguments, where the data has those."""
        if task.arguments is None:
            return network
        given = Samples([task.arguments]).to(self.compute.device, self.compute.dtype)
        sets = given[: len(task.x)].parts[0], given[len(task.x) :].parts[0]
        x, x_test = (
            Samples([batch.with_tensors([rows, *batch.tensors[1:]])])
            for batch, rows in zip(sets, cast(tuple[Tensor, Tensor], network[1:3]), strict=True)
        )
        return network._replace(x=x, x_test=x_test)

    def _dtypes(self, task: Task) -> list[torch.dtype]:
        """The data's own kind comes first. Whole numbers may be tokens, however they are stored."""
        real = self.compute.dtype
        if task.integer_dtype is not None:
            return list(dict.fromkeys([task.integer_dtype, torch.int64, real]))
        return [real, torch.int64] if task.is_whole else [real]

    def _shapes(self, module: nn.Module, task: Task) -> list[tuple[int, ...]]:
        """The data's own comes first, unless the first layer is a `Linear` of the flat size."""
        if given := given_shape(self.input_shape, task):
            return [given]
        if task.arguments is not None:
            return [task.arguments.tensors[0].shape[1:]]
        first = next((m for m in module.modules() if list(m.parameters(recurse=False))), None)
        shapes = list(dict.fromkeys([task.shape, (dim := task.x.shape[1],)]))
        is_flat = isinstance(first, nn.Linear) and first.in_features == dim
        return (shapes[::-1] if is_flat else shapes) + [()] * (dim == 1)  # as a node's index is


@dataclass(kw_only=True, eq=False)
class Factory(_Users):
    """`factory(**arguments)`. It also gets `width` and `dim` if it has those names."""

    factory: Callable[..., nn.Module]
    arguments: Mapping[str, Any]
    _is_seen_to_vary: bool | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "width" in self.arguments:
            width = self.arguments["width"]
            raise InputError(f"model.width={width} would hide the run's own: set width={width}.")
        self._signature = inspect.signature(self.factory)

    @property
    def has_width(self) -> bool:
        return "width" in self._signature.parameters

    @property
    def fixed_by(self) -> str | None:
        return super().fixed_by if self.has_width else "it has no argument named width"

    @property
    def idle_keys(self) -> list[str]:
        takes = {"width": self.has_width, "activation": self._takes_activation}
        return [key for key in takes if not takes[key]]

    def require_fresh_draws(self, task: Task, width: int, study: str) -> None:
        super().require_fresh_draws(task, width, study)
        if not self._varies(task, width):
            raise InputError(
                "model=custom is the same under every seed, so there is no mean to approach: "
                "do not seed it or load it yourself, or use study=kernels."
            )

    def _varies(self, task: Task, width: int) -> bool:
        if self._is_seen_to_vary is None:
            traits = (self._traits(task, width, seed) for seed in (0, 1))
            self._is_seen_to_vary = not all(map(torch.equal, *traits))
        return self._is_seen_to_vary

    def _traits(self, task: Task, width: int, seed: int) -> list[Tensor]:
        """A network's parameters and buffers, and its outputs for whatever else it holds."""
        with self.build(task, width, seed) as network:
            module, outputs = network.module, network._replace(batch_statistics=False).outputs
            held = [*module.parameters(), *module.buffers(), outputs(slice(2))]
            return [tensor.detach().to_dense().clone() for tensor in held]

    @property
    def _takes_activation(self) -> bool:
        """Only without a default, since the name often means something else, such as a class."""
        parameter = self._signature.parameters.get("activation")
        is_required = parameter is not None and parameter.default is parameter.empty
        return is_required and "activation" not in self.arguments

    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module:
        offered: dict[str, Any] = {"width": width, "dim": task.x.shape[1]}
        wanted = {key: value for key, value in offered.items() if key in self._signature.parameters}
        if self._takes_activation:
            wanted["activation"] = self.activation
        try:
            bound = self._signature.bind(**wanted | dict(self.arguments))
        except TypeError as error:
            raise InputError(
                f"model=custom: {error}. It gets the arguments named width and dim; "
                "set each other one as model.<name>=."
            ) from None
        try:
            module = self.factory(*bound.args, **bound.kwargs)
        except Exception as error:
            raise InputError(
                f"model=custom fails at width={width} ({cause_of(error)}): mend it, or list the "
                "widths that it allows, as in widths=[64,128]."
            ) from error
        if not isinstance(module, nn.Module):
            raise InputError(f"model=custom gave a {type(module).__name__}: return an nn.Module.")
        return module


@dataclass(kw_only=True, eq=False)
class Fixed(_Users):
    """One module, with the weights that it has."""

    module: nn.Module

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(map(is_lazy, self.module.parameters())):
            raise InputError("the model has lazy layers with no weights yet: run it once first.")

    @property
    def has_width(self) -> bool:
        return False

    @property
    def is_random(self) -> bool:
        return False

    @property
    def fixed_by(self) -> str:
        return "it is one module, and not a function of width that builds one"

    @property
    def idle_keys(self) -> list[str]:
        return ["width", "widths", "activation"]

    def _initialise(self, task: Task, width: int, seed: int) -> nn.Module:
        return self.module


def _dense_row(network: Network) -> list[str]:
    """The names of the `nn.Linear`s in their order, if each takes its input from the last alone.

    There are none if the model has any other matrix, or runs a layer twice or at many positions.
    """
    module, calls = network.module, list[tuple[nn.Module, Tensor, Tensor]]()
    names: dict[nn.Module, str]
    names = {each: name for name, each in module.named_modules() if isinstance(each, nn.Linear)}
    if len(names) != sum(t.ndim > 1 for t in [*module.parameters(), *module.buffers()]):
        return []

    def cut(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0] if inputs else output[0], output.detach().requires_grad_()))
        return calls[-1][-1].clone()

    with contextlib.ExitStack() as hooks, torch.enable_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(cut))
        network._replace(batch_statistics=False).outputs(slice(2))
        if len(calls) != len(names) or len({layer for layer, *_ in calls}) != len(names):
            return []
        for (*_, before), (_, given, _) in itertools.pairwise(calls):
            sources = {id(leaf_of(node)) for node in graph_of(given)} & {id(c[2]) for c in calls}
            if given.ndim != 2 or sources != {id(before)}:
                return []
    return [names[layer] for layer, *_ in calls]


def _main_output(returned: Any, inputs: Any) -> Any:
    """The first real tensor that a model returns, as its mean over any tokens under their mask."""
    reals = (tensor for tensor in tensors_in(returned) if tensor.is_floating_point())
    output = next((tensor for tensor in reals if tensor.ndim), returned)
    mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
    if mask is None or getattr(output, "ndim", 0) != 3 or output.shape[:2] != mask.shape:
        return output
    return (output * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _refusal(
    module: nn.Module, dtype: torch.dtype, shape: tuple[int, ...], error: Exception
) -> InputError:
    remedy = "set dim, model.input_shape or precision=float32"
    if dtype.is_floating_point and any(isinstance(m, nn.Embedding) for m in module.modules()):
        remedy = "if they are tokens for its Embedding, set data.preprocess=[]"
    if isinstance(error, TypeError) and "argument" in str(error):
        remedy = "give several inputs as data=((a, b), y), or without labels as data=((a, b),)"
    return InputError(
        f"model=custom fails on {dtype} samples of shape {shape} ({cause_of(error)}): {remedy}."
    )
