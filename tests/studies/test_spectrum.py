import numpy as np
import pytest
import torch

import nnrmt
from tests.studies.helpers import agree, means, run, says, setup_of


def test_a_narrow_network_follows_the_prediction_and_not_yet_the_limit():
    report = run("spectrum", n=1000, dim=1000, width=4000, trials=2, kernels=["ck"])
    assert means(report, "ks_distance").measured.item() < 0.01
    to_limit = means(report, "ks_distance_limit")
    assert [to_limit.measured.item(), to_limit.predicted.item()] == pytest.approx(
        [0.054] * 2, abs=0.005
    )
    for quantity, limit in [("left_edge", -2.7212), ("right_edge", 2.7212)]:
        edge = means(report, quantity)
        assert edge.measured.item() == pytest.approx(edge.predicted.item(), rel=0.04)
        assert edge.limit.item() == pytest.approx(limit, rel=0.01)
    # The saved densities lie as far apart as the eigenvalues do from the limit.
    grid, near, far = (
        report.arrays[f"spectrum/{k}"] for k in ("grid", "predicted_pdf", "limit_pdf")
    )
    assert np.trapezoid(near, grid) == pytest.approx(1, abs=1e-3)
    gaps = np.cumsum((near - far)[::-1]) * (grid[1] - grid[0])
    assert np.abs(gaps).max() == pytest.approx(to_limit.measured.item(), abs=0.01)


def test_the_eigenvalues_are_those_of_the_network_with_the_trials_seed():
    keys = {"activation": "tanh", "n": 20, "dim": 9, "width": 70, "precision": "float64"}
    setup = setup_of("spectrum", **keys)
    net, x = nnrmt.TwoLayerNet(9, 70, "tanh", setup.seeds[2]), setup.task.x
    centres = {"ck": nnrmt.phi0("tanh", x), "ntk": nnrmt.phi0("tanh", x) + nnrmt.psi0("tanh", x)}
    report = run("spectrum", centring="hermite", **keys)
    for kernel, centre in centres.items():
        expected = np.linalg.eigvalsh(getattr(net, kernel)(x) - centre) * (70 / 20) ** 0.5
        assert report.arrays[f"spectrum/{kernel}/eigenvalues/70"][2] == pytest.approx(
            expected, abs=1e-10
        )


def test_the_atom_of_a_linear_activation_counts_despite_float32_rounding():
    report = run(
        "spectrum", activation="linear", n=450, dim=300, width=20000, trials=1, precision="float32"
    )
    assert means(report, "ks_distance").measured.item() < 0.01


def test_relus_outlier_comes_from_the_term_that_a_centring_leaves_out():
    ways = ["exact", "hermite", "hermite_no_mu", "linear"]
    report = run("spectrum", n=500, dim=400, width=50000, trials=1, kernels=["ck"], centring=ways)
    top = means(report, "right_edge", by="centring")
    excess = top.measured / top.predicted["exact"]
    assert top.predicted.dropna().index.tolist() == ["exact", "hermite"]
    assert says(report, "centring=linear is too far")
    assert max(excess["exact"], excess["hermite"]) < 1.02
    assert 1.05 < excess["hermite_no_mu"] < excess["linear"]


def test_weights_of_another_variance_keep_their_theory():
    weights = {"variance": 3}
    report = run(
        "spectrum", activation="tanh", n=400, dim=400, width=4000, trials=1, weights=weights
    )
    assert means(report, "ks_distance").measured.item() < 0.015
    assert means(report, "ks_distance", "ntk").measured.item() < 0.15
    assert report.table.limit.isna().all() and says(report, "nearly orthonormal rows")


def test_weights_that_are_not_gaussian_are_flagged():
    report = run("spectrum", n=20, dim=20, width=200, weights="rademacher")
    assert says(report, "assumes Gaussian weights")


@pytest.mark.parametrize(
    "keys", [{"activation": "sigmoid", "normalize": False}, {"weights": {"variance": 0.01}}]
)
def test_features_with_a_mean_have_two_outliers_far_inside_the_bare_edges(keys):
    report = run("spectrum", n=100, dim=100, width=1600, trials=20, kernels=["ck"], **keys)
    for quantity in ("left_edge", "right_edge"):
        assert agree(means(report, quantity), 0.05)
    assert means(report, "ks_distance").measured.item() < 0.04


def test_a_law_that_does_not_hold_is_neither_predicted_nor_drawn():
    report = run("spectrum", activation=torch.exp, n=60, dim=10, width=600, kernels=["ck"])
    assert report.table.predicted.isna().all()
    assert np.isnan(report.arrays["spectrum/predicted_pdf"]).all()
    assert not report.plot().axes[0].lines
    assert says(report, "too far from a Gaussian vector")
    assert means(report, "ks_distance").measured.item() > 0.1


def test_the_ntks_distance_to_the_limit_includes_the_shift_by_its_readouts_norm():
    report = run("spectrum", n=80, dim=80, width=1600, trials=20)
    ck, ntk = (means(report, "ks_distance_limit", kernel) for kernel in ("ck", "ntk"))
    assert agree(ck, 0.15) and agree(ntk, 0.1)
    assert ntk.predicted.item() > 1.3 * ck.predicted.item()
