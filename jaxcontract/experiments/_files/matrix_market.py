"""Matrices in the Matrix Market format."""

import io
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.io

from .matrix_limits import MAX_SIZE, check_shape, check_text_size
from .reading import check_real

_REAL = r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?"


def read_matrix_market(path: Path) -> Any:
    """Read a dense or sparse matrix, whose size is checked before its entries are read."""
    check_text_size(path)
    with path.open(encoding="utf-8-sig") as stream:
        head = stream.readline()
        for line in stream:
            head += line
            if line.strip() and not line.lstrip().startswith("%"):
                break
        rows, columns, entries, layout, field, symmetry = scipy.io.mminfo(io.BytesIO(head.encode()))
        check_shape((rows, columns))
        if entries > MAX_SIZE**2:
            raise ValueError(f"{entries:,} entries is past the limit of {MAX_SIZE} rows")
        if field == "complex":
            check_real(np.dtype(complex))
        body = stream.read()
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
    matrix = scipy.io.mmread(io.BytesIO(f"{head}{body}\n".encode()), spmatrix=False)
    if layout == "coordinate" and symmetry != "general" and matrix.tocsr().nnz != matrix.nnz:
        raise ValueError(f"is {symmetry} but repeats an entry; keep only the lower triangle")
    return matrix


def write_matrix_market(stream: BinaryIO, matrix: np.ndarray) -> None:
    """Write every entry, with the digits of a float64."""
    scipy.io.mmwrite(stream, matrix.astype(np.float64), symmetry="general")
