"""Ridge regression done plainly, on features of shape (n, outputs, width)."""

import numpy as np
from scipy.linalg import expm
from scipy.stats import multivariate_normal


def kernel_of(a, b):
    """(n, n2) for one output, and otherwise (n, n2, outputs, outputs)."""
    full = np.einsum("iap,jbp->ijab", a, b)
    return full[:, :, 0, 0] if a.shape[1] == 1 else full


def _design(features, intercept):
    n, outputs, width = features.shape
    constants = np.tile(np.eye(outputs), (n, 1))[:, : outputs * intercept]
    return features.reshape(-1, width), constants


def predict(features, y, ridge, intercept, tests, time=None):
    """In the space of the weights. The least of them are taken if the ridge is 0."""
    (a, ones), (b, test_ones) = _design(features, intercept), _design(tests, intercept)
    labels, width = y.reshape(len(a), -1), a.shape[1]
    rest = np.eye(len(a)) - ones @ np.linalg.pinv(ones)
    if time is None:
        stacked = np.r_[rest @ a, ridge**0.5 * np.eye(width)]
        weights = np.linalg.pinv(stacked, rcond=1e-10)[:, : len(a)] @ rest @ labels
    else:
        system = np.zeros((width + labels.shape[1],) * 2)
        system[:width] = np.c_[-a.T @ rest @ a - ridge * np.eye(width), a.T @ rest @ labels]
        weights = expm(time * system)[:width, width:]
    constants = np.linalg.pinv(ones) @ (labels - a @ weights)
    return (b @ weights + test_ones @ constants).reshape(len(tests), *y.shape[1:])


def loo_residuals(features, y, ridge, intercept):
    def without(i):
        return np.delete(features, i, 0), np.delete(y, i, 0), ridge, intercept, features[[i]]

    return y - np.concatenate([predict(*without(i)) for i in range(len(y))])


def covariance(features, ridge, intercept, tests):
    """From the posterior of the weights, whose prior is standard and that of the constants flat."""
    a, b = np.hstack(_design(features, intercept)), np.hstack(_design(tests, intercept))
    prior = np.diag(np.arange(a.shape[1]) < features.shape[2])
    flat = b @ np.linalg.inv(a.T @ a / ridge + prior) @ b.T
    return flat.reshape(2 * tests.shape[:2]).swapaxes(1, 2).squeeze()


def variance(features, ridge, intercept, tests):
    blocks = covariance(features, ridge, intercept, tests)
    return np.einsum("ii->i" if blocks.ndim == 2 else "iiaa->ia", blocks)


def log_likelihood(features, y, ridge, intercept, vague):
    """A flat prior of the constants is a wide Gaussian, less its density at the centre."""
    a, ones = _design(features, intercept)
    law = multivariate_normal(cov=a @ a.T + ridge * np.eye(len(a)) + vague * ones @ ones.T)
    return np.sum(
        law.logpdf(y.reshape(len(a), -1).T) + ones.shape[1] * np.log(2 * np.pi * vague) / 2
    )
