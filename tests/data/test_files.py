"""Files as other programs write them, label files, and files that cannot be read."""

import csv
import gzip
import sys
from fractions import Fraction
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.io import savemat
from sklearn.datasets import dump_svmlight_file, load_digits

from nnrmt.data import arrays
from nnrmt.data.files import read_file
from nnrmt.data.sources import Recorded
from nnrmt.data.task import Recipe
from nnrmt.errors import InputError

X = np.array([[1.5, -2.0], [0.0, 8.0], [3.0, 0.5], [-1.0, 4.0]])
Y = np.array([0, 1, 1, 0])


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        if isinstance(content, str):
            path.write_text(content)
        elif path.suffix == ".pt":
            torch.save(content, path)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        else:
            np.save(path, content)
        return path

    return save


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npy", X.astype(">f4")),
        ("x.npz", {"anything": X}),
        ("x.pt", torch.tensor(X, requires_grad=True)),
        ("x.pt", torch.tensor(X).bfloat16()),
        ("x.pt", torch.tensor(X).to_sparse()),
        ("x.pt", X.tolist()),
        ("X.TSV", pd.DataFrame(X).to_csv(sep="\t", header=False, index=False)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*[Ss]parse")
def test_each_format_gives_float64_samples(save, name, content):
    data = read_file(save(name, content))
    assert_array_equal(data.x, X, strict=True)
    assert (data.y, data.notes) == (None, ())


@pytest.mark.parametrize(("saved", "read"), [((5,), (5, 1)), ((2, 3, 4, 4), (2, 3, 4, 4))])
def test_a_vector_becomes_a_column_and_images_keep_their_shape(save, saved, read):
    assert read_file(save("x.npy", np.ones(saved, np.uint8))).x.shape == read


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("d.npz", {"X": X, "y": Y.astype(np.uint8)}, {}),
        ("d.npz", {"arr_0": X, "arr_1": Y[:, None]}, {"label_key": "arr_1"}),
        ("d.npz", {"a": X, "b": Y, "c": Y}, {"key": "a", "label_key": "b"}),
        ("d.pt", {"data": torch.tensor(X), "targets": Y.tolist()}, {}),
        ("d.pt", (torch.tensor(X), torch.tensor(Y).bool()), {}),
        ("d.pt", [torch.tensor(X), torch.tensor(Y)], {"key": 0, "label_key": 1}),
    ],
)
def test_samples_and_labels_from_one_file(save, name, content, options):
    data = read_file(save(name, content), **options)
    assert_array_equal(data.x, X, strict=True)
    assert_array_equal(data.y, Y, strict=True)


def test_labels_are_not_paired_with_samples_of_another_name(save):
    data = read_file(save("d.npz", {"x": X, "y": Y, "x_test": -X}), key="x_test")
    assert data.y is None
    assert data.notes == ("these entries were left out: x, y",)


def test_a_label_column_of_a_matrix(save):
    data = read_file(save("d.npy", np.column_stack([X, Y])), label_column=-1)
    assert_array_equal(data.x, X)
    assert_array_equal(data.y, Y)


@pytest.mark.parametrize("y", [Y, Y + 0.5, np.array(["big cat", "dog", "dog", "class 3"])])
@pytest.mark.parametrize("header", [False, True, ["y"]])
@pytest.mark.parametrize("index", [False, True])
def test_a_label_file_as_pandas_saves_it(save, y, header, index):
    labels = save("y.csv", pd.Series(y).to_csv(header=header, index=index))
    delimiter = "comma" if index and not header else None  # 0,1 alone could be a decimal.
    data = read_file(save("x.npy", X), label_path=labels, delimiter=delimiter)
    assert_array_equal(data.y, y, strict=True)


@pytest.mark.parametrize(
    ("name", "content", "y"),
    [
        ("y.npy", np.array([b"a", b"b", b"a", b"b"]), np.array(["a", "b", "a", "b"])),
        ("y.npz", {"labels": Y, "weights": X}, Y),
        ("y.pt", torch.tensor(X).float(), X),
        ("y.txt", "0 1\n1 0\n1 0\n0 1\n", np.eye(2, dtype=np.int64)[1 - Y]),
    ],
)
def test_label_files_in_other_formats(save, name, content, y):
    data = read_file(save("x.npy", X), label_path=save(name, content))
    assert_array_equal(data.y, y, strict=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("y.npy", Y[:3], "4 sample.*3 label"),
        ("y.csv", "a\nb\na\nb\na\n", "4 sample.*5 label"),
        ("y.csv", "1\n0\nnan\n1\n", "line 3, column 0"),
        ("y.csv", "a,1.5\nb,1.5\nc,1.5\nd,1.5\n", "holds only the labels"),
        ("y.npy", np.array([1, 0, np.inf, 1]), "row 2, column 0"),
        ("y.npy", np.array(["a", "nan", "b", "a"]), "row 1"),
        ("y.npy", np.ones((4, 2, 2)), "shape"),
    ],
)
def test_a_bad_label_file_is_refused(save, name, content, message):
    with pytest.raises(InputError, match=message):
        read_file(save("x.npy", X), label_path=save(name, content))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.npy", "", "is empty"),
        ("x.json", "1", "unknown suffix"),
        ("x.xlsx", "1", "not an Excel file"),
        ("x.npy", "1,2\n", "not a NumPy file"),
        ("x.pt", "1,2\n", "damaged"),
        ("x.npy", np.array([{}, {}]), "pickled objects"),
        ("x.npz", {"x": np.array([{}, {}])}, "pickled objects"),
        ("x.pt", Fraction(1, 2), "pickled objects"),
        ("x.npy", X + 1j, "complex128"),
        ("x.pt", torch.tensor(X + 1j), "complex128"),
        ("x.npy", X.astype(str), "real numbers"),
        ("x.npy", np.float64(1), "no rows"),
        ("x.npy", X[:0], "no rows"),
        ("x.pt", [[1.0], [1.0, 2.0]], "rectangular"),
        ("x.npy", np.where(X == 8, np.nan, X), "row 1, column 1"),
        ("x.npy", np.where(X == 3, np.inf, X)[:, None], r"row 2, entry \(0, 0\)"),
        ("x.npz", {"a": X, "b": X}, "data.key to one of: a, b"),
        ("x.npz", {"x": X, "y": Y, "labels": Y}, "data.label_key to one of"),
        ("x.npz", {"data": Y, "format": b"csr", "shape": (4, 4)}, "sparse"),
    ],
)
def test_a_bad_file_is_refused(save, name, content, message):
    with pytest.raises(InputError, match=message):
        read_file(save(name, content))


@pytest.mark.parametrize(
    ("name", "content"), [("x.npy", X), ("x.npz", {"x": X}), ("x.pt", torch.tensor(X))]
)
@pytest.mark.parametrize("keep", [3, 40, -9])
def test_a_truncated_file_is_refused(save, name, content, keep):
    path = save(name, content)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="damaged"):
        read_file(path)


def test_a_path_that_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_file(tmp_path / "x.npy")
    with pytest.raises(InputError, match="folder"):
        read_file(tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("x.npy", {"header": True}, "data.header does not apply"),
        ("x.npy", {"key": "x"}, "no named arrays"),
        ("x.npy", {"label_column": "y"}, "by position"),
        ("x.csv", {"key": "x"}, "data.key does not apply"),
        ("x.csv", {"label_column": 0, "label_key": "y"}, "only one"),
        ("x.csv", {"header": 0}, "true or false"),
        ("x.csv", {"skip_rows": -1}, "number of lines"),
        ("x.csv", {"delimiter": "ab"}, "data.delimiter must be"),
        ("x.csv", {"decimal": "dot"}, "data.decimal must be"),
        ("x.csv", {"decimal": "comma"}, "semicolons"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(save, name, options, message):
    with pytest.raises(InputError, match=message):
        read_file(save(name, X if name == "x.npy" else "1,5,2,5\n"), **options)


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
    monkeypatch.setattr(arrays, "_MOST_VALUES_WIDENED", 50)
    x = read_file(tmp_path / "x.npz").x
    assert x.nbytes == 60
    task = Recipe(Recorded(x)).make(5, 0, None, seed=0)
    expected = pixels[task.positions["train_rows"]].astype(float)
    assert_array_equal(task.x.numpy(), expected, strict=True)


@pytest.mark.parametrize("name", ["t.parquet.gz", "t.parquet.gzip"])
def test_parquet_is_read_whether_it_is_compressed_within_or_as_a_whole(tmp_path, name):
    FRAME.to_parquet(tmp_path / name, compression="gzip")
    (tmp_path / "whole.parquet.gz").write_bytes(gzip.compress(FRAME.to_parquet()))
    for each in (name, "whole.parquet.gz"):
        assert_array_equal(read_file(tmp_path / each, **BY_NAME).x, X, strict=True)


def test_a_sheet_is_read_as_a_text_table_is(tmp_path):
    frame = FRAME.assign(
        y=list("abba"), flag=Y == 1, small=[1e-30 / 4, 0.1234567890123456, 1e22, 3]
    )
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        frame.rename(columns={"flag": "two\nlines"}).to_excel(
            book, sheet_name="a", startrow=2, startcol=1
        )
        book.sheets["a"]["B1"] = "Measurements"
        frame.mask(frame == 8).to_excel(book, sheet_name="gap", index=False, startrow=1)
        frame[["y"]].to_excel(book, sheet_name="labels", index=False)
        pd.DataFrame(X).to_excel(book, sheet_name="bare", header=False, index=False)
    data = read_file(path, key="a", **BY_NAME)
    assert_array_equal(data.x, frame.drop(columns="y").to_numpy(float), strict=True)
    assert data.y.tolist() == list("abba")
    assert all(word in str(data.notes) for word in ("title", "header", "row index", "gap, labels"))
    bare = read_file(path, key="bare", label_path=path)
    assert (bare.x.tolist(), bare.y.tolist()) == (X.tolist(), list("abba"))
    with pytest.raises(InputError, match=r"'gap'\], line 4, column 1 .*empty"):
        read_file(path, key="gap", **BY_NAME)
    with pytest.raises(InputError, match=r"data\.key to one of: a, gap"):
        read_file(path)


@pytest.mark.parametrize("zero_based", [False, True])
@pytest.mark.parametrize("unused", [0, -1])
@pytest.mark.parametrize("part", [0, 1])
def test_a_libsvm_pair_shares_its_columns(tmp_path, zero_based, unused, part):
    pair, sources = [np.c_[X, Y + 1], np.c_[-X, Y + 2]], []
    pair[part][:, unused] = 0
    for x in pair:
        dump_svmlight_file(x, Y, str(tmp_path / "t.svm"), zero_based=zero_based)
        data = read_file(tmp_path / "t.svm")
        sources.append(Recorded(data.x, data.y, first_index=data.first_index))
    task = Recipe(sources[0], test=sources[1]).make(None, None, None, 0)
    assert_array_equal([task.x, task.x_test], pair)
    assert task.is_classification


@pytest.mark.parametrize(
    ("saved", "labels", "read"),
    [((4, 1, 3, 1), 4, (4, 1, 3, 1)), ((1, 3), 1, (1, 3)), ((4,), 4, (4, 1)), ((4, 1), 4, (4, 1))],
)
def test_matlab_keeps_axes_of_length_one(tmp_path, saved, labels, read):
    savemat(tmp_path / "t.mat", {"x": np.ones(saved), "y": Y[:labels]})
    assert read_file(tmp_path / "t.mat").x.shape == read


@pytest.mark.parametrize("kind", [str, object], ids=["matrix of characters", "cell array"])
def test_matlab_text_loses_its_padding(tmp_path, kind):
    names = ["cat", "big dog", "cat", "ox"]
    savemat(tmp_path / "t.mat", {"x": X, "y": np.array(names, kind)})
    assert read_file(tmp_path / "t.mat").y.tolist() == names
    savemat(tmp_path / "t.mat", {"x": X, "y": np.array([*names[:3], ""], kind)})
    with pytest.raises(InputError, match=r"row 3 .* missing"):
        read_file(tmp_path / "t.mat")


def test_a_sheet_may_have_empty_rows_and_numbers_that_were_typed_as_text(tmp_path):
    rows = [[2.5, "3.387,2"], [None, None], [1.234, "1,5"]]
    pd.DataFrame(rows, columns=["a", "b"]).to_excel(path := tmp_path / "t.xlsx", index=False)
    with pytest.raises(InputError, match=r"line 2, column 1 .*data\.decimal=comma"):
        read_file(path)
    assert read_file(path, decimal="comma").x.tolist() == [[2.5, 3387.2], [1.234, 1.5]]
