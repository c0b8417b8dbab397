"""The options of `model=`: architectures that a study can draw at any width."""

from nnrmt.studies.models.base import Model
from nnrmt.studies.models.custom import Custom
from nnrmt.studies.models.deep import Cnn, Mlp
from nnrmt.studies.models.two_layer import TwoLayer

__all__ = ["Cnn", "Custom", "Mlp", "Model", "TwoLayer"]
