"""A file for each family of layers: its nodes, with their rules, and the readers of its calls.

The rules are those of Lee et al. (2018), Jacot et al. (2018), Novak et al. (2019), Arora et al.
(2019) and Yang (2020). Importing a family enters its readers in the tables of `calls`.
"""

from nnrmt.theory.limits.layers import (
    activations,
    arithmetic,
    convolutions,
    inputs,
    linear,
    mixing,
    normalisation,
    pooling,
    reshapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolutions",
    "inputs",
    "linear",
    "mixing",
    "normalisation",
    "pooling",
    "reshapes",
]
