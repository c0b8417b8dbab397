"""Samples in any form that a model takes: a tensor, a tuple, a mapping, a data set or a loader."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, default_collate

from nnrmt.errors import InputError

Source: TypeAlias = (
    "Tensor | np.ndarray | tuple[Any, ...] | Mapping[str, Any] | Dataset | DataLoader | Samples"
)
Index = slice | Sequence[int] | Tensor


class Batch:
    """The arguments of one call, `model(*args, **kwargs)`, with a row of each tensor a sample.

    Whatever has no rows, such as a flag or a number, is the same for all samples.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors = [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim]

    def __len__(self) -> int:
        return self.tensors[0].shape[0]

    def __getitem__(self, rows: Index) -> "Batch":
        return self.map(lambda tensor: tensor[rows])

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The same call with `change(tensor)` in place of each of `tensors`, in their order."""
        return Batch(*map_tensors(lambda t: change(t) if t.ndim else t, (self.args, self.kwargs)))

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        """The same call with these in place of its own `tensors`."""
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))


class Samples:
    """n samples, held in memory with their own dtypes. `Samples.of(x)` reads them.

    `parts` are the runs of samples of one shape. There is one, unless a loader pads each batch
    to a length of its own, or the items of a data set differ in size.
    """

    def __init__(self, parts: Sequence[Batch]) -> None:
        self.parts = list(parts)

    @classmethod
    def of(cls, x: Source, name: str = "x") -> "Samples":
        """The samples in `x`, checked. A tuple is positional arguments and a mapping keywords."""
        return labelled(x, name)[0]

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __getitem__(self, rows: Index) -> "Samples":
        """The subset `rows`, in that order."""
        if len(self.parts) == 1:
            return Samples([self.parts[0][rows]])
        places = [(part, row) for part in self.parts for row in range(len(part))]
        chosen = places[rows] if isinstance(rows, slice) else [places[row] for row in rows]
        runs = groupby(chosen, key=lambda place: place[0])
        return Samples([part[[row for _, row in run]] for part, run in runs])

    def batches(self, size: int) -> Iterator[Batch]:
        """All samples in order, in batches of about equal length and of at most `size`."""
        for part in self.parts:
            yield from (part[rows] for rows in even_slices(len(part), size))

    def probe(self) -> Batch:
        """Three of the largest samples, from which to take sizes."""
        part = max(self.parts, key=lambda p: sum(t.shape[1:].numel() for t in p.tensors))
        return part[[0, len(part) // 2, -1]]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Samples":
        """The samples with `change(tensor)` in place of each tensor."""
        return Samples([part.map(change) for part in self.parts])

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> "Samples":
        """The samples on `device`, with `dtype` for floating-point tensors: ids and masks stay."""
        return self.map(lambda t: t.to(device, dtype if t.is_floating_point() else None))

    @property
    def device(self) -> torch.device:
        return self.parts[0].tensors[0].device

    @property
    def tensor(self) -> Tensor | None:
        """The samples as one tensor, (n, ...), or None if they are more than that."""
        first, *others = self.parts
        is_plain = not (others or first.kwargs or first.args[1:])
        return first.args[0] if is_plain and isinstance(first.args[0], Tensor) else None


def labelled(x: Source, name: str = "x") -> tuple[Samples, Tensor | None]:
    """The samples in `x` and, of a data set or loader of (x, y) pairs, the labels y.

    It is read once, in the order of the data set also where the loader shuffles.
    """
    if isinstance(x, Samples):
        return x, None
    if not isinstance(x, Dataset | DataLoader):
        return Samples([_batch(x, name)]), None
    with torch.random.fork_rng([]):  # a loader draws a seed even if it does not shuffle
        items = [item if isinstance(item, tuple | list) else [item] for item in _read(x, name)]
    if not items:
        raise InputError(f"{name} holds no samples. Pass a data set or loader with at least one.")
    batches = [_batch(tuple(i[0]) if isinstance(i[0], list) else i[0], name) for i in items]
    parts = [_joined(list(run)) for _, run in groupby(batches, key=_form)]
    labels = [item[1] for item in items if item[1:] and isinstance(item[1], Tensor)]
    has_labels = len(labels) == len(items) and len({y.shape[1:] for y in labels}) == 1
    return Samples(parts), torch.cat(labels) if has_labels else None


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in `value`, in order, however deep they lie in tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def first_tensor(value: Any) -> Tensor | None:
    """The tensor that stands for a layer's input or output: an LSTM, say, returns a tuple."""
    return next(tensors_in(value), None)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` in new tuples, lists and dictionaries, with `change(tensor)` for each tensor.

    Containers of any other class are left as they are, since they cannot be built again.
    """
    kind = type(value)
    if kind is dict or kind is OrderedDict:
        return kind([(k, map_tensors(change, v)) for k, v in value.items()]) if value else kind()
    if kind is list or kind is tuple:
        return kind([map_tensors(change, item) for item in value])
    return change(value) if issubclass(kind, Tensor) else value


def even_slices(n: int, most: int) -> list[slice]:
    """The fewest slices of at most `most` items that cover n, of about equal length."""
    count = -(-n // most)
    return [slice(i * n // count, (i + 1) * n // count) for i in range(count)]


def is_finite(tensor: Tensor) -> bool:
    """Whether every entry is finite, in one pass and without a mask as large as the tensor."""
    return bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def _read(x: Dataset | DataLoader, name: str) -> Iterator[Any]:
    """The batches of a loader, or the items of a data set as batches of one."""
    if isinstance(x, DataLoader) and isinstance(x.sampler, RandomSampler):
        x = DataLoader(x.dataset, x.batch_size, num_workers=x.num_workers, collate_fn=x.collate_fn)
    if isinstance(x, DataLoader):
        yield from x
        return
    for item in x if isinstance(x, IterableDataset) else map(x.__getitem__, range(len(x))):  # type: ignore[arg-type]
        try:
            yield default_collate([item])
        except TypeError:
            raise InputError(
                f"{name} has items that are not made of tensors, arrays or numbers. Give the data "
                "set a transform that makes tensors, or pass a DataLoader with a collate_fn."
            ) from None


def _batch(x: Any, name: str) -> Batch:
    if isinstance(x, Mapping):
        batch = Batch((), _checked(x, name))
    elif isinstance(x, tuple | Tensor | np.ndarray):
        batch = Batch(_checked(x, name) if isinstance(x, tuple) else (_checked(x, name),), {})
    else:
        raise InputError(
            f"{name} must be a real tensor or NumPy array, a tuple or mapping of them, a Dataset "
            f"or a DataLoader, not {type(x).__name__}."
        )
    shapes = [tuple(tensor.shape) for tensor in batch.tensors]
    if not shapes or any(0 in shape for shape in shapes):
        raise InputError(f"{name} holds no samples. Pass arrays of shape (n, ...) with n ≥ 1.")
    if len({shape[0] for shape in shapes}) > 1:
        raise InputError(
            f"{name} holds tensors of shapes {', '.join(map(str, shapes))}, but each must have one "
            "row for each sample. Keep what all samples share in the model, as a buffer. For a "
            "graph, keep it all there, pass the indices of the nodes, and return their rows."
        )
    return batch


def _checked(value: Any, name: str) -> Any:
    """`value` with tensors for its arrays, and plain containers."""
    if isinstance(value, Mapping):
        return {key: _checked(item, f"{name}[{key!r}]") for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(_checked(item, f"{name}[{i}]") for i, item in enumerate(value))
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # A copy, because torch takes neither read-only arrays nor negative strides.
        value = torch.from_numpy(value.copy())
    if isinstance(value, list | np.ndarray) or (isinstance(value, Tensor) and value.is_complex()):
        raise InputError(
            f"{name} must be a real tensor or NumPy array, not {getattr(value, 'dtype', 'a list')}."
            ' A tokenizer needs padding=True and return_tensors="pt".'
        )
    if not isinstance(value, Tensor):
        return value
    if value.layout is not torch.strided:
        raise InputError(f"{name} is sparse, so its rows cannot be taken. Call .to_dense() on it.")
    if value.is_floating_point() and value.numel() and not is_finite(value):
        raise InputError(f"{name} holds NaN or infinite values. Drop or impute those samples.")
    return value


def _form(batch: Batch) -> tuple[Any, ...]:
    """What two batches must have in common to be joined."""
    return map_tensors(
        lambda t: (t.shape[1:], t.dtype) if t.ndim else t, (batch.args, batch.kwargs)
    )


def _joined(batches: list[Batch]) -> Batch:
    columns = zip(*(batch.tensors for batch in batches), strict=True)
    return batches[0].with_tensors([torch.cat(column) for column in columns])
