"""Labels are read by one rule, which asks where classes and amounts cannot be told apart."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_diabetes

import nnrmt
from nnrmt import InputError
from nnrmt.numerics.labels import accuracy, read_labels, with_integer_ids

RNG = np.random.default_rng(0)
DIABETES = load_diabetes().target
SVHN = [4948, 13861, 10585, 8497, 7458, 6882, 5727, 5595, 5045, 4659]  # the sizes of its classes


def reading(y):
    try:
        return "numbers" if read_labels(y).classes is None else "classes"
    except InputError as error:
        return "asks" if "task='regression'" in str(error) else str(error)


@pytest.mark.parametrize(
    ("labels", "task", "columns", "classes"),
    [
        (["b", "a", "b"], "auto", [[1], [-1], [1]], ["a", "b"]),
        ([0.0, 1.0, 0.0], "auto", [[-1], [1], [-1]], [0, 1]),
        ([3.0, 8.0, 3.0], "classification", [[-1], [1], [-1]], [3, 8]),
        ([2, 0, 1], "auto", [[0, 0, 1], [1, 0, 0], [0, 1, 0]], [0, 1, 2]),
        ([2, 0, 1], "regression", [[2], [0], [1]], None),
        ([0.5, 0.25], "auto", [[0.5], [0.25]], None),
        ([[0, 1], [1, 0]], "auto", [[1], [-1]], [0, 1]),
        ([[0, 2], [1, 0]], "auto", [[0, 2], [1, 0]], None),
    ],
)
def test_the_codes(labels, task, columns, classes):
    values, found = read_labels(labels, task)
    assert (values.tolist(), None if found is None else found.tolist()) == (columns, classes)


CASES = {
    "rare positives": (np.arange(500) < 3, "classes"),
    "two ids": (np.repeat([2, 4], [90, 10]), "classes"),
    "uneven digits": (np.repeat(np.arange(10), SVHN), "classes"),
    "the first digits of MNIST": ([5, 0, 4, 1, 9, 2, 1, 3], "classes"),
    "a batch without a 0": ([7, 2, 1, 4, 1, 4, 9, 5, 6, 9, 1, 5], "classes"),
    "three of the digits": (np.tile([3, 5, 8], 9), "classes"),
    "100 classes": (RNG.integers(100, size=300).astype(np.uint8), "classes"),
    "1000 classes": (RNG.integers(1000, size=3000), "classes"),
    "diabetes": (DIABETES, "numbers"),
    "diabetes as integers": (DIABETES.astype(int), "asks"),
    "counts": (RNG.poisson(3, 200), "asks"),
    "few counts": (np.repeat(np.arange(8), [2, 6, 9, 9, 7, 4, 2, 1]), "asks"),
    "rare events": (RNG.poisson(0.5, 200), "asks"),
    "counts as floats": (RNG.poisson(3, 200).astype(float), "numbers"),
    "ratings": (np.arange(15) % 5 + 1, "asks"),
    "ratings to ten": (RNG.integers(1, 11, 200), "asks"),
    "ages": (RNG.integers(18, 90, 1000), "asks"),
    "signed": (np.arange(30) % 5 - 2, "asks"),
    "digits as floats": (np.arange(50.0) % 10, "asks"),
    "MATLAB's ids": (np.arange(30.0) % 3 + 1, "asks"),
    "round numbers": ([1.0, 2.0, 2.0], "numbers"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_rule(case):
    labels, expected = CASES[case]
    assert reading(labels) == expected


def test_batches_of_digits_are_classes_and_samples_of_counts_are_not():
    rng = np.random.default_rng(1)
    batches = [reading(rng.integers(10, size=n)) for n in (4, 8, 16, 32, 64) for _ in range(100)]
    assert batches.count("classes") >= 495  # Each of three tests fails about one in a thousand.
    assert {reading(rng.poisson(mean, 150)) for mean in (1, 2, 5, 20) for _ in range(50)} == {
        "asks"
    }


def test_a_files_floats_are_integers_only_where_they_could_be_ids():
    assert reading(with_integer_ids(np.arange(50.0) % 10)) == "classes"
    assert reading(with_integer_ids(np.repeat([1.0, 2, 3], [80, 15, 5]))) == "asks"
    assert reading(with_integer_ids(DIABETES)) == "numbers"


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, "", " "])
@pytest.mark.parametrize("holder", [list, pd.Series, pd.Categorical])
def test_a_missing_label_is_refused_with_its_row(missing, holder):
    assert reading(holder(["a", "None", missing, "a"])).startswith("y, row 2 ")


@pytest.mark.parametrize(
    ("first", "second", "shown"),
    [
        ("yes", "Yes", "'yes' .*'Yes' in row 3"),
        ("yes", "yes.", r"'yes' .*'yes\.'"),
        ("yes", "yes ", "'yes' .*'yes '"),
        ("yes", "yes\u200b", r"'yes' .*'yes\\u200b'"),
        ("caf\u00e9", "cafe\u0301", r"'caf\\xe9' .*'cafe\\u0301'"),
    ],
)
def test_two_spellings_of_one_label_are_both_named(first, second, shown):
    with pytest.raises(InputError, match=shown):
        read_labels([first, "no", first, second], "classification")


X = torch.from_numpy(RNG.normal(size=(30, 3)))
KERNEL = X @ X.T + torch.eye(30)
SMALL = {"widths": [4], "trials": 1, "kernels": ["ck"], "theory": "cheap"}
CALLERS = {
    "KernelRegression": lambda y, **task: nnrmt.KernelRegression(KERNEL, y, **task).loo_error,
    "learning_curve": lambda y, **task: repr(nnrmt.learning_curve(KERNEL, y, [5], **task)),
    "KernelMonitor": lambda y, **task: nnrmt.KernelMonitor(
        torch.nn.Linear(3, 1), X, y, kernels="ck", **task
    ).log(0)["ck/alignment"],
    "run": lambda y, **task: nnrmt.run("ridge", data=(X, y), **SMALL, **task).table.measured,
}


@pytest.mark.parametrize("caller", CALLERS)
def test_every_caller_asks_and_then_fits_the_amounts(caller):
    call, y = CALLERS[caller], DIABETES[:30]
    with pytest.raises(InputError, match="task='regression'"):
        call(y.astype(int))
    np.testing.assert_array_equal(call(y.astype(int), task="regression"), call(y))
    with pytest.raises(InputError, match=r"'yes' .*'Yes'"):
        call(["yes", "no"] * 14 + ["Yes", "no"])


def test_a_regression_predicts_indicators_in_their_own_units():
    fit = nnrmt.KernelRegression(torch.eye(2), [0.0, 1.0], ridge=1)
    assert fit.predict(torch.eye(2)).tolist() == pytest.approx([0, 0.5])


def test_accuracy_of_signs_and_of_one_hot_rows():
    assert accuracy(torch.tensor([[0.2], [0.1]]), torch.tensor([[1.0], [-1.0]])) == 0.5
    assert accuracy(torch.tensor([[0.1, 0.3, 0.2]]), torch.tensor([[0.0, 1.0, 0.0]])) == 1
