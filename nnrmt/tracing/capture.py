"""The features of one layer of a model, sorted by sample: by default, the readout's input."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, first_tensor, is_finite, tensors_in
from nnrmt.numerics.torch_internals import uncompiled_name, unwrapped
from nnrmt.tracing.function import Function, even_alone
from nnrmt.tracing.independence import agree, coupling_error, halves, is_blend
from nnrmt.tracing.rowwise import functions_named

# Each linear map, with the place of its input among its tensors. The weights come next.
_LINEAR = {F.linear: 0, torch.addmm: 1} | dict.fromkeys(functions_named("matmul __matmul__"), 0)
_PRODUCTS = functions_named("addmm addmv einsum inner matmul mm mv tensordot __matmul__")
_RELAYS = functions_named("clone contiguous div dropout float mul mul_ reshape to type_as view")
_SUMS = functions_named("add add_")
_SHIFTS = _SUMS | functions_named("sub sub_")
# The keywords by which those functions take tensors, in the order of their parameters.
_KEYWORDS = "input", "mat1", "mat", "mat2", "vec", "other", "weight", "bias"


@dataclass(frozen=True)
class Features:
    """A copy of a layer's tensor, and whether its rows are proven to be the samples."""

    values: Tensor
    is_rowwise: bool

    @classmethod
    def of(cls, tensor: Tensor, function: Function) -> "Features":
        is_rowwise = tensor in function.guard.rows
        return cls(tensor.clone(), is_rowwise)


class Capture:
    """h(x): n samples -> (n, size), the flattened features of `layer`.

    They are the output of the module of that name, or its first item, when it last runs. The
    name "" stands for the model's own output, after `select`, and None for the readout's input.
    """

    def __init__(self, function: Function, layer: str | None) -> None:
        modules = function.model.named_modules(remove_duplicate=False)
        names = dict.fromkeys(uncompiled_name(name) for name, _ in modules)
        if layer is not None and uncompiled_name(layer) not in names:
            choices = ", ".join(filter(None, names))
            raise InputError(f"The model has no layer {layer!r}. Choose from: {choices}.")
        self.function, self.layer = function, layer

    def __call__(self, batch: Batch) -> Tensor:
        """The features of a batch. Unless its samples are proven to stay apart, all are tested."""
        found = self._features(batch) if len(batch) > 1 else None
        if found and found.is_rowwise:
            return found.values.reshape(len(batch), -1)
        block = self._by_sample(batch, found.values.flatten()) if found else None
        return self.one_by_one(batch) if block is None else block

    def one_by_one(self, batch: Batch) -> Tensor:
        """The features of each sample alone, once they are shown to be those in the batch."""
        alone = [self._flat(batch[[row]]) for row in range(len(batch))]
        if len({len(features) for features in alone}) > 1:
            raise InputError(
                "The layer has more features for some samples than for others, so they cannot be "
                "paired. Name a layer that every sample passes through with layer=."
            )
        block = torch.stack(alone)
        if not self._is_reordering(batch, block):
            if self.function.dtype == torch.float64 or block.is_mps:
                raise coupling_error(self.function, batch)
            Capture(self.function.variant(torch.float64), self.layer).one_by_one(batch)
        return block

    def _by_sample(self, batch: Batch, values: Tensor) -> Tensor | None:
        """`values` as (n, size), if some layout (outer, n, inner) explains both halves too."""
        n = len(batch)
        size, parts = len(values) // n, [(rows, self._flat(batch[rows])) for rows in halves(n)]
        if len(values) != n * size or any(len(part) != len(rows) * size for rows, part in parts):
            return None
        for inner in (inner for inner in range(size, 0, -1) if size % inner == 0):
            grid = values.view(-1, n, inner)
            if all(agree(grid[:, rows].flatten(), part) for rows, part in parts):
                return grid.transpose(0, 1).flatten(1)
        return None

    def _is_reordering(self, batch: Batch, block: Tensor) -> bool:
        """Tells a model that only reorders its samples from one that couples them."""
        together = self._flat(batch)
        if len(batch) > 1 and len(together) == block.shape[1]:
            if self.layer is None:
                raise InputError(
                    "The last linear layer does not run on the samples, so all would have the "
                    "same features. Name a layer with a row for each sample with layer=. In a "
                    "graph model, take the rows of the nodes before the head."
                )
            together = together.repeat(len(batch))
        runs = [self._flat(batch[rows]) for rows in ([0, -1], [0, 0], [-1, -1])]
        return is_blend(*runs) and agree(together.sort().values, block.flatten().sort().values)

    def _flat(self, batch: Batch) -> Tensor:
        """The layer's entries in the order in which the model has them."""
        return even_alone(lambda some: self._features(some).values, batch).flatten()

    def _features(self, batch: Batch) -> Features:
        found = self._of_module(batch) if self.layer else self._of_model(batch)
        if found is None or found.values.numel() == 0:
            cause = f"Layer {self.layer!r} returns no tensor"
            raise InputError(
                f"{'No linear layer runs' if self.layer is None else cause} for some samples, so "
                "there are no features to compare. Name a layer that runs on all of them with "
                "layer=..., from model.named_modules(), or return the features and pass select=."
            )
        values = unwrapped(found.values).to(self.function.dtype)
        if not is_finite(values):
            raise InputError(
                "The layer's features are not finite: the model overflows or holds NaN weights. "
                "Check model(x), or pass x in float64."
            )
        return Features(values if self.function.attached else values.detach(), found.is_rowwise)

    def _of_model(self, batch: Batch) -> Features | None:
        if self.layer is None:
            with Readout(self.function) as readout:
                self.function.run(batch, listener=readout.listen)
            return readout.features
        output = first_tensor(self.function.run(batch))
        return None if output is None else Features.of(output, self.function)

    def _of_module(self, batch: Batch) -> Features | None:
        target, found = self.function.model.get_submodule(self.layer or ""), None

        def listen(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            nonlocal found
            if module is target and (tensor := first_tensor(output)) is not None:
                found = Features.of(tensor, self.function)

        self.function.run(batch, listener=listen)
        return found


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
