import numpy as np
import pytest
import torch

from nnrmt.activations import as_activation
from nnrmt.theory.hanson_wright import TailBound


@pytest.mark.parametrize("offset", [0.0, 0.5])
def test_the_smallest_constant_is_where_the_bound_begins_to_hold(offset):
    deviations = np.random.default_rng(0).laplace(size=500)
    t = np.abs(deviations)
    tail = (t[:, None] <= t).mean(1)

    def holds(constant):
        exponent = np.minimum(t**2 / (8 if offset else 4) / 0.4**2, t / 0.3)
        extra = 2 * np.exp(-(t**2) / offset) if offset else 0
        return (tail <= 2 * np.exp(-exponent / constant) + extra).all()

    least = TailBound(0.4, 0.3, offset).smallest_constant(deviations)
    assert holds(1.0001 * least) and not holds(0.9999 * least)


def test_the_mean_of_y_enters_only_off_the_unit_sphere():
    relu, identity = as_activation("relu"), torch.eye(4, dtype=torch.float64)
    lipschitz = 1 / 0.5838193701
    on, off = TailBound.of(relu, identity, 3 * identity), TailBound.of(relu, 2 * identity, identity)
    assert (on.scale, on.step, on.offset) == pytest.approx((6 * lipschitz**2, 3 * lipschitz**2, 0))
    assert off.offset == pytest.approx(32 * 4 * lipschitz**2 * 4 * (0.3989422804 * lipschitz) ** 2)
