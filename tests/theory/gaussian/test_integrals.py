"""The whole-matrix entry. test_kernels.py holds the methods to oracles at every norm and angle."""

import numpy as np
import torch

from nnrmt import Activation
from nnrmt.activations import calculus_of
from nnrmt.theory.gaussian import pair_means


def test_the_means_for_a_given_covariance():
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(400, 3)))
    gram, erf = x @ x.T, calculus_of(Activation("erf", normalize=False))
    exact = 2 / np.pi * (2 * gram / (1 + 2 * gram.diag()).outer(1 + 2 * gram.diag()).sqrt()).asin()
    found = pair_means(erf.piecewise, gram[:300], gram.diag(), 1e-10)
    torch.testing.assert_close(found, (exact[:300], exact.diag()), rtol=0, atol=1e-9)
