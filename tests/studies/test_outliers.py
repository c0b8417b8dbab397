import numpy as np
import pytest

import nnrmt
from nnrmt.data.sources import Synthetic
from nnrmt.data.task import Recipe
from nnrmt.studies import outliers
from tests.studies.helpers import means, setup_of

RADEMACHER = nnrmt.Entries("rademacher")


def tops(report):
    return [means(report, f"eigenvalue_{k}").iloc[0] for k in (1, 2, 3)]


@pytest.mark.parametrize(("weights", "limit"), [("rademacher", 1.732455532), ("gaussian", 2.2)])
def test_the_kurtosis_of_the_weights_makes_the_outlier(weights, limit):
    keys = {"n": 10000, "dim": 1000, "width": 1000, "trials": 3, "kernels": ["ck"]}
    data = Recipe(Synthetic(RADEMACHER))
    report = outliers(setup_of("quadratic", data=data, weights=nnrmt.Entries(weights), **keys))
    first, second, _ = tops(report)
    assert (first.limit, second.limit) == pytest.approx((limit, 1.732455532))
    error = means(report, "eigenvalue_1").error.item()
    assert first.measured == pytest.approx(limit, abs=0.03 * limit + 2 * error)
    assert first.predicted == pytest.approx(limit, rel=0.03)
    assert any("prove the limit of eigenvalue_1" in note for note in report.notes)


def test_variances_rescale_the_activation_which_is_then_centred():
    data, weights = Recipe(Synthetic(nnrmt.Entries("uniform", 2))), nnrmt.Entries(variance=2)
    report = outliers(setup_of("relu", data=data, weights=weights, n=1500, dim=500, width=500))
    assert report.arrays["thetas"][0] == pytest.approx(4)  # ReLU is homogeneous
    assert np.mean(report.spectra["ck", 500]) == pytest.approx(4, rel=0.02)
    assert means(report, "ks_distance").measured.item() < 0.02
    assert any("subtracted" in note for note in report.notes)
    assert any("only proposed" in note for note in report.notes)


def test_more_neurons_than_samples_give_an_atom():
    report = outliers(setup_of("tanh", n=200, dim=300, width=500, trials=1))
    assert np.mean(np.abs(report.spectra["ck", 500]) < 1e-4) == 0.6
    assert means(report, "ks_distance").measured.item() < 0.015
