"""Files as other programs write them."""

import csv
import gzip
import sys
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file, load_digits

from nnrmt.data.files import read_file, values
from nnrmt.data.sources import Recorded
from nnrmt.data.task import Recipe
from nnrmt.errors import InputError

X = np.array([[1.5, -2.0], [0.0, 8.0], [3.0, 0.5], [-1.0, 4.0]])
Y = np.array([0, 1, 1, 0])
FRAME = pd.DataFrame(X, columns=["a, cm", "größe"]).assign(y=Y)


def _csv(**options):
    return lambda path: FRAME.to_csv(path, index=False, **options)


def _libsvm(path):
    dump_svmlight_file(X, Y, str(path), zero_based=False)


BY_NAME = {"label_column": "y"}
WRITERS = [
    *((f"t.{end}", _csv(), BY_NAME) for end in ("csv.gz", "csv.bz2", "data.xz", "dat.zip", "data")),
    ("t.csv", _csv(encoding="cp1252"), BY_NAME | {"encoding": "cp1252"}),
    ("t.txt", _csv(encoding="utf-16", sep="\t"), BY_NAME | {"encoding": "utf-16"}),
    ("t.csv", _csv(quotechar="'", quoting=csv.QUOTE_NONNUMERIC), BY_NAME),
    ("t.csv", _csv(quotechar="'", quoting=csv.QUOTE_ALL), BY_NAME),
    ("t.tsv", _csv(quotechar="'", quoting=csv.QUOTE_NONNUMERIC, sep="\t"), BY_NAME),
    ("t.txt", lambda path: FRAME.to_csv(path, sep=" ", index_label=False, quoting=2), BY_NAME),
    ("t.csv", lambda path: FRAME.set_axis(list("pqrs")).to_csv(path, index_label=False), BY_NAME),
    ("train", _csv(), BY_NAME | {"format": "table"}),
    ("t.parquet", lambda path: FRAME.set_axis([9, 3, 5, 1]).to_parquet(path), BY_NAME),
    ("t.mat", lambda path: savemat(path, {"X": X, "y": Y}), {}),
    ("t.mat", lambda path: savemat(path, {"X": sparse.csc_array(X), "Y": Y[:, None]}), {}),
    ("t.libsvm", _libsvm, {}),
    ("heart_scale", _libsvm, {"format": "libsvm"}),
    ("t.npz", lambda path: np.savez(path, x=X, y=Y, about=np.array([{}])), {}),
    (
        "t.npy",
        lambda path: np.save(path, np.c_[np.arange(4), X, Y]),
        {"label_column": -1, "drop_columns": [0]},
    ),
]


@pytest.mark.parametrize(("name", "write", "keys"), WRITERS)
def test_each_file_gives_the_same_samples_and_labels(tmp_path, name, write, keys):
    write(tmp_path / name)
    data = read_file(tmp_path / name, **keys)
    assert_array_equal(data.x, X, strict=True)
    assert_array_equal(data.y, Y)


@pytest.mark.parametrize(
    ("name", "write", "keys"), [w for w in WRITERS if w[0].endswith(("z", "2", "p", "et", "mat"))]
)
def test_a_file_that_is_cut_short_is_refused(tmp_path, name, write, keys):
    write(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="Save it again"):
        read_file(path, **keys)


def test_the_digits_of_scikit_learn_read_as_it_reads_them():
    data = read_file(files("sklearn.datasets.data") / "digits.csv.gz", label_column=-1)
    x, y = load_digits(return_X_y=True)
    assert_array_equal(data.x, x, strict=True)
    assert_array_equal(data.y, y)


def test_labels_from_parquet_and_from_a_compressed_file(tmp_path):
    np.save(tmp_path / "x.npy", X)
    pd.DataFrame({"kind": list("abba")}).to_parquet(tmp_path / "y.parquet")
    (tmp_path / "y.txt.gz").write_bytes(gzip.compress(b"a\nb\nb\na\n"))
    for name in ("y.parquet", "y.txt.gz"):
        assert read_file(tmp_path / "x.npy", label_path=tmp_path / name).y.tolist() == list("abba")


def test_libsvm_names_its_key_and_its_extra(tmp_path, monkeypatch):
    (path := tmp_path / "t.txt").write_text("1 1:0.5 2:1\n-1 1:2 2:3\n")
    with pytest.raises(InputError, match=r"data\.format=libsvm"):
        read_file(path)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(InputError, match=r"nnrmt\[libsvm\]"):
        read_file(path, format="libsvm")


def test_a_sparse_matrix_too_large_to_fill_in_is_refused(tmp_path):
    (path := tmp_path / "t.svm").write_text("1 2000000000:1\n" * 1000)
    with pytest.raises(InputError, match="GB of memory"):
        read_file(path)


def test_a_large_array_is_converted_only_where_it_is_used(tmp_path, monkeypatch):
    pixels = np.arange(60, dtype=np.uint8).reshape(20, 3)
    np.savez_compressed(tmp_path / "x.npz", x=pixels)
    monkeypatch.setattr(values, "_MOST_VALUES_WIDENED", 50)
    x = read_file(tmp_path / "x.npz").x
    assert x.nbytes == 60
    task = Recipe(Recorded(x)).make(5, 0, None, seed=0)
    expected = pixels[task.positions["train_rows"]].astype(float)
    assert_array_equal(task.x.numpy(), expected, strict=True)
