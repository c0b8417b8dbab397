"""Samples in any form that a model takes: a tensor, a tuple, a mapping, a data set or a loader."""

import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    default_collate,
)

from nnrmt.errors import InputError
from nnrmt.numerics.randomness import seeded_globals

Source: TypeAlias = (
    "Tensor | np.ndarray | tuple[Any, ...] | Mapping[str, Any] | Dataset | DataLoader | Samples"
)
Index = slice | Sequence[int] | Tensor

_READ_AGAIN = 128  # the samples of a data set that are read twice, to see that they stay the same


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
        """This call with `change(tensor)` in place of each of `tensors`, in their order."""
        return Batch(*map_tensors(lambda t: change(t) if t.ndim else t, (self.args, self.kwargs)))

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Batch":
        """This call with these in place of its own `tensors`."""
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

    The rows are in the order of the data set, whatever order a loader's sampler takes them in.

    Raises:
        InputError: If it is in doubt which rows a loader stands for, or if the samples change
            from one reading to the next, as under random augmentation.
    """
    if isinstance(x, Samples):
        return x, None
    if not isinstance(x, Dataset | DataLoader):
        return Samples([_batch(x, name)]), None
    with seeded_globals(0):
        source, rows = _in_order(x, name) if isinstance(x, DataLoader) else (x, None)
        before = _global_random_state()
        items = list(_read(source, name))
        _refuse_random_samples(items, source, _global_random_state() != before, name)
    if not items:
        raise InputError(f"{name} holds no samples. Pass a data set or loader with at least one.")
    samples = _in_parts(batch for batch, _ in items)
    found = [y for _, y in items if y is not None]
    has_labels = len(found) == len(items) and len({y.shape[1:] for y in found}) == 1
    labels = torch.cat(found) if has_labels else None
    if rows is None:
        return samples, labels
    if len(rows) != len(samples):
        raise _rows_in_doubt(name, "changes the order of the rows, and collates them into others")
    order = np.argsort(rows).tolist()
    return _in_parts(samples[order].parts), None if labels is None else labels[order]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in `value`, in order, however deep they lie in tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif hasattr(value, "keys") and isinstance(value, Mapping):  # the first test is the quick one
        for item in value.values():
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


def _in_order(loader: DataLoader, name: str) -> tuple[DataLoader, list[int] | None]:
    """A loader of the same samples, and the data set's row for each, unless they come in order."""
    options: dict[str, Any] = {"collate_fn": loader.collate_fn, "generator": torch.Generator()}
    is_plain = type(loader) is DataLoader  # a subclass may do more as it iterates
    if isinstance(loader.dataset, IterableDataset):  # workers would interleave or repeat it
        own = DataLoader(loader.dataset, loader.batch_size, drop_last=loader.drop_last, **options)
        return own if is_plain else loader, None

    is_batched = loader.batch_sampler is not None
    sampler: Any = loader.batch_sampler if is_batched else loader.sampler
    is_even = type(sampler) is BatchSampler
    inner = sampler.sampler if is_even else sampler
    keys, rows = _visited(inner, len(loader.dataset), name)  # type: ignore[arg-type]
    is_sorted = rows == sorted(rows) and not isinstance(inner, RandomSampler | SubsetRandomSampler)
    if is_sorted and not is_plain:
        return loader, None
    if is_even:  # batches of one size can be made again, in order
        drops = sampler.drop_last and is_sorted  # a shuffle would drop other rows each time
        keys, rows = list(BatchSampler(sorted(rows), sampler.batch_size, drops)), sorted(rows)
    elif not is_batched and all(map(_is_one, keys)):
        keys = rows = sorted(rows)
    options |= {"num_workers": loader.num_workers, "worker_init_fn": loader.worker_init_fn}
    options |= {"batch_sampler": keys} if is_batched else {"sampler": keys, "batch_size": None}
    return DataLoader(loader.dataset, **options), None if rows == sorted(rows) else rows


def _visited(sampler: Iterable[Any], size: int, name: str) -> tuple[list[Any], list[int]]:
    """What a sampler yields, and the rows in that, if the user's labels can have only one order.

    That is so if it takes every row once, or else always the same rows, in ascending order.
    """

    def one_pass() -> tuple[list[Any], list[int]]:
        keys = list(islice(sampler, size + 1))  # it may be endless
        rows = [key for each in keys for key in ([each] if _is_one(each) else each)]
        if any(not hasattr(row, "__index__") for row in rows):
            raise _rows_in_doubt(name, "does not take the rows by their numbers")
        return keys, list(map(int, rows))

    if type(sampler) is SubsetRandomSampler:
        sampler = sampler.indices
    generator = getattr(sampler, "generator", None)
    state = generator.get_state() if isinstance(generator, torch.Generator) else None
    try:
        keys, rows = one_pass()
        if sorted(rows) == list(range(size)):
            return keys, rows
        if len(set(rows)) < len(rows) or getattr(sampler, "replacement", False):
            raise _rows_in_doubt(name, "repeats rows of the data set")
        if isinstance(sampler, RandomSampler) or rows != sorted(rows) or one_pass()[1] != rows:
            raise _rows_in_doubt(name, "takes a part of the data set, in an order of its own")
        return keys, rows
    finally:
        if generator is not None and state is not None:
            generator.set_state(state)


def _is_one(key: Any) -> bool:
    """Whether a sampler's key names one row, and not a batch of them."""
    return isinstance(key, int) or np.ndim(key) == 0


def _rows_in_doubt(name: str, cause: str) -> InputError:
    return InputError(
        f"{name} is a loader whose sampler {cause}, so the kernel's rows could not be matched with "
        "your labels. Pass loader.dataset for all its rows in order, or Subset(loader.dataset, "
        "indices) for some, in a DataLoader without a sampler if they need its collate_fn."
    )


def _global_random_state() -> tuple[Any, ...]:
    _, numpy, *position = np.random.get_state()
    return (
        random.getstate(),
        np.asarray(numpy).tobytes(),
        position,
        torch.get_rng_state().numpy().tobytes(),
    )


def _refuse_random_samples(
    items: list[tuple[Batch, Tensor | None]], x: Dataset | DataLoader, has_drawn: bool, name: str
) -> None:
    """Reads the first samples again, or all of them if reading has drawn random numbers."""
    count = 0
    for (batch, _), (again, _) in zip(items, _read(x, name), strict=False):
        if _form(batch) != _form(again) or not all(map(torch.equal, batch.tensors, again.tensors)):
            raise InputError(
                f"{name} gives other samples each time it is read, as under random augmentation "
                "or a stream that shuffles, so the kernel would change from call to call. Use "
                "the transform that you evaluate with, or draw the samples once and pass tensors."
            )
        count += len(batch)
        if count >= _READ_AGAIN and not has_drawn:
            return


def _read(x: Dataset | DataLoader, name: str) -> Iterator[tuple[Batch, Tensor | None]]:
    """Each batch of samples, with its labels if it has some."""
    for item in x if isinstance(x, DataLoader) else _collated(x, name):
        first, *rest = item if isinstance(item, tuple | list) else [item]
        batch = _batch(tuple(first) if isinstance(first, list) else first, name)
        yield batch, rest[0] if rest and isinstance(rest[0], Tensor) else None


def _collated(x: Dataset, name: str) -> Iterator[Any]:
    """The items of a data set, as batches of one."""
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


def _in_parts(batches: Iterable[Batch]) -> Samples:
    return Samples([_joined(list(run)) for _, run in groupby(batches, key=_form)])


def _joined(batches: list[Batch]) -> Batch:
    columns = zip(*(batch.tensors for batch in batches), strict=True)
    return batches[0].with_tensors([torch.cat(column) for column in columns])
