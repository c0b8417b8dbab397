import math

import numpy as np
import pytest
import torch

import nnrmt
from nnrmt.theory.benigni_peche import Thetas, linear_equivalent


@pytest.mark.parametrize(
    ("theta1", "theta2", "phi", "psi", "spike", "edge", "outlier"),
    [
        (1, 0, 0.1, 1, 1.0, 1.732455532, 2.2),
        (4, 0, 0.1, 1, 4.0, 6.9298221281, 8.8),
        (1, 0, 0.07, 1, 0.5, 1.5991502622, 1.71),
        (1, 0, 0.7, 1.5, 0.66666666667, 2.8329267688, None),
        (1, 0.09, 0.1, 1, 0.91, 1.7876929019, 2.1329376859),
        (1, 0.09, 0.4, 0.2, 4.55, 6.045221628, 8.0279214753),
    ],
)
def test_edges_and_outliers_meet_the_reference_values(
    theta1, theta2, phi, psi, spike, edge, outlier
):
    law = nnrmt.PenningtonWorah(theta1, theta2, phi, psi)
    assert law.support()[1] == pytest.approx(edge, abs=1e-8)
    assert law.outlier(spike) == pytest.approx(outlier, abs=1e-8)
    assert law.top_eigenvalues([0, spike]) == pytest.approx([outlier or edge, edge, edge])


def test_the_outlier_leaves_the_edge_continuously_at_the_threshold():
    assert nnrmt.PenningtonWorah(4, 0, 0.1, 1).threshold == pytest.approx(4 * math.sqrt(0.1))
    law = nnrmt.PenningtonWorah(1, 0.4, 0.3, 0.6)
    assert law.outlier(law.threshold * 0.999) is None
    assert 0 < law.outlier(law.threshold * 1.001) - law.support()[1] < 1e-5


def test_thetas_need_no_derivative():
    sign = nnrmt.Activation(torch.sign, normalize=False)
    assert nnrmt.thetas(sign) == pytest.approx((1, 2 / math.pi, 0))
    assert nnrmt.thetas("quadratic") == pytest.approx((1, 0, 0.5))
    relu = nnrmt.Activation("relu", normalize=False)
    unit = np.array([0.5 - 0.5 / math.pi, 0.25, 1 / (8 * math.pi)])
    assert nnrmt.thetas(relu, scale=3) == pytest.approx(9 * unit)


@pytest.mark.parametrize(
    ("theta2", "n", "dim", "width", "atom"),
    [
        (0.5, 200, 300, 400, 0.5),  # width > n
        (0.5, 900, 600, 300, 0),  # ψ > 1
        (0.5, 900, 100, 300, 0),  # ψ < 1
        (1.0, 2700, 300, 1200, 0.75),  # linear, of rank dim
        (1.0, 300, 900, 1200, 0.75),  # linear, of rank n
    ],
)
def test_odd_ratios_have_the_atoms_and_edges_of_a_simulation(theta2, n, dim, width, atom):
    rng = np.random.default_rng(1)
    y = math.sqrt(theta2 / dim) * rng.normal(size=(width, dim)) @ rng.normal(size=(dim, n))
    y += math.sqrt(1 - theta2) * rng.normal(size=(width, n))
    values = np.linalg.eigvalsh(y @ y.T / n)
    law = nnrmt.PenningtonWorah(1, theta2, dim / n, dim / width)
    assert sum(mass for _, mass in law.atoms) == pytest.approx(atom) == np.mean(values < 1e-9)
    assert nnrmt.ks_distance(values, law) < 0.02
    left, right = law.support()  # the extremes lie some rank^(−2/3) inside these
    assert values[values > 1e-9][[0, -1]] == pytest.approx([left, right], abs=0.06 * right)
    assert nnrmt.ks_distance(values, nnrmt.PenningtonWorah(1, 0, dim / n, dim / width)) > 0.02


def test_the_linear_equivalent_has_both_outliers():
    constants, law = Thetas(1, 0.09, 0.455), nnrmt.PenningtonWorah(1, 0.09, 0.1, 1)
    draws = [linear_equivalent(constants, 5000, 500, 500, (5, 3), seed) for seed in range(3)]
    top = np.mean([np.linalg.eigvalsh(draw)[::-1][:3] for draw in draws], axis=0)
    assert top == pytest.approx(law.top_eigenvalues([0.455 * 4, 0.455 * 2]), rel=0.03)
