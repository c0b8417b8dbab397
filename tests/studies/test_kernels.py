import numpy as np
import pytest
import torch
from scipy.stats import kstest, sem
from torch import nn

import nnrmt
from tests.studies.helpers import DIGITS, agree, means, run, says, setup_of


def test_a_two_layer_network_has_a_prediction_for_each_number():
    report = run("kernels", n=400, dim=400, width=1600)
    phi = nnrmt.expected_ck("relu", setup_of("kernels", n=400, dim=400).task.x)
    law = nnrmt.DeformedMarchenkoPastur(torch.linalg.eigvalsh(phi), 400 / 1600)
    spectra = report.arrays["kernels/ck/eigenvalues/1600"]
    distance = np.mean([kstest(values, law.cdf).statistic for values in spectra])
    assert means(report, "ks_distance").measured.item() == pytest.approx(distance, abs=1e-3)
    assert 1 / 800 < distance < 0.015
    for quantity, share in [("lambda_min", 0.015), ("lambda_max", 0.04), ("effective_rank", 0.01)]:
        assert agree(means(report, quantity), share)
    for kernel in ("ck", "ntk"):
        assert agree(means(report, "alignment", kernel), 0.01)
        rank = means(report, "effective_rank", kernel)
        assert agree(rank, 0.01) and not agree(rank.assign(predicted=rank.limit), 0.01)


def test_a_narrow_networks_noise_dilutes_its_alignment_as_predicted():
    report = run("kernels", n=300, dim=100, width=100, trials=60, kernels=["ck"], theory="cheap")
    alignment = means(report, "alignment")
    assert agree(alignment, 0.01) and alignment.predicted.item() < 0.8 * alignment.limit.item()


def test_an_mlp_has_a_law_at_each_layer():
    report = run(
        "kernels", activation="tanh", model="mlp", depth=3, n=400, dim=400, width=800, trials=2
    )
    for layer in ("ck_1", "ck_2", "ck"):
        assert 1 / 800 < means(report, "ks_distance", layer).measured.item() < 0.02
        assert agree(means(report, "lambda_min", layer), 0.05)
        assert agree(means(report, "lambda_max", layer), 0.04)
        assert agree(means(report, "effective_rank", layer), 0.02)


def test_the_top_ranks_are_listed_for_each_layer_of_ones_own_network():
    def factory(width, dim):
        layers = nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*layers, nn.Linear(width, 1))

    keys = {"model": factory, "n": 40, "width": 100, "kernels": ["ck"], "theory": "cheap"}
    report = run("kernels", ranks=3, trials=20, **keys, **DIGITS)
    rows = report.table.groupby(["quantity", "kernel", "rank"])[["measured", "predicted"]].mean()
    values, shares = rows.loc["eigenvalue"], rows.loc["label_share"]
    assert values.index.tolist() == [(k, r) for k in ("ck", "ck_1") for r in (1, 2, 3)]
    top = report.arrays["kernels/ck/eigenvalues/100"].mean(0)[:-4:-1]
    assert values.measured["ck"].to_numpy() == pytest.approx(top)
    assert values.predicted.to_numpy() == pytest.approx(values.measured.to_numpy(), rel=0.12)
    assert shares.predicted.to_numpy() == pytest.approx(shares.measured.to_numpy(), abs=0.05)


def test_an_mlps_limits_are_those_of_a_very_wide_one():
    keys = {"model": "mlp", "depth": 2, "weight_std": 1.3, "bias_std": 0.5, "n": 6, "dim": 5}
    report, x = run("kernels", width=8, trials=0, **keys), setup_of("kernels", **keys).task.x
    nets = [nnrmt.MLP(5, [1000] * 2, seed=s, weight_std=1.3, bias_std=0.5) for s in range(12)]
    for kernel in ("ck", "ntk"):
        spectra = np.array([torch.linalg.eigvalsh(getattr(net, kernel)(x)) for net in nets])
        for quantity, values in [("lambda_min", spectra[:, 0]), ("lambda_max", spectra[:, -1])]:
            limit = means(report, quantity, kernel).limit.item()
            assert limit == pytest.approx(values.mean(), abs=4 * sem(values))
            assert 4 * sem(values) < 0.15 * limit


@pytest.mark.parametrize("data", [DIGITS, {"dim": 60, "bias_std": 0.3}])
def test_the_law_at_depth_holds_on_real_data_and_with_biases(data):
    keys = {"model": "mlp", "depth": 2, "n": 150, "width": 300, "kernels": ["ck"]}
    report = run("kernels", **keys, **data)
    for layer in ("ck_1", "ck"):
        assert means(report, "ks_distance", layer).measured.item() < 0.04
    assert says(run("kernels", **keys, **data, theory="cheap"), "theory=cheap skips them")


def test_a_checkpoint_gives_that_networks_kernels_and_no_theory(tmp_path):
    def factory():
        return nn.Sequential(nn.Linear(5, 30), nn.Dropout(), nn.Tanh(), nn.Linear(30, 2))

    trained = factory().eval()
    torch.save({"epoch": 3, "state_dict": trained.state_dict()}, tmp_path / "net.pt")
    keys = {"model": factory, "checkpoint": tmp_path / "net.pt", "n": 12, "dim": 5}
    setup, report = setup_of("kernels", **keys), run("kernels", **keys)
    expected = torch.linalg.eigvalsh(nnrmt.empirical_ntk(trained, setup.task.x, method="jacobian"))
    assert report.arrays["kernels/ntk/eigenvalues"] == pytest.approx(expected[None].numpy())
    assert report.table[["width", "predicted", "limit"]].isna().all(axis=None)


def test_a_model_that_starts_with_an_embedding_gets_whole_numbers():
    def factory(width):
        return nn.Sequential(nn.Embedding(9, width), nn.Flatten(), nn.Linear(3 * width, 1))

    data = torch.arange(9).view(3, 3)
    report = run("kernels", model=factory, data=data, n=3, dim=None, width=3000)
    assert means(report, "effective_rank").measured.item() == pytest.approx(3, rel=0.01)


def test_an_isolated_top_eigenvalue_is_predicted_and_not_the_edge_of_its_piece():
    uncentred = nnrmt.Activation("relu", normalize=False)
    report = run(
        "kernels", activation=uncentred, n=200, dim=200, width=200, trials=10, kernels=["ck"]
    )
    assert agree(means(report, "lambda_max"), 0.01)


def test_lazy_layers_follow_the_trials_seed():
    def model(width):
        return nn.Sequential(nn.LazyLinear(width), nn.Linear(width, 1))

    first, again = (run("kernels", model=model, n=5, dim=4, width=6) for _ in range(2))
    assert first.table.equals(again.table)
    assert len(set(first.arrays["kernels/ck/eigenvalues/6"][:, -1])) == 3


def test_the_law_at_depth_is_given_on_gaussian_rows_of_a_low_dimension():
    keys = {"activation": "tanh", "model": "mlp", "depth": 2, "kernels": ["ck"]}
    report = run("kernels", n=300, dim=100, width=600, trials=2, theory="cheap", **keys)
    assert setup_of("kernels", n=300, dim=100, **keys).theory.geometry.n_epsilon4 > 5
    assert means(report, "ks_distance").measured.item() < 0.025
