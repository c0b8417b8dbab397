import math

import pytest

from nnrmt.studies.findings import Findings, disagreements
from nnrmt.theory.answers import Prediction


@pytest.mark.parametrize(
    ("measured", "prediction", "resolution", "is_named"),
    [
        ([1.19, 1.2, 1.21], Prediction(1), 0, True),
        ([0.79, 0.8, 0.81], Prediction(1), 0, True),
        ([1.09, 1.1, 1.11], Prediction(1), 0, False),  # within 15%
        ([1.1, 1.2, 1.3], Prediction(1), 0, False),  # 3.5 standard errors
        ([1.19, 1.2, 1.21], Prediction(1, std=0.1), 0, False),  # as the theory's spread allows
        ([1e-9, 1e-9], Prediction(0), 1e-8, False),  # rounding
        ([1e-7, 1e-7], Prediction(0), 1e-8, True),
        ([3, 3.1], Prediction(math.inf), 0, True),
        ([3, 3.1], Prediction(limit=1), 0, False),
    ],
)
def test_a_quantity_is_named_beyond_four_standard_errors_and_15_percent(
    measured, prediction, resolution, is_named
):
    findings = Findings("ridge", ())
    for trial, value in enumerate(measured):
        findings.add("ntk", "error", value, prediction, resolution=resolution, width=8, trial=trial)
        findings.add("ck", "error", 1, Prediction(1), width=8, trial=trial)
    sentences = disagreements(findings)
    assert len(sentences) == is_named
    assert all("NTK's error" in each and "width = 8" in each for each in sentences)


@pytest.mark.parametrize("measured", [[2.0], [2.0, 2.01]])
def test_standard_errors_are_spoken_of_only_where_there_are_several_trials(measured):
    findings = Findings("ridge", ())
    for trial, value in enumerate(measured):
        findings.add("ck", "error", value, Prediction(1), trial=trial)
    assert ("standard errors" in disagreements(findings)[0]) == (len(measured) > 1)
