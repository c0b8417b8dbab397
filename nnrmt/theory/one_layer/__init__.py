"""The spectra of one random layer's kernels at a finite width, each behind its own checks."""

from nnrmt.theory.one_layer.neuron import Neuron
from nnrmt.theory.one_layer.spectra import OneLayer

__all__ = ["Neuron", "OneLayer"]
