import itertools
import math

import numpy as np
import pytest
import torch

from nnrmt import InputError, cka
from tests.empirical.zoo import samples
from tests.tracing.models import gram

A, B = samples(6, 3) + 1, samples(6, 4, seed=2)


def test_the_biased_one_is_the_formula_in_the_features():
    a, b = A - A.mean(0), B - B.mean(0)
    exact = (a.T @ b).square().sum() / ((a.T @ a).norm() * (b.T @ b).norm())
    assert cka(gram(A), gram(B).numpy()) == pytest.approx(float(exact))


def test_the_unbiased_one_is_the_mean_over_distinct_quadruples():
    i, j, q, r = np.array(list(itertools.permutations(range(6), 4))).T

    def hsic(k, m):
        return float((k[i, j] * (m[i, j] + m[q, r] - 2 * m[i, q])).mean())

    k, m = gram(A), gram(B)
    assert cka(k, m, unbiased=True) == pytest.approx(hsic(k, m) / (hsic(k, k) * hsic(m, m)) ** 0.5)
    assert torch.equal(k, gram(A))


def test_only_the_biased_one_finds_unrelated_wide_features_alike():
    k, m = (gram(samples(100, 5000, seed=seed)) for seed in (1, 2))
    assert cka(k, m) > 0.97
    assert abs(cka(k, m, unbiased=True)) < 4 * math.sqrt(2) / 100


@pytest.mark.parametrize("unbiased", [False, True])
def test_a_table_by_name(unbiased):
    turned = 1e100 * (A @ torch.linalg.qr(samples(3, 3))[0] + 2)
    table = cka({"a": gram(A), "b": gram(B)}, {"c": gram(turned), "d": torch.ones(6, 6)}, unbiased)
    assert table.c.tolist() == pytest.approx([1, cka(gram(B), gram(A), unbiased)])
    assert table.d.isna().all()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (A, "pass h @ h.T"),
        (samples(6, 6), "symmetric"),
        (torch.eye(5), "sizes"),
        (torch.eye(3), "4"),
    ],
)
def test_refusals(other, message):
    with pytest.raises(InputError, match=message):
        cka(gram(A), other, unbiased=True)
