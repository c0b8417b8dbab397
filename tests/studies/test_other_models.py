"""Models with no formula of their own: their limit is read off them, or else sampled."""

import numpy as np
import pytest
import torch
from torch import nn

import nnrmt
from experiments.my_model import ResidualNet
from tests.studies.helpers import agree, means, run, says, setup_of


def max_pooled(dim, width):
    return nn.Sequential(nn.Linear(dim, 2 * width), nn.MaxPool1d(2), nn.Linear(width, 1))


def dense(dim, width):
    net = nn.Sequential(nn.Linear(dim, width), nn.ReLU(), nn.Linear(width, 1))
    nn.init.normal_(net[0].weight), nn.init.normal_(net[0].bias, std=0.3)
    return net


@pytest.mark.parametrize(
    "keys",
    [
        {"model": ResidualNet, "widths": [16, 256], "initialisations": 8},
        {"model": "cnn", "pooling": "global", "depth": 1, "widths": [16, 256]},
    ],
    ids=["residual", "pooled"],
)
def test_a_model_closes_on_its_limit_as_one_over_the_root_of_its_width(keys):
    report = run("concentration", data="digits", n=12, trials=16, **keys)
    for kernel in ("ck", "ntk"):
        rate = report.table.query(f"quantity == 'rate' and kernel == {kernel!r}").measured
        assert rate.sem() < 0.1 and rate.mean() == pytest.approx(-0.5, abs=3 * rate.sem())
    assert not says(report, "other initialisations") and report.table.predicted.isna().all()


def test_the_limit_is_that_of_limit_kernels_and_a_row_of_dense_layers_has_a_prediction():
    keys = {"model": dense, "n": 100, "dim": 50, "width": 400, "trials": 8}
    report, x = run("kernels", **keys), setup_of("kernels", **keys).task.x
    torch.manual_seed(0)
    limit = nnrmt.limit_kernels(dense(50, 20_000), x).ck
    least = means(report, "lambda_min")
    assert least.limit.item() == pytest.approx(torch.linalg.eigvalsh(limit)[0].item(), rel=0.02)
    assert agree(least, 0.1) and not agree(least.assign(predicted=least.limit), 0.1)


def test_a_model_without_a_limit_gets_a_sampled_mean_with_its_standard_error():
    report = run("concentration", model=max_pooled, n=20, dim=16, widths=[4, 64], trials=6)
    relative = means(report, "relative_error")
    assert relative.measured[64] < relative.measured[4] / 2
    # One draw lies √17 standard errors from the mean of 16 others.
    distance, error = means(report, "spectral_error"), means(report, "reference_standard_error")
    assert (distance.measured / error.measured).between(17**0.5 / 2, 17**0.5 * 2).all()
    assert says(report, "mean over model.initialisations") and says(report, "max_pool")
    assert report.table.predicted.isna().all()


def test_the_limit_of_a_sampled_mean_is_right_or_withheld():
    """At width 4, the mean of 16 CKs has rank 64, and so too small a λ_min on 20 rows."""
    keys = {"model": max_pooled, "n": 20, "dim": 16, "trials": 0, "kernels": ["ck"]}
    x = setup_of("kernels", **keys).task.x
    wide = nnrmt.mean_kernels(lambda: max_pooled(16, 4000), x, kernels=["ck"], tolerance=0.01)
    truth = torch.linalg.eigvalsh(wide.ck)
    narrow, better = (
        run("kernels", width=4, **keys),
        run("kernels", width=64, tolerance=0.02, **keys),
    )
    assert means(narrow, "lambda_min").limit.isna().all() and says(narrow, "model.tolerance=")
    limits = [means(better, end).limit.item() for end in ("lambda_min", "lambda_max")]
    assert limits == pytest.approx([float(truth[0]), float(truth[-1])], rel=0.15)


def test_a_factory_that_loads_its_weights_has_no_mean_to_put_beside_them():
    model = max_pooled(16, 8)
    assert run("kernels", model=lambda: model, n=8, dim=16, trials=1).table.limit.isna().all()


def test_the_jackknife_gives_the_spread_that_other_seeds_show():
    x = np.random.default_rng(0).normal(size=(60, 6))
    keys = {"data": (x[:20], x[:20, 0]), "test_data": (x[20:], x[20:, 0]), "initialisations": 4}
    keys |= {"model": max_pooled, "widths": [30], "kernels": ["ck"], "ridges": [0.1], "trials": 1}
    reports = [run("ridge", seed=seed, **keys) for seed in range(12)]
    values, errors = (
        np.array([means(report, f"kernel_test_error{end}").measured.item() for report in reports])
        for end in ("", "_standard_error")
    )
    assert 0.5 < np.sqrt(np.mean(errors**2)) / values.std(ddof=1) < 2


def test_a_limit_that_would_take_long_is_skipped_by_the_cheap_theory():
    keys = {"model": "cnn", "pooling": "global", "n": 200, "dim": 784, "width": 2, "trials": 1}
    report = run("kernels", theory="cheap", kernels=["ck"], **keys)
    assert says(report, "they are skipped") and report.table.limit.isna().all()


def test_a_learning_curve_has_the_limit_of_the_sampled_mean():
    keys = {"model": max_pooled, "n": 30, "dim": 16, "width": 300, "kernels": ["ck"], "trials": 1}
    table = run("learning_curve", sizes=[10], ridges=[0.1], **keys).table
    assert table.limit.item() == pytest.approx(table.predicted.item(), rel=0.15)


class Layered(nn.Module):
    def __init__(self, dim, width, first_scale=1.0, is_residual=False):
        super().__init__()
        self.first, self.second = dense(dim, width)[0], nn.Linear(width, width)
        self.head, self.first_scale, self.is_residual = (
            nn.Linear(width, 1),
            first_scale,
            is_residual,
        )

    def forward(self, x):
        h = self.first_scale * self.first(x).tanh()
        return self.head(self.second(h).tanh() + h if self.is_residual else self.second(h).tanh())


def test_a_dense_network_gives_its_inner_layers_and_no_limit_in_another_scale():
    def largest(model):
        report = run("kernels", model=model, data=x, kernels=["ck"], trials=1, theory="cheap")
        return means(report, "lambda_max", "ck_1", "kernel")

    torch.manual_seed(0)
    x, model = torch.randn(8, 6, dtype=torch.float64), Layered(6, 300).double()
    h = model.first(x).tanh().detach()
    found = largest(model)
    assert found.measured.item() == pytest.approx(torch.linalg.matrix_norm(h, 2).item() ** 2 / 300)
    assert found.limit.item() == pytest.approx(found.measured.item(), rel=0.1)
    scaled = largest(Layered(6, 300, first_scale=3))
    assert scaled.measured.notna().all() and scaled.limit.isna().all()
    assert largest(Layered(6, 300, is_residual=True)).empty
