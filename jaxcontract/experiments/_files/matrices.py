"""Square matrices in the files of NumPy, MATLAB, Matrix Market and spreadsheets."""

import math
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io
import scipy.sparse
from numpy.typing import ArrayLike

from .atomic import atomic_write
from .matrix_limits import MAX_SIZE, check_shape
from .matrix_market import read_matrix_market, write_matrix_market
from .matrix_text import read_text
from .reading import check_real, naming, npy_header, npz_array, npz_headers

_VARIABLE = "A"  # The name of the matrix in the .npz and .mat files written here.


def read_matrix(path: str | os.PathLike[str], name: str | None = None) -> np.ndarray:
    """Read a real, finite, square matrix of up to `MAX_SIZE` rows.

    Args:
        path: An `.npy`, `.npz`, `.mat`, `.mtx` or `.mm` file. Any other is read as delimited text.
        name: The variable to take from an `.npz` or `.mat` file that holds several.

    Returns:
        The matrix, in float32 if it is stored so and otherwise in float64.

    Raises:
        FileNotFoundError: there is no such file.
        ValueError: the file is damaged, ambiguous or too large, or holds no such matrix.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    suffix = path.suffix.lower()
    with naming(path):
        if not path.is_file():
            raise ValueError("not a regular file")
        if suffix in _NAMED_READERS:
            return _as_matrix(_NAMED_READERS[suffix](path, name))
        if name is not None:
            raise ValueError("--name applies only to .npz and .mat files")
        return _as_matrix(_READERS.get(suffix, read_text)(path))


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a name that `write_matrix` would refuse, before any work is spent on the matrix."""
    if Path(path).suffix.lower() not in WRITERS:
        raise ValueError(f"{path}: cannot write this format; use one of {', '.join(WRITERS)}")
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
    with atomic_write(path) as stream:
        WRITERS[Path(path).suffix.lower()](stream, checked)


def _as_matrix(array: Any) -> np.ndarray:
    check_shape(array.shape)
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


def _choose(shapes: dict[str, tuple[int, ...]], name: str | None) -> str:
    """Pick the variable to read, and check its shape."""
    listing = ", ".join(f"{key} {shape}" for key, shape in shapes.items()) or "no variables"
    if name is None:
        tables = {key: shape for key, shape in shapes.items() if len(shape) == 2}
        square = [key for key, (rows, columns) in tables.items() if rows == columns > 1]
        # MATLAB's scalars are 1 x 1, so such a variable is the matrix only when it is alone.
        candidates = square or list(shapes)
        if len(candidates) != 1:
            problem = "choose a matrix with --name" if square else "found no square matrix"
            raise ValueError(f"{problem}: the file holds {listing}")
        [name] = candidates
    elif name not in shapes:
        raise ValueError(f"has no variable {name!r}; it holds {listing}")
    check_shape(shapes[name])
    return name


def _read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        header = npy_header(stream)
    check_shape(header.shape)
    check_real(header.dtype)
    return np.load(path, allow_pickle=False)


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


def _read_mat(path: Path, name: str | None) -> Any:
    try:
        with path.open("rb") as stream:
            if scipy.io.matlab.matfile_version(stream)[0] == 2:
                raise ValueError("version 7.3 files are not supported; save it with '-v7'")
            variables = {key: (shape, kind) for key, shape, kind in scipy.io.whosmat(stream)}
            name = _choose({key: shape for key, (shape, _) in variables.items()}, name)
            kind = variables[name][1]
            if kind in ("cell", "char", "function", "object", "opaque", "struct"):
                raise ValueError(f"{name} is a MATLAB {kind}; save the matrix as its own variable")
            array = scipy.io.loadmat(stream, variable_names=[name], spmatrix=False)[name]
    except (scipy.io.matlab.MatReadError, IndexError, TypeError) as error:
        raise ValueError(f"truncated, damaged or not a MAT-file ({error})") from error
    # MATLAB stores whole numbers in the smallest integer type, whatever their class.
    return array.astype(np.float32) if kind == "single" and np.isrealobj(array) else array


def _write_text(stream: BinaryIO, matrix: np.ndarray, delimiter: str) -> None:
    # The shortest digits that give the same float64. Those of a float32 would give another.
    np.savetxt(stream, matrix.astype(np.float64), fmt="%s", delimiter=delimiter)


_NAMED_READERS = {".npz": _read_npz, ".mat": _read_mat}
_READERS = {".npy": _read_npy, ".mtx": read_matrix_market, ".mm": read_matrix_market}
WRITERS: dict[str, Callable[[BinaryIO, np.ndarray], None]] = {
    ".npy": np.save,
    ".npz": lambda stream, matrix: np.savez(stream, allow_pickle=False, **{_VARIABLE: matrix}),
    ".mat": lambda stream, matrix: scipy.io.savemat(stream, {_VARIABLE: matrix}),
    ".mtx": write_matrix_market,
    ".mm": write_matrix_market,
    ".csv": partial(_write_text, delimiter=","),
    ".tsv": partial(_write_text, delimiter="\t"),
    ".txt": partial(_write_text, delimiter=" "),
    ".dat": partial(_write_text, delimiter=" "),
}
