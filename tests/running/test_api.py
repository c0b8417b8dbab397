import copy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import nnrmt
from tests.studies.helpers import means, run, says

X = np.random.default_rng(0).normal(size=(10, 4))


@pytest.fixture
def model():
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh(), nn.Linear(6, 1)
    )
    net(torch.randn(8, 4)).sum().backward()
    return net


def test_a_module_is_measured_as_it_is(model):
    report = run("kernels", model=model, data=X)
    ntk = nnrmt.empirical_ntk(copy.deepcopy(model).eval(), torch.tensor(X), method="jacobian")
    expected = torch.linalg.eigvalsh(ntk)[None].numpy()
    assert report.arrays["kernels/ntk/eigenvalues"] == pytest.approx(expected, abs=1e-10)
    assert report.table.width.isna().all()


@pytest.mark.parametrize("study", ["kernels", "ridge", "training"])
@pytest.mark.parametrize("through_a_factory", [False, True])
def test_no_study_changes_the_users_model_or_the_global_seed(model, study, through_a_factory):
    before, gradient = copy.deepcopy(model.state_dict()), model[0].weight.grad.clone()
    state, weight = torch.get_rng_state(), model[0].weight
    run(study, model=(lambda: model) if through_a_factory else model, data=X, trials=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight is weight and weight.grad.equal(gradient)
    assert all(module.training for module in model.modules()) and torch.get_rng_state().equal(state)


def test_a_fixed_module_cannot_range_over_widths(model):
    with pytest.raises(nnrmt.InputError, match="function of width"):
        run("concentration", model=model, data=X)


def test_random_features_in_a_buffer_count_as_random():
    class Features(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.register_buffer("directions", torch.randn(4, width))
            self.head = nn.Linear(width, 1, bias=False)
            nn.init.zeros_(self.head.weight)

        def forward(self, x):
            return self.head((x @ self.directions).cos())

    report = run("concentration", model=Features, data=X, widths=[20, 2000], kernels=["ck"])
    assert -0.65 < means(report, "rate", by="kernel").measured.item() < -0.35


def test_the_rate_of_a_default_initialised_ntk_is_fitted_to_its_relative_error_from_n_up():
    def build(width):
        net = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))
        for parameter in net[0].parameters():  # uniform ones on four inputs leave a gap of 4%
            nn.init.normal_(parameter, std=12**-0.5)
        return net

    report = run("concentration", model=build, data=X, widths=[2, 50, 800], trials=40)
    relative = report.table.query("quantity == 'relative_error' and kernel == 'ntk' and width > 2")
    slope = np.polyfit(np.log(relative.width), np.log(relative.measured), 1)[0]
    assert means(report, "rate", "ntk", "kernel").measured.item() == pytest.approx(slope)
    assert slope == pytest.approx(-0.5, abs=0.15) and says(report, "NTK grows with the width")


@pytest.mark.parametrize("activation", [torch.tanh, nn.Tanh(), nnrmt.Activation("tanh")])
def test_an_activation_may_be_any_callable(activation):
    keys = {"data": X / 2, "width": 20, "trials": 1, "precision": "float64", "theory": "cheap"}
    expected = run("kernels", activation="tanh", **keys).table
    found = run("kernels", activation=activation, **keys).table
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4)


def test_a_study_runs_where_gradients_are_off(model):
    expected = run("training", model=model, data=X, steps=3).table
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            pd.testing.assert_frame_equal(
                run("training", model=model, data=X, steps=3).table, expected
            )
