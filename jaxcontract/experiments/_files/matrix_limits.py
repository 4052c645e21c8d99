"""The sizes of matrix that the readers accept."""

from pathlib import Path

MAX_SIZE = 4096
# For each entry: 17 digits with sign and exponent, two Matrix Market indices, and padding.
MAX_TEXT_BYTES = 40 * MAX_SIZE**2


def check_shape(shape: tuple[int, ...]) -> None:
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


def check_text_size(path: Path) -> None:
    """Refuse a text file that is larger than any matrix within the limit needs."""
    size = path.stat().st_size
    if size > MAX_TEXT_BYTES:
        raise ValueError(
            f"{size:,} bytes is past the limit of {MAX_TEXT_BYTES:,} for {MAX_SIZE} rows as text"
        )
