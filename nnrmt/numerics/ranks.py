"""One computation on the processes of a `torch.distributed` group, by its collectives alone.

A rank that fails must not leave the others waiting. So every collective is preceded by a roll
call, an all-reduce of a few integers in which each rank says that it has arrived, is still
working, or has failed. A working rank answers without waiting, between two pieces of its work.
The others thus learn of a failure within two such pieces, and no wait is long enough to time out.
"""

import hashlib
import heapq
import pickle
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.randomness import gaussian
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.numerics.tensors import CPU, as_float64, empty

if TYPE_CHECKING:  # some builds of torch have no process groups
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | None"
T = TypeVar("T")

_ARRIVED, _WORKING, _FAILED = range(3)  # a roll call gives the largest answer
_PATIENCE = 0.5  # seconds between the answers of a working rank
_MESSAGE = 2**24  # entries in one collective, which bounds the copy that it needs
_SAME = (
    "Every rank must pass the same model, samples and options. Seed the model before you build "
    "it or load one checkpoint, and pass all the samples, not a rank's own shard."
)


class Ranks:
    """The processes of a group, or this one alone if the group is None.

    Use it as a context around all the work, and the checks of the arguments too: an error on one
    rank is then raised on all. Every rank must call the same methods in the same order, except for
    `check_in` and `part`. Contexts may be nested, or entered again.

    Attributes:
        rank: This process's place in the group, from 0.
        size: The number of processes.
    """

    def __init__(self, group: Group = None) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise InputError(
                f"group={group!r} is not a process group of which this process is a member. Pass "
                "torch.distributed.group.WORLD, after init_process_group()."
            )
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._devices = "" if group is None else dist.get_backend_config(group)
        self._pending: tuple[Any, Tensor] | None = None
        self._answered, self._depth, self._has_ended = 0.0, 0, False

    def __enter__(self) -> "Ranks":
        if not self._depth:
            self._answered, self._has_ended = time.monotonic(), False
        self._depth += 1
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: TracebackType | None) -> None:
        self._depth -= 1
        if self.size == 1 or self._depth or self._has_ended:
            return
        if error is None:
            self._meet("the end")
        elif isinstance(error, Exception):  # an interrupt or an exit does not wait
            self._meet("a failure", error)

    def refuse_gradients(self, differentiable: bool) -> None:
        """Refuses a group for a result that is to be differentiable."""
        if differentiable and self._group is not None:
            raise InputError("Gradients do not flow between ranks. Drop differentiable= or group=.")

    def agree(self, **things: Any) -> None:
        """Refuses ranks that differ in any of these models, samples, tensors or options.

        A model is known by its layers, parameters and buffers, and a function by its name. What
        they compute is for `agree_closely`.
        """
        if self.size > 1:
            found = self.gather({name: _digest(thing) for name, thing in things.items()})
            for name in things:
                _refuse_others(name, [each.get(name) == found[0].get(name) for each in found])

    def agree_closely(self, name: str, values: Tensor) -> None:
        """Refuses ranks whose `values`, such as a model's outputs, differ by more than rounding."""
        if self.size > 1:
            matrix = as_float64(torch.atleast_2d(values.detach()).flatten(1)).nan_to_num(0, 0, 0)
            weights = gaussian((sum(matrix.shape),), 0, "ranks").to(matrix.device)
            mixture = float(weights[: len(matrix)] @ matrix @ weights[len(matrix) :])
            found = self.gather((values.shape, mixture, float(matrix.norm())))
            shape, first, norm = found[0]
            slack = torch.finfo(values.dtype).eps ** 0.5 * norm
            _refuse_others(name, [s == shape and abs(m - first) <= slack for s, m, _ in found])

    def part(self, rows: int | slice, step: int = 0) -> slice:
        """This rank's stretch of the rows, or that of the rank `step` places after it."""
        start, stop = (0, rows) if isinstance(rows, int) else (rows.start, rows.stop)
        rank, count = (self.rank + step) % self.size, stop - start
        return slice(start + rank * count // self.size, start + (rank + 1) * count // self.size)

    def share(self, pieces: Sequence[T], costs: Sequence[float] | None = None) -> list[T]:
        """This rank's pieces of work, in their order. The dearest go first to the least busy."""
        if self.size == 1:
            return list(pieces)
        costs = [1.0] * len(pieces) if costs is None else costs
        self.agree(**{"the plan of the work": np.asarray(costs, float)})
        loads, mine = [(0.0, rank) for rank in range(self.size)], []
        for index in sorted(range(len(pieces)), key=lambda index: -costs[index]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + costs[index], rank))
            mine += [index] * (rank == self.rank)
        return [pieces[index] for index in sorted(mine)]

    def check_in(self) -> None:
        """Raises another rank's error, if it has had one. This never waits, so call it often."""
        if self.size == 1 or time.monotonic() < self._answered + _PATIENCE:
            return
        with self._communicating():
            if self._pending is not None and self._pending[0].is_completed():
                self._hear(None)
            if self._pending is None:
                self._answer(_WORKING)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Replaces the tensor by its sum over the ranks, which has the same bits on all."""
        if self.size > 1:
            device = self._carrier(tensor.device)
            self._meet(("a sum", tuple(tensor.shape), tensor.dtype, device.type))
            flat = tensor.detach().contiguous().view(-1)
            with self._communicating():
                for part in flat.split(_MESSAGE):
                    message = part.to(device)
                    dist.all_reduce(message, group=self._group)
                    part.copy_(message)
            if not tensor.is_contiguous():
                tensor.copy_(flat.view(tensor.shape))
        return tensor

    def concatenate(self, rows: Tensor, n: int) -> Tensor:
        """All n rows of a tensor, of which each rank gives its `part`."""
        if self.size == 1:
            return rows
        whole = rows.new_zeros(n, *rows.shape[1:])
        whole[self.part(n)] = rows
        return self.sum_(whole)

    def shift(self, tensor: Tensor, step: int) -> Tensor:
        """The tensor of the rank `step` places after this one, around the ring of the ranks."""
        if step % self.size == 0:
            return tensor
        source, target = (self.rank + step) % self.size, (self.rank - step) % self.size
        message = tensor.to(self._carrier(tensor.device)).contiguous().view(-1)
        received = empty(self.gather(tensor.shape)[source], like=message)
        coming, going = [0] * self.size, [0] * self.size
        coming[source], going[target] = received.numel(), len(message)
        with self._communicating():
            dist.all_to_all_single(received.view(-1), message, coming, going, self._group)
        return received.to(tensor.device)

    def gather(self, value: T) -> list[T]:
        """Each rank's value, which must be one that can be pickled."""
        if self.size == 1:
            return [value]
        if self._meet("a gathering", content=pickle.dumps(value)):
            return [value] * self.size
        with self._communicating():
            return self._gathered(value)

    def _meet(self, step: object, error: Exception | None = None, content: bytes = b"") -> bool:
        """Waits for all ranks to reach this step or fail, and says if their `content` is equal."""
        marks = [int(_digest(thing)[:15], 16) for thing in (step, content)]
        with self._communicating():
            if self._pending is not None and self._hear(error)[0] == _FAILED:
                return False
            state = _WORKING
            while state == _WORKING:
                self._answer(_ARRIVED if error is None else _FAILED, *marks)
                state, is_same_step, is_same_content = self._hear(error)
            if state == _ARRIVED and not is_same_step:
                steps = ", ".join(map(str, self._gathered(step)))
                raise InputError(f"The ranks are at different steps: {steps}. {_SAME}")
        return is_same_content

    def _answer(self, state: int, step: int = 0, content: int = 0) -> None:
        answer = torch.tensor([state, step, -step, content, -content], device=self._carrier(CPU))
        work = dist.all_reduce(answer, dist.ReduceOp.MAX, self._group, async_op=True)
        self._pending, self._answered = (work, answer), time.monotonic()

    def _hear(self, error: Exception | None) -> tuple[int, bool, bool]:
        """The gravest state, and whether all ranks gave the same step, and the same content.

        A rank without an `error` of its own raises that of another.
        """
        assert self._pending is not None
        (work, answer), self._pending = self._pending, None
        work.wait()
        state, *extremes = answer.tolist()
        if state == _FAILED:
            mine = None if error is None else (isinstance(error, InputError), cause_of(error))
            rank, (is_input, cause) = next(
                (rank, found) for rank, found in enumerate(self._gathered(mine)) if found
            )
            if error is None:
                raise (InputError if is_input else RuntimeError)(f"Rank {rank} failed. {cause}")
        return state, sum(extremes[:2]) == 0, sum(extremes[2:]) == 0

    def _gathered(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def _carrier(self, device: torch.device) -> torch.device:
        """Where a message must lie: NCCL reads only the GPU, and gloo is best given the CPU."""
        if "nccl" in self._devices and (device.type == "cuda" or "cpu" not in self._devices):
            return torch.device("cuda", torch.cuda.current_device())
        return CPU

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        """An error in here is known to all ranks, or has cut them off, so it is not passed on."""
        try:
            yield
        except BaseException:
            self._has_ended = True
            raise


def _refuse_others(name: str, is_as_first: list[bool]) -> None:
    if not all(is_as_first):
        raise InputError(f"Ranks 0 and {is_as_first.index(False)} differ in {name}. {_SAME}")


def _digest(thing: Any) -> str:
    digest = hashlib.sha256()
    for part in _contents(thing):
        digest.update(part.encode() + b"\0" if isinstance(part, str) else part.data)
    return digest.hexdigest()


def _contents(thing: Any) -> Iterator[str | np.ndarray]:
    """All that tells one thing from another, without devices and addresses."""
    if isinstance(thing, Tensor):
        yield f"{thing.dtype} {tuple(thing.shape)}"
        if thing.layout != torch.strided:
            sparse = thing.detach().to_sparse_coo().coalesce()
            yield from _contents((sparse.indices(), sparse.values()))
        elif thing.numel():
            flat = thing.detach().flatten().cpu().clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy()
    elif isinstance(thing, nn.Module):
        layers = [(n, type(m), m.training, m.extra_repr()) for n, m in thing.named_modules()]
        weights = [(n, p, p.requires_grad) for n, p in thing.named_parameters()]
        yield from _contents((layers, weights, list(thing.named_buffers())))
    elif isinstance(thing, Samples):
        yield from _contents(thing.parts)
    elif isinstance(thing, Batch):
        yield from _contents((thing.args, thing.kwargs))
    elif isinstance(thing, Mapping):
        yield from _contents(sorted(thing.items(), key=lambda item: str(item[0])))
    elif isinstance(thing, list | tuple):
        yield f"{len(thing)} items"
        for item in thing:
            yield from _contents(item)
    elif isinstance(thing, bytes):
        yield np.frombuffer(thing, np.uint8)
    elif isinstance(thing, np.ndarray):
        yield from _contents(torch.tensor(thing.copy(), device=CPU))
    else:
        text = getattr(thing, "__qualname__", None) or repr(thing)
        yield re.sub(r" at 0x[0-9a-fA-F]+|cuda:\d+", "", text)
