"""Text tables give the right numbers, or a refusal that names the place and the remedy."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from nnrmt.data import tables
from nnrmt.data.files import read_file
from nnrmt.errors import InputError

X = [[1.5, -2.0], [0.25, 1200.0]]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_file(path, **options)

    return read


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("1.5,-2\n0.25,1200", None),
        ("\ufeff1.5,-2\r\n0.25,1200\r\n", None),
        ("1.5, −2\r.25, 1.2E3\r", None),
        ('"1.5","-2"\n"0.25","1200"\n', None),
        ("  1.5    -2\n 0.25 \t 1200 \n", None),
        ("1.5|-2\n0.25|1200\n", None),
        ("a,b\n1.5,-2\n0.25,1200\n", "line 1 was read as a header"),
        ("\n1.5,-2\n \n0.25,1200\n,\n", "3 blank or comment line(s) were left out: 1, 3, 5"),
        ("# a b\n1.5 -2\n0.25 1200\n", "comment line(s) were left out: 1"),
        ("1.5,-2,\n0.25,1200,\n", "after the last column"),
        ("1,5;-2\n0,25;1200\n", "decimal marks"),
        ("1,5 -2\n0,25 1200\n", "decimal marks"),
        ('"1,5",-2\n"0,25",1200\n', "decimal marks"),
        ("Run 3,\n1.5,-2\n0.25,1200\n", "line 1 was read as a title"),
        ("Run 3 of 4\na b\n1.5 -2\n0.25 1200\n", "line 1 was read as a title"),
        (",0,1\n7,1.5,-2\n3,0.25,1200\n", "column 0 was read as a row index"),
        (",Unnamed: 0,a,b\n0,0,1.5,-2\n1,1,0.25,1200\n", "column 1 ('Unnamed: 0') was read as"),
        ('"","V1","V2"\n"p",1.5,-2\n"q",0.25,1200\n', "row index"),
    ],
)
def test_ways_of_saving_give_the_same_numbers_and_a_note(read, text, note):
    data = read(text)
    assert data.x.tolist() == X
    assert any(note in line for line in data.notes) if note else not data.notes


@pytest.mark.parametrize(
    ("text", "remedy", "options", "x"),
    [
        ("1,5\n2,25\n", "data.decimal=comma", {"decimal": "comma"}, [[1.5], [2.25]]),
        ("1,5\n2,25\n", "data.delimiter=comma", {"delimiter": "comma"}, [[1, 5], [2, 25]]),
        ("a\n1,5\n2\n", "data.decimal=comma", {"decimal": ","}, [[1.5], [2]]),
        ("1,200;3\n4;5\n", "data.decimal=comma", {"decimal": "comma"}, [[1.2, 3], [4, 5]]),
        ("1.200;3\n4;5\n", "data.decimal=comma", {"decimal": "comma"}, [[1200, 3], [4, 5]]),
        ('1.5,-2\n0.25,"1,200.0"\n', "data.decimal=point", {"decimal": "point"}, X),
        ("1,5;-2\n0,25;1\u00a0200\n", "data.decimal=comma", {"decimal": "comma"}, X),
        ("0,1\n1.5,-2\n0.25,1200\n", "data.header=true", {"header": True}, X),
        ("0\n0.5\n", "data.header=false", {"header": False}, [[0], [0.5]]),
        ("0,1,2\n7,8,9\n", "data.header=true", {"header": True}, [[7, 8, 9]]),
        ("0,1,2,0\n7,8,9,1\n", "data.header=true", {"header": True}, [[7, 8, 9, 1]]),
        ("400,410,420\n.5,.5,.5\n", "data.header=true", {"header": True}, [[0.5] * 3]),
        ("a,2\n1.5,-2\n0.25,1200\n", "data.header=true", {"header": True}, X),
        ("0,1.5,-2\n1,0.25,1200\n", "data.index_column=true", {"index_column": True}, X),
        ("0,1.5\n1,2.5\n", "or false to keep", {"index_column": False}, [[0, 1.5], [1, 2.5]]),
        ("p,1.5,-2\nq,0.25,1200\n", "data.index_column=true", {"index_column": True}, X),
        ("Lab, May, 2024\n1.5,-2\n0.25,1200\n", "data.skip_rows=1", {"skip_rows": 1}, X),
        ("Lab, May\na,b\n1.5,-2\n0.25,1200\n", "data.skip_rows=1", {"skip_rows": 1}, X),
        ("Run\na\n1.5\n", "data.skip_rows=1", {"skip_rows": 1}, [[1.5]]),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_option_that_settles_it(
    read, text, remedy, options, x
):
    with pytest.raises(InputError, match=remedy):
        read(text)
    assert read(text, **options).x.tolist() == x


@pytest.mark.parametrize("cell", ["", "NaN", "-inf", "1e999", "#N/A", "oops", "1.5x", "1_0", "5%"])
@pytest.mark.parametrize(("i", "j"), [(0, 0), (0, 2), (2, 1)])
def test_a_bad_cell_is_refused_with_its_place_even_in_the_first_row(read, cell, i, j):
    rows = [["1.5", "2.5", "3.5"] for _ in range(3)]
    rows[i][j] = cell
    with pytest.raises(InputError, match=f"line {i + 2}, column {j}:"):
        read("\n" + "\n".join(map(",".join, rows)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1.5,2\n3.5\n4.5,5\n", "line 2 has 1 cell"),
        ("1.5,2\n3.5,4,5\n4.5,5\n", "line 2 has 3 cell"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "line 1 has 2 cell"),
        ("a,b,c\n1.5,2,\n3.5,4,\n", r"line 2, column 2 \('c'\): the cell is empty"),
        ("1.5,2\n,\n3.5,4\n", "line 2, column 0: every cell is empty"),
        ('a\n1.5\n""\n2.5\n', "line 3"),
        ("a\nabout 1.5\n2.5\n3.5\n4.5\n", "line 2, column 0"),
        ("NaN\n1.5\n", "line 1, column 0"),
        ("1,5;2\n3.5;4\n", "line 2, column 0: '3.5' is not a number with a decimal comma"),
        ('1.5,2\n3.5,"4\n4.5,5\n', "line 2: a quote is not closed"),
        ("1.5,cat\n2.5,dog\n", "data.label_column=1"),
        ("a,b\n", "no data below"),
        ("\n\n# nothing\n", "no data"),
        ("1.5,2\n".encode("utf-16"), "not UTF-8"),
        ("größe\n1.5\n".encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_broken_table_is_refused_with_the_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_shuffled_index_is_not_taken_for_a_feature(read):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2))).sample(20, random_state=0)
    with pytest.raises(InputError, match="looks like row numbers"):
        read(frame.to_csv(header=False))
    with pytest.raises(InputError, match="looks like row numbers"):
        read(frame.add_prefix("x").to_csv(index_label="id"))


def test_blocks_join_up_and_a_late_fault_keeps_its_line(read, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTERS", 200)
    text = "".join(f"{i}.5,{i % 3}\n" for i in range(300))
    data = read(text, label_column=1)
    assert_array_equal(data.x[:, 0], np.arange(300) + 0.5)
    assert_array_equal(data.y, np.arange(300) % 3)
    with pytest.raises(InputError, match="line 301, column 0"):
        read(text + "nan,1\n")


@pytest.mark.parametrize(
    ("text", "column", "y", "kind"),
    [
        ("1.5,-2,cat\n0.25,1200,big dog\n", -1, ["cat", "big dog"], "U"),
        ("cat 1.5 -2\ndog 0.25 1200\n", 0, ["cat", "dog"], "U"),
        ("a,y,b\n1.5,+1,-2\n0.25,-1,1200\n", "y", [1, -1], "i"),
        ("a,Kind,b\n1.5,1,-2\n0.25,2,1200\n", "kind", [1, 2], "i"),
        ("Y,y,b\n1.5,1,-2\n0.25,2,1200\n", "y", [1, 2], "i"),
        ("# a b y\n1.5 -2 1.0\n0.25 1200 2\n", "y", [1, 2], "i"),
        ("1,5;-2;0,5\n0,25;1200;2\n", "2", [0.5, 2.0], "f"),
        (",a,b,y\n0,1.5,-2,4\n1,0.25,1200,4\n", 3, [4, 4], "i"),
    ],
)
def test_a_label_column_keeps_its_kind_and_its_first_row(read, text, column, y, kind):
    data = read(text, label_column=column)
    assert (data.x.tolist(), data.y.tolist(), data.y.dtype.kind) == (X, y, kind)


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ("a,b\n1.5,2\n", "y", "It has a, b"),
        ("a,a\n1.5,2\n", "a", "several columns"),
        ("1.5,2\n", "y", "no header"),
        ("1.5,2\n", 2, "has 2 column"),
        ("1.5\n", 0, "no column left"),
        (",a,b\n0,1.5,2\n", 0, "row index there"),
        ("1.5,cat\n2.5,NA\n3.5,dog\n", 1, "line 2, column 1"),
        ("1.5,1\n2.5,l\n3.5,0\n", 1, "line 2, column 1"),
        ("1.5,5%\n2.5,6%\n", 1, "carries a unit"),
        ("0,1,2\ncat,7,8\ndog,7,9\n", 0, "data.header=true"),
    ],
)
def test_a_bad_label_column_is_refused(read, text, column, message):
    with pytest.raises(InputError, match=message):
        read(text, label_column=column)


@pytest.mark.parametrize("options", [{}, {"delimiter": ","}, {"header": "a b c", "footer": "end"}])
def test_savetxt_round_trips_exactly(tmp_path, options):
    x = np.random.default_rng(0).normal(size=(5, 3)) * [1e-310, 1, 1e300]
    np.savetxt(tmp_path / "x.txt", x, **options)
    assert_array_equal(read_file(tmp_path / "x.txt").x, x)


def test_a_declared_header_that_is_a_comment_costs_no_row(read):
    assert read("# a,b\n1.5,-2\n0.25,1200\n", header=True).x.tolist() == X


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 99),
    shape=st.tuples(st.integers(3, 12), st.integers(3, 5)),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    header=st.sampled_from(["named", "numbered", "none"]),
    labels=st.sampled_from([None, ["cat", "big dog"], [0, 1], [0.5, -1.25]]),
    above=st.sampled_from(["", "\n", "Measurements\n", "# saved today\n"]),
    line_end=st.sampled_from(["\n", "\r\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    quoting=st.sampled_from([0, 1]),
    index=st.booleans(),
)
def test_every_way_of_saving_one_table_reads_back_exactly(
    tmp_path_factory, seed, shape, marks, header, labels, above, line_end, encoding, quoting, index
):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape) * 10.0 ** rng.integers(-8, 8, size=shape)
    y = None if labels is None else rng.choice(labels, size=len(x))
    frame = pd.DataFrame(x)
    frame = frame.add_prefix("x") if header == "named" else frame
    frame = frame if y is None else frame.assign(y=y)
    text = frame.to_csv(
        sep=marks[0],
        decimal=marks[1],
        header=header != "none",
        index=index,
        quoting=quoting,
        lineterminator=line_end,
    )
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    path.write_bytes((above + text).encode(encoding))

    options = {"label_column": None if y is None else -1}
    if index and header == "none":
        with pytest.raises(InputError, match=r"data\.index_column=true"):
            read_file(path, **options)
        options["index_column"] = True
    data = read_file(path, **options)
    assert_array_equal(data.x, x, strict=True)
    assert_array_equal(data.y, y)
    assert any("row index" in note for note in data.notes) == index
    assert any("header" in note for note in data.notes) == (header != "none")


@pytest.mark.parametrize("odd", ["1.5", "\u00a01.5"])  # pandas cannot read the second.
def test_true_and_false_are_one_and_zero(read, odd):
    data = read(f"a,b,c\nTrue,FALSE,{odd}\nFalse,TRUE,2\n")
    assert data.x.tolist() == [[1, 0, 1.5], [0, 1, 2]]
    assert read("a,b\nTrue,False\nFalse\t,False\n", delimiter="comma").x.tolist() == [
        [1, 0],
        [0, 0],
    ]
    with pytest.raises(InputError, match="line 4, column 0"):
        read(f"a,b\n{odd},1\n2.5,1\nTrue,1\n")


def test_the_index_of_an_r_table_that_was_read_and_saved_again_is_refused(read):
    text = '"","X","a"\n' + "".join(f'"{i}",{i},{i}.5\n' for i in range(1, 10))
    with pytest.raises(InputError, match=r"drop_columns=\[X\]"):
        read(text)


def test_hard_numbers_are_rounded_as_python_rounds_them(read):
    cells = ["-0", "9007199254740993", "0.1234567890123456789012345", "4.9e-324", "1" + "0" * 25]
    assert read(",".join(cells)).x.tobytes() == np.array([float(c) for c in cells]).tobytes()


def test_a_short_row_is_refused_although_the_last_column_is_dropped(read):
    with pytest.raises(InputError, match="line 3 has 2 cell"):
        read("a,b,c\n1.5,2,7\n2.5,7\n3.5,4,7\n", drop_columns="c")


@pytest.mark.parametrize("size", [1, 30, 2**23])
def test_a_table_reads_alike_wherever_its_blocks_end(read, monkeypatch, size):
    monkeypatch.setattr(tables, "_BLOCK_CHARACTERS", size)
    text = 'a;b;y;z\n1,5;2;p;\n\n# note;1;p;q\n\n−2,5;1.200;q;wet\n3,5;4;"p";;\n;;;\n'
    keys = {"label_column": "y", "drop_columns": "z", "decimal": "comma"}
    data = read(text, **keys)
    assert (data.x.tolist(), data.y.tolist()) == ([[1.5, 2], [-2.5, 1200], [3.5, 4]], list("pqp"))
    assert "4 blank or comment line(s) were left out: 3, 4, 5, 8" in data.notes
    for row, fault in [("1;2;p;q;5", "has 5 cell"), ("1;2;p", "has 3 cell"), ("1;2.5;p;", "'2.5'")]:
        with pytest.raises(InputError, match=f"line 7.* {fault}"):
            read(text.replace('3,5;4;"p";;', row), **keys)


def test_two_spellings_of_a_label_are_refused_with_their_lines(read):
    assert read("1.5,yes\n2.5, yes \n3.5,no\n", label_column=1).y.tolist() == ["yes", "yes", "no"]
    with pytest.raises(InputError, match="'yes' in line 2 and 'Yes' in line 5"):
        read("a,y\n1.5,yes\n2.5,no\n\n3.5,Yes\n", label_column="y")
