"""Matrices as delimited text.

`csv` splits the lines and `float` converts the numbers. This module decides what they cannot: the
delimiter, the decimal mark, and which cells are labels.
"""

import csv
import math
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple, TextIO

import numpy as np

# A comment has a space after its sign, so a row that starts with "#N/A" is not lost.
_SKIPPED = re.compile(r'\s*[#%](\s|$)|[\s,;|"]*$')
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class _Line(NamedTuple):
    """A line is split on demand: all cells at once take several times the size of the file."""

    number: int
    text: str
    delimiter: str

    def cells(self) -> list[str]:
        text = self.text.replace("\N{MINUS SIGN}", "-").rstrip(self.delimiter + " \n")
        row = next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True))
        return [cell.strip() for cell in row]

    def error(self, problem: str, cell: str = "") -> ValueError:
        return ValueError(f"line {self.number}: {(cell or self.text.strip())[:40]!r} {problem}")


def read_table(stream: TextIO, max_size: int) -> np.ndarray:
    """Read a square table of numbers, without its titles, header row and index column."""
    lines, start = _drop_labels(_read_lines(stream, max_size))
    width = len(lines[0].cells())
    rows = []
    for line in lines:
        cells = line.cells()
        if len(cells) != width:
            raise line.error(
                f"has {len(cells)} cells, but line {lines[0].number} has {width}; "
                "complete the shorter row, or remove what is not part of the matrix"
            )
        rows.append(np.array([_convert(line, cell) for cell in cells[start:]]))
    _check_decimal_mark(lines, start)
    return np.array(rows)


def _read_lines(stream: TextIO, max_size: int) -> list[_Line]:
    limit = max_size + 100  # Room for titles and labels.
    kept = (item for item in enumerate(stream, 1) if not _SKIPPED.match(item[1]))
    texts = list(islice(kept, limit + 1))
    if not texts:
        raise ValueError("the file is empty")
    # The last line holds data, where the first may be a title. Commas may be decimal marks, so
    # they come last.
    unquoted = re.sub('"[^"]*"', "", texts[-1][1])
    delimiter = next((sign for sign in ";\t|," if sign in unquoted), " ")
    lines = [_Line(number, text, delimiter) for number, text in texts]
    last = lines[-1]  # It is split only if its length is plausible.
    if len(lines) > limit or len(last.text) > 1000 * limit or len(last.cells()) > limit:
        raise ValueError(f"line {last.number} is past the limit of {max_size} rows and columns")
    return lines


def _drop_labels(lines: list[_Line]) -> tuple[list[_Line], int]:
    """Find the lines of the matrix, and the column where it starts."""
    top = next((i for i, line in enumerate(lines) if _has_number(line.cells())), None)
    if top is None:
        raise lines[-1].error("holds no plain number; separate the numbers by commas")
    titles, lines = lines[:top], lines[top:]
    # A table in a spreadsheet need not start in the first column.
    margin = min(next(i for i, cell in enumerate([*line.cells(), "end"]) if cell) for line in lines)
    header = titles[-1].cells()[margin:] if titles else []
    row = lines[0].cells()[margin:]
    column = ["".join(line.cells()[margin : margin + 1]) for line in lines]
    height, width = len(lines), len(lines[-1].cells()) - margin

    has_header = has_index = _numbers_both_axes(row, column[1:], width)
    if not has_header:
        # With no corner cell to show that they are labels, only counts from 0 pass for them,
        # as pandas writes them, and only where they make the table square.
        has_header = height == width + 1 and row[0] == "0" and _counts(row)
        named = len(header) == width
        has_index = (
            (named and header[0] in ("", "Unnamed: 0"))
            or (len(header) == width - 1 > 1 and _counts(column))  # R leaves out the corner.
            or not _has_number(column)
            or (width == height + 1 and (named or row[0] == "0") and _counts(column))
        )
    index, names = column[has_header:], (row if has_header else header)[has_header - height :]
    if has_index and index != names and sorted(index) == sorted(names):
        raise lines[0].error("starts rows labelled in another order than the columns; sort them")
    counted = min(height, width) > 2 and (_counts(row) or _counts(column))
    if counted and not (has_header or has_index):
        # Integer entries may count by chance. Beside decimals, or in quotes, labels are likely.
        cells = (cell for line in lines for cell in line.cells()[margin:])
        quoted = lines[0].text.count('"') > lines[-1].text.count('"')
        if quoted or not all(cell.lstrip("+-").isdigit() for cell in cells):
            fix = f"remove them, or write {row[0]}.0 if they are entries"
            raise lines[0].error(f"starts a count that may be labels; {fix}", row[0])
    return lines[has_header:], margin + has_index


def _numbers_both_axes(row: list[str], index: list[str], width: int) -> bool:
    """Whether `row` numbers the columns, after a corner that is blank, a name or left out."""
    if index and row[:2] == ["", "0"]:  # pandas' default, whatever the index holds.
        return _counts(row[1:])
    if not index or not (_counts(index) or (all(index) and not _has_number(index))):
        return False
    if len(row) == width - 1:
        return row[0] == "0" and _counts(row)
    return not _has_number(row[:1]) and _counts(row[1:])


def _has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))


def _counts(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., written as integers."""
    numbers = [str(number) for number in range(len(cells) + 1)]
    return bool(cells) and cells in (numbers[:-1], numbers[1:])


def _convert(line: _Line, cell: str) -> float:
    try:
        value = float(cell.replace(",", "."))
        if math.isfinite(value) and "_" not in cell:  # Python reads 1_0 as 10.
            return value
    except ValueError:
        pass
    if not cell:
        raise line.error("has an empty cell; fill it in, or remove the line if it is a header")
    raise line.error(
        "is not a finite number; write every entry in full, as in 0 or -1234.5, "
        "with no units or thousands separators",
        cell,
    )


def _check_decimal_mark(lines: list[_Line], start: int) -> None:
    """Refuse a file whose points or commas may separate thousands."""

    def having(mark: str) -> Iterator[tuple[_Line, str]]:
        return ((line, cell) for line in lines for cell in line.cells()[start:] if mark in cell)

    # Spreadsheets write semicolons where the decimal mark is a comma.
    usual, unusual = ",." if lines[0].delimiter == ";" else ".,"
    if not (first := next(having(unusual), None)):
        return
    line, value = first
    if other := next(having(usual), None):
        raise line.error(
            f"has {unusual!r}, but {other[1]!r} on line {other[0].number} has {usual!r}; "
            "use one decimal mark and no thousands separators",
            value,
        )
    if all(_THOUSANDS.fullmatch(cell) for _, cell in having(unusual)):
        raise line.error(
            f"may be a decimal or a whole number of thousands; write {value}0 for the "
            "decimal, or remove the thousands separators",
            value,
        )
