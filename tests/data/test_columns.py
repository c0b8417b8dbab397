"""Identifiers and labels do not slip in among the features, in a file or in a data frame."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nnrmt.data.files import read_file, read_frame
from nnrmt.errors import InputError

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 2)).round(12)  # A workbook is written with 16 digits.
Y = np.repeat(["a", "b", "c"], 20)
FRAME = pd.DataFrame(X, columns=["length", "width"]).assign(species=Y)
SPARSE = np.sort(RNG.choice(10**6, 60, replace=False))


@pytest.fixture(params=["csv", "parquet", "excel", "frame"])
def read(request, tmp_path):
    def read(frame, **keys):
        if request.param == "frame":
            return read_frame(frame, **keys)
        path = tmp_path / f"table.{request.param.replace('excel', 'xlsx')}"
        getattr(frame, f"to_{request.param}")(path, index=False)
        return read_file(path, **keys)

    return read


@pytest.mark.parametrize(
    ("name", "values", "at"),
    [
        ("sample_id", np.arange(1001, 1061), 0),
        ("PassengerId", SPARSE, 0),
        ("id", SPARSE, 3),
        ("patientID", SPARSE[:30].repeat(2), 1),
        ("index", RNG.permutation(100)[:60], 1),
        ("level_0", SPARSE, 1),
        ("X", SPARSE, 0),
        ("anything", RNG.permutation(60) + 500.0, 2),
    ],
)
def test_an_identifier_is_refused_with_the_keys_that_settle_it(read, name, values, at):
    frame = FRAME.copy()
    frame.insert(at, name, values)
    with pytest.raises(InputError, match=rf"'{name}'.*drop_columns=\[{name}\].*keep_columns=\["):
        read(frame, label_column="species")
    dropped = read(frame, label_column="species", drop_columns=[name])
    assert_array_equal(dropped.x, X, strict=True)
    assert_array_equal(dropped.y, Y, strict=True)
    assert any(name in note and "left out" in note for note in dropped.notes)
    for keep in ([name], "all"):
        kept = read(frame, label_column="species", keep_columns=keep)
        assert_array_equal(kept.x, frame.drop(columns="species"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("price", SPARSE),
        ("lipid", SPARSE),
        ("refractive_index", X[:, 0]),
        ("uv_index", np.arange(60) % 11),
        ("has_id", np.arange(60) % 2),
        ("smoker", np.arange(60) % 2 == 0),
    ],
)
def test_an_ordinary_column_stays_a_feature(read, name, values):
    data = read(FRAME.assign(**{name: values}), label_column="species")
    assert_array_equal(data.x, np.c_[X, values], strict=True)


def test_the_remedy_keeps_the_columns_that_are_dropped_already(read):
    frame = FRAME.assign(name=[f"S{i}" for i in SPARSE], **{"case no.": SPARSE})
    with pytest.raises(InputError, match=re.escape("data.drop_columns=[name]")):
        read(frame, label_column="species")
    with pytest.raises(InputError, match=re.escape("data.drop_columns=[name,4]")):
        read(frame, label_column="species", drop_columns="name")
    assert_array_equal(read(frame, label_column="species", drop_columns=["name", 4]).x, X)


@pytest.mark.parametrize("name", ["target", "Label"])
def test_a_column_named_as_labels_is_announced_or_refused(read, name):
    frame = FRAME.assign(**{name: np.arange(60) // 20})
    data = read(frame, drop_columns="species")
    assert (data.x.shape, data.y) == ((60, 3), None)
    assert any(f"data.label_column={name}" in note for note in data.notes)
    with pytest.raises(InputError, match=f"'{name}'.* named like the labels"):
        read(frame, label_column="species")
    assert read(frame, label_column="species", keep_columns="all").x.shape == (60, 3)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"drop_columns": ["colour"]}, "no such column. It has length, width, species"),
        ({"drop_columns": [3]}, "has 3 column"),
        ({"drop_columns": [0, 1], "label_column": 2}, "no column left"),
        ({"drop_columns": [-1], "label_column": 2}, "includes data.label_column"),
        ({"label_column": [1, 2]}, "one column"),
    ],
)
def test_a_wrong_choice_of_columns_is_refused(read, keys, message):
    with pytest.raises(InputError, match=message):
        read(FRAME, **keys)


@pytest.mark.parametrize("column", ["width", "species"])
def test_a_missing_value_is_refused_with_its_place(read, column):
    frame = FRAME.convert_dtypes()
    frame.loc[7, column] = None
    with pytest.raises(InputError, match=f"(line 9|row 7).*'{column}'"):
        read(frame, label_column="species")


def test_a_dropped_column_may_have_gaps_and_labels_may_be_categorical(read):
    frame = FRAME.astype({"species": "category"}).assign(remark=["wet, cold"] + [None] * 59)
    data = read(frame, label_column="species", drop_columns="remark")
    assert_array_equal(data.x, X)
    assert_array_equal(data.y, Y, strict=True)
