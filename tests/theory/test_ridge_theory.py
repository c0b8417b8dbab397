import pytest

import nnrmt


@pytest.mark.parametrize(
    ("c", "ridge", "train", "test"),
    [
        (0.5, 1e-3, 1.4111594165e-05, 2.885105758),
        (1, 1e-3, 0.00024411399498, 3.6086717042),
        (2, 1e-3, 0.0017675070027, 0.9385669033),
        (1, 1e-6, 2.6676790184e-10, 3.7188683281),
        (2, 1.0, 1.0038002134, 1.0525498054),
    ],
)
def test_limit_meets_the_reference_values(c, ridge, train, test):
    found = nnrmt.ridge_limit("sigmoid", c, ridge, signal=2, noise=1)
    assert found == pytest.approx((train, test), rel=1e-7)


def test_limit_of_a_linear_activation_without_ridge_is_least_squares():
    errors = {c: nnrmt.ridge_limit("linear", c, 0, signal=2, noise=1) for c in (0.5, 3)}
    assert errors[3] == pytest.approx((1 - 1 / 3, 1 / (3 - 1)))
    assert errors[0.5] == pytest.approx((0, 4 * (1 - 0.5) + 0.5 / (1 - 0.5)))


def test_an_even_activation_learns_nothing_of_a_linear_target():
    assert nnrmt.ridge_limit("cos", 2, 0.1, signal=2, noise=1).test == pytest.approx(4)
