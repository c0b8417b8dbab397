"""Samples that are several arguments of a model: a tuple, a mapping or a tokenizer's output."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate

from nnrmt.errors import InputError, cause_of
from nnrmt.numerics.samples import Batch, Samples, labelled, map_tensors

_LABEL_KEYS = ("labels", "label")


def are_arguments(value: Any) -> bool:
    """Whether a value is a tuple or a mapping of arrays, and none of those holds text."""
    if isinstance(value, Mapping):
        arrays = [item for item in value.values() if isinstance(item, list) or np.ndim(item)]
        return bool(arrays) and not any(isinstance(next(iter(a), 0), str) for a in arrays)
    return isinstance(value, tuple) and any(getattr(item, "ndim", 0) for item in value)


def is_second_input(x: Any, second: Any) -> bool:
    """Whether the second item of a pair cannot be labels, as an image or a padding mask cannot."""
    if not hasattr(x, "shape") or getattr(second, "ndim", 0) < 2:
        return False
    if second.ndim > 2 or x.shape != second.shape:
        return second.ndim > 2
    is_mask = ((second == 0) | (second == 1)).all(None) and (second.sum(1) > 1).any()
    return bool(is_mask) and "int" in str(getattr(x, "dtype", ""))


def without_labels(value: Any) -> tuple[Any, Any]:
    """A mapping less its entry `labels` or `label`, and that entry. Anything else has none."""
    key = next((key for key in _LABEL_KEYS if isinstance(value, Mapping) and key in value), None)
    if key is None:
        return value, None
    return {name: item for name, item in value.items() if name != key}, value[key]


def layout(batch: Batch | None) -> Any:
    """The arguments with the shape of one sample in place of each tensor."""
    return None if batch is None else map_tensors(lambda t: t.shape[1:], (batch.args, batch.kwargs))


def read_arguments(given: Any) -> tuple[Batch, Any]:
    """All the samples of a tuple, a mapping or a loader, on the CPU, and any labels among them."""
    given, labels = without_labels(given)
    samples, paired = labelled(given, "data")
    batch, *others = samples.map(lambda tensor: tensor.detach().cpu()).parts
    if others:
        raise InputError("the loader's batches differ in shape: pad them all to one length.")
    if isinstance(given, DataLoader):
        keywords, labels = without_labels(batch.kwargs)
        batch = Batch(batch.args, keywords)
    return batch, labels if paired is None else paired


def collated(samples: Sequence[Any]) -> Batch:
    """The items of a data set, each a tuple or a mapping, as the arguments of one call."""

    def tensors(sample: Any) -> Any:
        if isinstance(sample, Mapping):
            return {name: torch.as_tensor(item, device="cpu") for name, item in sample.items()}
        return [torch.as_tensor(item, device="cpu") for item in sample]

    try:
        joined = default_collate(list(map(tensors, samples)))
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(
            f"the data's items cannot be stacked ({cause_of(error)}): give each the same entries, "
            "all of numbers and padded to one shape."
        ) from None
    return Samples.of(tuple(joined) if isinstance(joined, list) else joined, "data").parts[0]
