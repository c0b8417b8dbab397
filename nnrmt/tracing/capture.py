"""The features of a model's layers, sorted by sample: by default, the readout's input."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, first_tensor, is_finite, tensors_in
from nnrmt.numerics.torch_internals import uncompiled_name, unwrapped
from nnrmt.tracing.axes import FeatureAxes
from nnrmt.tracing.function import SHAPE_ERRORS, Function
from nnrmt.tracing.independence import agree, coupling_error, halves, is_blend, repeats
from nnrmt.tracing.rowwise import functions_named

# Each linear map, with the place of its input among its tensors. The weights come next.
_LINEAR = {F.linear: 0, torch.addmm: 1} | dict.fromkeys(functions_named("matmul __matmul__"), 0)
_PRODUCTS = functions_named("addmm addmv einsum inner matmul mm mv tensordot __matmul__")
_RELAYS = functions_named("clone contiguous div dropout float mul mul_ reshape to type_as view")
_SUMS = functions_named("add add_")
_SHIFTS = _SUMS | functions_named("sub sub_")
# The keywords by which those functions take tensors, in the order of their parameters.
_KEYWORDS = "input", "mat1", "mat", "mat2", "vec", "other", "weight", "bias"
_SPOT_CHECK = 8  # one sample in so many runs again, in a test that is not thorough
_SELECTIONS = functions_named("""
    argmax argmin argsort argwhere bincount index_add index_add_ masked_select nonzero one_hot
    scatter_add scatter_add_ scatter_reduce sort topk unique
""")
_COMPARISONS = functions_named("ge gt le lt __ge__ __gt__ __le__ __lt__")
_INDEXING = functions_named("__getitem__ __setitem__")


@dataclass(frozen=True)
class Features:
    """A copy of a layer's tensor, and whether its rows are proven to be the samples."""

    values: Tensor
    is_rowwise: bool

    @classmethod
    def of(cls, tensor: Tensor, function: Function) -> "Features":
        is_rowwise = tensor in function.guard.rows
        return cls(tensor.clone(), is_rowwise)


class Tap(NamedTuple):
    """Where a layer is read: "name" is a module's output, or its first item, when it last runs.

    "name#2" is its second run, and "name<" is the input of an `nn.Linear`.
    """

    module: nn.Module
    run: int | None
    is_input: bool

    @classmethod
    def of(cls, model: nn.Module, layer: str) -> "Tap":
        modules = {uncompiled_name(n): m for n, m in model.named_modules(remove_duplicate=False)}
        parts = re.fullmatch(r"(.*?)(?:#([1-9]\d*))?(<?)", uncompiled_name(str(layer)), re.DOTALL)
        name, run, side = parts.groups() if parts else (layer, None, "")
        if name not in modules or (side and not isinstance(modules[name], nn.Linear)):
            choices = ", ".join(filter(None, modules))
            raise InputError(f"The model has no layer {layer!r}. Choose from: {choices}.")
        return cls(modules[name], int(run) if run else None, bool(side))


class Taps:
    """Picks the tensors of some named layers out of one forward pass."""

    def __init__(self, model: nn.Module, layers: Iterable[str | None]) -> None:
        self._taps: dict[nn.Module, dict[str, Tap]] = {}
        for layer in filter(None, layers):
            tap = Tap.of(model, layer)
            self._taps.setdefault(tap.module, {})[layer] = tap
        self.runs = Counter[nn.Module]()

    def at(self, module: nn.Module, inputs: Any, output: Any) -> Iterator[tuple[str, Tensor]]:
        """The layers that this run of a module gives, each with its tensor."""
        self.runs[module] += 1
        for layer, tap in self._taps.get(module, {}).items():
            tensor = first_tensor(inputs if tap.is_input else output)
            if tensor is not None and tap.run in (None, self.runs[module]):
                yield layer, tensor


class Choices(TorchFunctionMode):
    """While active, notes whether a model picks entries by their values, as a router does."""

    are_made = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _COMPARISONS:
            self.are_made |= any(t.is_floating_point() and t.ndim > 0 for t in tensors_in(args))
        elif func in _INDEXING:
            self.are_made |= any(t.dtype == torch.bool for t in tensors_in(args[1]))
        self.are_made |= func in _SELECTIONS
        return func(*args, **(kwargs or {}))


class Capture:
    """h(x) for each of `layers`, from one pass: n samples -> (n, *the shape for one sample).

    A layer is named as for a `Tap`. The name "" stands for the model's own output, after `select`,
    and None for the readout's input.

    Unless the samples are proven to stay apart, they are tested: each runs again in half the batch.
    Without `is_thorough` only an eighth of them do, which shows any statistic of the whole batch.
    A model that makes `Choices` could couple just a few samples, and is always tested thoroughly.
    """

    def __init__(self, function: Function, *layers: str | None, is_thorough: bool = True) -> None:
        self._taps = Taps(function.model, layers)
        self.function, self.layers = function, layers
        self._choices = None if is_thorough else Choices()

    def __call__(self, batch: Batch) -> list[Tensor]:
        if len(batch) == 1:
            return [values[None] for values in self._tensors(batch)]
        return self._sorted(batch, self._features(batch))

    def probe(self, batch: Batch, follows_axes: bool) -> tuple[list[Tensor], int, list[int]]:
        """The features of a few samples, the bytes that each takes, and the features' axes.

        An axis counts from the end. The samples run twice, which shows a model that is random.
        """
        axes = FeatureAxes()
        with axes if follows_axes else nullcontext():
            found = self._features(batch)
        size, blocks = self.function.guard.bytes_a_sample, self._sorted(batch, found)
        is_proven = all(features.is_rowwise for features in found)  # or else they have run twice
        if not all(map(repeats, blocks, self(batch) if is_proven else blocks)):
            self.one_by_one(batch)
        pairs = zip(self.layers, found, strict=True)
        places = [-1 if layer is None else axes.of(features.values) for layer, features in pairs]
        return blocks, max(size, sum(block[0].nbytes for block in blocks)), places

    def _sorted(self, batch: Batch, found: list[Features]) -> list[Tensor]:
        """The layers' tensors by sample, once the samples are proven or shown to stay apart."""
        if all(features.is_rowwise for features in found):
            return [features.values[:, None] for features in found]
        n = len(batch)
        subsets = halves(n)
        if self._choices and not self._choices.are_made:
            subsets = [subsets[1][-max(n // _SPOT_CHECK, 2) :]]
        again = zip(*(self._tensors(batch[rows]) for rows in subsets), strict=True)
        blocks = [_by_sample(f.values, n, subsets, a) for f, a in zip(found, again, strict=True)]
        known = [block for block in blocks if block is not None]
        return known if len(known) == len(blocks) else self.one_by_one(batch)

    def one_by_one(self, batch: Batch) -> list[Tensor]:
        """The features of each sample alone, once they are shown to be those in the batch."""
        alone = list(zip(*(self._tensors(batch[[row]]) for row in range(len(batch))), strict=True))
        if any(len({values.shape for values in each}) > 1 for each in alone):
            raise InputError(
                "The layer has more features for some samples than for others, so they cannot be "
                "paired. Name a layer that every sample passes through with layer=."
            )
        blocks = list(map(torch.stack, alone))
        runs = [self._tensors(batch[rows]) for rows in (slice(None), [0, -1], [0, 0], [-1, -1])]
        if not all(map(_is_reordering, self.layers, blocks, *runs)):
            if self.function.dtype == torch.float64 or blocks[0].is_mps:
                raise coupling_error(self.function, batch)
            Capture(self.function.variant(torch.float64), *self.layers).one_by_one(batch)
        return blocks

    def _tensors(self, batch: Batch) -> list[Tensor]:
        """The layers' tensors. A model that calls squeeze() gets a lone sample twice."""
        try:
            return [features.values for features in self._features(batch)]
        except SHAPE_ERRORS as error:
            if len(batch) > 1 or isinstance(error, InputError):
                raise
        return [values[: len(values) // 2] for values in self._tensors(batch[[0, 0]])]

    def _features(self, batch: Batch) -> list[Features]:
        function = self.function
        self._taps.runs.clear()
        readout = Readout(function) if None in self.layers else None
        found: dict[str | None, Features | None] = {}

        def listen(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            if readout:
                readout.listen(name, module, inputs, output)
            for layer, tensor in self._taps.at(module, inputs, output):
                found[layer] = Features.of(tensor, function)

        with readout or nullcontext(), self._choices or nullcontext():
            output = function.run(batch, listener=listen if any(self.layers) or readout else None)
        found[None] = readout.features if readout else None
        if "" in self.layers and (first := first_tensor(output)) is not None:
            found[""] = Features.of(first, function)
        return [self._checked(layer, found.get(layer)) for layer in self.layers]

    def _checked(self, layer: str | None, found: Features | None) -> Features:
        if found is None or found.values.numel() == 0:
            cause = f"Layer {layer!r} returns no tensor"
            raise InputError(
                f"{'No linear layer runs' if layer is None else cause} for some samples, so "
                "there are no features to compare. Name a layer that runs on all of them with "
                "layer=..., from model.named_modules(), or return the features and pass select=."
            )
        values = unwrapped(found.values).to(self.function.dtype)
        if not is_finite(values):
            subject = f"At layer {layer!r} the" if layer else "The layer's"
            raise InputError(
                f"{subject} features are not finite: the model overflows or holds NaN weights. "
                "Check model(x), or pass x in float64."
            )
        return Features(values if self.function.attached else values.detach(), found.is_rowwise)


def _by_sample(
    values: Tensor, n: int, subsets: list[list[int]], parts: tuple[Tensor, ...]
) -> Tensor | None:
    """A layer's tensor by sample, if some layout (outer, n, inner) explains its subsets too."""
    size, pairs = values.numel() // n, list(zip(subsets, parts, strict=True))
    if values.numel() != n * size or any(part.numel() != len(rows) * size for rows, part in pairs):
        return None
    for inner in (inner for inner in range(size, 0, -1) if size % inner == 0):
        grid = values.reshape(-1, n, inner)
        if all(agree(grid[:, rows].flatten(), part.flatten()) for rows, part in pairs):
            sizes = zip(values.shape, parts[-1].shape, strict=False)
            shape = [whole if whole == part else whole // n for whole, part in sizes]
            is_known = parts[-1].ndim == values.ndim and torch.Size(shape).numel() == size
            return grid.transpose(0, 1).reshape(n, *shape if is_known else [size])
    return None


def _is_reordering(layer: str | None, block: Tensor, together: Tensor, *pairs: Tensor) -> bool:
    """Tells a model that only reorders its samples from one that couples them."""
    together = together.flatten()
    if len(block) > 1 and len(together) == block[0].numel():
        if layer is None:
            raise InputError(
                "The last linear layer does not run on the samples, so all would have the "
                "same features. Name a layer with a row for each sample with layer=. In a "
                "graph model, take the rows of the nodes before the head."
            )
        together = together.repeat(len(block))
    return is_blend(*pairs) and agree(together.sort().values, block.flatten().sort().values)


@dataclass(frozen=True, eq=False)
class _Value:
    """A tensor, up to its shape and scale. A linear map's result has its input as `source`."""

    source: "_Value | None" = None
    input: Features | None = None


class Readout(TorchFunctionMode):
    """While active, follows the input of the model's last linear layer.

    That is the last `nn.Linear` that runs; without one, the last `F.linear`; and without that, the
    last product of the samples with weights, as in `h @ W.T`, if only a bias comes after it.

    In a sum W h + B A h the last layer is B, but the three are one linear layer, with input h.
    """

    def __init__(self, function: Function) -> None:
        super().__init__()
        self._function = function
        self._values = WeakIdKeyDictionary()
        self._of_module: _Value | None = None
        self._of_function: _Value | None = None
        self._of_product: _Value | None = None
        self._from_samples = WeakIdKeyDictionary()

    @property
    def features(self) -> Features | None:
        last = self._of_module or self._of_function or self._of_product
        return last.input if last else None

    def listen(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(module, nn.Linear):
            last = self._of_function
            if inputs and type(module) is not nn.Linear:  # a subclass may do more with its input
                last = self._linear_in(inputs[0])
                self._values[output] = last
            self._of_module = last

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        in_order = [kwargs[keyword] for keyword in _KEYWORDS if keyword in kwargs]
        others = [value for keyword, value in kwargs.items() if keyword not in _KEYWORDS]
        tensors = list(tensors_in((args, in_order, others)))
        if tensors and isinstance(result, Tensor):
            self._follow_layers(func, tensors, result)
        if not (self._of_module or self._of_function):
            self._follow_products(func, tensors, result)
        return result

    def _follow_products(self, func: Any, tensors: list[Tensor], result: Any) -> None:
        """Tells the samples from the weights, which a bare product does not say."""
        samples = self._function.guard.samples if hasattr(self._function, "guard") else ()
        self._from_samples.update((tensor, True) for tensor in samples)
        inputs = [tensor for tensor in tensors if tensor in self._from_samples]
        results = list(tensors_in(result)) if inputs else []
        has_weights = any(t.numel() > 1 for t in tensors if t not in self._from_samples)
        if results and has_weights and func in _PRODUCTS and len(inputs) == 1:
            self._of_product = self._values[result] = self._linear_in(inputs[0])
        elif results and has_weights and func not in _SHIFTS:
            self._of_product = None  # these weights may be the readout, as in (h * a).sum(1)
        self._from_samples.update((tensor, True) for tensor in results)

    def _follow_layers(self, func: Any, tensors: list[Tensor], result: Tensor) -> None:
        if func in _LINEAR and tensors[_LINEAR[func] + 1].ndim <= 2:
            self._values[result] = self._linear_in(tensors[_LINEAR[func]])
            self._of_function = self._values[result] if func is F.linear else self._of_function
        elif func in _RELAYS and all(other.ndim == 0 for other in tensors[1:]):
            self._values[result] = self._value(tensors[0])
        elif func in _SUMS and len(tensors) == 2 and (base := self._base(*tensors)):
            self._values[result] = base
        else:
            self._values.pop(result, None)  # it may have been changed in place

    def _linear_in(self, input: Tensor) -> _Value:
        return _Value(self._value(input), Features.of(input, self._function))

    def _value(self, tensor: Tensor) -> _Value:
        return self._values.setdefault(tensor, _Value())

    def _base(self, *terms: Tensor) -> _Value | None:
        """W h, if the terms are W h and B A h. W then takes the place of B and A."""
        first, second = map(self._value, terms)
        for base, up in (first, second), (second, first):
            down = up.source
            if down and base.source and down.source is base.source:
                if self._of_module in (up, down):
                    self._of_module = base
                if self._of_function in (up, down):
                    self._of_function = base
                if self._of_product in (up, down):
                    self._of_product = base
                return base
        return None
