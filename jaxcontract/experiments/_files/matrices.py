"""Square matrices in the files of NumPy, MATLAB, Octave, Matrix Market and spreadsheets."""

import io
import math
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse
from numpy.typing import ArrayLike

from .._extras import require
from .atomic import atomic_write
from .matlab import MatFile
from .matrix_text import read_square
from .reading import (
    TEXT_DELIMITERS,
    as_text,
    check_real,
    is_mat,
    naming,
    npy_header,
    npz_array,
    npz_headers,
    opened,
)

MAX_SIZE, _LISTED = 4096, 20
# For each entry: 17 digits with sign and exponent, two Matrix Market indices, and padding.
MAX_TEXT_BYTES = 40 * MAX_SIZE**2
SUFFIXES = (".npy", ".npz", ".mat", ".mtx", ".mm", *TEXT_DELIMITERS)
_READABLE = (*SUFFIXES, ".safetensors")
_REAL = r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?"
_OCTAVE_REAL = r"(float |u?int\d+ )?scalar|(float |u?int\d+ |diagonal |sparse |bool )*matrix"


def read_matrix(path: str | os.PathLike[str], name: str | None = None) -> np.ndarray:
    """Read a real, finite, square matrix of up to 4,096 rows.

    Args:
        path: A NumPy, safetensors, MATLAB, Octave, Matrix Market or delimited text file.
        name: The variable to take from a file that holds several.

    Returns:
        The matrix, in float32 if it is stored so and otherwise in float64.

    Raises:
        FileNotFoundError: there is no such file.
        ValueError: the file is damaged, ambiguous or too large, or holds no such matrix.
    """
    with opened(path, _READABLE, "save the matrix as .npy or .csv") as (stream, suffix, head):
        return _as_matrix(_read(Path(path), stream, suffix, head, name))


def _read(path: Path, stream: BinaryIO, suffix: str, head: bytes, name: str | None) -> Any:
    if suffix == ".npz":
        return _read_npz(path, name)
    if suffix == ".safetensors":
        return _read_safetensors(path, name)
    if is_mat(suffix, head):
        return (file := MatFile(stream)).read(_choose(file.shapes, name))
    octave = re.search(rb"# name: .*\n# type: ", head)
    if name is not None and not octave:
        raise ValueError("--name applies only to .npz, safetensors, MATLAB and Octave files")
    if suffix == ".npy":
        return _read_npy(stream)
    with as_text(stream, MAX_TEXT_BYTES) as text:
        if octave:
            return _read_octave(text.read(), name)
        if suffix in (".mtx", ".mm") or b"%matrixmarket" in head.lower():
            return _read_matrix_market(text.read())
        return read_square(text, MAX_SIZE)


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a name that `write_matrix` would refuse, before any work is spent on the matrix."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise ValueError(f"{path}: cannot write this format; use one of {', '.join(SUFFIXES)}")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"{path}: no such folder: {Path(path).parent}")


def write_matrix(path: str | os.PathLike[str], matrix: ArrayLike) -> None:
    """Write atomically, in the format of the suffix, so that `read_matrix` gives the same values.

    Raises:
        ValueError: the suffix is unknown, or `read_matrix` would refuse the matrix.
    """
    check_writable(path)
    with naming(path):
        checked = _as_matrix(np.asarray(matrix))
    suffix = Path(path).suffix.lower()
    with atomic_write(path) as stream:
        if suffix == ".npy":
            np.save(stream, checked)
        elif suffix == ".npz":
            np.savez(stream, A=checked)
        elif suffix == ".mat":
            scipy.io.savemat(stream, {"A": checked})
        elif (
            suffix in TEXT_DELIMITERS
        ):  # The shortest digits of a float32 read back as another number.
            np.savetxt(stream, checked.astype(np.float64), "%s", TEXT_DELIMITERS[suffix])
        else:
            scipy.io.mmwrite(stream, checked.astype(np.float64), symmetry="general")


def _as_matrix(array: Any) -> np.ndarray:
    _check_shape(array.shape)
    check_real(array.dtype)
    if scipy.sparse.issparse(array):
        if hasattr(array, "check_format"):  # `toarray` trusts the indices.
            array.check_format()
        array = array.toarray()
    dtype = np.float32 if array.dtype.type is np.float32 else np.float64
    matrix = np.ascontiguousarray(array, dtype)
    if not np.isfinite(matrix).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"the entry in row {row + 1}, column {column + 1} is {matrix[row, column]}, "
            "not a finite number"
        )
    return matrix


def _check_shape(shape: tuple[int, ...]) -> None:
    """Refuse any shape but that of a square matrix of 1 to `MAX_SIZE` rows."""
    if len(shape) != 2:
        raise ValueError(f"a matrix has two axes, but this array has shape {shape}")
    rows, columns = shape
    if max(shape) > MAX_SIZE:
        raise ValueError(f"the matrix is {rows} x {columns}, past the limit of {MAX_SIZE} rows")
    if min(shape) < 1:
        raise ValueError("the matrix is empty")
    if rows != columns:
        raise ValueError(f"the matrix is {rows} x {columns}, not square")


def _choose(shapes: dict[str, tuple[int, ...]], name: str | None) -> str:
    """Pick the variable to read, and check its shape."""
    # A network has hundreds of arrays, so the square ones come first.
    shown = sorted(shapes.items(), key=lambda item: item[1] != item[1][:1] * 2)[:_LISTED]
    listing = ", ".join(f"{key} {shape}" for key, shape in shown) or "no variables"
    listing += ", ..." * (len(shapes) > _LISTED)
    if name is None:
        square = [key for key, size in shapes.items() if len(size) == 2 and size[0] == size[1] > 1]
        # MATLAB's scalars are 1 x 1, so such a variable is the matrix only when it is alone.
        candidates = square or list(shapes)
        if len(candidates) != 1:
            problem = "choose a matrix with --name" if square else "found no square matrix"
            raise ValueError(f"{problem}: the file holds {listing}")
        [name] = candidates
    elif name not in shapes:
        raise ValueError(f"has no variable {name!r}; it holds {listing}")
    _check_shape(shapes[name])
    return name


def _read_npy(stream: BinaryIO) -> np.ndarray:
    header = npy_header(stream, stream.seek(0, os.SEEK_END))
    _check_shape(header.shape)
    check_real(header.dtype)
    return np.lib.format.read_array(stream)


def _read_npz(path: Path, name: str | None) -> Any:
    headers = npz_headers(path)
    if name is None and {"format", "shape", "data"} <= headers.keys():  # scipy.sparse.save_npz
        # The diagonal format pads to twice the number of entries.
        if any(math.prod(header.shape) > 2 * MAX_SIZE**2 for header in headers.values()):
            raise ValueError(f"the sparse matrix is past the limit of {MAX_SIZE} rows")
        try:
            return scipy.sparse.load_npz(path)
        except (KeyError, NotImplementedError) as error:
            raise ValueError(f"not a complete sparse matrix ({error})") from error
    name = _choose({key: header.shape for key, header in headers.items()}, name)
    check_real(headers[name].dtype)
    return npz_array(path, name)


def _read_safetensors(path: Path, name: str | None) -> np.ndarray:
    safetensors = require("safetensors", "experiments")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            name = _choose({key: tuple(file.get_slice(key).get_shape()) for key in names}, name)
            if (dtype := file.get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise ValueError(f"{name} holds {dtype} values, which need scales to be weights")
            matrix = file.get_tensor(name)
    except safetensors.SafetensorError as error:
        raise ValueError(f"truncated, damaged or in another format ({error})") from error
    return matrix.astype(np.float32) if matrix.dtype.itemsize < 4 else matrix


def _read_octave(text: str, name: str | None) -> Any:
    variables, shapes, fields = {}, {}, 0
    for block in text.split("# name: ")[1:]:
        key, tags = block.partition("\n")[0].strip(), dict(re.findall(r"# (\w+): (.*\S)", block))
        kind = tags.get("type", "").removeprefix("global ")
        data = re.sub("#.*", "", block.removeprefix(key))
        rank = int(tags.get("ndims", 0))  # Then the sizes come first, and the entries by column.
        # What a cell or a struct holds follows it, in the same form as a variable.
        if key != "<cell-element>" and fields:
            fields -= 1
        elif key != "<cell-element>":
            variables[key] = kind, tags, data, rank
            sizes = [tags.get(axis, tags.get("size", 1)) for axis in ("rows", "columns")]
            shapes[key] = tuple(map(int, data.split(None, rank)[:rank] or sizes))
        fields += 0 if "string" in kind else int(tags.get("length", 0))
    name = _choose(shapes, name)
    kind, tags, data, rank = variables[name]
    n, words = shapes[name][0], data.split()[rank:]
    if not re.fullmatch(_OCTAVE_REAL, kind):
        raise ValueError(f"{name} is an Octave {kind}; save a real, full matrix as a variable")
    count = 3 * int(tags["nnz"]) if "nnz" in tags else n if "diagonal" in kind else n * n
    if len(words) != count:
        raise ValueError(f"expected {count} numbers in the {kind} {name} and found {len(words)}")
    values = np.array(words, np.float32 if "float" in kind else np.float64)
    if "nnz" in tags:
        rows, columns = (np.array(words[axis::3], int) - 1 for axis in (0, 1))
        return scipy.sparse.coo_array((values[2::3], (rows, columns)), (n, n))
    if "diagonal" in kind:
        return np.diag(values)
    return values.reshape(n, n, order="F" if rank else "C")


def _read_matrix_market(text: str) -> Any:
    sizes = re.search(r"^[ \t]*[^%\s].*\n?", text, re.M)  # The first line that is no comment.
    head, body = (text[: sizes.end()], text[sizes.end() :]) if sizes else (text, "")
    rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(head.encode()))
    _check_shape((rows, columns))
    if entries > MAX_SIZE**2:
        raise ValueError(f"{entries:,} entries is past the limit of {MAX_SIZE} rows")
    check_real(np.dtype(complex if field == "complex" else float))
    # SciPy ignores the rest of a line after a number, and would read "1,5" or "1D+3" as 1.
    value = {"pattern": [], "integer": [r"[-+]?\d+"]}.get(field, [_REAL])
    entry = r"[ \t]+".join([r"\d+", r"\d+"] * (layout == "coordinate") + value)
    if bad := re.search(rf"^(?![ \t]*({entry})?[ \t]*$).*", body, re.M | re.I):
        number = head.count("\n") + body.count("\n", 0, bad.start()) + 1
        raise ValueError(
            f"line {number}: {bad[0][:40]!r} is not one entry of a {field} {layout} file; "
            "write one finite entry a line, with a decimal point and 'e' for an exponent"
        )
    # SciPy also fills a short triangle with zeros, and doubles an entry given in both triangles.
    if layout == "array" and symmetry != "general":
        expected = rows * (rows - 1 if symmetry == "skew-symmetric" else rows + 1) // 2
        if (count := len(body.split())) != expected:
            raise ValueError(f"expected {expected} entries in one triangle and found {count}")
    matrix = scipy.io.mmread(io.BytesIO(f"{text}\n".encode()), spmatrix=False)
    if layout == "coordinate" and symmetry != "general" and matrix.tocsr().nnz != matrix.nnz:
        raise ValueError(f"is {symmetry} but repeats an entry; keep only the lower triangle")
    return matrix
