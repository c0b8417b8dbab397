"""`weight_spectra` on matrices whose spectra were planted."""

import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import InputError, KernelMonitor, weight_spectra
from tests.empirical.zoo import samples


def table_of(*matrices):
    return weight_spectra(nn.ParameterList(matrices))


def with_spectrum(values):
    return torch.diag(torch.from_numpy(np.sqrt(values)))


def test_spikes_leave_the_fitted_bulk_where_it_was():
    noise = 0.1 * samples(150, 300)
    spiked = noise + samples(150, 5, seed=2) @ samples(5, 300, seed=3)
    table = table_of(noise, spiked.T)
    assert table.outliers.tolist() == [0, 5]
    assert table.bulk_std.tolist() == pytest.approx([0.1, 0.1], rel=0.025)
    assert table.edge.tolist() == pytest.approx([0.01 * (150**0.5 + 300**0.5) ** 2] * 2, rel=0.05)
    assert (table.ks_distance < 0.03).all() and not table.is_power_law.any()
    largest = float(torch.linalg.matrix_norm(spiked, 2) ** 2)
    assert table.lambda_max["1"] == pytest.approx(largest)
    assert table.stable_rank["1"] == pytest.approx(float(spiked.square().sum()) / largest)


@pytest.mark.parametrize("shape", [(30, 30), (4, 100)])
def test_random_matrices_seldom_have_an_outlier(shape):
    assert (table_of(*samples(200, *shape)).outliers > 0).sum() <= 7  # 1% gives 2 ± 1.4


@pytest.mark.parametrize("exponent", [2, 4])
def test_a_planted_power_law(exponent):
    draws = np.random.default_rng(0).random((20, 200)) ** (-1 / (exponent - 1))
    table = table_of(*map(with_spectrum, draws))
    errors = (table.tail_exponent - exponent) / table.tail_error
    assert abs(errors.mean()) < 1 and 0.5 < errors.std() < 1.6
    assert table.is_power_law.sum() >= 16 and (table.ks_distance > 0.1).all()


def test_which_matrices_and_the_degenerate_ones():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Linear(4, 4), nn.Linear(60, 60))
    nn.init.zeros_(model[1].weight).requires_grad_(False)
    nn.init.orthogonal_(model[2].weight)
    table = weight_spectra(model)
    assert list(table.index) == ["0.weight", "1.weight", "2.weight"]
    assert table["cols"].tolist() == [18, 4, 60]
    assert table.outliers["1.weight"] == 0 and np.isnan(table.stable_rank["1.weight"])
    assert table.ks_distance["2.weight"] > 0.4 and not table.is_power_law.any()
    assert list(weight_spectra(model, "1").index) == ["1.weight"]
    with pytest.raises(InputError, match="no matrix"):
        weight_spectra(model, "*.bias")


def test_the_monitor_logs_the_same_numbers():
    model = nn.Linear(60, 80)
    logged = KernelMonitor(model, torch.eye(60), kernels=[], weights=True).log(0)
    row = weight_spectra(model).loc["weight"]
    assert logged["weight/tail_exponent"] == row.tail_exponent
    assert logged["weight/fitted_edge"] == row.edge
