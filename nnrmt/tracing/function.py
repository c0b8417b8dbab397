"""A module as a pure function of its samples and parameters, and the output that is selected."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nnrmt.errors import InputError
from nnrmt.numerics.samples import Batch, Source
from nnrmt.numerics.torch_internals import graph_of, is_reentrant_checkpoint, leaf_of
from nnrmt.tracing.guard import REENTRANT, BatchStatistics, Guard, Listener, describe
from nnrmt.tracing.inputs import Inputs
from nnrmt.tracing.state import State
from nnrmt.tracing.switches import mends_old_switch, without_tf32

Select = Callable[..., Any] | str | int | None

# What torch raises for tensors of the wrong shape.
SHAPE_ERRORS = AssertionError, IndexError, RuntimeError, ValueError


class Function:
    """f(x; θ): n samples -> (n, k), computed in `dtype` on a copy of the model's state.

    Every call starts from the state that the model had when the function was made, and whatever
    it does to buffers and attributes is discarded.

    Args:
        names: The parameters whose derivatives are wanted. `leaves` holds their copies.
        select: Picks the tensor from what the model returns.
        attached: Whether gradients flow back to the caller's samples and parameters.
        batch_statistics: Whether every batch norm, in either mode, normalises by the statistics
            of the batch that it is given. The samples of a batch are then coupled.

    Attributes:
        guard: What was seen in the latest call.
    """

    guard: Guard

    def __init__(
        self,
        model: nn.Module,
        names: Sequence[str],
        dtype: torch.dtype,
        select: Select = None,
        attached: bool = False,
        batch_statistics: bool = False,
    ) -> None:
        self.batch_statistics = BatchStatistics() if batch_statistics else None
        self.model, self.dtype, self.select, self.attached = model, dtype, select, attached
        self.state = State(model, dtype, attached)
        self.leaves = {name: self.state.parameters[name].requires_grad_() for name in names}
        dtypes = {p.dtype for p in self.state.originals.values() if p.is_floating_point()}
        narrow = [] if dtypes == {dtype} else [torch.float32, *dtypes]
        self._widen = dict.fromkeys(narrow, dtype)

    def __call__(self, batch: Batch, values: dict[str, Tensor] | None = None) -> Tensor:
        output, n = self.run(batch, values), len(batch)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise InputError(
                f"{'The model' if self.select is None else '`select`'} returns "
                f"{describe_output(output)}, not a floating-point tensor. Pick the tensor whose "
                "kernel you want with select=, which takes a key, an index or a function."
            )
        if output.numel() == 0 or (n > 1 and output.shape[:1] != (n,)):
            raise InputError(
                f"The model maps {n} samples to shape {tuple(output.shape)}, so its output has no "
                "row for each sample. The batch must come first in its inputs and in its output, "
                "or in what select= makes of that."
            )
        flat = output.reshape(n, -1)
        if output in self.guard.rows:
            self.guard.rows.add(flat)
        return flat

    def outputs(self, batch: Batch, values: dict[str, Tensor] | None = None) -> Tensor:
        """The outputs, (n, k), also of a model that cannot take a batch of one."""
        return even_alone(lambda some: self(some, values), batch)

    def run(
        self,
        batch: Batch,
        values: dict[str, Tensor] | None = None,
        listener: Listener | None = None,
    ) -> Any:
        """What `select` makes of the model's result, with `values` in place of those parameters."""
        try:
            return self._run(batch, values, listener)
        except InputError:
            if listener is None:
                self._run(batch, values, lambda *_: None)  # this refusal names the layer at fault
            raise
        except RuntimeError as error:
            if not mends_old_switch(error):
                raise
        return self.run(batch, values, listener)

    def reached(self, output: Tensor) -> set[str]:
        """The names of the leaves on which the autograd graph of `output` depends."""
        nodes = list(graph_of(output))
        if any(map(is_reentrant_checkpoint, nodes)):
            raise InputError(f"{describe(self.model, '')} {REENTRANT}")
        found = {id(leaf_of(node)) for node in nodes}
        for name in self.leaves:
            if id(self.state.originals[name]) in found:
                raise InputError(
                    f"The model uses a tensor that was derived from {name!r} before the forward "
                    "pass, so its derivative cannot be followed. Derive it inside forward."
                )
        return {name for name, leaf in self.leaves.items() if id(leaf) in found}

    def derivatives(
        self, output: Tensor, inputs: Sequence[Tensor], cotangent: Tensor
    ) -> Sequence[Tensor]:
        """∂⟨cotangent, output⟩/∂input for each input, zero where unused. The graph is kept."""
        if not (output.requires_grad and inputs):
            return [torch.zeros_like(tensor) for tensor in inputs]
        # Differentiating a scalar spares the import of sympy that grad_outputs would trigger.
        scalar = (output * cotangent).sum()
        return torch.autograd.grad(
            scalar, inputs, None, True, self.attached, materialize_grads=True
        )

    def variant(self, dtype: torch.dtype | None = None, attached: bool = False) -> "Function":
        """This function of the model's present state, in another dtype or attached."""
        names, dtype = list(self.leaves), dtype or self.dtype
        return Function(
            self.model, names, dtype, self.select, attached, bool(self.batch_statistics)
        )

    def _run(
        self, batch: Batch, values: dict[str, Tensor] | None, listener: Listener | None
    ) -> Any:
        batch = batch.map(self._copy)
        leaves = set(map(id, self.leaves.values()))
        with self.state.installed(values) as stand_ins:
            self.guard = Guard(self.model, batch.tensors, stand_ins, leaves, self._widen)
            with self.guard.watching(listener), self.batch_statistics or nullcontext():
                output = self.model(*batch.args, **batch.kwargs)
                picked = selected(output, batch, self.select)
            self.guard.check_gradients((output, picked))
        return picked

    def _copy(self, samples: Tensor) -> Tensor:
        """Samples go on requiring grad, since the model may differentiate with respect to them."""
        if samples.requires_grad and not self.attached:
            samples = samples.detach().requires_grad_()
        return self.state.copy(samples)


def has_unfitted_batch_norm(model: nn.Module, x: Source) -> bool:
    """Whether the model, on `x`, runs a batch norm without running statistics that were fitted.

    In eval mode such a layer does not normalise at all, so the kernels of the network that trains
    are those under batch statistics. One pass on three samples tells, also of `F.batch_norm`.
    """
    inputs = Inputs(model, x)
    function = Function(model, [], inputs.dtype, batch_statistics=True)
    with plain_autograd(inputs.device):
        function.run(inputs.x.probe())
    return bool(function.batch_statistics and function.batch_statistics.found_unfitted)


def even_alone(of: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
    """`of(batch)`. A model that calls squeeze() loses the axis of one sample, so it gets two."""
    try:
        return of(batch)
    except SHAPE_ERRORS as error:
        if len(batch) > 1 or isinstance(error, InputError):
            raise
    return of(batch[[0, 0]]).reshape(2, -1)[:1]


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[None]:
    """Suspends the caller's no_grad, inference_mode and autocast, and cuDNN's default of TF32."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, None, False),
        without_tf32() if device.type == "cuda" else nullcontext(),
    ):
        yield


def selected(output: Any, batch: Batch, select: Select) -> Any:
    """`output[select]` for a key or an index, or else `select(output)`.

    A function of two arguments gets the batch too, in the form of x, to pool under its mask.
    """
    if select is None:
        return output
    if isinstance(output, Tensor) and not callable(select):
        raise InputError(
            f"select={select!r} names an item, but the model returns one tensor. For a part of "
            "it, pass a function, such as select=lambda out: out[:, 0]."
        )
    try:
        if not callable(select):
            return output[select]
        if _takes_inputs(select):
            return select(output, batch.kwargs or (batch.args if batch.args[1:] else batch.args[0]))
        return select(output)
    except (LookupError, AttributeError, TypeError) as error:
        raise InputError(
            f"`select` fails with {type(error).__name__}: {error}. The model returns "
            f"{describe_output(output)}. Pass a key, an index or a function of that."
        ) from error


def describe_output(output: Any) -> str:
    """What a model returns, as error messages name it."""
    kind = type(output).__name__
    if isinstance(output, Tensor):
        return f"a tensor of {output.dtype} and shape {tuple(output.shape)}"
    keys = output if isinstance(output, Mapping) else getattr(output, "_fields", None)
    if keys is not None:
        return f"{kind} with the keys {', '.join(map(repr, keys))}"
    if isinstance(output, tuple | list):
        return f"{kind} with the items {', '.join(map(str, range(len(output))))}"
    return kind


def _takes_inputs(select: Callable[..., Any]) -> bool:
    if not inspect.isfunction(select):
        return False
    return select.__code__.co_argcount - len(select.__defaults__ or ()) == 2
