import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import nnrmt
from tests.studies.helpers import means, run, says, setup_of

RANDOM = np.random.default_rng(0)
X, Y = 3 + RANDOM.normal(size=(30, 4)), np.arange(30) % 3
FRAME = pd.DataFrame(X, columns=list("abcd"))
SMALL = {"widths": [10], "trials": 1, "kernels": ["ck"], "theory": "cheap"}


def test_an_array_is_used_whole_and_as_it_is_however_long():
    x = 3 + RANDOM.normal(size=(1200, 2))
    assert np.array_equal(setup_of("kernels", data=x).task.x, x)
    assert np.array_equal(setup_of("kernels", data=torch.tensor(x), model="mlp").task.x, x)


def test_n_and_preprocess_say_otherwise():
    x = setup_of("kernels", data=X, n=10, preprocess=["centre"]).task.x
    assert x.shape == (10, 4) and np.allclose(x.mean(0), 0)


@pytest.mark.parametrize(
    "keys",
    [
        {"data": [torch.tensor(X), torch.tensor(Y)]},
        {"data": (FRAME, pd.Series(Y))},
        {"data": FRAME.assign(kind=Y), "label_column": "kind"},
        {"data": TensorDataset(torch.tensor(X), torch.tensor(Y))},
        {"data": "table.csv", "label_column": "kind", "preprocess": []},
    ],
    ids=["tensors", "frame and series", "frame", "dataset", "path"],
)
def test_each_form_of_the_same_data_gives_the_same_table(keys, here):
    FRAME.assign(kind=Y).to_csv("table.csv", index=False)
    expected = run("ridge", data=(X, Y), **SMALL).table
    pd.testing.assert_frame_equal(run("ridge", **keys, **SMALL).table, expected)
    assert "test_accuracy" in set(expected.quantity)


def test_test_data_is_what_the_error_is_measured_on():
    x_test, y, y_test = (
        RANDOM.normal(size=(500, 4)),
        RANDOM.normal(size=30),
        RANDOM.normal(size=500),
    )
    keys = {"data": (X, y), "test_data": (x_test, y_test), "precision": "float64", **SMALL}
    net = nnrmt.TwoLayerNet(4, 10, "relu", setup_of("ridge", **keys).seeds[0])
    alpha = np.linalg.solve(net.ck(X).numpy() + 0.001 * np.eye(30), y)
    error = np.mean((net.ck(x_test, X).numpy() @ alpha - y_test) ** 2)
    assert means(run("ridge", **keys), "test_error").measured.item() == pytest.approx(error)


def test_without_test_data_a_fifth_is_held_back_and_that_is_said():
    assert says(run("ridge", data=(X, Y), **SMALL), "Using 24 of the 30 rows")


def test_classes_are_coded_alike_where_the_test_data_lacks_one():
    task = setup_of("ridge", data=(X, Y), test_data=(X[:2], np.array([2, 1]))).task
    train, test = task.labels(0, 0)
    assert test.equal(train[[2, 1]])


def test_the_command_line_reads_test_data_from_a_file(command, here):
    FRAME.assign(kind=Y)[:20].to_csv("train.csv", index=False)
    FRAME.assign(kind=Y)[20:].to_csv("test.csv", index=False)
    line = "study=ridge widths=[10] trials=1 kernels=[ck] theory=cheap ridges=[0.001]"
    outcome = command(f"{line} data=train.csv test_data=test.csv data.label_column=kind")
    keys = {"data": (X[:20], Y[:20]), "test_data": (X[20:], Y[20:]), **SMALL}
    expected = run("ridge", preprocess=["centre", "scale"], **keys).table
    pd.testing.assert_frame_equal(outcome.table, expected)
    assert set(outcome.record["files"]) == {"train.csv", "test.csv"}


def test_shapes_and_integers_reach_the_model():
    seen = set()

    class Tokens(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.positions = nn.Parameter(torch.randn(2, 3, width))
            self.embed, self.head = nn.Embedding(9, width), nn.Linear(width, 1)

        def forward(self, ids):
            seen.add((ids.dtype, ids.shape[1:]))
            return self.head((self.embed(ids) + self.positions).mean((1, 2)))

    ids = torch.from_numpy(RANDOM.integers(9, size=(8, 2, 3), dtype=np.int32))
    run("kernels", model=Tokens, data=ids, width=4, trials=1)
    assert seen == {(torch.int32, (2, 3))}
    # A file has no dtypes, but whole numbers may be tokens.
    table = run("kernels", model=Tokens, data=ids.double(), width=4, trials=1).table
    assert np.isfinite(table.measured).all() and (torch.int64, (2, 3)) in seen


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"data": (X, Y[:5])}, "30 samples and 5 labels"),
        ({"data": (X, Y), "test_data": (X[:, :2], Y)}, "shape"),
        ({"data": (X, Y), "test_data": X}, "both have labels"),
        ({"test_data": X}, "draws its own test rows"),
        ({"data": {"x": X}}, "dict"),
        ({"data": np.where(X > 4, np.nan, X)}, "nan"),
        ({"data": FRAME.assign(id=range(30))}, "drop_columns"),
        ({"data": "missing.csv"}, "No such file"),
    ],
)
def test_bad_data_is_refused_with_the_cause(keys, cause):
    with pytest.raises(nnrmt.InputError, match=cause):
        run("ridge", **keys, **SMALL)
