import numpy as np
import pytest
import torch
from torch import nn

from nnrmt import InputError
from tests.studies.helpers import means, run, says, setup_of

LINEAR = {"model": lambda dim: nn.Linear(dim, 3), "data": "gaussian_mixture", "components": 3}
LINEAR |= {"n": 15, "dim": 8, "trials": 1}


def test_a_linear_model_with_several_outputs_follows_its_prediction_exactly():
    report = run("training", steps=30, **LINEAR)
    loss = means(report, "loss", "ntk", by="step")
    assert np.allclose(loss.measured, loss.predicted, rtol=1e-10)
    assert loss.measured[30] < loss.measured[0] / 2
    # Its kernels cannot move, so each stays at its limit.
    still = report.table.query("quantity not in ['loss', 'learning_rate']")
    assert len(still) > 20 and np.allclose(still.measured, still.limit, atol=1e-9)


@pytest.mark.parametrize("model", ["two_layer", {"name": "mlp", "depth": 2}], ids=str)
def test_loss_and_prediction_converge_as_the_width_grows(model):
    sizes = {"n": 20, "dim": 20, "widths": [20, 80, 640], "trials": 2, "steps": 40, "every": 40}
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


def test_adam_gives_the_losses_of_a_plain_loop_and_no_prediction():
    keys = LINEAR | {"optimizer": "adam", "learning_rate": 0.05, "steps": 5}
    setup, report, losses = setup_of("training", **keys), run("training", **keys), []
    with setup.architecture.build(setup.task, setup.width, setup.seeds[0]) as (net, x, *_):
        optimiser, y = torch.optim.Adam(net.parameters(), 0.05), setup.task.labels(0, 0)[0]
        for _ in range(6):
            optimiser.zero_grad()
            ((loss := nn.functional.mse_loss(net(x), y)) / 2).backward()
            optimiser.step()
            losses.append(loss.item())
    assert list(means(report, "loss", "ntk", by="step").measured) == pytest.approx(losses)
    assert report.table[["predicted", "limit"]].isna().all(axis=None) and says(report, "full-batch")


def test_minibatches_follow_the_full_batch_only_roughly_and_get_no_prediction():
    whole, same, batched = (
        means(
            run("training", steps=30, learning_rate=0.1, batch_size=size, **LINEAR),
            "loss",
            "ntk",
            "step",
        )
        for size in (None, 15, 5)
    )
    assert whole.equals(same) and batched.predicted.isna().all()
    assert 1e-4 < (batched.measured / whole.measured - 1).abs().max() < 0.1


def test_single_rows_converge_at_the_default_rate():
    report, x = (
        run("training", steps=150, batch_size=1, **LINEAR),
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

    first, second = (run("training", model=model, layer=k, n=6, dim=4, steps=2) for k in (0, 1))
    assert means(first, "lambda_max").measured.item() > means(second, "lambda_max").measured.item()


def test_a_rate_that_must_diverge_is_refused():
    with pytest.raises(InputError, match="give less than"):
        run("training", n=10, dim=10, widths=[20], learning_rate=1e3)
