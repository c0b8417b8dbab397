"""One computation on the processes of a `torch.distributed` group, by its collectives alone.

A rank that fails must not leave the others waiting. So every collective is preceded by a roll
call, an all-reduce of a few integers in which each rank says that it has arrived, is still
working, or has failed. A working rank answers without waiting, between two pieces of its work.
The others thus learn of a failure within two such pieces, and no wait is long enough to time out.
"""

import hashlib
import heapq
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
from nnrmt.numerics.tensors import CPU, as_float64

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
            flat = as_float64(values.detach(), CPU).flatten().nan_to_num(0, 0, 0)
            mixture = float(flat @ gaussian((len(flat),), 0, "ranks"))
            found = self.gather((values.shape, mixture, float(flat.norm())))
            shape, first, norm = found[0]
            slack = torch.finfo(values.dtype).eps ** 0.5 * norm
            _refuse_others(name, [s == shape and abs(m - first) <= slack for s, m, _ in found])

    def part(self, n: int) -> slice:
        """This rank's stretch of n rows. The stretches are in the order of the ranks."""
        return slice(self.rank * n // self.size, (self.rank + 1) * n // self.size)

    def share(self, pieces: Sequence[T], costs: Sequence[float] | None = None) -> list[T]:
        """This rank's pieces of work, in their order. The dearest go first to the least busy."""
        if self.size == 1:
            return list(pieces)
        costs = [1.0] * len(pieces) if costs is None else costs
        self.agree(**{"the plan of the work": list(costs)})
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
                self._answer(_WORKING, 0)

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

    def gather(self, value: T) -> list[T]:
        """Each rank's value, which is a small one that can be pickled."""
        if self.size == 1:
            return [value]
        self._meet("a gathering")
        with self._communicating():
            return self._gathered(value)

    def _meet(self, step: object, error: Exception | None = None) -> None:
        """Waits until all ranks have come to this step, or one has failed."""
        mark = int(_digest(step)[:12], 16)
        with self._communicating():
            if self._pending is not None and self._hear(error)[0] == _FAILED:
                return
            state = _WORKING
            while state == _WORKING:
                self._answer(_ARRIVED if error is None else _FAILED, mark)
                state, largest, negated_least = self._hear(error)
            if state == _ARRIVED and largest != -negated_least:
                steps = ", ".join(map(str, self._gathered(step)))
                raise InputError(f"The ranks are at different steps: {steps}. {_SAME}")

    def _answer(self, state: int, mark: int) -> None:
        answer = torch.tensor([state, mark, -mark], device=self._carrier(CPU))
        work = dist.all_reduce(answer, dist.ReduceOp.MAX, self._group, async_op=True)
        self._pending, self._answered = (work, answer), time.monotonic()

    def _hear(self, error: Exception | None) -> list[int]:
        """The result of the roll call. A rank without an `error` of its own raises another's."""
        assert self._pending is not None
        (work, answer), self._pending = self._pending, None
        work.wait()
        result = answer.tolist()
        if result[0] == _FAILED:
            mine = None if error is None else (isinstance(error, InputError), cause_of(error))
            rank, (is_input, cause) = next(
                (rank, found) for rank, found in enumerate(self._gathered(mine)) if found
            )
            if error is None:
                raise (InputError if is_input else RuntimeError)(f"Rank {rank} failed. {cause}")
        return result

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
    elif isinstance(thing, np.ndarray):
        yield from _contents(torch.tensor(thing.copy(), device=CPU))
    else:
        text = getattr(thing, "__qualname__", None) or repr(thing)
        yield re.sub(r" at 0x[0-9a-fA-F]+|cuda:\d+", "", text)
