import math
import weakref

import pytest
import torch
from torch import nn

import nnrmt
from nnrmt import AccuracyWarning, InputError, empirical_ck, empirical_ntk, mean_kernels
from nnrmt.numerics.randomness import gaussian

X = gaussian((5, 3), 0, "rows")


def relu(width=24, outputs=1):
    net = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, outputs)).double()
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.5)
    return net


def exact(width=24):
    """The kernels of `relu` by Cho and Saul's (2009) arc-cosine formulas."""
    inner = X @ X.T + 1
    norms = inner.diagonal().outer(inner.diagonal()).sqrt()
    angle = (inner / norms).clamp(-1, 1).acos()
    ck = norms / 4 * (angle.sin() + (math.pi - angle) * angle.cos()) / (2 * math.pi)
    ntk = width * (ck + inner / 4 * (math.pi - angle) / (2 * math.pi)) + 1
    return {"ck": ck, "ntk": ntk, "nngp": (width * ck + 1) / 4}


def recording(build):
    models = []
    return models, lambda: models.append(build()) or models[-1]


def test_the_stated_error_is_the_size_of_the_true_one():
    means = [mean_kernels(relu, X, tolerance=0.1, seed=seed) for seed in range(12)]
    assert all(mean.error == max(mean.errors["ck"], mean.errors["ntk"]) <= 0.1 for mean in means)

    def ratios(name, truth):
        misses = [(getattr(m, name) - truth).norm() / truth.norm() / m.errors[name] for m in means]
        return torch.stack(misses)

    for name, truth in exact().items():
        # The mean of 12 squared ratios is 1, within a deviation of at most √(2/12).
        assert 0.3 < ratios(name, truth).square().mean() < 1 + 3 * 0.41
        assert ratios(name, truth).max() < 3.5 < ratios(name, 0.5 * truth).min()


def test_the_draws_go_as_the_inverse_square_of_the_tolerance_up_to_the_cap():
    few, many = (mean_kernels(relu, X, None, t, kernels=["ck"]) for t in (0.08, 0.04))
    assert 2 < many.draws / few.draws < 8 and many.ntk is None
    with pytest.warns(AccuracyWarning, match="max_draws=3 .* needs about"):
        assert mean_kernels(relu, X, max_draws=3, kernels=["ck"]).draws == 3


def test_it_holds_one_model_and_has_a_seed_of_its_own():
    alive, most, state = weakref.WeakSet(), [], torch.get_rng_state()

    def build():
        most.append(len(alive))
        alive.add(model := relu())
        return model

    first = mean_kernels(build, X, tolerance=0, max_draws=4, kernels=["ck"]).ck
    assert most == [0] * 4 and torch.get_rng_state().equal(state)
    torch.rand(1)
    again, other = (
        mean_kernels(relu, X, tolerance=0, max_draws=4, kernels=["ck"], seed=seed).ck
        for seed in (0, 1)
    )
    assert again.equal(first) and not other.allclose(first)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout())
        self.head = nn.Linear(4, 2)

    def forward(self, a, b):
        return {"logits": self.head(self.body(a * b)).sin()}


@pytest.mark.parametrize(
    ("training", "options"),
    [
        (True, {"outputs": "full", "parameters": "body"}),
        (False, {"diagonal": True}),
        (False, {"batch_statistics": True}),
    ],
)
def test_it_is_the_mean_of_the_empirical_kernels_under_their_options(training, options):
    models, build = recording(lambda: Pair().train(training))
    x, x2 = {"a": X, "b": X.flip(0)}, None if "diagonal" in options else {"a": X[:2], "b": X[3:]}
    mean = mean_kernels(build, x, x2, 0, max_draws=3, layer="body", select="logits", **options)
    assert all(model.body[3].training == training for model in models)

    shared = {"batch_statistics": options.get("batch_statistics", training)}
    ntks = [empirical_ntk(m.eval(), x, x2, select="logits", **shared | options) for m in models]
    torch.testing.assert_close(mean.ntk, sum(ntks) / 3)
    for found, where in (mean.ck, {"layer": "body"}), (mean.nngp, {"select": "logits"}):
        kernel = sum(empirical_ck(model, x, x2, **where, **shared) for model in models) / 3
        torch.testing.assert_close(found, kernel.diagonal() if "diagonal" in options else kernel)
    scatter = torch.stack(ntks).var(0).sum().sqrt() / mean.ntk.norm()
    assert mean.errors["ntk"] == pytest.approx(float(scatter) / 3**0.5)


def test_a_read_out_that_is_not_centred_gets_the_plain_mean_of_its_outputs():
    def build():
        net = relu(200)
        nn.init.uniform_(net[2].weight)
        return net

    models, build = recording(build)
    mean = mean_kernels(build, X, tolerance=0.1, kernels=["nngp"])
    outputs = torch.cat([model(X) for model in models], 1).detach()
    torch.testing.assert_close(mean.nngp, outputs @ outputs.T / len(models))


def test_gradients_flow_to_the_samples():
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))

    def loss(x, x2, **how):
        mean = mean_kernels(build, x, x2, 0, max_draws=2, **how)
        return (mean.ck * mean.ntk).sum() + mean.nngp.square().sum()

    x, x2, step = X[:3].clone().requires_grad_(), X[3:].clone().requires_grad_(), 1e-6 * X.flip(0)
    slope = torch.cat(torch.autograd.grad(loss(x, x2, differentiable=True), [x, x2]))
    above, below = (loss(*(X + sign * step).split(3)) for sign in (1, -1))
    assert float((slope * step).sum()) == pytest.approx(float(above - below) / 2, rel=1e-6)
    with pytest.warns(UserWarning, match="differentiable=True"):
        loss(x, x2)


def test_a_constant_kernel_has_no_error_but_a_constant_model_is_refused():
    mean = mean_kernels(lambda: nn.Linear(3, 1), X, kernels=["ntk"])
    torch.testing.assert_close((mean.ntk, mean.error), (X @ X.T + 1, 0.0))
    model = relu()
    with pytest.raises(InputError, match="same model every time"):
        mean_kernels(lambda: model, X)


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (nn.Linear(3, 1), {}, "makes a fresh one"),
        (lambda width: nn.Linear(3, width), {}, "no arguments"),
        (lambda: None, {}, "nn.Module"),
        (relu, {"tolerance": -1}, "tolerance"),
        (relu, {"max_draws": 1}, "max_draws"),
        (relu, {"kernels": ["psi"]}, "kernels"),
    ],
)
def test_bad_arguments_are_refused(build, options, cause):
    with pytest.raises(InputError, match=cause):
        nnrmt.mean_kernels(build, X, **options)
