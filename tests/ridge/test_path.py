import numpy as np
import pytest
import torch

from nnrmt import AccuracyError, InputError, ridge_path

pytestmark = pytest.mark.filterwarnings("error")


def problem(n, rank):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(n, rank)) / np.sqrt(rank)
    return features, rng.normal(size=(n, 2))


@pytest.mark.parametrize("ridges", [[0.3], [0, 1e-6, 0.3, 50]], ids=["cholesky", "spectral"])
@pytest.mark.parametrize("columns", [0, slice(None)], ids=["one label", "two labels"])
def test_full_rank_is_a_linear_solve(ridges, columns):
    features, y = problem(30, 60)
    kernel, y = features @ features.T, y[:, columns]
    for ridge, fit in zip(ridges, ridge_path(kernel, y, ridges), strict=True):
        exact = np.linalg.solve(kernel + ridge * np.eye(30), y)
        np.testing.assert_allclose(fit.coefficients, exact, atol=1e-10)
        np.testing.assert_allclose(fit.residuals, y - kernel @ exact, atol=1e-10)
        assert fit.train_error == pytest.approx(np.mean((y - kernel @ exact) ** 2), abs=1e-12)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("rank", "duplicates"), [(1, 0), (10, 0), (60, 1), (60, 9), (10, 9)])
def test_a_singular_kernel_gives_the_minimum_norm_answer(rank, duplicates, dtype, tolerance):
    features, y = problem(30, rank)
    features[1 : 1 + duplicates] = features[0]
    rounded, inverse = torch.from_numpy(features).to(dtype), np.linalg.pinv(features, rcond=1e-10)
    (fit,) = ridge_path(rounded @ rounded.T, y, [0])
    np.testing.assert_allclose(fit.coefficients, inverse.T @ inverse @ y, atol=tolerance)
    np.testing.assert_allclose(fit.residuals, y - features @ inverse @ y, atol=tolerance)


def test_float32_keeps_small_eigenvalues_beside_a_huge_one():
    y = problem(400, 1)[1]
    kernel = torch.ones(400, 400) + 2.0**-10 * torch.eye(400)
    (fit,) = ridge_path(kernel, y, [1e-3])
    exact = np.linalg.solve(kernel.double().numpy() + 1e-3 * np.eye(400), y)
    np.testing.assert_allclose(fit.coefficients, exact, rtol=1e-6)


def steep_kernel(n, size):
    """A Gaussian kernel, most of whose eigenvalues are far below the entries."""
    x = np.random.default_rng(0).normal(size=(n, 4))
    return size * np.exp(-((x[:, None] - x) ** 2).sum(2) / 16), problem(n, 1)[1]


def test_float32_keeps_every_direction_that_the_ridge_lifts_above_rounding():
    kernel, y = steep_kernel(500, 10)
    (fit,) = ridge_path(kernel.astype(np.float32), y, [1e-4])
    exact = np.mean((1e-4 * np.linalg.solve(kernel + 1e-4 * np.eye(500), y)) ** 2)
    assert fit.train_error == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(("dtype", "ridge"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_a_ridge_below_the_rounding_is_refused(dtype, ridge):
    kernel, y = steep_kernel(300, 100)
    with pytest.raises(AccuracyError, match=r"rounding decides .*dtype=torch.float64"):
        ridge_path(torch.from_numpy(kernel).to(dtype), y, [ridge, 100])


def test_float64_refuses_directions_that_fade_into_rounding():
    with pytest.raises(AccuracyError, match="a ridge of at least 1e-13"):
        ridge_path(np.diag(10.0 ** -(np.arange(20) ** 0.98)), np.ones(20), [0])


def test_directions_below_the_resolution_are_left_out():
    (fit,) = ridge_path(np.diag([2, 1e-6]), [1.0, 1.0], [0], resolution=1e-5)
    assert (fit.coefficients.tolist(), fit.residuals.tolist()) == ([0.5, 0], [0, 1])


def test_classes_are_coded_as_kernel_regression_codes_them():
    (fit,) = ridge_path(np.eye(4), ["a", "b", "b", "a"], [1])
    assert fit.coefficients.tolist() == pytest.approx([-0.5, 0.5, 0.5, -0.5])
    (fit,) = ridge_path(np.eye(4), [0, 1, 1, 0], [1], task="regression")
    assert fit.coefficients.tolist() == pytest.approx([0, 0.5, 0.5, 0])


def test_a_zero_kernel_fits_nothing():
    (fit,) = ridge_path(np.zeros((2, 2)), [1.0, 3.0], [0])
    assert (fit.coefficients.tolist(), fit.train_error) == ([0, 0], 5)


@pytest.mark.parametrize(
    ("kernel", "y", "ridges", "message"),
    [
        (np.eye(2), [1, 2], [-1], "ridges=-1"),
        (np.eye(2), [1, 2], [], "at least one"),
        (np.eye(2), [1, 2, 3], [1], "2 samples"),
        (np.eye(2), [1, np.nan], [1], "nan"),
        (np.diag([1, -1]), [1, 2], [0], "Gram matrix"),
        (np.tri(2), [1, 2], [1], "not symmetric"),
    ],
)
def test_bad_input(kernel, y, ridges, message):
    with pytest.raises(InputError, match=message):
        ridge_path(kernel, y, ridges)
