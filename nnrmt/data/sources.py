"""Where rows come from. A source hands over its first rows in a seeded order."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset

from nnrmt.data.arguments import (
    are_arguments,
    collated,
    is_second_input,
    layout,
    read_arguments,
    without_labels,
)
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative, whole
from nnrmt.numerics.labels import ROW, as_labels
from nnrmt.numerics.randomness import Entries, Neurons, derive, gaussian, seeded_globals
from nnrmt.numerics.samples import Batch, Samples
from nnrmt.numerics.tensors import as_real

_BLOCK = 2**20  # values
_ALL_ARE_INPUTS = "Each array of the data is an input of the model: for labels, give ((a, b), y)."


@dataclass(frozen=True)
class Synthetic:
    """Rows of independent entries over √dim, which subclasses reshape."""

    entries: Entries = Entries()
    has_classes = True  # Any labels that it draws are the ids of clusters.

    @property
    def is_isotropic(self) -> bool:
        """Whether E xxᵀ = I/dim."""
        return self.entries.variance == 1

    def draw(self, count: int, dim: int, seed: int, part: str) -> tuple[Tensor, np.ndarray | None]:
        """Rows and, if they have any, labels. A smaller count gives a prefix of a larger one."""
        rows = Neurons(dim, derive(seed, "data", part), self.entries).draw(0, max(count, 1))[0]
        return rows[:count].double().div_(math.sqrt(dim)), None


@dataclass(frozen=True)
class Sphere(Synthetic):
    """Uniform on the unit sphere."""

    def draw(self, count: int, dim: int, seed: int, part: str) -> tuple[Tensor, None]:
        rows = super().draw(count, dim, seed, part)[0]
        return rows / rows.norm(dim=1, keepdim=True), None


@dataclass(frozen=True)
class Anisotropic(Synthetic):
    """Gaussian, where the variance of column k falls as k^−decay and the variances sum to 1."""

    decay: float = 1.0

    def __post_init__(self) -> None:
        non_negative("data.decay", self.decay)

    @property
    def is_isotropic(self) -> bool:
        return self.decay == 0

    def draw(self, count: int, dim: int, seed: int, part: str) -> tuple[Tensor, None]:
        variances = torch.arange(1, dim + 1, dtype=torch.float64, device="cpu") ** -self.decay
        return super().draw(count, dim, seed, part)[0] * (variances / variances.mean()).sqrt(), None


@dataclass(frozen=True)
class Mixture(Synthetic):
    """Gaussian clusters in turn, with centres `separation` standard deviations from the origin."""

    components: int = 2
    separation: float = 2.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "components", whole("data.components", self.components, least=2))
        non_negative("data.separation", self.separation)

    @property
    def is_isotropic(self) -> bool:
        return False

    def draw(self, count: int, dim: int, seed: int, part: str) -> tuple[Tensor, np.ndarray]:
        centres = gaussian((self.components, dim), seed, "data", "centres")
        centres *= self.separation / math.sqrt(dim) / centres.norm(dim=1, keepdim=True)
        labels = np.arange(count) % self.components
        return super().draw(count, dim, seed, part)[0] + centres[labels], labels


@dataclass(frozen=True)
class Selection:
    """Samples that have been chosen from a recorded source, and are copied only once they are used.

    They are `store[rows]`, in any real dtype, and lie at `positions` in their source. If the model
    takes several arguments, those are `arguments[rows]`, and `store` is the first of them.
    """

    positions: np.ndarray
    store: np.ndarray
    rows: np.ndarray
    y: np.ndarray | None
    arguments: Batch | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one sample."""
        return self.store.shape[1:]

    @property
    def integer_dtype(self) -> torch.dtype | None:
        dtype = self.store.dtype
        return getattr(torch, dtype.name) if dtype.kind in "iu" else None

    def part(self, start: int, stop: int) -> "Selection":
        """Some of the samples, back in the order of the source."""
        kept = start + self.positions[start:stop].argsort()
        y = None if self.y is None else self.y[kept]
        return replace(self, positions=self.positions[kept], rows=self.rows[kept], y=y)

    def arranged_like(self, other: "Selection") -> "Selection":
        """These test samples, with their keywords in the order of the training samples'."""
        mine, theirs = self.arguments, other.arguments
        if layout(mine) != layout(theirs):
            raise InputError("data and test_data must have the same entries, padded to one shape.")
        if mine is None or theirs is None:
            return self
        arguments = Batch(mine.args, {name: mine.kwargs[name] for name in theirs.kwargs})
        store = _as_array(arguments.tensors[0]).reshape(len(arguments), *other.shape)
        return replace(self, store=store, arguments=arguments)

    def copy_to(self, out: np.ndarray) -> None:
        step = max(_BLOCK // max(math.prod(self.shape), 1), 1)
        for start in range(0, len(self), step):
            block = out[start : start + step]
            block[...] = self.store[self.rows[start : start + step]]
            if not (is_finite := np.isfinite(block)).all():
                row = int(is_finite.reshape(len(block), -1).all(1).argmin())
                where = f"sample {self.positions[start + row]} of the data, at "
                as_real(block[row], where)  # which names the entry


@dataclass(frozen=True)
class Recorded:
    """Samples that exist already: a torch `Dataset`, or any sequence of x or of (x, label).

    labels: all the labels, where they are at hand without loading every sample.
    classes: if given, only the samples with one of these labels count.
    first_index: for a libsvm file, the index there of the first column. Such a file leaves out
        zeros, and so does not say how many columns there are.
    arguments: the model's arguments, if they are a tuple or a mapping. `samples` is the first.
    """

    samples: Any
    labels: np.ndarray | None = None
    classes: Sequence[object] | None = None
    notes: tuple[str, ...] = ()
    first_index: int | None = None
    arguments: Batch | None = None

    def __post_init__(self) -> None:
        if self.labels is not None:
            object.__setattr__(self, "labels", as_labels(self.labels, "the data"))
        if self.classes is not None and self.labels is not None:
            present = np.unique(self.labels).tolist()
            if absent := [label for label in self.classes if label not in present]:
                raise InputError(
                    f"data.classes has {absent[0]!r}, which no sample has: "
                    f"choose from {', '.join(map(str, present[:20]))}."
                )

    @classmethod
    def of(
        cls, dataset: Any, classes: Sequence[object] | None = None, notes: tuple[str, ...] = ()
    ) -> "Recorded":
        """A `Dataset`, samples x in any form that the kernels take, or a pair (x, y)."""
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        is_plain = isinstance(dataset, tuple | list | Mapping | str) or hasattr(dataset, "shape")
        if isinstance(dataset, IterableDataset) or (is_indexed and not is_plain):
            return cls(dataset, None, classes)
        parts = list(dataset) if isinstance(dataset, tuple | list) else [dataset]
        if len(parts) > 2 or (len(parts) == 2 and is_second_input(*parts)):
            parts, notes = [tuple(parts)], (*notes, _ALL_ARE_INPUTS)
        arguments = None
        if parts and (are_arguments(parts[0]) or isinstance(parts[0], DataLoader)):
            arguments, labels = read_arguments(parts[0])
            parts = [arguments.tensors[0], *(parts[1:] or [labels] * (labels is not None))]
            arguments = None if Samples([arguments]).tensor is not None else arguments
        if not parts or not hasattr(parts[0], "shape"):
            raise InputError(
                f"the data is a {type(dataset).__name__}: give a torch Dataset, samples x, or a "
                "pair (x, y), where x is an array, or a tuple or a mapping of arrays."
            )
        x, *y = map(_as_array, parts)
        if y and len(y[0]) != len(x):
            raise InputError(
                f"the data has {len(x)} samples and {len(y[0])} labels: make them agree."
            )
        return cls(x, y[0] if y else None, classes, notes, arguments=arguments)

    @property
    def has_classes(self) -> bool:
        """Whether the labels are declared classes, by `data.classes` or as torchvision does it."""
        dataset = self.samples
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        return self.classes is not None or bool(np.size(getattr(dataset, "classes", ())) > 1)

    def widened_like(self, other: "Recorded") -> "Recorded":
        """Of two libsvm files, this one with zeros in the columns that only the other uses."""
        if self.first_index is None or other.first_index is None:
            return self
        end, other_end = (each.samples.shape[1] + (each.first_index or 0) for each in (self, other))
        before, after = max(self.first_index - other.first_index, 0), max(other_end - end, 0)
        if not before and not after:
            return self
        require_memory(8 * len(self.samples) * (end + after), "the pair of libsvm files")
        samples = np.pad(self.samples, [(0, 0), (before, after)])
        return replace(self, samples=samples, first_index=self.first_index - before)

    def count(self, key: str, most: int | None = None) -> int:
        """How many samples to take where the size `key` does not say: all, or up to `most`."""
        if hasattr(self.samples, "__len__"):
            return min(len(self.samples), most or len(self.samples))
        if most is None:
            raise InputError(f"the data has no length, and may be endless: give {key}=.")
        return most

    def select(self, count: int, seed: int) -> Selection:
        """The first `count` samples of a seeded shuffle, or all if there are fewer."""
        is_plain = isinstance(self.samples, np.ndarray) and self.samples.dtype.kind in "biuf"
        taken = self._of_array(count, seed) if is_plain else self._of_items(count, seed)
        if not taken:
            chosen = f" with a label in data.classes={list(self.classes)}" if self.classes else ""
            raise InputError(f"the data has no samples{chosen}: check its source.")
        return taken

    def _of_array(self, count: int, seed: int) -> Selection:
        order, labels = self._order(seed), self.labels
        if self.classes is not None:
            label_of = (lambda row: None) if labels is None else labels.__getitem__
            chosen = (row for row in order if self._is_chosen(label_of(row)))
            order = np.fromiter(itertools.islice(chosen, count), int)
        rows = order[:count]
        y = None if labels is None else labels[rows]
        store = self.samples[:, None] if self.samples.ndim == 1 else self.samples
        return Selection(rows, store, rows, y, self.arguments)

    def _of_items(self, count: int, seed: int) -> Selection | None:
        with seeded_globals(derive(seed, "data", "transforms")):  # it may augment at random
            taken = list(itertools.islice(self._items(seed), count))
        if not taken:
            return None
        positions, samples, labels = zip(*taken, strict=True)
        arguments = collated(samples) if any(map(are_arguments, samples)) else None
        if arguments:
            samples = tuple(map(np.atleast_1d, _as_array(arguments.tensors[0])))
        if len(shapes := {sample.shape for sample in samples}) > 1:
            raise InputError(
                f"the samples have the shapes {sorted(shapes)[:3]}: resize them to one."
            )
        y = None
        if any(label is not None for label in labels):
            given = [label if label is None or label.ndim else label[()] for label in labels]
            y = as_labels(given, "the data", lambda row: ROW.format(positions[row]))
        return Selection(
            np.array(positions), np.stack(samples), np.arange(len(taken)), y, arguments
        )

    def _order(self, seed: int) -> np.ndarray:
        return np.random.default_rng(derive(seed, "data", "subset")).permutation(len(self.samples))

    def _items(self, seed: int) -> Iterator[tuple[int, Any, np.ndarray | None]]:
        if isinstance(self.samples, IterableDataset):  # it can be read only in its own order
            items: Iterator[tuple[int, Any]] = enumerate(self.samples)
        else:
            items = ((i, self.samples[i]) for i in map(int, self._order(seed)))
        for position, item in items:
            sample, label = _split(item) if self.labels is None else (item, self.labels[position])
            label = None if label is None else _as_array(label).copy()
            if self.classes is None or self._is_chosen(label):
                is_one = not are_arguments(sample)
                yield position, _as_sample(sample, position) if is_one else deepcopy(sample), label

    def _is_chosen(self, label: Any) -> bool:
        if label is None or np.size(label) != 1:
            raise InputError("data.classes needs one column of labels: name it, or drop the key.")
        return np.asarray(label).item() in (self.classes or ())


def _split(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) in (1, 2) and not _is_row(item):
        return item[0], item[1] if len(item) == 2 else None
    if isinstance(item, tuple) and are_arguments(item):
        raise InputError(
            f"the data's items have {len(item)} parts, of which any may be the label: make the "
            "Dataset return x or (x, label), where x may be a tuple or a mapping."
        )
    return without_labels(item) if are_arguments(item) else (item, None)


def _is_row(item: tuple | list) -> bool:
    return isinstance(item, list) and np.isscalar(item[0])


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        is_narrow = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16
        return (value.float() if is_narrow else value).numpy(force=True)
    return np.asarray(value)


def _as_sample(sample: Any, position: int) -> np.ndarray:
    try:
        values = _as_array(sample)
        # A copy, since a Dataset may fill one buffer again and again.
        kept = values.dtype if values.dtype.kind in "iuf" else float
        values = values.astype(kept, casting="same_kind")
    except (TypeError, ValueError):
        raise InputError(
            f"sample {position} of the data is a {type(sample).__name__} that is not one array of "
            "real numbers: make the Dataset return x or (x, label)."
        ) from None
    if hasattr(sample, "getbands") and values.ndim == 3:  # a PIL image has its channels last
        values = values.transpose(2, 0, 1)
    return np.atleast_1d(values)


def digits() -> tuple[np.ndarray, np.ndarray]:
    """The 1,797 images of 8 × 8 pixels that scikit-learn ships, and their digits."""
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise InputError("data=digits needs scikit-learn: pip install scikit-learn.") from None
    bundle = load_digits()
    return bundle.images[:, None], bundle.target


Source = Synthetic | Recorded
