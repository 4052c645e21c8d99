import csv
import gzip

import hypothesis
import numpy as np
import pytest
import scipy.io
from hypothesis import strategies as st

from jaxcontract.experiments._files.columns import read_columns, write_columns

EXPECTED = {"u": [1.5, -2, 3], "y": [0.25, np.nan, 6]}


def read(tmp_path, text, names=("u", "y"), rows=slice(None)):
    (path := tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_columns(path, names, rows, may_lack=names[1:])


@pytest.mark.parametrize(
    "text",
    [
        "U,u,y\n0,1.5,0.25\n0,-2,\n0,3,6",
        gzip.compress(b'"u","y","Ts",\n1.5,0.25,4,\n-2,NaN,,\n3,6,,\n\n'),
        "\ufeffy;u\r\n0,25;1,5\r\n#N/A;\N{MINUS SIGN}2\r\n6;3\r\n",
        "Run,12\n# a comment\n\ntime\tu\ty\n".replace(",", "\t")
        + "s\tV\tV\n0\t1.5\t.25\n1\t-2\t\n2\t3\t6",
        "  U   Y\n 1.5 0.25\n-2   nan\n 3   6\n",
        ',note,u,y\n0,"a, b\nc",1.5,0.25\n1,2027-01-02,-2,NA\n2,,3,6\n',
        "# u y\n1.5 0.25\n-2 nan\n3 6\n",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    np.testing.assert_equal(read(tmp_path, text), EXPECTED)


def test_columns_by_number_and_rows_by_range(tmp_path):
    found = read(tmp_path, "1,2,3\n4,5,6\n7,8,9\n1,oops,1", ("3", "2"), slice(1, 3))
    np.testing.assert_equal(found, {"3": [6, 9], "2": [5, 8]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("v,y\n1,2\n", "no column 'u'; it has 'v', 'y'"),
        ("1,2\n3,4\n", "no column 'u'; it has '1', '2'"),
        ("u,y\n1,2\n3 V,4\n", "line 3: '3 V' is not a finite number in column 'u'"),
        ("u,y\n1,2\n3,off\n", "'off' is not a finite number in column 'y'"),
        ("u,y\n1,2\n,4\n", "line 3: .* empty cell in column 'u'"),
        ("u,y\n1,5,2,5\n", "4 cells, but there are 2 names"),
        ("t u y\n0 1 2\n1 2\n", "2 cells, but there are 3 names"),
        ('u,y\n"1,500",2\n', "thousands"),
        ("u,y,u\n1,2,3\n", "several columns 'u'"),
        ("u,y\n", "no rows of numbers"),
        ("", "empty"),
        ("u,y\n1,2\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        read(tmp_path, text)


def test_rows_past_the_end_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has 2 rows of data"):
        read(tmp_path, "u,y\n1,2\n3,4\n", rows=slice(1, 5))


def test_matlab_vectors_and_matrices(tmp_path):
    u, path = np.arange(10).reshape(5, 2), tmp_path / "run.mat"
    scipy.io.savemat(path, {"u": u, "y": u[:, 0] / 2, "Ts": 0.1, "notes": {"a": 1}})
    found = read_columns(path, ["u", "y"], slice(3, None))
    np.testing.assert_equal(found, {"u[0]": [6, 8], "u[1]": [7, 9], "y": [3, 4]})
    assert list(read_columns(path, ["u[1]", "z"], optional=["z"])) == ["u[1]"]
    for names, message in [
        (["u", "Ts"], "different numbers of samples"),
        (["u[2]"], "no signal"),
        (["notes"], "MATLAB struct"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_columns(path, names)


@hypothesis.given(
    values=st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=1),
    name=st.sampled_from(["θ (°C)", "a,b", 'say "y"', "a;b"]),
    suffix=st.sampled_from([".csv", ".tsv"]),
)
def test_what_is_written_reads_back(tmp_path_factory, values, name, suffix):
    path = tmp_path_factory.mktemp("table") / f"out{suffix}"
    write_columns(path, ["u", name], np.array(values))
    assert list(zip(*read_columns(path, ["u", name]).values(), strict=True)) == values


def test_no_name_is_written_as_a_formula(tmp_path):
    write_columns(tmp_path / "out.csv", ["=1+1", "@y", "y"], np.zeros((1, 3)))
    assert next(csv.reader((tmp_path / "out.csv").read_text().splitlines())) == [
        "'=1+1",
        "'@y",
        "y",
    ]
