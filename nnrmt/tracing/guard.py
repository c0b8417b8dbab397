"""Watches a forward pass, and refuses the layers under which a sample has no kernel of its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnrmt.errors import InputError
from nnrmt.tracing.checkpoints import REENTRANT, hides_gradients, keep_activations
from nnrmt.tracing.rowwise import Rows

# Called when a module returns, with its name, itself, its positional inputs and its output.
Listener = Callable[[str, nn.Module, tuple[Any, ...], Any], None]

BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def describe(model: nn.Module, name: str) -> str:
    """A layer as error messages name it."""
    kind = type(model.get_submodule(name)).__name__
    return f"Layer {name!r} ({kind})" if name else f"The model's own forward ({kind})"


class Guard(TorchFunctionMode):
    """Active for one forward pass. Like any mode, it also turns off torch's fused transformers.

    Args:
        samples: The tensors that the model is given.
        stand_ins: They replace the parameters, by `id`, that reach a function through a closure.
        leaves: The `id` of each parameter whose derivative is wanted.
        widen: Maps the model's own dtypes to the one in which it is run, unless that is the same.

    Attributes:
        rows: The tensors that are proven to keep the samples apart.
        differentiates: Whether the pass has run a backward pass of its own.
        bytes_a_sample: The size of all that the pass has computed, which bounds its graph.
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
        self.rows, self.differentiates, self.bytes_a_sample = Rows(samples), False, 0
        self._count = len(samples[0])
        self._model, self._stand_ins, self._leaves, self._widen = model, stand_ins, leaves, widen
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
            with self:
                yield
            self._check_generators()

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = [self._stand_ins.get(id(arg), arg) for arg in args]
        kwargs = {key: self._stand_ins.get(id(arg), arg) for key, arg in (kwargs or {}).items()}
        if func == _SET_REQUIRES_GRAD and args[0].requires_grad == args[1]:
            return None  # torch allows this only on a leaf, which a copy of the caller's is not
        keep_activations()
        self._prepare(func, args, kwargs)
        result = self._widened(func, args, kwargs) if self._widen else func(*args, **kwargs)
        self.rows.follow(func, args, kwargs, result)
        if isinstance(result, Tensor):
            is_new = result._base is None and not (args and result is args[0])
            self.bytes_a_sample += is_new * result.numel() * result.itemsize // self._count
            if self._leaves and hides_gradients([*args, *kwargs.values()], self._leaves):
                raise self._refusal(REENTRANT)
        return result

    def _prepare(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Refuses a call, or adapts its arguments."""
        if func is F.batch_norm and kwargs["training"]:
            raise self._refusal(
                "normalises by the statistics of the batch, which couples the samples. Call "
                "model.eval(). With track_running_stats=False that does not help: use running "
                "statistics, GroupNorm or LayerNorm."
            )
        if func is F.embedding or func is F.embedding_bag:
            self._check_embedding(kwargs)
            kwargs["sparse"] = False
        elif func in _RECURRENT:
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
        for generator, state in zip(self._generators, self._states, strict=True):
            if not torch.equal(generator.get_state(), state):
                raise self._refusal(
                    "draws random numbers, as dropout does, so the kernel would change from call "
                    "to call. Call model.eval(), and pass training=self.training to F.dropout."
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


def _allow_backward(args: list[Any]) -> None:
    """cuDNN differentiates an RNN only in training mode: ask for that, without its dropout."""
    dropout = 5 if isinstance(args[3], bool) else 6  # a packed sequence takes one more argument
    if not args[dropout + 1]:
        args[dropout : dropout + 2] = 0.0, True
