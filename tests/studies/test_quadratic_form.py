import numpy as np
import pytest

from tests.studies.helpers import agree, means, run, says, setup_of

BY = ["matrix", "size"]


def test_the_mean_is_the_trace_and_the_spread_is_within_the_scale_of_the_bound():
    report = run("quadratic_form", activation="tanh", n=80, dim=80, width=3000, trials=6)
    assert len(means(report, "mean", by=BY)) == 12 and agree(means(report, "mean", by=BY), 0, 5)
    spread = means(report, "spread", by=BY)
    assert (spread.measured < spread.limit).all()
    # A Gaussian tail of this spread would need this constant, and the true one is a little heavier.
    gaussian = (spread.measured / spread.limit) ** 2 / 2
    assert (means(report, "constant", by=BY).measured / gaussian).between(0.5, 5).all()


def test_a_linear_activation_has_the_spread_of_a_gaussian_form():
    keys = {"activation": "linear", "n": 40, "dim": 60, "width": 20000, "trials": 1}
    setup = setup_of("quadratic_form", **keys)
    overlaps = (setup.task.x @ setup.task.x.T).numpy()
    product = overlaps @ np.linalg.inv(overlaps + 0.5 * np.eye(40))
    spread = means(
        run("quadratic_form", matrices="resolvent", shift=0.5, **keys), "spread", by="size"
    )
    assert spread.measured[40] == pytest.approx(np.sqrt(2 * (product @ product).trace()), rel=0.02)


def test_there_is_no_constant_without_a_lipschitz_one():
    report = run("quadratic_form", activation="quadratic", n=8, dim=8, width=50)
    assert means(report, "constant").measured.isna().all() and says(report, "not Lipschitz")
