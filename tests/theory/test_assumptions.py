import math

import pytest
import torch

import nnrmt
from nnrmt.theory.assumptions import Geometry, activation_objections


def test_epsilon_and_b_of_rows_that_can_be_checked_by_hand():
    geometry = Geometry.of(torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.0, 0.0]]).double())
    assert (geometry.epsilon, geometry.b, geometry.n_epsilon4) == pytest.approx((1, 1.6**0.5, 3))
    long = Geometry.of(3 * torch.eye(4).double())
    assert (long.epsilon, long.b) == pytest.approx((2, math.sqrt(4 * 2**2)))
    assert "far from orthonormal" in long.objections()[0]


def test_activations_outside_the_assumptions_are_named():
    assert activation_objections(nnrmt.Activation("relu")) == []
    assert "Lipschitz" in activation_objections(nnrmt.Activation("quadratic"))[0]
    assert "not centred" in activation_objections(nnrmt.Activation("tanh", normalize=False))[0]
