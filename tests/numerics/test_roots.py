import numpy as np
import pytest

from nnrmt.numerics.roots import bisect


def test_brackets_may_run_either_way():
    roots = bisect(lambda x: x**2 < 2, [0, 0], [2, -2])
    assert roots == pytest.approx([np.sqrt(2), -np.sqrt(2)], rel=1e-15)


def test_a_root_far_smaller_than_its_bracket_keeps_its_digits():
    assert bisect(lambda x: x < 3e-14, [0], [1]) == pytest.approx([3e-14], rel=1e-15, abs=0)


def test_an_end_may_be_a_pole():
    assert bisect(lambda x: 1 / x > 4, [0], [1]) == pytest.approx([0.25], rel=1e-15)
