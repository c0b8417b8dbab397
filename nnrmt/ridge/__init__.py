"""Kernel ridge regression. The ridge λ is not multiplied by n."""

from nnrmt.ridge.regression import KernelRegression, RidgeFit, fits_by_ridge, ridge_path

__all__ = ["KernelRegression", "RidgeFit", "fits_by_ridge", "ridge_path"]
