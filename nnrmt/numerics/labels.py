"""The one rule that reads labels as classes or as numbers, and codes the classes.

    text, booleans, one-hot rows, or two distinct integers      classes
    floats that are all 0 and 1, or all −1 and +1               classes
    other integers                                              classes if they look like class
                                                                ids, and otherwise in doubt
    other floats                                                numbers, but in doubt if they are
                                                                whole and look like class ids

Labels in doubt are refused until `task` says what they are.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import chdtrc, gammaln
from torch import Tensor

from nnrmt.errors import InputError
from nnrmt.numerics.checks import one_of
from nnrmt.numerics.tensors import as_real

TASKS = ("auto", "classification", "regression")
ROW = "row {} (counted from 0)"
_MOST_CLASSES = 1000
_USUAL_CLASSES = 10  # A batch of this many classes may be too small to repeat a label.
_FEW_VALUES = 20
_CHANCE = 1e-3  # A test fails about this share of the samples of equally frequent classes.
_IMBALANCE = 0.4  # The largest standard deviation of the sizes of classes, over their mean.
_MISSING = re.compile(r"|nan|NaN|NaT|NA|N/A|n/a|<NA>|#N/A|NULL|null|\?")


class AmbiguousLabelsError(InputError):
    """The labels could be classes or numbers, and the caller has not said which."""


class Labels(NamedTuple):
    """The numbers to fit, of shape (n, k) in float64, and the sorted classes, if they code any."""

    values: Tensor
    classes: np.ndarray | None


def read_labels(y: Any, task: str = "auto", key: str = "task") -> Labels:
    """Read labels by the rule. Two classes become −1 and +1, and more become one-hot rows.

    `key` is the name under which the user gives `task`, for the messages.
    """
    labels = as_labels(y)
    labels = labels.reshape(len(labels), -1)
    if labels.dtype.kind == "f":
        as_real(labels.squeeze(1) if labels.shape[1] == 1 else labels, "y")
    if one_of(key, task, TASKS) == "auto":
        task = _task_of(labels, key)
    if task == "regression":
        if labels.dtype.kind in "SU":
            raise InputError(f"{key}=regression needs numbers, but the labels are text: use auto.")
        return Labels(torch.from_numpy(labels.astype(float)), None)

    if labels.shape[1] > 1 and not _is_one_hot(labels):
        raise InputError(
            f"labels in several columns are classes only if one-hot: set {key}=regression."
        )
    column = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
    classes, index = np.unique(column, return_inverse=True)
    if len(classes) > _MOST_CLASSES:
        raise InputError(
            f"the labels have {len(classes)} classes, and at most {_MOST_CLASSES} are allowed: "
            f"check which column holds them, or set {key}=regression."
        )
    codes = 2.0 * index[:, None] - 1 if len(classes) == 2 else np.eye(len(classes))[index]
    return Labels(torch.from_numpy(codes), classes)


def accuracy(outputs: Tensor, labels: Tensor) -> float:
    """The share of outputs, of shape (..., n, k), that pick the class of the coded labels."""
    if labels.shape[1] == 1:
        return float(((outputs > 0) == (labels > 0)).double().mean())
    return float((outputs.argmax(-1) == labels.argmax(-1)).double().mean())


def as_labels(y: Any, where: str = "y", place: Callable[[int], str] = ROW.format) -> np.ndarray:
    """Labels as an array of real numbers or of text, with no text missing or spelled in two ways.

    `place` says where a row of `y` lies in its source, for the messages.
    """
    if isinstance(y, Tensor):
        y = y.detach().cpu()
        y = (y.double() if y.is_floating_point() else y).numpy()
    labels = np.asarray(y)
    if not labels.ndim or not labels.size:
        raise InputError(f"{where} has shape {labels.shape}: pass one label for each sample.")
    if labels.dtype.kind in "OSUT":
        _check_text(labels, where, place)
    if labels.dtype.kind in "OT":
        labels = np.array(labels.tolist())
    if labels.dtype.kind not in "biufSU":
        raise InputError(f"{where} holds {labels.dtype}: pass real numbers, or classes.")
    return labels


def is_indicator(labels: np.ndarray) -> bool:
    """Whether labels are classes that are coded already: one-hot rows, or 0/1 or ±1 floats."""
    if labels.size > len(labels):
        return _is_one_hot(labels)
    return labels.dtype.kind == "f" and np.unique(labels).tolist() in ([0, 1], [-1, 1])


def with_integer_ids(labels: np.ndarray) -> np.ndarray:
    """A file's floats as integers if they could be class ids: many formats have no integers."""
    if labels.dtype.kind != "f" or labels.ndim > 1 or not _are_whole(labels):
        return labels
    ids = np.unique(labels)
    are_counted = ids[0] in (0, 1) and ids[-1] - ids[0] + 1 == len(ids) <= len(labels) / 2
    could_be_ids = len(ids) <= _FEW_VALUES or are_counted or _look_like_ids(labels)
    return labels.astype(np.int64) if could_be_ids else labels


def _task_of(labels: np.ndarray, key: str) -> str:
    """The task that labels of shape (n, k) stand for, by the table at the top of this file."""
    if labels.dtype.kind in "SU" or is_indicator(labels):
        return "classification"
    if labels.shape[1] > 1:
        return "regression"
    column = labels[:, 0].astype(float)
    if labels.dtype.kind == "f":
        are_repeated = _are_whole(column) and _recur(column)
        if not (are_repeated and any(_look_like_ids(column - first) for first in (0, 1))):
            return "regression"
    elif _look_like_ids(column):
        return "classification"
    raise AmbiguousLabelsError(
        f"the labels are {len(np.unique(column))} distinct whole numbers from {column.min():.0f} "
        f"to {column.max():.0f} in {len(column)} samples, which could be classes or amounts, such "
        f"as counts or ratings: set {key}='classification' or {key}='regression'."
    )


def _look_like_ids(column: np.ndarray) -> bool:
    """Whether whole numbers could be a sample of about equally frequent classes.

    Counts fail because their frequencies fall off, ratings because they start above 0, and
    measurements because they seldom repeat.
    """
    ids, sizes = np.unique(column, return_counts=True)
    if len(ids) <= 2:
        return True
    n, span, classes = len(column), ids[-1] - ids[0] + 1, int(ids[-1]) + 1
    if 2 * len(ids) <= span and sizes.min() >= 3 and _are_even(sizes):
        return True  # Codes with wide gaps, such as the digits 3, 5 and 8.
    if ids[0] < 0 or classes > max(_USUAL_CLASSES, n / 2):
        return False
    if ids[0] > 0 and (span / max(classes, _USUAL_CLASSES)) ** n < _CHANCE:
        return False  # The class 0 would have come up by now.
    # The likelihood ratio of Poisson's law to the uniform one tells counts sooner than χ² does.
    mean = column.mean()
    log_ratio = n * (mean * np.log(mean) - mean + np.log(classes)) - gammaln(column + 1.0).sum()
    return log_ratio < -np.log(_CHANCE) and _are_even(np.bincount(column.astype(np.int64)))


def _are_even(sizes: np.ndarray) -> bool:
    """Whether classes differ in size only by chance, by Pearson's χ² test, or only mildly."""
    chi_square, freedom = len(sizes) * sizes.var() / sizes.mean(), len(sizes) - 1
    is_mild = chi_square - freedom <= _IMBALANCE**2 * sizes.sum()
    return bool(is_mild or chdtrc(freedom, chi_square) > _CHANCE)


def _recur(column: np.ndarray) -> bool:
    """Whether the values vary, and repeat more than a few round numbers would by chance."""
    distinct = len(np.unique(column))
    return distinct > 1 and len(column) >= max(1.5 * distinct, _USUAL_CLASSES)


def _are_whole(column: np.ndarray) -> bool:
    return bool((column == column.round()).all() and np.abs(column).max() <= 2**53)


def _is_one_hot(labels: np.ndarray) -> bool:
    is_binary = labels.dtype.kind in "biuf" and np.isin(labels, (0, 1)).all()
    return bool(is_binary and (labels.sum(1) == 1).all())


def _check_text(labels: np.ndarray, where: str, place: Callable[[int], str]) -> None:
    """Refuse a missing label, and two spellings of one label."""
    width = labels.size // len(labels)
    seen: set[str] = set()
    spellings: dict[str, tuple[str, str]] = {}
    for position, label in enumerate(labels.ravel().tolist()):
        text = label.decode(errors="backslashreplace") if isinstance(label, bytes) else str(label)
        if label is not None and text in seen:
            continue
        seen.add(text)
        row = place(position // width)
        if label is None or _MISSING.fullmatch(text.strip()):
            raise InputError(
                f"{where}, {row}: the label is missing ({label!r}). Fill it in, or remove the row."
            )
        first, first_row = spellings.setdefault(_folded(text), (text, row))
        if first != text:
            look_alike = unicodedata.normalize("NFKC", first) == unicodedata.normalize("NFKC", text)
            show = ascii if look_alike else repr
            raise InputError(
                f"{where} has the labels {show(first)} in {first_row} and {show(text)} in {row}, "
                "which differ only in case, spaces, Unicode form or a final stop. Spell them alike "
                "or, if they are two classes, rename one."
            )


def _folded(text: str) -> str:
    """Text without its case, Unicode form, spaces, invisible characters and final stop."""
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    visible = "".join(c for c in folded if unicodedata.category(c) not in ("Zs", "Cc", "Cf"))
    return visible.rstrip(".,;") or visible
