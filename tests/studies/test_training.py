from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam

from nnrmt import InputError, linearize
from nnrmt.empirical.training import shuffled_batches
from tests.studies.helpers import means, run, says, setup_of

LINEAR = {"model": lambda dim: nn.Linear(dim, 3), "data": "gaussian_mixture", "components": 3}
LINEAR |= {"n": 15, "n_test": 6, "dim": 8, "trials": 1}


def test_a_linear_model_with_several_outputs_follows_its_prediction_exactly():
    report = run("training", steps=30, **LINEAR)
    loss = means(report, "loss", "ntk", by="step")
    assert np.allclose(loss.measured, loss.predicted, rtol=1e-10)
    assert loss.measured[30] < loss.measured[0] / 2
    # Its kernels cannot move, so each stays at its limit.
    still = report.table.query("kernel == 'ck' or quantity in ['drift', 'lambda_max', 'sharpness']")
    assert len(still) > 20 and np.allclose(still.measured, still.limit, atol=1e-9)


@pytest.mark.parametrize("model", ["two_layer", {"name": "mlp", "depth": 2}], ids=str)
def test_loss_and_prediction_converge_as_the_width_grows(model):
    sizes = {"n": 20, "n_test": 0, "dim": 20, "widths": [20, 80, 640], "trials": 2}
    sizes |= {"steps": 40, "every": 40}
    report = run("training", activation="tanh", model=model, kernels=["ntk"], **sizes)
    gap, drift = means(report, "loss_gap", "ntk"), means(report, "drift", "ntk")
    assert gap.measured.is_monotonic_decreasing and gap.measured[640] < gap.measured[20] / 8
    assert 0 < drift.measured[640] < drift.measured[20] / 4
    assert (gap.limit == 0).all() and (drift.limit == 0).all()
    loss = report.table.query("quantity == 'loss' and width == 20 and trial == 0")
    worst = (loss.measured - loss.predicted).abs().max() / loss.measured.iloc[0]
    gaps = report.table.query("quantity == 'loss_gap' and width == 20 and trial == 0")
    assert gaps.measured.item() == pytest.approx(worst)
    top = means(report, "lambda_max", "ntk", by=["step", "width"])
    assert list(top.limit[40]) == list(top.measured[0]) != list(top.measured[40])


@pytest.mark.parametrize(
    "keys",
    [
        {"optimizer": "adam", "learning_rate": 0.02, "weight_decay": 0.1},
        {"loss": "cross_entropy", "momentum": 0.9, "weight_decay": 0.01, "batch_size": 4},
        {"rate_factors": {"*.bias": 0, "2.weight": 0.5}},
    ],
    ids=str,
)
def test_the_network_and_its_linearisation_follow_plain_loops(keys):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 3)).double()
    x, x_test = torch.randn(2, 12, 4).double()
    y, y_test = torch.arange(24).view(2, 12) % 3
    keys = {"learning_rate": 0.05, "steps": 4, "every": 4, "trials": 1, "theory": "cheap"} | keys
    report = run("training", model=model, data=(x, y), test_data=(x_test, y_test), **keys)

    def error(outputs, labels):
        if "loss" in keys:
            return functional.cross_entropy(outputs, labels)
        return functional.mse_loss(outputs, functional.one_hot(labels).double())

    for column, net in [("predicted", linearize(model)), ("measured", model)]:
        factors = [1, 0, 0.5, 0] if "rate_factors" in keys else [1] * 4
        pairs = zip(net.parameters(), factors, strict=True)
        groups = [{"params": p, "lr": keys["learning_rate"] * factor} for p, factor in pairs]
        options = {key: keys[key] for key in ("momentum", "weight_decay") if key in keys}
        optimiser = (Adam if "optimizer" in keys else SGD)(groups, **options)
        for rows in islice(shuffled_batches(12, keys.get("batch_size", 12), 0, 0), 4):
            optimiser.zero_grad()
            (error(net(x[rows]), y[rows]) / (1 if "loss" in keys else 2)).backward()
            optimiser.step()
        last = report.table.query("step == 4").groupby("quantity")[column].mean()
        assert last.loss == pytest.approx(error(net(x), y).item())
        assert last.test_error == pytest.approx(error(net(x_test), y_test).item())
        assert last.test_accuracy == (net(x_test).argmax(1) == y_test).double().mean()

    h, h_test = (model[:2](rows).detach() / 8 for rows in (x, x_test))
    labels, (values, vectors) = functional.one_hot(y).double(), torch.linalg.eigh(h @ h.T)
    fitted = h_test @ h.T @ torch.linalg.solve(h @ h.T + 1e-3 * torch.eye(12), labels)
    expected = {
        ("ck", "eigenvalue"): values.flip(0)[:5],
        ("ck", "label_share"): (vectors.flip(1).T @ labels).square().sum(1).cumsum(0)[:5] / 12,
        ("ck", "ridge_test_error"): [functional.mse_loss(fitted, functional.one_hot(y_test))],
        ("weights", "eigenvalue"): torch.linalg.svdvals(model[0].weight.detach()) ** 2 / 64,
    }
    measured = report.table.query("step == 4").groupby(["kernel", "quantity"]).measured
    for key, numbers in expected.items():
        assert list(measured.get_group(key)) == pytest.approx(list(map(float, numbers)), rel=1e-5)


@pytest.mark.parametrize(
    ("model", "width"), [({"name": "mlp", "depth": 2, "bias_std": 0.1}, 64), ("cnn", 4)], ids=str
)
def test_a_built_in_network_has_an_output_for_each_class(model, width):
    keys = {"n": 50, "n_test": 50, "widths": [width], "trials": 1, "steps": 12, "every": 12}
    keys |= {"loss": "cross_entropy", "richness": 1, "learning_rate": 2, "momentum": 0.5}
    report = run("training", model=model, data="digits", **keys)
    loss, right = (means(report, name, "ntk", "step") for name in ("loss", "test_accuracy"))
    assert loss.measured[0] == pytest.approx(np.log(10)) and right.measured[12] > 0.3
    assert report.table.predicted.isna().all() and loss.limit.notna().all()


def test_a_network_whose_ntk_grows_has_its_linearisation_only_as_the_limit():
    def model(dim):
        return nn.Sequential(nn.Linear(dim, 16), nn.Tanh(), nn.Linear(16, 3))

    keys = LINEAR | {"model": model, "loss": "cross_entropy", "kernels": ["ck"], "theory": "cheap"}
    report = run("training", steps=30, every=3, learning_rate=0.5, **keys)
    loss = means(report, "loss", "ntk", "step")
    gap = (loss.measured - loss.limit).abs() / loss.measured[0]
    assert loss.predicted.count() > 3 and gap[loss.predicted.notna()].max() < 0.05 < gap[30]
    assert says(report, "not lazy")


def test_the_sharpness_by_products_is_that_by_the_matrix(monkeypatch):
    keys = LINEAR | {"model": "two_layer", "widths": [8], "loss": "cross_entropy", "steps": 1}
    keys |= {"rate_factors": {"a": 0.1}}
    dense = means(run("training", **keys), "sharpness", "ntk", "step").measured
    monkeypatch.setattr("nnrmt.studies.course.SMALL", 0)
    assert np.allclose(means(run("training", **keys), "sharpness", "ntk", "step").measured, dense)


def test_two_classes_may_have_two_outputs_and_rows_are_held_back_only_when_asked():
    data = torch.randn(20, 3), ["no", "yes"] * 10
    keys = {"model": nn.Linear(3, 2), "data": data, "trials": 1}
    keys |= {"loss": "cross_entropy", "steps": 1}
    whole, split = run("training", **keys), run("training", n_test=4, **keys)
    assert says(whole, "Using 20 of") and says(whole, "No rows are left")
    assert says(split, "Using 16 of") and "test_accuracy" in set(split.table.quantity)


def test_single_rows_converge_at_the_default_rate():
    report, x = (
        run("training", steps=150, every=150, batch_size=1, **LINEAR),
        setup_of("training", **LINEAR).task.x,
    )
    loss = means(report, "loss", "ntk", by="step")
    assert loss.measured[150] < loss.measured[0] / 2
    ntk = x @ x.T + 1  # of each of the three outputs
    curvature = float(torch.linalg.eigvalsh(ntk)[-1] / 45 + ntk.diagonal().max())
    rate = means(report, "learning_rate", "ntk").measured.item()
    assert rate == pytest.approx(0.1 * 2 / curvature)


def test_the_cks_layer_may_be_a_number():
    def model(dim):
        return nn.Sequential(nn.Linear(dim, 5), nn.Tanh(), nn.Linear(5, 1))

    first, second = (
        run("training", model=model, layer=k, n=6, dim=4, steps=1, trials=1, initialisations=4)
        for k in (0, 1)
    )
    assert means(first, "lambda_max").measured.item() > means(second, "lambda_max").measured.item()


def test_above_the_critical_rate_a_network_catapults_and_far_above_it_diverges():
    keys = {"n": 8, "dim": 8, "widths": [128], "trials": 1, "kernels": ["ntk"], "every": 150}
    critical = 10 * means(run("training", steps=1, **keys), "learning_rate", "ntk").measured.item()
    report = run("training", steps=150, learning_rate=1.5 * critical, **keys)
    loss, sharp = (means(report, name, "ntk", "step") for name in ("loss", "sharpness"))
    edge = means(report, "edge_of_stability", "ntk").measured.item()
    assert loss.measured[3] > 1.5 * loss.measured[1] and loss.measured[150] < 1e-10
    assert sharp.measured[0] == pytest.approx(1.5 * edge) and sharp.measured[150] < edge
    assert loss.predicted[1:].isna().all() and sharp.limit.isna().all()
    assert says(report, "not lazy") and not says(report, "diverg")
    report = run("training", steps=30, learning_rate=100 * critical, **keys)
    assert says(report, "diverged at width 128")
    assert means(report, "test_error", "ntk", "step").measured[30] == np.inf


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss": "cross_entropy"}, "needs classes"),
        ({"momentum": 1}, "less than 1"),
        ({"richness": 1, "model": nn.Linear(4, 1)}, "built-in"),
        ({"richness": 1e-5, "precision": "float32"}, "float64"),
        ({"rate_factors": {"w": 2}}, "rate_factors holds 'w'"),
        ({"rate_factors": {"*": 0}}, "nothing to train"),
        ({"rate_factors": 2}, "each pattern"),
        ({"model": nn.Linear(4, 2)}, "an output for each column"),
    ],
    ids=str,
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(InputError, match=message):
        run("training", n=4, dim=4, widths=[4], **keys)
