"""A network's first-order expansion in its parameters, whose NTK never moves (Lee et al., 2019)."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cudnn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.samples import map_tensors, tensors_in
from nnrmt.numerics.torch_internals import graph_of, is_custom_function
from nnrmt.tracing.inputs import chosen
from nnrmt.tracing.switches import plain_attention

_NO_SECOND_DERIVATIVE = "The model has an operation whose backward pass has no derivative"


def linearize(model: nn.Module) -> nn.Module:
    """The network f(x; θ₀) + ∇θ f(x; θ₀)·(θ − θ₀), which any optimiser can train.

    θ₀ is the model's parameters as they are now, and θ those of the result, which start there. So
    the result starts with the model's outputs and keeps its NTK, however it is trained. It takes
    the model's arguments and returns what the model returns. Every tensor in that is expanded, so
    take a loss or a softmax outside the model.

    Args:
        model: It is copied, and never changed. A parameter that does not require grad stays fixed.

    Returns:
        A module whose attribute `model` is the real network at the weights θ.

    Examples:
        >>> import torch, nnrmt
        >>> model, x = nnrmt.TwoLayerNet(3, 8, "tanh"), torch.eye(3)
        >>> linear = nnrmt.linearize(model)
        >>> linear(x).square().sum().backward()
        >>> torch.optim.SGD(linear.parameters(), lr=1.0).step()
        >>> torch.allclose(nnrmt.empirical_ntk(linear, x), model.ntk(x), atol=1e-5)
        True
    """
    if not isinstance(model, nn.Module) or any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model must be an nn.Module, and lazy layers must have run once.")
    # A tensor that a hook derives from the parameters is made again in each pass.
    held = (t for module in model.modules() for t in tensors_in(vars(module)))
    derived = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
    with torch.inference_mode(False):
        try:
            own = copy.deepcopy(model, derived)
        except Exception as error:  # an attribute may refuse in any way that it likes
            raise InputError(
                f"The model cannot be copied ({cause_of(error)}): remove that attribute."
            ) from error
        _require_no_closure(own, model)
        return Linearized(own)


class Linearized(nn.Module):
    """`model` to first order around its present parameters, which it goes on to share."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._names = chosen(model, None)
        for index, name in enumerate(self._names):
            self.register_buffer(f"initial_{index}", model.get_parameter(name).detach().clone())

    def initial(self) -> dict[str, Tensor]:
        """θ₀, by the model's own names."""
        return {name: getattr(self, f"initial_{k}") for k, name in enumerate(self._names)}

    def reset(self) -> None:
        """Puts θ back at θ₀."""
        for name, start in self.initial().items():
            self.model.get_parameter(name).data.copy_(start)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.expansion(*args, **kwargs)()

    def expansion(self, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """A function that gives the outputs for these arguments at whatever θ is by then.

        The model runs once, here. A backward pass that names θ as its `inputs` keeps that graph.
        """
        present, initial = dict(self.model.named_parameters()), self.initial()
        with torch.inference_mode(False), torch.enable_grad(), unfused(self.model):
            args, kwargs = map_tensors(_recordable, (args, kwargs))
            leaves = {name: start.detach().requires_grad_() for name, start in initial.items()}
            values = {name: p.detach() for name, p in present.items()} | leaves
            output = functional_call(self.model, values, args, kwargs)
            moving = {id(t): t for t in tensors_in(output) if t.requires_grad}
            if not moving:
                raise InputError(
                    "The model returns no tensor that depends on its parameters: return one, alone "
                    "or in a tuple, a list or a mapping."
                )
            jacobian = Jacobian([*moving.values()], [*leaves.values()])

        def outputs() -> Any:
            with torch.inference_mode(False), torch.enable_grad():
                changes = jacobian.times([present[name] - initial[name] for name in initial])
            change_of = dict(zip(moving, changes, strict=True))
            return _rebuilt(lambda t: t + change_of[id(t)] if id(t) in moving else t, output)

        return outputs


class Jacobian:
    """J = ∂outputs/∂inputs in an autograd graph. J t is the derivative of ⟨Jᵀu, t⟩ in u.

    That differentiates each backward pass, which more of torch's operations allow than have a
    forward derivative.
    """

    def __init__(self, outputs: list[Tensor], inputs: list[Tensor]) -> None:
        self._outputs, self._inputs = outputs, inputs
        self._is_custom = any(is_custom_function(node) for out in outputs for node in graph_of(out))
        self._probes = [
            gaussian(out.shape, 0, "probe").to(out) if self._is_custom else torch.zeros_like(out)
            for out in outputs
        ]
        self._pulled = _gradient(_inner(outputs, map(Tensor.requires_grad_, self._probes)), inputs)

    def transposed_times(self, cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
        """Jᵀu, with a tensor of u for each output. It is detached."""
        total = _inner(self._outputs, cotangents)
        return torch.autograd.grad(total, self._inputs, retain_graph=True, materialize_grads=True)

    def times(self, tangents: Sequence[Tensor]) -> Sequence[Tensor]:
        """J t, with a tensor of t for each input."""
        try:
            products = _gradient(total := _inner(self._pulled, tangents), self._probes)
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            raise InputError(f"{_NO_SECOND_DERIVATIVE} ({error}).") from error
        if self._is_custom:  # such a backward pass drops its part of the product in silence
            size = _inner(products, products).sqrt() + total.abs()
            if (total - _inner(self._probes, products)).abs() > 0.03 * size:
                raise InputError(f"{_NO_SECOND_DERIVATIVE}: write it with torch's operations.")
        return products


@contextlib.contextmanager
def unfused(model: nn.Module) -> Iterator[None]:
    """Suspends the fused attention, recurrent and batch-norm kernels, which lack derivatives."""
    with plain_attention(), _PlainNorms(), contextlib.ExitStack() as undo:
        if any(isinstance(module, nn.RNNBase) for module in model.modules()):
            undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
            cudnn.enabled = False
        yield


class _PlainNorms(TorchFunctionMode):
    """Writes out a norm by the batch's or the instance's statistics.

    A gradient of the expansion is a third derivative, which torch's own norms do not have.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_batch = func is F.batch_norm and kwargs["training"]
        if not (is_batch or (func is F.instance_norm and kwargs["use_input_stats"])):
            return func(*args, **kwargs)
        with torch.no_grad():
            func(*args, **kwargs)  # which checks the call, and updates the running statistics
        z, per_channel = args[0], (-1, *[1] * (args[0].ndim - 2))
        axes = [*[0] * is_batch, *range(2, z.ndim)]
        z = z - z.mean(axes, keepdim=True)
        z = z * (z.square().mean(axes, keepdim=True) + kwargs["eps"]).rsqrt()
        weight, bias = kwargs["weight"], kwargs["bias"]
        z = z if weight is None else z * weight.view(per_channel)
        return z if bias is None else z + bias.view(per_channel)


def _inner(left: Iterable[Tensor], right: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, ((a * b).sum() for a, b in zip(left, right, strict=True)))


def _gradient(scalar: Tensor, inputs: list[Tensor]) -> Sequence[Tensor]:
    if not scalar.requires_grad:
        return [torch.zeros_like(each) for each in inputs]
    return torch.autograd.grad(scalar, inputs, create_graph=True, materialize_grads=True)


def _recordable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def _rebuilt(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """What a model returns, with `change(tensor)` for each tensor, in containers of its classes."""
    if isinstance(value, Mapping):
        rebuilt: Any = copy.copy(value)
        for key, item in value.items():
            rebuilt[key] = _rebuilt(change, item)
        return rebuilt
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([_rebuilt(change, item) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _require_no_closure(own: nn.Module, model: nn.Module) -> None:
    """Functions are not copied, so one that holds a layer would go on running the original."""
    originals = set(map(id, [*model.modules(), *model.parameters()]))
    for name, module in own.named_modules():
        held = list(vars(module).values())
        held += [item for table in held if isinstance(table, dict) for item in table.values()]
        cells = (cell for each in held for cell in getattr(each, "__closure__", None) or ())
        if any(id(cell.cell_contents) in originals for cell in cells):
            raise InputError(
                f"{repr(name) if name else 'The model'} holds a lambda or a hook that refers to "
                "the model's own layers, and would use them and not their copies: make it a method."
            )
