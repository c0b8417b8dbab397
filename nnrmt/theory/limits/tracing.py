"""From the torch functions that a model calls, in one pass on a few samples, to its graph."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, first_tensor, map_tensors, tensors_in
from nnrmt.numerics.torch_internals import unwrapped, version_of
from nnrmt.theory.limits.calls import (
    COMPOSITES,
    FEATURE,
    PART,
    PRIMITIVES,
    SAMPLE,
    Arrangement,
    Data,
    Expression,
    Hidden,
    Place,
    Static,
    TorchCall,
    Trace,
    Unreadable,
    Value,
    require_no_padding,
)
from nnrmt.theory.limits.graph import Endpoint, NoRule, no_limit
from nnrmt.theory.limits.initialisation import PooledMoments, constant_of, looks_drawn
from nnrmt.theory.limits.layers.activations import entrywise, is_entrywise
from nnrmt.theory.limits.layers.inputs import as_hidden
from nnrmt.theory.limits.layers.linear import WEIGHTED
from nnrmt.theory.limits.layers.mixing import held_features
from nnrmt.theory.limits.layers.normalisation import require_features
from nnrmt.theory.limits.layers.obstacles import obstacle_of
from nnrmt.theory.limits.layers.pooling import flattened
from nnrmt.theory.limits.layers.reshapes import RESHAPES, SELECTIONS, is_copy, moved
from nnrmt.tracing.capture import Readout, Taps
from nnrmt.tracing.function import Function, describe_output
from nnrmt.tracing.guard import describe

# These tell nothing of a tensor's values, or make a new tensor from its shape and dtype alone.
_FACTS = """base device dim dtype element_size format get_device grad_fn is_complex is_contiguous
    is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mps is_nested is_sparse
    itemsize layout len nbytes ndim ndimension nelement numel repr requires_grad shape size stride
    version full_like ones_like zeros_like new_full new_ones new_tensor new_zeros"""
# And these take only the shape or the dtype of their second tensor.
_CONFORMING = "to type_as view_as reshape_as expand_as"
_UNSEEN = (
    "The model uses a tensor that was derived from a parameter out of sight: before the forward "
    "pass, or by TorchScript or an extension. Derive it inside forward, with plain torch calls."
)
# The keywords that torch has for the first two operands of a function, in their order.
_OPERANDS = ("condition", "input", "tensors", "mat1", "other", "mat2", "vec", "exponent")


class ForwardPass:
    """Runs a model once on the `probe`, and holds the `trace` and the two ends of its graph."""

    def __init__(
        self,
        function: Function,
        probe: Batch,
        layer: str | None,
        pooling: PooledMoments,
        others: Iterable[str] = (),
        is_whole: bool = False,
    ) -> None:
        size = sum(tensor[0].numel() for tensor in probe.tensors)
        has_indices = not all(tensor.is_floating_point() for tensor in probe.tensors)
        self.trace = Trace(len(probe), size, pooling, is_whole, has_indices)
        self._function, self._layer = function, layer
        self._reader = reader = Reader(self.trace, self._place)
        self._features: Value | None = None
        self._taps, self._layers = Taps(function.model, [layer, *others]), dict[str, Value]()
        for index, tensor in enumerate(probe.tensors):
            given = Expression(index)
            reader.bind(tensor, Data(given, given, Arrangement(tensor.shape)))
        for name, tensor in function.state.parameters.items():
            rate = float(name in function.leaves)
            reader.bind(
                tensor, Static(frozenset([id(tensor)]), Arrangement(tensor.shape), name, rate)
            )
        self._readout = Readout(function)
        with _pointing_to_batch_statistics(), reader, self._readout:
            self._output = function.run(probe, listener=self._listen)
        if layer == "" and (first := first_tensor(self._output)) is not None:
            self._features = reader.value(first)
        elif layer is None:
            found = self._readout.features
            self._features = reader.value(found.values) if found else self.trace.latest_input
        else:
            self._features = self._layers.get(layer)

    @cached_property
    def features(self) -> Endpoint:
        """The tensor whose kernel is the CK: as in `empirical_ck`, or the last weights' input."""
        if self._features is None:
            cause = "No linear layer" if self._layer is None else f"No layer {self._layer!r}"
            raise InputError(
                f"{cause} gives a tensor in the forward pass, so there is no CK. Name a layer that "
                "runs with layer=, from model.named_modules()."
            )
        return self._end(self._features, "The layer of the CK")

    @cached_property
    def output(self) -> Endpoint:
        """The tensor whose kernels are the NTK and the NNGP kernel."""
        if not isinstance(self._output, Tensor) or not self._output.is_floating_point():
            raise InputError(
                f"The model returns {describe_output(self._output)}, not a floating-point tensor. "
                "Pick the tensor whose kernel you want with select=."
            )
        return self._end(self._reader.value(self._output), "The model's output")

    def hidden(self, layer: str) -> Hidden:
        """The tensor of one of the `others` layers, if it has a kernel."""
        self._end(value := self._layers[layer], f"Layer {layer!r}")
        assert isinstance(value, Data | Hidden)
        return as_hidden(self.trace, value, -1)

    def _end(self, value: Value, subject: str) -> Endpoint:
        if isinstance(value, Unreadable) and (value.is_obstacle or not self.trace.leak):
            raise InputError(value.reason)
        if isinstance(value, Unreadable) or self.trace.leak:
            raise InputError(self.trace.leak)
        if isinstance(value, Static):
            raise InputError(
                f"{subject} does not depend on x, or does so only through TorchScript or an "
                "extension, which cannot be followed. Compute it from x with plain torch calls."
            )
        with _said_of(subject):
            h = as_hidden(self.trace, value, -1)
            require_features(h)
            require_no_padding(h)
            _require_the_samples(self.trace, h)
            node, size = flattened(h, self.trace.samples)
        features = PART.put(PART.of(h.labels)) | FEATURE.of(h.labels)
        return Endpoint(node, size, len(torch.unique(features)))

    def _listen(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._readout.listen(name, module, inputs, output)
        for layer, tensor in self._taps.at(module, inputs, output):
            self._layers[layer] = self._reader.value(tensor)

    def _place(self) -> Place:
        guard = getattr(self._function, "guard", None)  # there is none while the state is copied
        name = guard.running[-1] if guard else ""
        return Place(name, describe(self._function.model, name))


class Reader(TorchFunctionMode):
    """While active, gives the result of each torch call a `Value`, and so builds the graph.

    `place` tells which module is running.
    """

    def __init__(self, trace: Trace, place: Callable[[], Place]) -> None:
        super().__init__()
        self._trace, self._place = trace, place
        self._known: dict[int, tuple[Tensor, Value]] = {}  # a tensor that is held keeps its id
        self._by_storage: dict[int, list[Tensor]] = defaultdict(list)

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._known[id(tensor)] = tensor, value
        self._by_storage[_storage(tensor)].append(tensor)

    def value(self, tensor: Tensor) -> Value:
        """What a tensor is. One that no call has made is a buffer or a constant.

        If it has a gradient function, it is unreadable. That is harmless unless a kernel needs it,
        so a model may keep the activations of an earlier pass.
        """
        if id(tensor) not in self._known:
            if unwrapped(tensor) is not tensor:
                raise no_limit(
                    f"{self._place().described} uses a transform of torch.func, whose work cannot "
                    "be followed. Write it with plain calls on the whole batch."
                )
            static = Static(frozenset([id(tensor)]), Arrangement(tensor.shape))
            self.bind(tensor, Unreadable(_UNSEEN) if tensor.grad_fn else static)
        return self._known[id(tensor)][1]

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = _name_of(func)
        if name.strip("_") in _FACTS.split():
            return func(*args, **(kwargs or {}))
        args, kwargs = _positional(args, kwargs or {})
        operands = [t for t in tensors_in((args, kwargs)) if not t.is_inference()]
        versions = [version_of(tensor) for tensor in operands]
        if kwargs.get("inplace") or name.endswith("_") or name == "setitem":
            value = self.value(self._read_on_a_copy(name.rstrip("_"), func, args, kwargs))
            result, target = func(*args, **kwargs), args[0]
        else:
            result, target, value = self._read(name, func, args, kwargs), None, None
        for tensor, version in zip(operands, versions, strict=True):
            if version_of(tensor) != version:
                self._overwrite(tensor, name)
        if target is not None and value is not None:
            self.bind(target, value)
        return result

    def _read_on_a_copy(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if kwargs.get("inplace"):
            return self._read(name, func, args, kwargs | {"inplace": False})
        return self._read(name, _on_a_copy(func), args, kwargs)

    def _read(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a call that leaves its arguments as they are."""
        tensors = args[:1] if name in _CONFORMING.split() else tensors_in((args, kwargs))
        values = {id(tensor): self.value(tensor) for tensor in tensors}
        call = TorchCall(self._trace, self._place(), name, func, tuple(args), kwargs, values)
        try:
            if composite := composite_for(call):
                with self:
                    if (result := call.through(composite)) is not NotImplemented:
                        return result
            call.result = func(*args, **kwargs)
            found = values_of(call)
        except NoRule as refusal:
            call.result = func(*args, **kwargs)
            found = [_unreadable(call, str(refusal))] * len(call.results)
        if not call.results:
            self._trace.leak = self._trace.leak or _leak(call)
        for tensor, value in zip(call.results, found, strict=True):
            self.bind(tensor, value)
        return call.result

    def _overwrite(self, tensor: Tensor, name: str) -> None:
        """Forgets every tensor that shares memory with one that has been written to."""
        lost = Unreadable(
            f"{self._place().described} changes a tensor in place with {name}, through a view or "
            "out=, and uses it afterwards. Assign the result to a new name instead."
        )
        for alias in self._by_storage.pop(_storage(tensor), []):
            self._known[id(alias)] = alias, lost


def composite_for(call: TorchCall) -> Callable[..., Any] | None:
    """The torch code that is read in place of this call, if the call involves parameters."""
    if call.name not in COMPOSITES or call.operands(Unreadable):
        return None
    is_of_parameters = not call.operands(Data) and any(f.name for f in call.operands(Static))
    return COMPOSITES[call.name] if is_of_parameters or _is_hidden(call) else None


def values_of(call: TorchCall) -> Sequence[Value]:
    """The value of each of the call's results, from the reader of its function."""
    unreadable = sorted(call.operands(Unreadable), key=lambda value: not value.is_obstacle)
    if not any(value.is_obstacle for value in unreadable) and (reason := obstacle_of(call)):
        return [_unreadable(call, reason, is_obstacle=True)] * len(call.results)
    if unreadable:
        if call.name in WEIGHTED.split():
            call.trace.latest_input = unreadable[0]
        return unreadable[:1] * len(call.results)
    if not torch.is_grad_enabled() and any(value.trains for value in call.values.values()):
        raise NoRule(
            "works on parameters that train under no_grad or in an autograd.Function, whose "
            "gradient cannot be seen. Freeze those parameters, or use plain torch calls."
        )
    _find_held_features(call)
    if not _is_hidden(call):
        return of_data(call) if call.operands(Data) else of_static(call)
    rule = PRIMITIVES.get(call.name, entrywise if is_entrywise(call.name) else None)
    if rule is None or not call.results:
        raise call.unknown()
    found = call.through(rule, call)
    return found if isinstance(found, list) else [found]


def _unreadable(call: TorchCall, reason: str, is_obstacle: bool = False) -> Unreadable:
    return Unreadable(str(no_limit(f"{call.place.described} {reason}")), is_obstacle)


def _find_held_features(call: TorchCall) -> None:
    """Takes a matrix that the model holds, if it meets weights, for the features of its nodes."""
    if call.name != "matmul" or len(statics := call.operands(Static)) != 2:
        return
    is_first = not statics[0].name
    features, weights = call.args[1 - is_first], statics[is_first]
    is_held = weights.name and not statics[1 - is_first].name and features.ndim == 2
    if is_held and (weights.rate or call.trace.has_indices):
        call.values[id(features)] = held_features(call, features, -1 if is_first else 0)


def _is_hidden(call: TorchCall) -> bool:
    """Whether the result depends on x and on random weights.

    A frozen matrix that meets the data is a layer if it is a parameter or looks drawn. Any other,
    such as a filter or a change of basis, belongs to the data.
    """
    if call.operands(Hidden) or not call.operands(Data):
        return bool(call.operands(Hidden))
    if call.name not in WEIGHTED.split():
        return any(static.trains for static in call.operands(Static))
    return any(
        isinstance(static := call.value(tensor), Static) and (static.name or looks_drawn(tensor))
        for tensor in call.tensors
    )


def of_data(call: TorchCall) -> list[Data]:
    """Records a call on the data alone. Any will do, since it is redone on all the samples."""

    def recorded(arg: Tensor) -> Expression | Tensor:
        if isinstance(value := call.value(arg), Data):
            return value.expression
        return arg.detach().clone()

    first, *others = call.values.values()
    arguments, found = map_tensors(recorded, (call.args, call.kwargs)), []
    for index, result in enumerate(call.results):
        expression = Expression(index, call.function, arguments)
        is_plain = isinstance(first, Data) and not any(isinstance(v, Data) for v in others)
        entries = _followed(call, first.entries, index) if is_plain else None  # type: ignore[union-attr]
        if isinstance(first, Data) and entries:
            found.append(Data(expression, first.origin, entries))
        else:
            found.append(Data(expression, expression, Arrangement(result.shape)))
    return found


def of_static(call: TorchCall) -> list[Static]:
    """Reads a call on parameters and buffers alone.

    A parameter that trains may only be moved and scaled. Of a frozen one, any function will do.
    """
    return [_derived(call, i, result) for i, result in enumerate(call.results)]


def _derived(call: TorchCall, index: int, result: Tensor) -> Static:
    if not (operands := [(tensor, call.static(tensor)) for tensor in call.tensors]):
        return Static(frozenset([id(result)]), Arrangement(result.shape))
    tensor, lead = max(operands, key=lambda operand: (operand[1].rate > 0, operand[0].numel()))
    if call.name == "embedding" and call.kwargs["padding_idx"] is None:
        rows, table = call.args[0].cpu(), call.static(call.args[1])
        return replace(table, entries=table.entries.moved(lambda t: t[rows]), is_whole=False)
    if tensor is operands[0][0] and (entries := _followed(call, lead.entries, index)):
        rate = 0.0 if call.name in ("detach", "data") else lead.rate
        is_whole = lead.is_whole and result.numel() == tensor.numel()
        return replace(lead, entries=entries, rate=rate, is_whole=is_whole)
    if (factor := _factor(call, tensor, result)) is not None:
        return replace(lead, rate=lead.rate * factor**2)
    if lead.rate and call.name in WEIGHTED.split() and not all(s.name for _, s in operands):
        raise NoRule(
            f"applies the weights {lead.name!r} to a tensor that is not seen to come from x, as "
            "happens after TorchScript, and that is no matrix with a row for each node of a graph."
        )
    if lead.rate:
        raise NoRule(
            f"applies {call.name} to the parameter {lead.name!r}, as pruning or weight_norm does. "
            "A parameter that trains may only be reshaped and multiplied by a number: remove "
            "the parametrisation or the mask, or freeze the parameter."
        )
    origins = frozenset().union(*(static.origins for t, static in operands if t.numel() > 1))
    return Static(origins, Arrangement(result.shape))


def _followed(call: TorchCall, entries: Arrangement, index: int) -> Arrangement | None:
    """The entries of a result, if the call only copies or moves those of its first argument."""
    if is_copy(call) or call.name in ("detach", "data"):
        return entries
    if call.args and call.name in f"{RESHAPES} {SELECTIONS}".split():
        return entries.moved(partial(lambda index, labels: moved(call, labels)[index], index))
    return None


def _factor(call: TorchCall, tensor: Tensor, result: Tensor) -> float | None:
    """The derivative of a result that is `tensor` times or plus a frozen number."""
    others = [arg for arg in call.args if arg is not tensor]
    if call.name not in ("add", "mul") or len(others) != 1 or result.shape != tensor.shape:
        return None
    static, number = call.value(others[0]), constant_of(others[0])
    if number is None or (isinstance(static, Static) and static.rate):
        return None
    return number if call.name == "mul" else 1.0


def _positional(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The arguments with the first two operands by position, however the model spells them."""
    named = [key for key in _OPERANDS if key in kwargs][: max(2 - len(args), 0)]
    rest = {key: value for key, value in kwargs.items() if key not in named}
    return (*args, *(kwargs[key] for key in named)), rest


def _leak(call: TorchCall) -> str | None:
    """The refusal of a value that leaves torch, since it may steer the pass for a few samples."""
    for value in call.values.values():
        if isinstance(value, Unreadable):
            return value.reason
        if not isinstance(value, Static):
            reason = (
                f"{call.place.described} calls {call.name} on a tensor that depends on x, as an "
                "`if`, .item() or .numpy() does, and what follows from that cannot be seen. Keep "
                "the values in tensors, as with torch.where."
            )
            return str(no_limit(reason))
    return None


def _require_the_samples(trace: Trace, h: Hidden) -> None:
    """Refuses a tensor on the nodes of a graph, unless its rows are those of x."""
    samples = SAMPLE.of(h.labels)
    rows = torch.arange(len(samples), device="cpu").view(-1, *[1] * (samples.ndim - 1))
    is_in_order = not trace.is_whole or samples.eq(rows).all()
    if samples.max() >= trace.samples or not is_in_order:
        raise NoRule(
            "has rows that are not the samples: the nodes of a graph, or the results of "
            "TorchScript, which cannot be followed. In a graph network, take the rows of the "
            'samples before the head, or ask for kernels=["ntk", "nngp"].'
        )


@functools.cache
def _name_of(func: Any) -> str:
    """The name of a function, a method, an operator or a property. In place it ends in _."""
    name = getattr(func, "__name__", str(func))
    name = func.__self__.__name__ if name in ("__get__", "__set__") else name
    return name.strip("_") if name.endswith("__") else name.lstrip("_")


@functools.cache
def _on_a_copy(func: Callable[..., Any]) -> Callable[..., Tensor]:
    def pure(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        func(copy := tensor.clone(), *args, **kwargs)
        return copy

    return pure


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else id(tensor)


@contextmanager
def _said_of(subject: str) -> Iterator[None]:
    try:
        yield
    except NoRule as refusal:
        raise no_limit(f"{subject} {refusal}") from None


@contextmanager
def _pointing_to_batch_statistics() -> Iterator[None]:
    """Rewords the advice to pass an option that the limit does not have."""
    try:
        yield
    except InputError as refusal:
        if "batch_statistics=True" not in str(refusal):
            raise
        cause = str(refusal).partition(". ")[0]
        raise no_limit(
            f"{cause}. The limit needs model.eval(), in which fresh batch norm is only a gain: "
            "the statistics of a batch have no rule.",
            ", batch_statistics=True",
        ) from None
