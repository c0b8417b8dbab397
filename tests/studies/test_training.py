import numpy as np
import pytest
from torch import nn

from nnrmt import InputError
from nnrmt.data.sources import Mixture
from nnrmt.data.task import Recipe
from nnrmt.studies import training
from nnrmt.studies.models import Custom, Mlp
from tests.studies.helpers import means, setup_of


def test_a_linear_model_with_several_outputs_follows_its_prediction_exactly():
    model, data = Custom(factory=lambda dim: nn.Linear(dim, 3)), Recipe(Mixture(components=3))
    report = training(setup_of(model=model, data=data, n=15, dim=8, trials=1), steps=30)
    loss = means(report, "loss", "ntk", by="step")
    assert np.allclose(loss.measured, loss.predicted, rtol=1e-10)
    assert loss.measured[30] < loss.measured[0] / 2


@pytest.mark.parametrize("model", [None, Mlp(depth=2)], ids=["two_layer", "mlp"])
def test_loss_and_prediction_converge_as_the_width_grows(model):
    setup = setup_of("tanh", model, n=20, dim=20, widths=[20, 80, 640], trials=2, kernels=["ntk"])
    report = training(setup, steps=40, every=40)
    gap, drift = means(report, "loss_gap", "ntk"), means(report, "drift", "ntk")
    assert gap.measured.is_monotonic_decreasing and gap.measured[640] < gap.measured[20] / 8
    assert drift.measured[640] < drift.measured[20] / 4


def test_a_rate_that_must_diverge_is_refused():
    with pytest.raises(InputError, match="give less than"):
        training(setup_of(n=10, dim=10, widths=[20]), learning_rate=1e3)
