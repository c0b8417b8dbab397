import json
from pathlib import Path

import pytest
import torch
from torch import nn

from benchmarks.twins import in_torch
from nnrmt import AccuracyError, InputError, TwoLayerNet, trained_ensemble
from nnrmt.numerics.randomness import gaussian

FIXTURE = Path(__file__).parents[1] / "fixtures/neural_tangents/ensembles.json"


@pytest.mark.parametrize("record", json.loads(FIXTURE.read_text()), ids=lambda r: r["name"])
def test_the_ensemble_is_that_of_neural_tangents(record):
    x, y, x_test, means, covariances = (
        torch.tensor(record[key], dtype=torch.float64)
        for key in ("x", "y", "x_test", "means", "covariances")
    )
    model = in_torch(record["layers"], x)
    for time, *theirs in zip(record["times"], means, covariances, strict=True):
        ours = trained_ensemble(model, x, y, x_test, time, record["ridge"])
        torch.testing.assert_close(list(ours), theirs, rtol=1e-5, atol=1e-7)


def test_the_ensemble_is_that_of_real_networks_trained_by_small_steps():
    count, width, steps, rate = 400, 128, 25, 0.02
    rows, y = gaussian((7, 3), 0, "rows").float() / 3**0.5, torch.tensor([1.0, -1, 0.5, 2])
    model = TwoLayerNet(3, 20_000, "tanh")
    w, a = (gaussian((count, width, k), 0, k).float().requires_grad_() for k in (3, 1))

    def outputs(x):
        return (model.activation(x @ w.mT) @ a)[..., 0] / width**0.5

    optimiser = torch.optim.SGD([w, a], rate)
    for _ in range(steps):
        optimiser.zero_grad()
        ((outputs(rows[:4]) - y).square().sum() / 2).backward()
        optimiser.step()
    found = outputs(rows[4:]).detach().double()

    def standard_errors_from(time):
        mean, covariance = trained_ensemble(model, rows[:4], y, rows[4:], time)
        variances = covariance.diagonal()
        of_mean = (found.mean(0) - mean).abs() / variances.sqrt()
        spread = (variances.outer(variances) + covariance.square()).sqrt()
        of_covariance = (found.T.cov() - covariance).abs() / spread
        return [float(gaps.max()) * count**0.5 for gaps in (of_mean, of_covariance)]

    assert max(standard_errors_from(steps * rate)) < 4 < min(standard_errors_from(steps * rate / 3))


def test_what_the_formula_does_not_cover_is_refused():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 512), nn.Tanh(), nn.Linear(512, 1))
    nn.init.normal_(model[0].weight)
    x = torch.linspace(-1, 1, 30)[:, None]
    with pytest.raises(AccuracyError, match="ridge of at least"):
        trained_ensemble(model, x, x.sin(), x[:2])
    with pytest.raises(InputError, match="time"):
        trained_ensemble(model, x, x.sin(), x[:2], time=-1)
    nn.init.constant_(model[2].bias, 0.5)
    with pytest.raises(InputError, match="set it to 0"):
        trained_ensemble(model, x, x.sin(), x[:2], ridge=0.1)
