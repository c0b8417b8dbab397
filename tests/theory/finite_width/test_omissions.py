"""The corrections for what the equations omit, against plain draws."""

from functools import partial

import pytest

from nnrmt.theory import thresholds
from nnrmt.theory.answers import Refusal
from nnrmt.theory.finite_width import lambda_min, omissions, ridge
from tests.theory.finite_width.networks import chain_of, is_near, ladder_of, rows, simulate


def test_the_training_error_of_a_deep_kernel_is_low_without_its_correction(monkeypatch):
    (x, x_test, y, target), chains = rows("digits", 40, 1), partial(chain_of, 64, depth=3)
    case = ladder_of(chains, x, x_test), "ntk", 100, y, 1e-3
    seen = simulate(chains(100), "ntk", x, x_test, y, target, 1e-3, 200)["train"]
    assert is_near(ridge.train_errors(*case).item(), seen, 0.05)
    monkeypatch.setattr(omissions, "correction", lambda *_: 1.0)
    assert not is_near(ridge.train_errors(*case).item(), seen, 0.05)


def test_a_narrow_ntks_smallest_eigenvalue_is_high_without_its_correction(monkeypatch):
    (x, x_test, y, target), chains = rows("digits", 200, 1), partial(chain_of, 64)
    case = ladder_of(chains, x), "ntk", 150
    seen = simulate(chains(150), "ntk", x, x_test, y, target, 1.0, 100)["least"]
    assert is_near(lambda_min.general(*case).mean, seen, 0.03)
    monkeypatch.setattr(omissions, "correction", lambda *_: 1.0)
    assert not is_near(lambda_min.general(*case).mean, seen, 0.03)


@pytest.mark.parametrize(
    ("index", "cause"), [(0, "varies too much"), (1, "a few neurons"), (2, "a narrow inner layer")]
)
def test_each_effect_has_its_own_cutoff_and_cause(index, cause):
    cutoff = thresholds.OMISSIONS["train_error", "deep ntk"][1][index]

    def correction(effect):
        effects = omissions.Omissions(*(effect * (i == index) for i in range(3)))
        return omissions.correction("train_error", "deep ntk", effects)

    assert correction(0.0) == 1 and correction(cutoff) > 0
    with pytest.raises(Refusal, match=cause):
        correction(-1.01 * cutoff)
