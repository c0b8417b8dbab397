import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

import nnrmt


def simulated(kernel, y, size, ridge, draws=80):
    order = np.random.default_rng(size).random((draws, len(y))).argsort(1)
    train, test, k = order[:, :size], order[:, size:], np.asarray(kernel)
    alpha = np.linalg.solve(k[train[..., None], train[:, None]] + ridge * np.eye(size), y[train])
    return np.mean((k[test[..., None], train[:, None]] @ alpha - y[test]) ** 2)


@pytest.fixture(scope="module")
def digits():
    x, labels = (part[::5] for part in load_digits(return_X_y=True))
    x = x - x.mean(0)
    return torch.from_numpy(x / np.linalg.norm(x, axis=1, keepdims=True)), labels


def test_the_curve_follows_resampling_through_a_peak(digits):
    x, labels = digits
    kernel, sizes = nnrmt.TwoLayerNet(64, 100, "relu", seed=0).double().ck(x), [50, 100, 250]
    seen = [simulated(kernel, np.eye(10)[labels], size, 1e-3) for size in sizes]
    assert seen[1] > 1.2 * max(seen[0], seen[2])
    assert nnrmt.learning_curve(kernel, labels, sizes).tolist() == pytest.approx(seen, 0.05)


def test_the_last_point_is_the_leave_one_out_error(digits):
    kernel = nnrmt.expected_ntk("relu", digits[0])
    exact = nnrmt.KernelRegression(kernel, digits[1], 0.1).loo_error
    assert float(nnrmt.learning_curve(kernel, digits[1], 359, 0.1)) == pytest.approx(exact, 0.005)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_ridge_on_a_singular_kernel_is_least_squares(dtype):
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(300, 40)), rng.normal(size=(300, 1))
    kernel = torch.from_numpy(x @ x.T)
    seen = [simulated(kernel, noise, size, 1e-6, 400) for size in (20, 100)]
    found = nnrmt.learning_curve(kernel.to(dtype), noise, [20, 100], ridge=0)
    assert found.tolist() == pytest.approx(seen, rel=0.05)
    with pytest.warns(nnrmt.AccuracyWarning, match=r"sizes=\[40\]"):
        assert nnrmt.learning_curve(kernel.to(dtype), noise, [20, 40], ridge=0)[1] > 100


def test_rows_that_tell_nothing_of_each_other_leave_the_labels_as_the_error():
    y = torch.arange(6.0)
    for kernel in (torch.eye(6), torch.zeros(6, 6)):
        found = nnrmt.learning_curve(kernel, y, np.array([5, 1, 5]))
        assert found.tolist() == pytest.approx([55 / 6] * 3, rel=1e-3)


def test_the_units_of_the_kernel_and_the_order_of_the_sizes_do_not_matter(digits):
    kernel = nnrmt.expected_ck("tanh", digits[0][:80])
    found = nnrmt.learning_curve(kernel, digits[1][:80], [20, 60], 0.1)
    scaled = nnrmt.learning_curve(1e-20 * kernel, digits[1][:80], [60, 20], 1e-21)
    assert found[0] > found[1] and scaled.flip(0) == pytest.approx(found, rel=1e-3)


def test_duplicate_rows_are_beyond_the_method_and_it_says_so(digits):
    kernel, y = nnrmt.expected_ntk("relu", digits[0][:60].repeat(2, 1)), np.tile(digits[1][:60], 2)
    with pytest.warns(nnrmt.AccuracyWarning, match="duplicate rows"):
        found = nnrmt.learning_curve(kernel, y, [60], task="classification")
    assert found < 0.75 * simulated(kernel, np.eye(10)[y], 60, 1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"sizes": [4]}, "from 1 to 3"),
        ({"sizes": []}, "from 1 to 3"),
        ({"sizes": [0.5]}, "whole number"),
        ({"ridge": -1}, "at least 0"),
        ({"y": [1.0, 2.0]}, "4 samples"),
        ({"kernel": torch.ones(4, 3)}, "not symmetric"),
        ({"kernel": torch.ones(4, 4).tril()}, "not symmetric"),
        ({"kernel": -torch.eye(4)}, "Gram matrix"),
    ],
)
def test_bad_input_names_its_cause(change, cause):
    arguments = {"kernel": torch.eye(4), "y": torch.ones(4), "sizes": [2]} | change
    with pytest.raises(nnrmt.InputError, match=cause):
        nnrmt.learning_curve(**arguments)


@pytest.mark.cuda
def test_the_curve_is_computed_on_the_kernels_device(digits):
    kernel, y = nnrmt.expected_ck("relu", digits[0][:60]), digits[1][:60]
    found = nnrmt.learning_curve(kernel.cuda(), y, [30], 0.1)
    assert found.is_cuda
    assert found.cpu() == pytest.approx(nnrmt.learning_curve(kernel, y, [30], 0.1))
