"""A study measures the network that trains, which normalises by the batch."""

import copy

import pytest
import torch
from torch import nn

import nnrmt
from tests.studies.helpers import run, says, setup_of

SOURCE = torch.Generator().manual_seed(0)
X = 3 + torch.randn(12, 5, generator=SOURCE, dtype=torch.float64)
Y = torch.randn(12, generator=SOURCE, dtype=torch.float64)


def build(width=16):
    layers = nn.Linear(5, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 1)
    return nn.Sequential(*layers).double()


def looped_ntk(model):
    model = copy.deepcopy(model)
    rows = (torch.autograd.grad(f, [*model.parameters()], retain_graph=True) for f in model(X))
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])
    return jacobian @ jacobian.T


def largest(report):
    return report.table.query("kernel == 'ntk' and quantity == 'lambda_max'").measured.iloc[0]


@pytest.mark.parametrize("matrix_free", [False, True])
def test_fresh_statistics_give_way_to_the_batchs_and_fitted_ones_stay(matrix_free):
    model = build()
    report = run("kernels", model=model, data=(X, Y), matrix_free=matrix_free)
    in_training, in_eval = (looped_ntk(model.train(mode)) for mode in (True, False))
    assert largest(report) == pytest.approx(float(torch.linalg.eigvalsh(in_training)[-1]))
    assert largest(report) != pytest.approx(float(torch.linalg.eigvalsh(in_eval)[-1]), rel=0.1)
    assert says(report, "no fitted running statistics") and report.table.limit.isna().all()

    model.train()(X)
    report = run("kernels", model=model, data=(X, Y), matrix_free=matrix_free)
    fitted = looped_ntk(model.eval())
    assert largest(report) == pytest.approx(float(torch.linalg.eigvalsh(fitted)[-1]))


def test_training_follows_a_plain_loop_in_train_mode():
    model = build()
    table = run("training", model=model, data=(X, Y), steps=5, learning_rate=0.01, trials=1).table
    assert not model[1].running_mean.any()
    optimiser, losses = torch.optim.SGD(model.train().parameters(), 0.01), []
    for _ in range(6):
        optimiser.zero_grad()
        losses.append((loss := (model(X).flatten() - Y).square().mean()).item())
        (loss / 2).backward()
        optimiser.step()
    rows = table.query("quantity == 'loss'")
    assert list(rows.measured) == pytest.approx(losses)
    assert list(rows.predicted) == pytest.approx(losses, rel=0.05)


def test_test_rows_are_normalised_by_the_training_rows():
    model, keys = build(), {"data": (X[:8], Y[:8]), "test_data": (X[8:], Y[8:]), "kernels": ["ck"]}
    table = run("ridge", model=model, **keys).table
    z = model[0](X).detach()
    h = torch.relu((z - z[:8].mean(0)) / (z[:8].var(0, correction=0) + 1e-5).sqrt())
    kernel = h @ h[:8].T / 16
    outputs = kernel[8:] @ torch.linalg.solve(kernel[:8] + 1e-3 * torch.eye(8), Y[:8])
    measured = table.query("quantity == 'test_error'").measured.item()
    assert measured == pytest.approx(float((outputs - Y[8:]).square().mean()))
    setup = setup_of("ridge", model=model, **keys)
    with setup.architecture.build(setup.task, 16, 0) as network:
        torch.testing.assert_close(network.outputs(test=True), model[3](h[8:]))
    with pytest.raises(nnrmt.InputError, match="training batch's statistics"):
        run("ridge", model=model, matrix_free=True, **keys)
