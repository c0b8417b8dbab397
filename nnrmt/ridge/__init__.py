"""Kernel ridge regression. The ridge λ is not multiplied by n."""

from nnrmt.ridge.path import RidgeFit, ridge_path
from nnrmt.ridge.regression import KernelRegression

__all__ = ["KernelRegression", "RidgeFit", "ridge_path"]
