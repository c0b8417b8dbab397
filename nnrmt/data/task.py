"""From a source to what a study works on: training rows, disjoint test rows, and labels."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nnrmt.data.labels import TASKS, Teacher, encode_labels
from nnrmt.data.preprocess import STEPS, preprocess
from nnrmt.data.sources import Recorded, Source, Synthetic
from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of
from nnrmt.numerics.seeds import derive
from nnrmt.numerics.tensors import require_memory

TARGETS = ("auto", "labels", "linear", "single_index")
_MOST_ROWS_BY_DEFAULT = 1000


@dataclass(frozen=True)
class Task:
    """Rows of shape (n, dim) and (n_test, dim), in float64 on the CPU, with their labels.

    shape: that of one sample before it was flattened.
    teacher: draws the labels if they are synthetic; otherwise they are `recorded`.
    positions: where the training and the test rows are in a recorded source.
    """

    x: Tensor
    x_test: Tensor
    shape: tuple[int, ...]
    teacher: Teacher | None
    recorded: Tensor | None
    is_classification: bool
    positions: dict[str, np.ndarray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def labels(self, seed: int, trial: int) -> tuple[Tensor, Tensor]:
        """Training labels (n, k) and test targets (n_test, k). A teacher is new in each trial."""
        if self.teacher is not None:
            return self.teacher.draw(self.x, self.x_test, derive(seed, "labels", trial))
        assert self.recorded is not None
        return self.recorded[: len(self.x)], self.recorded[len(self.x) :]


@dataclass(frozen=True)
class Recipe:
    """How to make a `Task` of any size. The fields after `source` are keys of the data config."""

    source: Source
    preprocess: tuple[str, ...] = ()
    target: str = "auto"
    task: str = "auto"
    signal: float = 2.0
    noise: float = 1.0
    link: str = "tanh"

    def __post_init__(self) -> None:
        given: object = self.preprocess or ()
        steps = given if isinstance(given, list | tuple) else [given]
        checked = map(partial(one_of, "data.preprocess", names=STEPS), steps)
        object.__setattr__(self, "preprocess", tuple(checked))
        one_of("data.target", self.target, TARGETS)
        one_of("data.task", self.task, TASKS)
        Teacher(self.signal, self.noise, self.link)

    def make(self, n: int | None, n_test: int, dim: int | None, seed: int) -> Task:
        """Recorded data fixes dim, and may fix n and leave fewer test rows."""
        positions: dict[str, np.ndarray] = {}
        notes: list[str] = []
        if isinstance(self.source, Synthetic):
            x, labels, n = _drawn(self.source, n, n_test, dim, seed)
        else:
            x, labels, positions, notes = _taken(self.source, n, n_test, dim, seed)
            n = len(positions["train_rows"])
        train, test = preprocess(x[:n].flatten(1), x[n:].flatten(1), self.preprocess)
        task = partial(Task, train, test, tuple(x.shape[1:]), positions=positions)

        if labels is None and self.target == "labels":
            raise InputError("data.target=labels, but the data has none: use data.target=linear.")
        if labels is None or self.target in ("linear", "single_index"):
            if self.target == "auto" and positions:
                notes.append("The data has no labels, so any that a study needs are synthetic.")
            link = self.link if self.target == "single_index" else None
            return task(Teacher(self.signal, self.noise, link), None, False, notes=tuple(notes))

        # Encoding all the labels keeps the classes, and so the errors, comparable across subsets.
        source = self.source
        if isinstance(source, Recorded) and source.labels is not None and source.classes is None:
            values, classes = encode_labels(source.labels, self.task)
            values = values[np.concatenate(list(positions.values()))]
        else:
            # A subset is too small to judge by, but torch's custom is that integers are classes.
            are_classes = labels.dtype.kind in "iu" and labels.size == len(labels)
            reading = "classification" if self.task == "auto" and are_classes else self.task
            values, classes = encode_labels(labels, reading)
        notes.append(_reading(classes))
        return task(None, values, classes is not None, notes=tuple(notes))


def _drawn(
    source: Synthetic, n: int | None, n_test: int, dim: int | None, seed: int
) -> tuple[Tensor, np.ndarray | None, int]:
    if n is None or dim is None:
        raise InputError(
            f"{'n' if n is None else 'dim'}=null suits only recorded data: give a size."
        )
    require_memory(32 * (n + n_test) * dim, f"n={n}, n_test={n_test} and dim={dim}")
    (x, y), (x_test, y_test) = (
        source.draw(n, dim, seed, "train"),
        source.draw(n_test, dim, seed, "test"),
    )
    return torch.cat([x, x_test]), None if y is None else np.r_[y, y_test], n


def _taken(
    source: Recorded, n: int | None, n_test: int, dim: int | None, seed: int
) -> tuple[Tensor, np.ndarray | None, dict[str, np.ndarray], list[str]]:
    pool = source.pool((n or _MOST_ROWS_BY_DEFAULT) + n_test, seed)
    available, columns = len(pool.x), pool.x[0].size
    if n is None:
        n = min(_MOST_ROWS_BY_DEFAULT, available - min(n_test, available // 5))
    if n > available:
        raise InputError(f"n={n} is more than the {available} rows of the data: give fewer.")
    if dim not in (None, columns):
        raise InputError(f"dim={dim}, but the data has {columns} columns: leave dim out.")
    train, test = pool.positions[:n].argsort(), n + pool.positions[n : n + n_test].argsort()
    order = np.r_[train, test]
    positions = {"train_rows": pool.positions[train], "test_rows": pool.positions[test]}
    total = f" of the {len(source.samples)}" if hasattr(source.samples, "__len__") else ""
    tested = f", and {len(test)} others for the test" if len(test) else ""
    notes = [*source.notes, f"Using {n}{total} rows, of {columns} columns each{tested}."]
    labels = None if pool.y is None else pool.y[order]
    return torch.from_numpy(pool.x[order]), labels, positions, notes


def _reading(classes: list[object] | None) -> str:
    if classes is None:
        return "The labels are read as numbers; data.task=classification reads them as classes."
    coding = "one-hot" if len(classes) > 2 else "−1 and +1"
    return f"The labels are read as {len(classes)} classes, {coding}; data.task sets the reading."
