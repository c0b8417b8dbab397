"""Watches a forward pass, and refuses the layers under which a sample has no kernel of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nnrmt.empirical.modules.rowwise import is_rowwise
from nnrmt.errors import InputError

# Called when a module returns, with its name, itself, its positional inputs and its output.
Listener = Callable[[str, nn.Module, tuple[Any, ...], Any], None]

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def describe(model: nn.Module, name: str) -> str:
    """A layer as error messages name it."""
    kind = type(model.get_submodule(name)).__name__
    return f"Layer {name!r} ({kind})" if name else f"The model's own forward ({kind})"


class Guard(TorchFunctionMode):
    """Active for one forward pass. Like any mode, it also turns off torch's fused transformers.

    `stand_ins` replace the parameters, by `id`, that reach a function through a closure. With
    `widen`, the floating-point tensors that the model creates are given that dtype.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        stand_ins: dict[int, Tensor],
        widen: torch.dtype | None,
        listener: Listener | None,
    ) -> None:
        super().__init__()
        self.model, self.stand_ins, self.widen, self.listener = model, stand_ins, widen, listener
        self.parameters = {id(tensor) for tensor in stand_ins.values()}
        self.rowwise = True
        self.running = [""]
        self.generators = [torch.default_generator]
        if device.type == "cuda":
            self.generators.append(torch.cuda.default_generators[device.index])
        self.states = [generator.get_state() for generator in self.generators]

    def run(self, x: Tensor) -> Any:
        """model(x), with the random generators left as they were."""
        try:
            return self._run(x, with_hooks=self.listener is not None)
        except InputError as error:
            refusal = error
        # Hooks would slow down every pass, so they come in only to name the layer at fault.
        self.running = [""]
        self._run(x, with_hooks=True)
        raise refusal

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args = [self.stand_ins.get(id(arg), arg) for arg in args]
        kwargs = dict(kwargs or {})
        if self.rowwise:
            self.rowwise = is_rowwise(func, [*args, *kwargs.values()], self.parameters)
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
        elif func is Tensor.float and self.widen:
            return args[0].to(self.widen)
        result = func(*args, **kwargs)
        if self.widen and isinstance(result, Tensor) and result.is_floating_point():
            return result.to(self.widen)
        return result

    def _run(self, x: Tensor, with_hooks: bool) -> Any:
        handles = []
        try:
            for name, module in self.model.named_modules() if with_hooks else ():
                handles.append(module.register_forward_pre_hook(partial(self._enter, name)))
                handles.append(module.register_forward_hook(partial(self._leave, name)))
            with self:
                output = self.model(x)
            self._check_generators()
            return output
        finally:
            for handle in handles:
                handle.remove()
            for generator, state in zip(self.generators, self.states, strict=True):
                generator.set_state(state)

    def _enter(self, name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._check_generators()
        self.running.append(name)

    def _leave(self, name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._check_generators()
        self.running.pop()
        if self.listener:
            self.listener(name, module, inputs, output)

    def _check_generators(self) -> None:
        for generator, state in zip(self.generators, self.states, strict=True):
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
        return InputError(f"{describe(self.model, self.running[-1])} {reason}")


def _allow_backward(args: list[Any]) -> None:
    """cuDNN differentiates an RNN only in training mode: ask for that, without its dropout."""
    dropout = 5 if isinstance(args[3], bool) else 6  # a packed sequence takes one more argument
    if not args[dropout + 1]:
        args[dropout : dropout + 2] = 0.0, True
