import io
import os

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

from jaxcontract.experiments._files.atomic import atomic_write
from jaxcontract.experiments._files.matrices import MAX_SIZE, WRITERS, read_matrix, write_matrix
from jaxcontract.experiments._files.matrix_limits import MAX_TEXT_BYTES

A = np.array([[-1.5, 2.0, 0.25], [0.0, -3.0, 1e-7], [4.0, 1234.5, -6.0]])
SMALL = [[-1.5, 2], [0.25, -3]]
BANNER = "%%MatrixMarket matrix "


def read_string(folder, text, name="a.csv"):
    (folder / name).write_bytes(text.encode())
    return read_matrix(folder / name)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [1, 2, 9])
def test_round_trip_is_exact(tmp_path, suffix, dtype, n):
    rng = np.random.default_rng(n)
    matrix = (rng.normal(size=(n, n)) * 10.0 ** rng.integers(-30, 30, (n, n))).astype(dtype)
    write_matrix(tmp_path / f"a{suffix}", matrix)
    result = read_matrix(tmp_path / f"a{suffix}")
    assert result.tolist() == matrix.tolist()
    assert result.dtype == (dtype if suffix in (".npy", ".npz", ".mat") else np.float64)


@pytest.mark.parametrize(
    "text",
    [
        "-1.5,2\n0.25,-3",
        "\ufeff-1.5,2\r\n\r\n0.25,-3\r\n,\r\n",
        "-1.5,2\r0.25,-3\r",
        "-1,5;2\n0,25;-3\n",
        "-1,5\t2\n0,25\t-3\n",
        '"-1,5","2"\n"0,25","-3"\n',
        "−1.5 , 2,\n.25 , −3,\n",
        "sep=;\nWeights, run 7;\na;b\n-1,5;2\n2,5E-01;-3\n",
        ",1,2\n1,-1.5,2\n2,0.25,-3\n",
        ",0,1\n7,-1.5,2\n4,0.25,-3\n",
        "id,a,b\n1,-1.5,2\n2,0.25,-3\n",
        ",,\n,a,b\n,-1.5,2\n,0.25,-3\n",
        "# from savetxt, 2 rows\n-1.5 2\n0.25 -3\n# end\n",
        "  -1.5000000e+00   2.0000000e+00\n   2.5000000e-01  -3.0000000e+00\n",
        "  -1.5000000e+00\t   2.0000000e+00\t\n   2.5000000e-01\t  -3.0000000e+00\t\n",
        '"V1" "V2"\n"1" -1.5 2\n"2" 0.25 -3\n',
        "      0  1\n0 -1.50  2\n1  0.25 -3\n",
    ],
)
def test_text_layouts(tmp_path, text):
    assert read_string(tmp_path, text).tolist() == SMALL


@pytest.mark.parametrize("labels", [None, ["a", "b c", "d,e"]])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("index", [True, False, "named"])
@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ","), ("\t", ".")])
def test_pandas(tmp_path, labels, header, index, sep, decimal):
    frame = pd.DataFrame(A, labels, labels).rename_axis("node" if index == "named" else None)
    text = frame.to_csv(header=header, index=bool(index), sep=sep, decimal=decimal)
    np.testing.assert_array_equal(read_string(tmp_path, text), A)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,1\n-1,0", [[0, 1], [-1, 0]]),
        ("0,1,2\n1,0,3\n2,3,0", [[0, 1, 2], [1, 0, 3], [2, 3, 0]]),
        ("1,234;2\n3;4", [[1.234, 2], [3, 4]]),
        ("1,234\t2\n0,5\t4", [[1.234, 2], [0.5, 4]]),
        (",0\n0,-2.5", [[-2.5]]),
    ],
)
def test_near_ambiguities_that_the_file_settles(tmp_path, text, expected):
    assert read_string(tmp_path, text).tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "empty"),
        ("a,b\n", "line 1: 'a,b' holds no plain number"),
        ("1,2,3\n4,5,6", "2 x 3, not square"),
        ("1,2\n3,4\n5,6", "3 x 2, not square"),
        ("1,2", "1 x 2, not square"),
        ("1\n2", "2 x 1, not square"),
        ("1,2,3\n4,5\n6,7,8", "line 2: '4,5' has 2 cells"),
        ("5,2\n3,nan", "line 2: 'nan' is not a finite"),
        ("5,2\n3,1e999", "line 2: '1e999'"),
        ("5,2\n3,1_0", "line 2: '1_0'"),
        ("5,2\n3,1+2i", r"line 2: '1\+2i'"),
        ("#N/A,2\n3,4", "line 1: '#N/A'"),
        (",1.5\n2.5,3.5", "line 1: ',1.5' has an empty cell"),
        ("5\t2\n1,234\t4", "line 2: '1,234' may be .* write 1,2340"),
        ("5;2\n1.234;4", "line 2: '1.234' may be"),
        ("1,5;2\n1.234;4", "line 1: '1,5' has a comma, but '1.234' on line 2"),
        ("1.234,5;2\n3;4", "line 1: '1.234,5'"),
        (pd.DataFrame(A[:2]).to_csv(index=False), "line 1: '0' starts a count"),
        (pd.DataFrame(A[:, :2]).to_csv(header=False), "line 1: '0' starts a count"),
        (pd.DataFrame(A[:, :2]).to_csv(), "3 x 2, not square"),
        (pd.DataFrame(A[:, :2], columns=["a", "b"]).to_csv(), "3 x 2, not square"),
        pytest.param("1\n" * 10**5, "limit of 4096", id="tall"),
        pytest.param("1," * 10**5, "limit of 4096", id="wide"),
        pytest.param("1 " * 10**5, "limit of 4096", id="wide with spaces"),
    ],
)
def test_bad_text(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"a\.csv: .*{message}"):
        read_string(tmp_path, text)


def test_text_must_be_utf8(tmp_path):
    (tmp_path / "a.txt").write_text("1\t2\n3\t4\n", encoding="utf-16")
    with pytest.raises(ValueError, match="save it again as UTF-8"):
        read_matrix(tmp_path / "a.txt")


SAVERS = {".npz": lambda path, arrays: np.savez(path, **arrays), ".mat": scipy.io.savemat}


@pytest.mark.parametrize("suffix", SAVERS)
def test_choice_of_variable(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    SAVERS[suffix](path, {"W": A, "bias": np.ones(3), "step": 0.1, "note": "text"})
    np.testing.assert_array_equal(read_matrix(path), A)
    SAVERS[suffix](path, {"W": A, "V": -A})
    np.testing.assert_array_equal(read_matrix(path, "V"), -A)
    with pytest.raises(ValueError, match=r"--name.*W \(3, 3\), V \(3, 3\)"):
        read_matrix(path)
    with pytest.raises(ValueError, match=r"no variable 'U'.*W"):
        read_matrix(path, "U")
    SAVERS[suffix](path, {"W": A[:2], "step": 0.1})
    with pytest.raises(ValueError, match="no square matrix"):
        read_matrix(path)


def test_matlab_files_that_need_saving_again(tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"model": {"A": A}})
    with pytest.raises(ValueError, match="model is a MATLAB struct"):
        read_matrix(path)
    path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    with pytest.raises(ValueError, match="-v7"):
        read_matrix(path)


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        (".npz", scipy.sparse.save_npz),
        (".mtx", scipy.io.mmwrite),
        (".mat", lambda path, matrix: scipy.io.savemat(path, {"A": matrix})),
    ],
)
def test_sparse(tmp_path, suffix, save):
    path = tmp_path / f"a{suffix}"
    save(path, scipy.sparse.csc_array(A))
    np.testing.assert_array_equal(read_matrix(path), A)
    save(path, scipy.sparse.eye_array(MAX_SIZE + 1, format="csc"))
    with pytest.raises(ValueError, match="limit of 4096"):
        read_matrix(path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("array real general\r\n% note\r\n\r\n2 2\r\n-1.5\r\n.25\r\n2\r\n-3 ", SMALL),
        ("coordinate integer skew-symmetric\n2 2 1\n2 1 3\n", [[0, -3], [3, 0]]),
        ("coordinate pattern symmetric\n2 2 1\n2 1\n", [[0, 1], [1, 0]]),
    ],
)
def test_matrix_market(tmp_path, text, expected):
    assert read_string(tmp_path, "\ufeff" + BANNER + text, "a.mtx").tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("array real general\n1 1\n1,5\n", "line 3: '1,5'"),
        ("array real general\n1 1\n1D+3\n", "line 3"),
        ("array integer general\n1 1\n1.5\n", "line 3"),
        ("array real general\n2 2\n1\n2\n", "Truncated"),
        ("array real symmetric\n2 2\n1\n2\n", "expected 3 entries"),
        ("coordinate real symmetric\n2 2 2\n2 1 3\n1 2 3\n", "repeats an entry"),
        ("array complex general\n1 1\n1 2\n", "complex"),
        ("array real general\n100000 100000\n", "limit"),
        ("coordinate real general\n2 2 99999999999\n", "limit"),
    ],
)
def test_bad_matrix_market(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"a\.mtx: .*{message}"):
        read_string(tmp_path, BANNER + text, "a.mtx")


@pytest.mark.parametrize(
    ("stored", "returned"), [(">f4", "f4"), ("f2", "f8"), ("i4", "f8"), ("?", "f8")]
)
def test_dtypes(tmp_path, stored, returned):
    np.save(tmp_path / "a.npy", np.tri(2).T.astype(stored))
    result = read_matrix(tmp_path / "a.npy")
    assert result.dtype == returned
    assert result.tolist() == [[1, 1], [0, 1]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones(3), "two axes"),
        (np.ones((0, 0)), "empty"),
        (A[:2], "not square"),
        (A * 1j, "complex"),
        (A.astype(object), "object"),
        (np.array([[1, np.inf], [0, 1]]), "row 1, column 2 is inf"),
    ],
)
def test_bad_arrays_are_neither_read_nor_written(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(ValueError, match=message):
        read_matrix(tmp_path / "a.npy")
    with pytest.raises(ValueError, match=message):
        write_matrix(tmp_path / "b.npy", array)
    assert not (tmp_path / "b.npy").exists()


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".mat"])
def test_every_truncation_is_reported(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    write_matrix(path, A)
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=f"a{suffix}: "):
            read_matrix(path)


def test_size_is_refused_before_the_data_is_read(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, fields)
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with (tmp_path / "a.csv").open("wb") as stream:
        stream.truncate(MAX_TEXT_BYTES + 1)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="past the limit"):
            read_matrix(path)
        path.unlink()


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_matrix(tmp_path / "a.npy")
    with pytest.raises(ValueError, match="not a regular file"):
        read_matrix(tmp_path)
    with pytest.raises(ValueError, match=r"use one of \.npy"):
        write_matrix(tmp_path / "a.xlsx", A)
    with pytest.raises(FileNotFoundError, match="no such folder"):
        write_matrix(tmp_path / "missing" / "a.npy", A)
    write_matrix(tmp_path / "a.npy", A)
    with pytest.raises(ValueError, match="--name applies only"):
        read_matrix(tmp_path / "a.npy", "A")


def test_atomic_write(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    mode = path.stat().st_mode
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
    with atomic_write(path) as stream:
        stream.write(b"new")
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode == mode
