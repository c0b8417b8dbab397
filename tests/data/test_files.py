"""Binary formats, label files, and files that cannot be read."""

from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_array_equal

from nnrmt.data.files import read_file
from nnrmt.errors import InputError

X = np.array([[1.5, -2.0], [0.25, 8.0], [3.0, 0.5], [-1.0, 4.0]])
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
        ("x.xlsx", "1", "unknown suffix"),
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
