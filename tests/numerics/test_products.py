"""Products and Gram matrices against NumPy in float64, and the choice among the back ends."""

import numpy as np
import pytest
import torch

from nnrmt.errors import InputError
from nnrmt.numerics import products as module
from nnrmt.numerics.products import (
    PRECISIONS,
    GramSum,
    HalfProducts,
    OneDnnProducts,
    Products,
    available_backends,
    gram,
    lower_tiles,
    mirror_,
    products_for,
    resolve_backend,
)
from nnrmt.numerics.tensors import empty

CPU = torch.device("cpu")
A, B = (np.random.default_rng(rows).standard_normal((rows, 50)) / 3 for rows in (37, 21))
ROUNDOFF = {"float64": 2**-53, "float32": 2**-24, "half": 2**-11}
CASES = [
    *((p, backend, "cpu") for p in PRECISIONS for backend in available_backends()),
    *(pytest.param(p, "auto", "cuda", marks=pytest.mark.cuda) for p in PRECISIONS),
]


@pytest.mark.parametrize(("precision", "backend", "device"), CASES)
def test_products(precision, backend, device):
    products = products_for(precision, torch.device(device), backend)
    a, b = (products.operand(torch.from_numpy(matrix).to(device)) for matrix in (A, B))
    # Each term is rounded twice, and their sum in the worst case at each of its 50 steps.
    bound = (2.1 if precision == "half" else 52) * ROUNDOFF[precision] * np.abs(A) @ np.abs(B).T
    product = products.multiply(a, b)
    assert product.dtype == products.dtype
    assert (np.abs(product.cpu().numpy() - A @ B.T) <= bound).all()
    assert (np.abs(products.multiply_tanh(a, b).cpu().numpy() - np.tanh(A @ B.T)) <= bound).all()

    out, expected = product.new_ones(40, 40), np.ones((40, 40))
    products.accumulate(out[3:13, 5:26], a.rows(slice(20, 30)), b)
    expected[3:13, 5:26] += A[20:30] @ B.T
    np.testing.assert_allclose(out.cpu(), expected, rtol=0, atol=bound.max())


@pytest.mark.parametrize("size", [0, 1e-10, 1, 7e4, 1e15])
def test_half_has_the_same_relative_error_at_any_scale(size):
    products = HalfProducts()
    a = products.operand(torch.from_numpy(size * A).float())
    assert a.values.dtype == torch.float16
    error = np.abs(products.multiply(a, a).numpy() - size**2 * A @ A.T)
    assert (error <= 2.1 * ROUNDOFF["half"] * size**2 * np.abs(A) @ np.abs(A).T).all()


def test_half_rounds_a_recurring_value_without_bias():
    products, values, count = HalfProducts(), torch.tensor([[0.1, -0.683, 3.3]]), 2000
    operands = [products.operand(values) for _ in range(count)]
    mean = torch.stack([a.values.double() / a.scale for a in operands]).mean(0)
    allowed = 4 * ROUNDOFF["half"] / (3 * count) ** 0.5  # four standard errors
    assert (mean / values - 1).abs().max() < allowed
    assert (values.half() / values - 1).abs().min() > allowed


def test_half_passes_on_what_is_not_finite():
    products = HalfProducts()
    for bad in (torch.inf, torch.nan):
        a = products.operand(torch.tensor([[1.0, bad]]))
        assert not products.multiply(a, a).isfinite().any()


@pytest.mark.parametrize(
    ("processor", "vectors", "has_mkl", "chosen"),
    [
        ("AMD EPYC 9654", "AVX512", True, "onednn"),
        ("AMD EPYC 7763", "AVX2", True, "onednn"),
        ("AMD EPYC 9654", "AVX512", False, "torch"),
        ("Intel Xeon Gold 6430", "AVX512", True, "torch"),
    ],
)
def test_auto_follows_the_processor_and_the_build(processor, vectors, has_mkl, chosen, monkeypatch):
    monkeypatch.setattr(module, "available_backends", lambda: ("torch", "onednn"))
    monkeypatch.setattr(module, "_favours_onednn", module._favours_onednn.__wrapped__)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": processor})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: has_mkl)
    assert resolve_backend("auto") == chosen


@pytest.mark.parametrize("failure", [AttributeError, RuntimeError])
def test_without_onednn(failure, monkeypatch):
    def missing(*_):
        raise failure

    monkeypatch.setattr(module, "onednn_linear", missing)
    monkeypatch.setattr(module, "available_backends", available_backends.__wrapped__)
    assert type(products_for("float32", CPU, "auto")) is Products
    with pytest.raises(InputError, match=r"onednn is missing.*backend=auto"):
        resolve_backend("onednn")


def test_the_choice_on_this_machine_is_one_that_it_has():
    assert resolve_backend("auto") in available_backends()


def test_a_back_end_serves_only_where_it_can(monkeypatch):
    monkeypatch.setattr(module, "available_backends", lambda: ("torch", "onednn"))
    assert type(products_for("float32", CPU, "onednn")) is OneDnnProducts
    assert type(products_for("float64", CPU, "onednn")) is Products
    assert type(products_for("float32", torch.device("cuda"), "onednn")) is Products


def test_unknown_names_are_refused():
    with pytest.raises(InputError, match=r"mkl.*auto, torch, onednn"):
        resolve_backend("mkl")
    with pytest.raises(InputError, match=r"tf32.*float64, float32, half"):
        products_for("tf32", CPU)


def features(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape))


@pytest.mark.parametrize("n", [1, 64, 65, 128, 129, 1001])
@pytest.mark.parametrize(("leaf", "panel"), [(64, 64), (128, 64), (1, 1), (19, 1)])
def test_tiles_cover_the_lower_triangle_once(n, leaf, panel):
    count = np.zeros((n, n), int)
    for rows, columns in lower_tiles(0, n, leaf, panel):
        count[rows, columns] += 1
    assert (count[np.tril_indices(n)] == 1).all()
    assert not np.triu(count, leaf).any()


@pytest.mark.parametrize("n", [1, 5, 301])
def test_mirror_ignores_what_was_above_the_diagonal(n):
    lower = np.tril(features(n, n).numpy())
    matrix = torch.from_numpy(lower + np.triu(np.full((n, n), np.nan), 1))
    assert np.array_equal(mirror_(matrix), lower + np.tril(lower, -1).T)


@pytest.mark.parametrize("n", [1, 17, 301])
def test_gram(n):
    f, others = features(n, 9), features(4, 9, seed=1)
    square = gram(f)
    assert torch.equal(square, square.T)
    np.testing.assert_allclose(square, f.numpy() @ f.numpy().T, rtol=0, atol=1e-13)
    np.testing.assert_allclose(gram(f, others), f.numpy() @ others.numpy().T, rtol=0, atol=1e-13)


@pytest.mark.parametrize(("rows", "n"), [(1, 1), (301, 301), (320, 301), (200, 3)])
@pytest.mark.parametrize(
    ("precisions", "tolerance"),
    [(["float64"], 1e-14), (["float32"], 2e-6), (["float64", "float32", "half"], 2e-3)],
)
def test_a_sum_can_be_read_at_any_point(rows, n, precisions, tolerance):
    f, total = features(rows, 200), GramSum(rows, n, CPU)
    for index, block in enumerate(f.split(5, dim=1)):
        products = products_for(precisions[index % len(precisions)], CPU)
        total.add(products.operand(block), products)
        if (count := 5 * (index + 1)) in (5, 15, 200):
            seen = f.numpy()[:, :count]
            expected, mean = seen @ seen[:n].T / count, total.mean(count)
            assert mean.dtype == torch.float64 and torch.equal(mean[:n], mean[:n].T)
            np.testing.assert_allclose(mean, expected, rtol=0, atol=tolerance * expected.max())


def test_the_error_of_a_float32_sum_does_not_grow_with_its_length():
    """Summed in float32 alone, these equal terms would be off by 4e-5."""
    total, products = GramSum(1, 1, CPU), products_for("float32", CPU)
    block = products.operand(torch.tensor([[0.1]]))
    for _ in range(5000):
        total.add(block, products)
    assert float(total.mean(5000)) == pytest.approx(0.01, rel=16 * 2**-24)


def test_a_large_empty_tensor_is_aligned_and_behaves_as_any_other():
    tensor = empty((1025, 1024), like=torch.ones(1, dtype=torch.float64)).fill_(2)
    assert tensor.data_ptr() % 64 == 0 and tensor.is_contiguous() and tensor.sum() == 2050 * 1024
