import gzip
import io
import os
import pickle
import struct
import zipfile

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.io
import scipy.sparse

from jaxcontract.experiments._files.atomic import atomic_write
from jaxcontract.experiments._files.matrices import (
    MAX_SIZE,
    MAX_TEXT_BYTES,
    SUFFIXES,
    read_matrix,
    write_matrix,
)
from jaxcontract.experiments._files.reading import naming, npz_array, npz_headers

A = np.array([[-1.5, 2.0, 0.25], [0.0, -3.0, 1e-7], [4.0, 1234.5, -6.0]])
SMALL = [[-1.5, 2], [0.25, -3]]
BANNER = "%%MatrixMarket matrix "


def read_string(folder, text, name="a.csv"):
    (folder / name).write_bytes(text.encode())
    return read_matrix(folder / name)


@pytest.mark.parametrize("suffix", SUFFIXES)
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
        ("1,2,3\n4,5,6\n7,8,-9", [[1, 2, 3], [4, 5, 6], [7, 8, -9]]),
        ("1,0,0\n2,1,0\n3,0,+1", [[1, 0, 0], [2, 1, 0], [3, 0, 1]]),
        ("1.0,2,3\n4,5.5,6\n7,8,9", [[1, 2, 3], [4, 5.5, 6], [7, 8, 9]]),
        ("0,1\n-2.5,-0.5", [[0, 1], [-2.5, -0.5]]),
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
        ("1,5;2\n1.234;4", "line 2: '1.234' has '.', but '1,5' on line 1 has ','"),
        ("1.234,5;2\n3;4", "line 1: '1.234,5'"),
        (pd.DataFrame(A[:2]).to_csv(index=False), "line 1: '0' starts a count"),
        (pd.DataFrame(A[:, :2]).to_csv(header=False), "line 1: '0' starts a count"),
        ("1,2,3\n-1.5,2,0\n0,-3,0.5", r"line 1: '1' starts a count.* write 1\.0"),
        ("0;1;2\n-1,5;2;0\n0;-3;0,5", r"line 1: '0' starts a count.* write 0\.0"),
        ("1,2,3\n-1.5,2,0\n4,-3,0", "line 1: '1' starts a count"),
        ('"1","2","3"\n-5,0,0\n0,-5,0', "line 1: '1' starts a count"),
        ("id,a,b\n1,-1.5,2\n2,0,3\n3,4,0", "line 2: '1' starts a count"),
        (pd.DataFrame(A, columns=[1, 2, 3]).to_csv(index=False), "line 1: '1' starts a count"),
        (",b,a\na,2,-1.5\nb,-3,0.25", "line 2: .* another order than the columns"),
        (",0,1\n1,0.25,-3\n0,-1.5,2", "line 1: .* another order than the columns"),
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
    for magic in (b"Octave-1-L\0", b"\x89HDF\r\n\x1a\n\0"):
        path.write_bytes(magic.ljust(200))
        with pytest.raises(ValueError, match=r"HDF5 .* or Octave's -binary; save it with '-v7'"):
            read_matrix(path)


def mat_bytes(**variables):
    scipy.io.savemat(stream := io.BytesIO(), variables)
    return stream.getvalue()


def mat_element(code, data):
    return struct.pack("=II", code, len(data)) + data + bytes(-len(data) % 8)


@pytest.mark.parametrize("object_first", [True, False])
def test_matlab_class_object_beside_the_matrix(tmp_path, object_first):
    # Class 17 has three names in place of a shape, and its data is in a variable with no name.
    flags = mat_element(6, struct.pack("=II", 17, 0))
    names = b"".join(mat_element(1, name) for name in (b"plant", b"MCOS", b"ss"))
    nameless = mat_bytes(x=np.ones((1, 8), np.uint8))[128:].replace(b"\1\0\1\0x", b"\1\0\0\0\0")
    instance = mat_element(14, flags + names + nameless)
    header, matrix = mat_bytes(A=A)[:128], mat_bytes(A=A)[128:]
    path = tmp_path / "a.mat"
    path.write_bytes(header + (instance + matrix if object_first else matrix + instance) + nameless)
    assert read_matrix(path, "A").tolist() == read_matrix(path).tolist() == A.tolist()
    with pytest.raises(ValueError, match=r"no variable .plant.; it holds.*<class object>"):
        read_matrix(path, "plant")


@pytest.mark.parametrize("position", [144, 183], ids=["class", "length"])
def test_damaged_matlab_header(tmp_path, position):
    damaged = bytearray(mat_bytes(A=A))
    damaged[position] ^= 0x40
    (tmp_path / "a.mat").write_bytes(damaged)
    with pytest.raises(ValueError, match="damaged"):
        read_matrix(tmp_path / "a.mat")


def test_matlab_version_4_and_ascii(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {"b": A[0], "A": A}, format="4")
    np.testing.assert_array_equal(read_matrix(tmp_path / "a.mat"), A)
    assert (
        read_string(tmp_path, " -1.5e+00 2.0e+00\n 2.5e-01 -3.0e+00\n", "a.mat").tolist() == SMALL
    )


def octave(**variables):
    """Write what Octave's `save` does. In each variable, a slash stands for a new line."""
    blocks = (f"# name: {name}\n# type: {text}\n\n\n" for name, text in variables.items())
    return "# Created by Octave 10.3.0\n" + "".join(blocks).replace("/", "\n")


DENSE = "matrix/# rows: 2/# columns: 2/ -1.5 2/ 0.25 -3"
SPARSE = "sparse matrix/# nnz: 3/# rows: 3/# columns: 3/1 1 -5/2 2 -5/3 3 -5"


@pytest.mark.parametrize("name", ["a.mat", "a.txt"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (DENSE, SMALL),
        ("global " + DENSE, SMALL),
        ("float " + DENSE, SMALL),
        (SPARSE, -5 * np.eye(3)),
        ("sparse matrix/# nnz: 2/# rows: 2/# columns: 2/1 2 7/2 2 0.5", [[0, 7], [0, 0.5]]),
        ("sparse bool matrix/# nnz: 0/# rows: 2/# columns: 2", np.zeros((2, 2))),
        ("diagonal matrix/# rows: 3/# columns: 3/1/2/3", np.diag([1, 2, 3])),
        ("float diagonal matrix/# rows: 2/# columns: 2/1/1", np.eye(2)),
        ("int32 matrix/# ndims: 2/ 2 2/ 1/ 3/ 2/ 4", [[1, 2], [3, 4]]),
        ("bool matrix/# rows: 2/# columns: 2/ 1 1/ 0 1", [[1, 1], [0, 1]]),
        ("scalar/2.5", [[2.5]]),
    ],
)
def test_octave(tmp_path, name, text, expected):
    result = read_string(tmp_path, octave(A=text), name)
    assert result.tolist() == np.asarray(expected).tolist()
    assert result.dtype == (np.float32 if "float" in text else np.float64)


def test_octave_variables(tmp_path):
    text = octave(
        A=DENSE,
        model="scalar struct/# ndims: 2/ 1 1/# length: 3/"
        "# name: note/# type: string/# elements: 1/# length: 2/hi/"
        f"# name: c/# type: cell/# rows: 1/# columns: 1/# name: <cell-element>/# type: {DENSE}/"
        f"# name: A/# type: {SPARSE}",
        S=SPARSE,
    )
    with pytest.raises(ValueError, match=r"--name.* A \(2, 2\), model \(1, 1\), S \(3, 3\)$"):
        read_string(tmp_path, text.replace("\n", " \r\n"))
    assert read_matrix(tmp_path / "a.csv", "A").tolist() == SMALL
    np.testing.assert_array_equal(read_matrix(tmp_path / "a.csv", "S"), -5 * np.eye(3))
    with pytest.raises(ValueError, match="model is an Octave scalar struct"):
        read_matrix(tmp_path / "a.csv", "model")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "matrix/# rows: 2/# columns: 3/ 5 2 3/ 4 5 6/"
            "# name: b/# type: matrix/# rows: 1/# columns: 3/ 7 8 9",
            r"no square matrix: the file holds A \(2, 3\), b \(1, 3\)",
        ),
        ("complex matrix/# rows: 1/# columns: 1/ (0,1)", "A is an Octave complex matrix"),
        ("permutation matrix/# size: 2/# orient: c/2/1", "A is an Octave permutation matrix"),
        ("matrix/# ndims: 3/ 1 1 2/ 1/ 1", "two axes"),
        ("matrix/# rows: 100000/# columns: 100000", "past the limit"),
        (DENSE.removesuffix("-3"), "expected 4 numbers in the matrix A and found 3"),
        (SPARSE.removesuffix("3 3 -5"), "expected 9 numbers"),
        (SPARSE.replace("3 3", "0 3"), "negative"),
        (DENSE.replace("-3", "Inf"), "row 2, column 2 is inf"),
    ],
)
def test_bad_octave(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read_string(tmp_path, octave(A=text))


@pytest.mark.parametrize("suffix", [".mtx", ".csv", ".npy", ".mat"])
def test_gzip(tmp_path, suffix):
    write_matrix(tmp_path / f"a{suffix}", A)
    packed = gzip.compress((tmp_path / f"a{suffix}").read_bytes())
    path = tmp_path / f"a{suffix}.gz"
    path.write_bytes(packed)
    np.testing.assert_array_equal(read_matrix(path), A)
    for damaged in (packed[:-4], packed[:-8] + bytes(4) + packed[-4:]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="truncated, damaged"):
            read_matrix(path)


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("a.pt", b"PK\3\4\0\0", "PyTorch"),
        ("a.XLSX", b"PK\3\4\x14\0", "Excel"),
        ("a.h5", b"\x89HDF\r\n\x1a\n\0", "HDF5"),
        ("a.pkl", pickle.dumps(SMALL), "pickle"),
        ("a.tar.gz", gzip.compress(b"a/a.mtx".ljust(512, b"\0")), "tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_named(tmp_path, name, content, kind):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=rf"binary {kind} format; save the matrix as \.npy"):
        read_matrix(tmp_path / name)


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


def test_matrix_market_under_another_suffix(tmp_path):
    text = BANNER + "coordinate real general\n3 3 2\n1 1 -5\n3 3 -4\n"
    np.testing.assert_array_equal(read_string(tmp_path, text, "a.txt"), np.diag([-5, 0, -4]))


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


def npy_header(*shape):
    fields = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), fields)
    return stream.getvalue()


def test_size_is_refused_before_the_data_is_read(tmp_path):
    with (tmp_path / "a.npy").open("wb") as stream:
        stream.truncate(stream.write(npy_header(10**4, 10**4)) + 8 * 10**8)
    with (tmp_path / "a.csv").open("wb") as stream:
        stream.truncate(MAX_TEXT_BYTES + 1)
    huge = mat_bytes(A=A).replace(struct.pack("=ii", 3, 3), struct.pack("=ii", 10**6, 10**6))
    (tmp_path / "a.mat").write_bytes(huge)
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match="past the limit"):
            read_matrix(path)
        path.unlink()


def test_small_file_that_claims_terabytes(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy_header(10**6, 10**6))
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        archive.write(tmp_path / "a.npy", "A.npy")
    message = "truncated or damaged: .* takes 8,000,000,000,000 bytes, not 0"
    with pytest.raises(ValueError, match=message):
        read_matrix(tmp_path / "a.npy")
    with pytest.raises(ValueError, match=message):
        npz_headers(path)
    with pytest.raises(ValueError, match=message):
        npz_array(path, "A")
    with pytest.raises(ValueError, match="a: damaged, or too large"), naming("a"):
        raise MemoryError


def test_npy_holds_one_array(tmp_path):
    with (tmp_path / "a.npy").open("wb") as stream:
        np.save(stream, A)
        np.save(stream, -A)
    with pytest.raises(ValueError, match="more data than its header says"):
        read_matrix(tmp_path / "a.npy")


@pytest.mark.parametrize(
    "save",
    [
        lambda stream, matrix: np.save(stream, matrix),
        lambda stream, matrix: np.savez(stream, A=matrix),
        lambda stream, matrix: scipy.sparse.save_npz(stream, scipy.sparse.csr_array(matrix), False),
    ],
    ids=["a.npy", "a.npz", "sparse.npz"],
)
def test_flipped_bit_in_a_header_length(tmp_path, request, save):
    save(stream := io.BytesIO(), np.arange(1.0, 64**2 + 1).reshape(64, 64))  # Past one zip buffer.
    whole, path = stream.getvalue(), tmp_path / request.node.callspec.id
    position = whole.index(b"{'descr': '<f8'") - 2
    for bit in range(16):
        damaged = bytearray(whole)
        damaged[position + bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=path.name):
            read_matrix(path)


def test_npz_checksum(tmp_path):
    write_matrix(path := tmp_path / "a.npz", np.ones((64, 64)))
    before, one, after = path.read_bytes().rpartition(struct.pack("=d", 1))
    path.write_bytes(before + bytes(len(one)) + after)
    with pytest.raises(ValueError, match="Bad CRC"):
        read_matrix(path)


def test_npz_holds_no_allow_pickle(tmp_path):
    write_matrix(path := tmp_path / "a.npz", [[2.5]])
    with zipfile.ZipFile(path, "a") as archive:
        assert archive.namelist() == ["A.npy"]
        with archive.open("allow_pickle.npy", "w") as stream:  # As 0.2.1 wrote under NumPy 2.0.
            np.save(stream, False)
    assert read_matrix(path).tolist() == [[2.5]]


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


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16])
def test_a_named_weight_in_safetensors(tmp_path, dtype):
    weights = {f"layers.{i}.bias": np.zeros(3) for i in range(99)}
    weights |= {"ode.weight": A.astype(dtype), "packed": np.eye(2, dtype=np.int8)}
    safetensors.numpy.save_file(weights, path := tmp_path / "model.safetensors")
    np.testing.assert_array_equal(read_matrix(path, "ode.weight"), A.astype(dtype).astype(float))
    for name, message in [(None, r"--name: .*ode.weight \(3, 3\)"), ("packed", "holds I8")]:
        with pytest.raises(ValueError, match=message):
            read_matrix(path, name)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        read_matrix(path, "ode.weight")
