"""What the widths share, and the budget of work."""

from functools import partial

import numpy as np
import pytest

from nnrmt.theory.answers import Refusal
from nnrmt.theory.finite_width import ladder as ladders
from nnrmt.theory.finite_width import lambda_min, ridge, spectrum
from nnrmt.theory.finite_width.equations import Equations
from tests.theory.finite_width.networks import chain_of, ladder_of, linear_layers, rows

X, X_TEST, Y, TARGET = rows("gaussian", 40, 15, dim=30)
DEEP = partial(chain_of, 30, depth=2, bias=0.2)


def test_a_curve_gains_widths_where_it_bends():
    ladder, variances, heights = ladder_of(DEEP, X, X_TEST), {}, {}

    def visit(width):
        variances[width] = ridge.test_outputs(ladder, "ck", width, Y, 0.003, TARGET).variance
        heights[width] = np.log([variances[width] + 0.1])

    for width in [640, 320, 80, 20]:
        visit(width)
    assert not list(ladder.smoothing(heights, range(24, 640, 4), dearest=1e12))
    for width in ladder.smoothing(heights, range(24, 640, 4), dearest=0.0):
        visit(width)
    assert sum(30 <= w <= 53 for w in variances) > 3 * sum(320 < w < 640 for w in variances) + 2
    assert 36 <= max(variances, key=variances.get) <= 44


def test_a_stretch_of_refused_widths_is_bisected_and_not_walked_through():
    heights, asked = {10: np.zeros(1), 1000: np.ones(1)}, []
    for width in ladder_of(DEEP, X).smoothing(heights, range(10, 1000), dearest=0.0):
        asked.append(width)
        if not 40 < width < 300:
            heights[width] = np.array([float(width > 100)])
    assert (
        len(asked) < 25 and any(33 < w <= 40 for w in asked) and any(300 <= w < 360 for w in asked)
    )


def test_cheap_theory_keeps_the_closed_forms_and_names_what_it_skips():
    deep, shallow = (ladder_of(c, X, X_TEST, False) for c in (DEEP, partial(chain_of, 30)))
    assert ridge.test_outputs(shallow, "ntk", 2000, Y, 0.1, TARGET).variance > 0
    for skipped in [
        partial(ridge.test_outputs, deep, "ck", 200, Y, 0.1, TARGET),
        partial(spectrum.general_law, deep, "ck", 200),
        partial(lambda_min.general, deep, "ntk", 200),
        partial(ridge.test_outputs, shallow, "ntk", 10, Y, 0.1, TARGET),
    ]:
        with pytest.raises(Refusal, match="theory=cheap skips"):
            skipped()


def test_a_long_solve_is_announced_once_and_before_it_starts(monkeypatch):
    warnings = []
    ladder = ladder_of(DEEP, X, X_TEST, warn=lambda text: warnings.append((text, len(ladder.fits))))
    ridge.test_outputs(ladder, "ck", 200, Y, 0.1, TARGET)
    assert not warnings
    monkeypatch.setattr(ladders, "_LONG", 1e6)
    for width in (800, 400):
        ridge.test_outputs(ladder, "ck", width, Y, 0.1, TARGET)
    ((text, solves),) = warnings
    assert "dominate this run: theory=cheap" in text and solves == 1


def test_widths_share_their_moments_where_they_can_and_keep_what_fits(monkeypatch):
    ladder = ladder_of(DEEP, X)
    assert ladder.kernel("ntk", 50).limit is ladder.kernel("ntk", 500).limit

    ladder = ladder_of(partial(linear_layers, 30), X)
    wide = ladder.kernel("ck", 500).limit
    monkeypatch.setattr(ladders, "_KEPT_BYTES", 2.5 * wide.moments.most_bytes)
    middle, narrow = (ladder.kernel("ck", width).limit for width in (100, 50))
    assert wide.moments is not middle.moments is not narrow.moments
    assert ladder.kernel("ck", 500).limit is wide and ladder.kernel("ck", 100).limit is not middle


def test_asking_width_by_width_costs_no_more_than_asking_curve_by_curve(monkeypatch):
    def steps(cases):
        ladder, calls = ladder_of(DEEP, X, X_TEST), []
        monkeypatch.setattr(Equations, "following", lambda *a: calls.append(0) or following(*a))
        for width, penalty in cases:
            ridge.effective_dimension(ladder, "ck", width, Y, penalty)
        return len(calls)

    following, cases = Equations.following, [(w, p) for w in (50, 45, 44) for p in (0.1, 0.01)]
    cold = sum(steps([case]) for case in cases)
    assert steps(cases) == steps(sorted(cases, key=lambda case: case[1])) < cold
