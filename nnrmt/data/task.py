"""From a source to what a study works on: training rows, disjoint test rows, and labels."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from nnrmt.activations import as_activation
from nnrmt.activations.activation import BUILTIN
from nnrmt.data.preprocess import STEPS, preprocess
from nnrmt.data.sources import Recorded, Selection, Source, Synthetic
from nnrmt.errors import InputError
from nnrmt.numerics.capacity import require_memory
from nnrmt.numerics.checks import non_negative, one_of
from nnrmt.numerics.labels import TASKS, AmbiguousLabelsError, Labels, read_labels
from nnrmt.numerics.randomness import derive, gaussian
from nnrmt.numerics.samples import Batch

TARGETS = ("auto", "labels", "linear", "single_index")


@dataclass(frozen=True)
class Teacher:
    """y = xᵀβ + ε with β ~ N(0, signal² I), or y = signal·link(xᵀu) + ε with ‖u‖² = dim."""

    signal: float
    noise: float
    link: str | None = None

    def __post_init__(self) -> None:
        non_negative("data.signal", self.signal)
        non_negative("data.noise", self.noise)
        if self.link is not None:
            one_of("data.link", self.link, BUILTIN)

    def draw(self, x: Tensor, x_test: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        """Noisy labels of x and noiseless ones of x_test, each in one column."""
        direction = gaussian((x.shape[1], 1), seed, "direction")
        if self.link is None:
            clean, target = x @ direction, x_test @ direction
        else:
            link = as_activation(self.link)
            direction = direction * (math.sqrt(len(direction)) / float(direction.norm()))
            clean, target = link(x @ direction), link(x_test @ direction)
        noise = self.noise * gaussian((len(x), 1), seed, "noise")
        return self.signal * clean + noise, self.signal * target


@dataclass(frozen=True)
class Task:
    """Rows of shape (n, dim) and (n_test, dim), in float64 on the CPU, with their labels.

    shape: that of one sample before it was flattened.
    teacher: draws the labels if they are synthetic; otherwise they are `recorded`.
    positions: where the training and the test rows are in a recorded source.
    integer_dtype: that of the source, if it holds integers and nothing has changed them.
    doubt: why the labels cannot be read, which stops only a study that asks for them.
    arguments: those of the model on the training and then the test rows, if they are a tuple or a
        mapping. `x` and `x_test` stand for the first of them.
    is_labelled: false if the data has no labels and none were asked for, so that the teacher only
        stands in for them.
    """

    x: Tensor
    x_test: Tensor
    shape: tuple[int, ...]
    teacher: Teacher | None
    recorded: Tensor | None
    is_classification: bool
    positions: dict[str, np.ndarray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    integer_dtype: torch.dtype | None = None
    doubt: str | None = None
    arguments: Batch | None = None
    is_labelled: bool = True

    @cached_property
    def is_whole(self) -> bool:
        return all(rows.equal(rows.round()) for rows in (self.x, self.x_test))

    def labels(self, seed: int, trial: int) -> tuple[Tensor, Tensor]:
        """Training labels (n, k) and test targets (n_test, k). A teacher is new in each trial."""
        if self.teacher is not None:
            return self.teacher.draw(self.x, self.x_test, derive(seed, "labels", trial))
        if self.recorded is None:
            raise InputError(self.doubt)
        return self.recorded[: len(self.x)], self.recorded[len(self.x) :]


@dataclass(frozen=True)
class Recipe:
    """How to make a `Task` of any size. The fields up to `link` are keys of the data config.

    test: where the test rows come from, if not from `source`.
    most_rows: how many of a recorded source's rows to take if `n` does not say; None is all.
    holds_back: whether the test may take a fifth of those.
    """

    source: Source
    preprocess: tuple[str, ...] = ()
    target: str = "auto"
    task: str = "auto"
    signal: float = 2.0
    noise: float = 1.0
    link: str = "tanh"
    test: Recorded | None = field(default=None, kw_only=True)
    most_rows: int | None = field(default=1000, kw_only=True)
    holds_back: bool = field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        given: object = self.preprocess or ()
        steps = given if isinstance(given, list | tuple) else [given]
        checked = map(partial(one_of, "data.preprocess", names=STEPS), steps)
        object.__setattr__(self, "preprocess", tuple(checked))
        one_of("data.target", self.target, TARGETS)
        one_of("data.task", self.task, TASKS)
        Teacher(self.signal, self.noise, self.link)
        if self.test and isinstance(self.source, Recorded):
            object.__setattr__(self, "source", self.source.widened_like(self.test))
            object.__setattr__(self, "test", self.test.widened_like(self.source))

    def sizes(self, n: int | None, n_test: int | None) -> tuple[int, int]:
        """Bounds on the numbers of training and test rows, found without loading any."""
        if isinstance(self.source, Synthetic):
            return _given("n", n), _given("n_test", n_test)
        if n_test is None:
            n_test = (self.test or self.source).count("n_test") // (1 if self.test else 5)
        return n or self.source.count("n", self.most_rows), n_test

    def columns(self, dim: int | None) -> int:
        """The size of a sample, found without loading any; 0 if that cannot be done."""
        shape = getattr(getattr(self.source, "samples", None), "shape", None)
        return (dim or 0) if shape is None else math.prod(shape[1:])

    def make(self, n: int | None, n_test: int | None, dim: int | None, seed: int) -> Task:
        """Recorded data fixes dim, and may fix n and leave fewer test rows."""
        positions: dict[str, np.ndarray] = {}
        notes: list[str] = []
        integers = arguments = None
        if isinstance(self.source, Synthetic):
            n, n_test = self.sizes(n, n_test)
            x, labels = _drawn(self.source, n, n_test, _given("dim", dim), seed)
        else:
            first, second = self._split(self.source, n, n_test, seed)
            x, labels = _joined(first, second, dim)
            n, arguments = len(first), _arguments(first, second)
            positions = {"train_rows": first.positions, "test_rows": second.positions}
            notes = [*self.source.notes, _usage(self.source, first, second)]
            integers = None if self.preprocess else first.integer_dtype
        train, test = preprocess(x[:n].flatten(1), x[n:].flatten(1), self.preprocess)
        shape = tuple(x.shape[1:])
        task = partial(Task, train, test, shape, positions=positions, integer_dtype=integers)
        task = partial(task, arguments=arguments)

        if labels is None and self.target == "labels":
            raise InputError("data.target=labels, but the data has none: use data.target=linear.")
        if labels is None or self.target in ("linear", "single_index"):
            if self.target == "auto" and positions:
                notes.append("The data has no labels, so any that a study needs are synthetic.")
                task = partial(task, is_labelled=False)
            link = self.link if self.target == "single_index" else None
            return task(Teacher(self.signal, self.noise, link), None, False, notes=tuple(notes))

        try:
            values, classes = self._read(labels, positions)
        except AmbiguousLabelsError as error:
            return task(None, None, False, notes=tuple(notes), doubt=str(error))
        count = 0 if classes is None else len(classes)
        return task(None, values, count > 1, notes=(*notes, _reading(count)))

    def linear_teacher(self, task: Task) -> tuple[float, float] | None:
        """The signal and the noise, if the task is a linear target on untouched isotropic rows."""
        is_isotropic = isinstance(self.source, Synthetic) and self.source.is_isotropic
        if not is_isotropic or self.preprocess or task.teacher is None or task.teacher.link:
            return None
        return task.teacher.signal, task.teacher.noise

    def _split(
        self, source: Recorded, n: int | None, n_test: int | None, seed: int
    ) -> tuple[Selection, Selection]:
        """The training rows and the test rows, each in the order of their source."""
        most, most_test = self.sizes(n, n_test)
        held = 0 if self.test else most_test
        pool = source.select(most + held, seed)
        if n is None:
            n = min(most, len(pool) - self.holds_back * min(held, len(pool) // 5))
        if n > len(pool):
            raise InputError(f"n={n} is more than the {len(pool)} rows of the data: give fewer.")
        if self.test and most_test:
            test = self.test.select(most_test, seed).arranged_like(pool)
            return pool.part(0, n), test.part(0, most_test)
        return pool.part(0, n), pool.part(n, n + held)

    def _read(self, labels: np.ndarray, positions: dict[str, np.ndarray]) -> Labels:
        source = self.source
        task = "classification" if self.task == "auto" and source.has_classes else self.task
        if not isinstance(source, Recorded) or source.labels is None or source.classes is not None:
            return read_labels(labels, task, "data.task")
        # Reading all the labels keeps the classes, and so the errors, alike across subsets.
        others = labels[len(positions["train_rows"]) :] if self.test else labels[:0]
        values, classes = read_labels(np.concatenate([source.labels, others]), task, "data.task")
        tested = len(source.labels) + np.arange(len(others))
        rows = np.r_[positions["train_rows"], tested if self.test else positions["test_rows"]]
        return Labels(values[rows], classes)


def _given(key: str, size: int | None) -> int:
    if size is None:
        raise InputError(f"{key}=null suits only recorded data: give a size.")
    return size


def _drawn(
    source: Synthetic, n: int, n_test: int, dim: int, seed: int
) -> tuple[Tensor, np.ndarray | None]:
    require_memory(24 * (n + n_test) * dim, f"n={n}, n_test={n_test} and dim={dim}")
    x, y = source.draw(n, dim, seed, "train")
    x_test, y_test = source.draw(n_test, dim, seed, "test")
    return torch.cat([x, x_test]), None if y is None else np.r_[y, y_test]


def _joined(train: Selection, test: Selection, dim: int | None) -> tuple[Tensor, np.ndarray | None]:
    if dim not in (None, columns := math.prod(train.shape)):
        raise InputError(f"dim={dim}, but the data has {columns} columns: leave dim out.")
    if test.shape != train.shape:
        raise InputError(
            f"test_data has samples of shape {test.shape}, and data of shape "
            f"{train.shape}: make them agree."
        )
    n, total = len(train), len(train) + len(test)
    require_memory(8 * total * columns, f"n={n} and n_test={len(test)}, of {columns} columns,")
    rows = np.empty((total, *train.shape))
    train.copy_to(rows[:n])
    test.copy_to(rows[n:])
    x = torch.from_numpy(rows)
    if train.y is None and test.y is None:
        return x, None
    if train.y is None or test.y is None or train.y.shape[1:] != test.y.shape[1:]:
        raise InputError("data and test_data must both have labels, of one shape, or neither.")
    return x, np.concatenate([train.y, test.y])


def _arguments(train: Selection, test: Selection) -> Batch | None:
    """The model's arguments on the training rows and then on the test rows."""
    if train.arguments is None or test.arguments is None:
        return None
    first, second = train.arguments[train.rows.tolist()], test.arguments[test.rows.tolist()]
    pairs = zip(first.tensors, second.tensors, strict=True)
    return first.with_tensors([torch.cat(pair) for pair in pairs])


def _usage(source: Recorded, train: Selection, test: Selection) -> str:
    total = f" of the {len(source.samples)}" if hasattr(source.samples, "__len__") else ""
    tested = f", and {len(test)} others for the test" if len(test) else ""
    return f"Using {len(train)}{total} rows, of {math.prod(train.shape)} columns each{tested}."


def _reading(classes: int) -> str:
    if not classes:
        return "The labels are read as numbers; data.task=classification reads them as classes."
    coding = "−1 and +1" if classes == 2 else "one-hot"
    return f"The labels are read as {classes} classes, {coding}; data.task sets the reading."


def noted_task(notes: Iterable[str]) -> str:
    """The `data.task` that reads labels as the stored run with these notes read them."""
    found = set(re.findall(r"The labels are read as (?:\d+ )?(numbers|classes)", " ".join(notes)))
    if len(found) != 1:
        return "auto"
    return "regression" if "numbers" in found else "classification"
