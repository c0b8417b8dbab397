from typing import Any

from nnrmt.numerics.labels import accuracy, read_labels

__all__ = ["accuracy", "encode_given"]


def encode_given(y: object, task: str = "auto") -> "Any":
    return read_labels(y, task).values
