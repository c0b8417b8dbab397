"""The layers of a model in the order in which they run, and which of them are its main blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.checks import several
from nnrmt.numerics.samples import Batch, first_tensor
from nnrmt.numerics.torch_internals import uncompiled_name
from nnrmt.tracing.capture import Tap
from nnrmt.tracing.function import Function

Layers = str | Sequence[str] | None

_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict


class Call(NamedTuple):
    """One run of a module. Its name ends in "#1", "#2", … if the module has several."""

    name: str
    module: nn.Module
    input: Tensor | None
    output: Tensor


class Calls:
    """The runs of a model's modules on the `probe` that return real numbers, as they end."""

    def __init__(self, model: nn.Module, function: Function, probe: Batch) -> None:
        self._model, self._function, calls = model, function, list[Call]()

        def listen(name: str, module: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
            output, name = first_tensor(result), uncompiled_name(name)
            is_layer = name and "parametrizations" not in name.split(".")
            if is_layer and output is not None and output.is_floating_point():
                calls.append(Call(name, module, first_tensor(inputs), output))

        function.run(probe, listener=listen)
        runs, seen = Counter(call.module for call in calls), Counter[nn.Module]()
        self._calls = []
        for call in calls:
            seen[call.module] += 1
            suffix = f"#{seen[call.module]}" * (runs[call.module] > 1)
            self._calls.append(call._replace(name=call.name + suffix))

    def chosen(self, layers: Layers) -> list[str]:
        """The layers that these names and patterns stand for, or by default the main blocks."""
        if layers is None:
            return [call.name for call in self._main_blocks()] or [""]
        given = several("layers", layers, _name)
        return list(dict.fromkeys(name for item in given for name in self._matching(item)))

    def parameters(self, layers: Sequence[str]) -> dict[str, list[str]]:
        """The function's leaves that belong to each layer, each in the first that claims it.

        A layer has its own. One without a matrix, such as an activation, also has those that are
        left of all that its output depends on.
        """
        left, found = dict(self._function.state.originals), {}
        for layer in layers:
            tap = Tap.of(self._model, layer)
            own = set(map(id, tap.module.parameters())) if not tap.is_input else set()
            runs = [call for call in self._calls if call.module is tap.module]
            reached: set[str] = set()
            if runs and (tap.is_input or not _matrices(tap.module)):
                call = runs[min(tap.run or len(runs), len(runs)) - 1]
                tensor = call.input if tap.is_input else call.output
                reached = set() if tensor is None else self._function.reached(tensor)
            names = [name for name, p in left.items() if id(p) in own or name in reached]
            found[layer] = [name for name in names if name in self._function.leaves]
            left = {name: p for name, p in left.items() if name not in names}
        return found

    def _matching(self, pattern: str) -> list[str]:
        """A name itself, or the layers that fit a pattern and lie in no other that does."""
        if not set("*?[") & set(pattern):
            return [pattern]
        names = [
            call.name
            for call in self._calls
            if any(fnmatchcase(name, pattern) for name in (call.name, call.name.partition("#")[0]))
        ]
        if not names:
            raise InputError(
                f"No layer that runs fits {pattern!r}. The main ones are "
                f"{', '.join(self.chosen(None))}, and model.named_modules() has the others."
            )
        owners = tuple(name.partition("#")[0] + "." for name in names)
        return [name for name in names if not name.startswith(owners)]

    def _main_blocks(self) -> list[Call]:
        """The repeated blocks and what feeds the first, if they hold most of the matrices."""
        blocks = set(_repeated(self._model))
        calls = [call for call in self._calls if call.module in blocks]
        if not calls or not _are_most_of(self._model, blocks):
            return _hidden_layers([call for call in self._calls if not _has_parts(call.module)])
        inside = {module for block in blocks for module in block.modules()}
        stems = [c for c in self._calls if c.output is calls[0].input and c.module not in inside]
        return stems[-1:] + calls


def _name(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(
            f"{key} holds a {type(value).__name__}: give names from model.named_modules(), or "
            "patterns such as 'encoder.layer.*'."
        )
    return str(value)


def _repeated(parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules with parts that stand in a list, or beside others of their class.

    A stage that only holds blocks, as in a ResNet, or a stack, as in T5, gives way to them.
    """
    children = [child for child in parent.children() if _has_parts(child) and _matrices(child)]
    counts = Counter(map(type, children))
    for child in children:
        inner = list(_repeated(child))
        is_listed, is_plain = isinstance(parent, _CONTAINERS), type(child) in _CONTAINERS
        is_block = isinstance(parent, nn.ModuleList) or counts[type(child)] > 1
        if is_plain:
            is_block &= is_listed and type(child) is nn.Sequential and not inner
        elif not is_listed:
            is_block &= not _are_most_of(child, inner)
        yield from [child] if is_block else inner


def _hidden_layers(calls: list[Call]) -> list[Call]:
    """Each layer of weights but the read-out, after the norm and the activation that follow it."""
    layers: list[Call] = []
    for call in calls:
        if _matrices(call.module):
            layers.append(call)
        elif layers and call.output.shape == layers[-1].output.shape:
            layers[-1] = call
    has_read_out = len(layers) > 1 and _matrices(layers[-1].module)
    return layers[:-1] if has_read_out else layers or calls


def _has_parts(module: nn.Module) -> bool:
    has_children = any(name != "parametrizations" for name, _ in module.named_children())
    return has_children and not isinstance(module, nn.MultiheadAttention)


def _matrices(module: nn.Module) -> int:
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def _are_most_of(whole: nn.Module, parts: Iterable[nn.Module]) -> bool:
    return 2 * sum(map(_matrices, parts)) >= _matrices(whole)
