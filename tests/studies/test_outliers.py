import numpy as np
import pytest
import torch
from scipy.stats import kstest

import nnrmt
from tests.studies.helpers import means, run, says


def tops(report):
    return [means(report, f"eigenvalue_{k}").iloc[0] for k in (1, 2, 3)]


@pytest.mark.parametrize(("weights", "limit"), [("rademacher", 1.732455532), ("gaussian", 2.2)])
def test_the_kurtosis_of_the_weights_makes_the_outlier(weights, limit):
    keys = {"n": 10000, "dim": 1000, "width": 1000, "trials": 3, "kernels": ["ck"]}
    report = run("outliers", activation="quadratic", data="rademacher", weights=weights, **keys)
    first, second, _ = tops(report)
    assert (first.limit, second.limit) == pytest.approx((limit, 1.732455532))
    error = means(report, "eigenvalue_1").error.item()
    assert first.measured == pytest.approx(limit, abs=0.03 * limit + 2 * error)
    assert first.predicted == pytest.approx(limit, rel=0.03)
    assert says(report, "prove the limit of eigenvalue_1")


def test_variances_rescale_the_activation_which_is_then_centred():
    data, weights = {"name": "uniform", "variance": 2}, {"variance": 2}
    report = run(
        "outliers", activation="relu", data=data, weights=weights, n=1500, dim=500, width=500
    )
    assert report.arrays["outliers/thetas"][0] == pytest.approx(4)  # ReLU is homogeneous
    assert np.mean(report.arrays["outliers/ck/eigenvalues/500"]) == pytest.approx(4, rel=0.02)
    law = nnrmt.PenningtonWorah(*report.arrays["outliers/thetas"][:2], 500 / 1500, 500 / 500)
    spectra = report.arrays["outliers/ck/eigenvalues/500"]
    distance = np.mean([kstest(values, law.cdf).statistic for values in spectra])
    assert means(report, "ks_distance").measured.item() == pytest.approx(distance, abs=1e-6)
    assert 1 / 1000 < distance < 0.02
    assert says(report, "subtracted")
    assert says(report, "only proposed")


def test_more_neurons_than_samples_give_an_atom():
    report = run("outliers", activation="tanh", n=200, dim=300, width=500, trials=1)
    assert np.mean(np.abs(report.arrays["outliers/ck/eigenvalues/500"]) < 1e-4) == 0.6
    assert 1 / 1000 < means(report, "ks_distance").measured.item() < 0.015


@pytest.mark.parametrize(
    ("activation", "dim", "cause"),
    [("cos", 20, "norms differ"), (torch.exp, 2000, "a few entries"), ("relu", 20, None)],
)
def test_the_equivalent_predicts_only_where_it_stands_for_the_layer(activation, dim, cause):
    report = run("outliers", activation=activation, n=600, dim=dim, width=200, trials=4)
    found = tops(report)
    if cause:
        assert report.table.predicted.isna().all() and says(report, cause)
        assert max(each.measured / each.limit for each in found) > 1.25
    else:
        assert all(each.predicted == pytest.approx(each.measured, rel=0.1) for each in found)
        assert all(0 < each.predicted_std < 0.1 * each.predicted for each in found)
