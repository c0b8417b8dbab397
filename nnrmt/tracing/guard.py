"""Watches a forward pass, and refuses the layers under which a sample has no kernel of its own.

Those are the layers that draw random numbers, that use the statistics of the batch, and that hide
their parameters from autograd, as a reentrant checkpoint does.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cudnn
from torch.overrides import TorchFunctionMode

from nnrmt.errors import InputError
from nnrmt.numerics.samples import map_tensors, tensors_in
from nnrmt.numerics.torch_internals import (
    is_custom_function,
    is_inside_custom_function,
    is_view,
    keep_activations,
    leaf_of,
    parents_of,
    uncompiled,
    uncompiled_name,
    unobserved,
)
from nnrmt.tracing.rowwise import Rows

# Called when a module returns, with its name, itself, its positional inputs and its output.
Listener = Callable[[str, nn.Module, tuple[Any, ...], Any], None]

BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
REENTRANT = (
    "runs a reentrant checkpoint, or another autograd.Function that hides its parameters from "
    "torch.autograd.grad. Pass use_reentrant=False to checkpoint, or the parameters to apply."
)


def describe(model: nn.Module, name: str) -> str:
    """A layer as error messages name it."""
    kind = type(model.get_submodule(name)).__name__
    name = uncompiled_name(name)
    return f"Layer {name!r} ({kind})" if name else f"The model's own forward ({kind})"


def eval_advice(model: nn.Module) -> str:
    """The advice to call `model.eval()`, with its catch for batch norm that was never fitted."""
    statistics: list[tuple[Any, Any]] = [
        (module.running_mean, module.running_var)
        for module in model.modules()
        if hasattr(module, "running_mean") and hasattr(module, "running_var")
    ]
    if not any(mean is not None and _are_unfitted(mean, var) for mean, var in statistics):
        return "Call model.eval()."
    return (
        "Call model.eval(). That alone turns batch norm off, since its running statistics were "
        "never fitted: for the network that trains, pass batch_statistics=True as well."
    )


class Guard(TorchFunctionMode):
    """Active for one forward pass. Like any mode, it also turns off torch's fused transformers.

    Args:
        samples: The tensors that the model is given.
        stand_ins: The tensors that the model is lent. They replace, by `id`, those of its own
            parameters that reach a function through a closure.
        leaves: The `id` of each parameter whose derivative is wanted.
        widen: Maps the model's own dtypes to the one in which it is run, unless that is the same.

    Attributes:
        rows: The tensors that are proven to keep the samples apart.
        differentiates: Whether the pass has run a backward pass of its own.
        bytes_a_sample: The size of all that the pass has computed, which bounds its graph.
        scores_a_sample: The number of attention scores, which only a fused kernel does not hold.
        running: The names of the modules that are running, innermost last, given a listener.
    """

    def __init__(
        self,
        model: nn.Module,
        samples: Sequence[Tensor],
        stand_ins: dict[int, Tensor],
        leaves: set[int],
        widen: dict[torch.dtype, torch.dtype],
    ) -> None:
        super().__init__()
        self.rows = Rows(samples, stand_ins.values())
        self.differentiates, self.bytes_a_sample, self.scores_a_sample = False, 0, 0
        self.samples, self._count = samples, len(samples[0])
        self._model, self._stand_ins, self._widen = model, stand_ins, widen
        self._hidden = HiddenGradients(leaves) if leaves else None
        self.running = [""]
        self._generators: list[Any] = [torch.default_generator]
        if samples[0].is_cuda:
            self._generators.append(torch.cuda.default_generators[samples[0].device.index])
        elif samples[0].is_mps:  # whose generator is private
            get, put = torch.mps.get_rng_state, torch.mps.set_rng_state
            self._generators.append(SimpleNamespace(get_state=get, set_state=put))
        self._states = [generator.get_state() for generator in self._generators]

    @contextmanager
    def watching(self, listener: Listener | None) -> Iterator[None]:
        """Is active, and leaves the random generators as they were.

        Hooks would slow down every pass, so a refusal names its layer only with a listener.
        """
        with ExitStack() as stack:
            for generator, state in zip(self._generators, self._states, strict=True):
                stack.callback(generator.set_state, state)
            for name, module in self._model.named_modules() if listener else ():
                enter, leave = partial(self._enter, name), partial(self._leave, name, listener)
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave))
            with uncompiled(), self:
                yield
            self._check_generators()

    def check_gradients(self, output: Any) -> None:
        """Refuses a pass, which has ended in `output`, if it hid a parameter from autograd."""
        if self._hidden:
            self._hidden.before(output, "")
            for layer in self._hidden.layers.values():
                raise InputError(f"{describe(self._model, layer)} {REENTRANT}")

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = [self._stand_in(arg) for arg in args]
        kwargs = {key: self._stand_in(arg) for key, arg in (kwargs or {}).items()}
        if func == _SET_REQUIRES_GRAD and args[0].requires_grad == args[1]:
            return None  # torch allows this only on a leaf, which a copy of the caller's is not
        keep_activations()
        if self._hidden:
            self._hidden.before((args, kwargs), self.running[-1])
        self._prepare(func, args, kwargs)
        result = self._widened(func, args, kwargs) if self._widen else func(*args, **kwargs)
        with unobserved():
            self.rows.follow(func, args, kwargs, result)
            self.scores_a_sample += _attention_scores(func, args, kwargs) // self._count
            if isinstance(result, Tensor):
                is_new = not is_view(result) and not (args and result is args[0])
                self.bytes_a_sample += is_new * result.numel() * result.itemsize // self._count
            if self._hidden:
                self._hidden.after(result)
        return result

    def _stand_in(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return map_tensors(self._stand_in, argument)
        return self._stand_ins.get(id(argument), argument)

    def _prepare(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Refuses a call, or adapts its arguments."""
        if func is F.batch_norm and kwargs["training"]:
            raise self._refusal(
                "normalises by the statistics of the batch, which couples the samples. For the "
                "network as it trains, pass batch_statistics=True. For running statistics that "
                "were fitted, call model.eval(): until then they normalise nothing, and with "
                "track_running_stats=False there are none."
            )
        if func is F.embedding or func is F.embedding_bag:
            self._check_embedding(kwargs)
            kwargs["sparse"] = False
        elif func in _RECURRENT and not kwargs:
            _allow_backward(args)
        elif func in BACKWARD:
            self.differentiates = True

    def _widened(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call, which has not passed through a narrower dtype on its way."""
        wide = self._widen[torch.float32]
        if func is Tensor.float:
            return args[0].to(wide)
        if func is Tensor.to:
            args = [self._widen.get(a, a) if isinstance(a, torch.dtype) else a for a in args]
        if kwargs.get("dtype") in self._widen:
            kwargs = kwargs | {"dtype": wide}
        result = func(*args, **kwargs)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        return result.to(wide) if is_float else result

    def _enter(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._check_generators()
        self.running.append(name)

    def _leave(
        self, name: str, listener: Any, module: nn.Module, inputs: tuple[Any, ...], output: Any
    ) -> None:
        self._check_generators()
        self.running.pop()
        listener(name, module, inputs, output)

    def _check_generators(self) -> None:
        with unobserved():
            states = [generator.get_state() for generator in self._generators]
            has_drawn = not all(map(torch.equal, states, self._states))
        if has_drawn:
            raise self._refusal(
                "draws random numbers, as dropout does, so the kernel would change from call "
                f"to call. {eval_advice(self._model)} Give F.dropout training=self.training."
            )

    def _check_embedding(self, options: dict[str, Any]) -> None:
        if options["max_norm"] is not None:
            raise self._refusal(
                "has max_norm, so it overwrites its weights according to the samples that it "
                "sees. Renormalise the weights once, and set max_norm=None."
            )
        if options["scale_grad_by_freq"]:
            raise self._refusal(
                "has scale_grad_by_freq, so its gradients depend on the rest of the batch. Set "
                "scale_grad_by_freq=False, which leaves the outputs as they are."
            )

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"{describe(self._model, self.running[-1])} {reason}")


class BatchStatistics(TorchFunctionMode):
    """While active, every batch norm uses the statistics of its batch, in train or eval mode.

    No running statistic changes. Inside a `Guard` this passes, and ends the row-wise proof.

    Attributes:
        found_unfitted: Whether some batch norm had no running statistics, or its initial ones.
    """

    found_unfitted = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.batch_norm:
            return func(*args, **kwargs)
        input, mean, variance = args
        if input.numel() == input.shape[1]:
            raise InputError(
                "Batch norm gets one value for each channel, so the batch has no variance. Use "
                "at least two samples in a batch."
            )
        self.found_unfitted = self.found_unfitted or _are_unfitted(mean, variance)
        affine, eps = (kwargs["weight"], kwargs["bias"]), kwargs["eps"]
        return torch.batch_norm(input, *affine, None, None, True, 0.0, eps, cudnn.enabled)


class HiddenGradients:
    """Finds the tensors that an `autograd.Function` reads without having been given them.

    Autograd follows only the arguments of `apply`, so a reentrant checkpoint hides the parameters
    of its block. Each tensor with a gradient that is read inside a Function is noted, and is struck
    off when a Function's output shows that tensor among its parents in the graph.

    Args:
        leaves: The `id` of each parameter whose derivative is wanted.

    Attributes:
        layers: The layer that read each tensor which is not accounted for, by the tensor's node
            in the graph or, for a parameter, by its `id`.
    """

    def __init__(self, leaves: set[int]) -> None:
        self.layers: dict[Hashable, str] = {}
        self._leaves, self._seen = leaves, set[Hashable]()
        self._made: list[Tensor] = []  # inside a Function, and so perhaps its outputs
        self._inner: set[Hashable] = set()  # the nodes of a graph that a Function makes for itself
        self._is_recording = torch.is_grad_enabled()

    def before(self, arguments: object, layer: str) -> None:
        """Takes note of the arguments of a call that `layer` is about to make."""
        is_inside = is_inside_custom_function()
        if not (self.layers or is_inside):
            return
        tensors = list(tensors_in(arguments))
        self._strike_off(tensors)
        if not is_inside:
            self._strike_off(self._made)
            self._made.clear()
        elif self._is_recording:  # under the model's own no_grad there is nothing to hide
            for tensor in tensors:
                if id(tensor) in self._leaves:
                    self.layers[id(tensor)] = layer
                elif tensor.grad_fn and tensor.grad_fn not in self._inner:
                    self.layers[tensor.grad_fn] = layer

    def after(self, result: object) -> None:
        """Takes note of the result of that call."""
        if not is_inside_custom_function():
            self._is_recording = torch.is_grad_enabled()
        elif self.layers:
            tensors = list(tensors_in(result))
            self._made += [tensor for tensor in tensors if not is_view(tensor)]
            if torch.is_grad_enabled():
                self._inner |= {tensor.grad_fn for tensor in tensors}

    def _strike_off(self, tensors: Iterable[Tensor]) -> None:
        for node in (tensor.grad_fn for tensor in tensors):
            if node and is_custom_function(node) and node not in self._seen:
                self._seen.add(node)
                for parent in parents_of(node):
                    leaf = leaf_of(parent)
                    self.layers.pop(parent if leaf is None else id(leaf), None)


def _are_unfitted(mean: Tensor | None, variance: Tensor | None) -> bool:
    """Whether the running statistics of a batch norm are missing, or still 0 and 1."""
    return mean is None or variance is None or not (mean.any() or (variance != 1).any())


def _attention_scores(func: Any, args: list[Any], kwargs: dict[str, Any]) -> int:
    """The number of pairs of a query and a key in a call, over all its samples and heads."""
    if func is F.multi_head_attention_forward:
        return args[0].shape[:-1].numel() * len(args[1]) * args[4]
    if func is F.scaled_dot_product_attention:
        call = dict(zip(("query", "key"), args, strict=False)) | kwargs
        return call["query"].shape[:-1].numel() * call["key"].shape[-2]
    return 0


def _allow_backward(args: list[Any]) -> None:
    """cuDNN differentiates an RNN only in training mode: ask for that, without its dropout."""
    dropout = 5 if isinstance(args[3], bool) else 6  # a packed sequence takes one more argument
    if not args[dropout + 1]:
        args[dropout : dropout + 2] = 0.0, True
