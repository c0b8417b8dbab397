import json

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_wine

import nnrmt
from nnrmt import InputError
from tests.studies.helpers import DIGITS, agree, means, run, says, setup_of


@pytest.fixture(scope="module")
def report():
    return run("concentration", n=500, dim=500, widths=[250, 1000, 4000, 16000], trials=4)


def test_the_distances_to_the_mean_are_as_predicted(report):
    assert agree(means(report, "spectral_error"), 0.04)
    assert agree(means(report, "frobenius_error"), 0.01)
    assert agree(means(report, "hermite_frobenius_error"), 0.01)
    assert agree(means(report, "spectral_error", "ntk"), 0.04)
    assert agree(means(report, "rate", by="kernel"), 0.02)
    assert means(report, "rate", by="kernel").limit.item() == pytest.approx(-0.5)


def test_the_smallest_eigenvalues_are_as_predicted_and_far_above_the_floors(report):
    ck, ntk = means(report, "lambda_min"), means(report, "lambda_min", "ntk")
    assert ck.predicted[250] == 0 and abs(ck.measured[250]) < 1e-13
    assert agree(ck.loc[1000:], 0.015)
    assert agree(ntk.loc[4000:], 0.01) and agree(ntk.loc[1000:], 0.08) and agree(ntk, 0.2)
    assert [ck.limit[4000], ntk.limit[4000]] == pytest.approx([0.033057793076, 0.26652889654])
    assert not agree(ck.loc[4000:].assign(predicted=ck.limit), 0.5)


@pytest.mark.parametrize("quantity", ["spectral_error", "frobenius_error"])
def test_a_wide_networks_distance_is_near_its_limit(quantity):
    keys = {"activation": "tanh", "kernels": ["ck"], "n": 200, "dim": 2000, "trials": 2}
    found = means(run("concentration", widths=[20000], **keys), quantity)
    assert found.measured.item() == pytest.approx(found.limit.item(), rel=0.07)


def test_the_distance_to_the_hermite_kernel_ends_at_its_bias():
    keys = {"kernels": ["ck"], "n": 30, "dim": 5, "trials": 1}
    report, x = (
        run("concentration", widths=[10**5], **keys),
        setup_of("concentration", **keys).task.x,
    )
    bias = nnrmt.expected_ck("relu", x) - nnrmt.phi0("relu", x)
    for quantity, order in [("hermite_error", 2), ("hermite_frobenius_error", "fro")]:
        found, size = means(report, quantity), float(torch.linalg.matrix_norm(bias, order))
        assert found.limit.item() == pytest.approx(size)
        assert found.measured.item() == pytest.approx(size, rel=0.1)


def test_the_relative_error_is_over_the_norm_of_the_mean(report):
    phi = nnrmt.expected_ck("relu", setup_of("concentration", n=500, dim=500).task.x)
    ratio = means(report, "spectral_error") / means(report, "relative_error")
    assert np.allclose(ratio, torch.linalg.matrix_norm(phi, 2))


def test_an_unresolved_eigenvalue_is_said_to_be_so(report):
    assert says(report, "CK at width 250 is below what the precision resolves")


def test_a_singular_kernel_is_summed_in_float64_and_a_wide_one_need_not_be(tmp_path):
    report = run(
        "concentration", activation="tanh", n=50, dim=50, widths=[25, 5000], figures=False, trials=1
    )
    record = json.loads((report.save(tmp_path) / "run.json").read_bytes())
    assert record["precision"]["concentration"] == "float64 to width 25, then float32"


def test_on_digits_the_prediction_holds_where_the_limit_does_not():
    report = run("concentration", n=600, widths=[1200, 4800], trials=5, kernels=["ck"], **DIGITS)
    assert agree(means(report, "lambda_min"), 0.05, errors=0)
    assert means(report, "spectral_error").limit.isna().all() and says(report, "orthonormal rows")


def test_the_default_ladder_doubles_through_n_and_ends_at_the_width():
    assert setup_of("ridge", n=100, dim=5, width=500).ladder == [25, 50, 100, 200, 400, 500]
    assert setup_of("ridge", model="cnn", n=100, dim=4, width=32).ladder == [4, 8, 16, 32]


def test_a_deep_network_approaches_its_own_kernels_with_no_two_layer_theory():
    report = run(
        "concentration",
        activation="tanh",
        model="mlp",
        depth=2,
        n=40,
        dim=30,
        widths=[100, 400, 1600],
    )
    for kernel in ("ck", "ntk"):
        assert means(report, "rate", kernel, "kernel").measured.item() == pytest.approx(
            -0.5, abs=0.15
        )
    assert report.table.query("quantity != 'lambda_min'").predicted.isna().all()
    least = means(report, "lambda_min")
    assert agree(least, 0.1) and least.measured.is_monotonic_increasing
    assert 1 < least.limit[1600] / least.measured[1600] < 1.2


def test_a_model_that_seeds_itself_is_refused():
    def factory(dim, width):
        torch.manual_seed(0)
        return torch.nn.Linear(dim, width)

    with pytest.raises(InputError, match="the same under every seed"):
        run("concentration", model=factory, n=5, dim=4, width=8)


@pytest.mark.parametrize(
    ("kernel", "keys", "cause"),
    [
        ("ntk", {"activation": "cos", "frequency": 5}, "too much noise of its own"),
        ("ck", {"activation": torch.exp}, "too far from a Gaussian vector"),
    ],
)
def test_a_spectral_error_that_its_law_would_miss_is_left_empty(kernel, keys, cause):
    report = run("concentration", n=100, dim=100, widths=[3200], kernels=[kernel], **keys)
    error = means(report, "spectral_error", kernel)
    assert error.predicted.isna().all() and says(report, cause)
    law = setup_of("concentration", n=100, dim=100, **keys).theory.two_layer(kernel, 3200)
    assert error.measured.item() > 1.3 * law.spectral_error(3200)
    assert kernel == "ck" or agree(means(report, "frobenius_error", kernel), 0.02)


@pytest.mark.parametrize(("name", "width"), [("tanh", 80), ("relu", 160)])
def test_below_width_n_on_digits_the_ntks_smallest_eigenvalue_holds(name, width):
    keys = {"n": 320, "widths": [width], "trials": 100, "kernels": ["ntk"], **DIGITS}
    least = means(run("concentration", activation=name, **keys), "lambda_min", "ntk")
    assert agree(least, 0.1, errors=0) and not agree(least.assign(predicted=least.limit), 0.3)


def test_lambda_min_holds_where_rows_are_so_alike_that_few_neurons_tell_them_apart():
    keys = {"data": load_wine().data, "preprocess": ["standardise", "unit_norm"], "n": 100}
    report = run(
        "concentration", activation="tanh", widths=[400], kernels=["ck"], trials=20, **keys
    )
    assert agree(means(report, "lambda_min"), 0.1)


def test_the_fitted_rate_comes_with_its_error_and_the_widths_left_out():
    report = run("concentration", n=8, dim=8, widths=[4, 8, 16], kernels=["ck"], theory="cheap")
    rates, axes = report.table.query("quantity == 'rate'").measured, Figure().add_subplot()
    report.plot(ax=axes)
    assert f"{rates.mean():.2f} ± {rates.sem():.1g};\nwidths under 8 left" in axes.get_xlabel()
