"""Matrices as delimited text.

`csv` splits the lines and NumPy converts the numbers. This module decides what they cannot: the
delimiter, the decimal mark, and which cells are labels.
"""

import csv
import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .matrix_limits import MAX_SIZE, MAX_TEXT_BYTES, check_text_size

_MAX_LINES = MAX_SIZE + 100  # Room for titles and headers.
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
        try:
            row = next(csv.reader([text], delimiter=self.delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"line {self.number}: {error}") from error
        return [cell.strip() for cell in row]

    def error(self, value: str, problem: str) -> ValueError:
        return ValueError(f"line {self.number}: {value[:40]!r} {problem}")


def read_text(path: Path) -> np.ndarray:
    """Read a square table of numbers, without its titles, header row and index column."""
    lines, start = _drop_labels(_read_lines(path))
    width = len(lines[0].cells())
    rows = []
    marks = _DecimalMarks()
    for line in lines:
        cells = line.cells()
        if len(cells) != width:
            raise line.error(
                line.text.strip(),
                f"has {len(cells)} cells, but line {lines[0].number} has {width}; "
                "complete the shorter row, or remove what is not part of the matrix",
            )
        rows.append(_convert(line, cells[start:]))
        marks.note(line, cells[start:])
    marks.check()
    return np.array(rows)


def _read_lines(path: Path) -> list[_Line]:
    check_text_size(path)
    with path.open(encoding="utf-8-sig") as stream:
        kept = (item for item in enumerate(stream, 1) if not _SKIPPED.match(item[1]))
        texts = list(islice(kept, _MAX_LINES + 1))
    if not texts:
        raise ValueError("the file is empty")
    if len(texts) > _MAX_LINES:
        raise ValueError(f"has over {_MAX_LINES} lines, past the limit of {MAX_SIZE} rows")
    # The last line holds data, where the first may be a title. Commas may be decimal marks, so
    # they come last.
    unquoted = re.sub('"[^"]*"', "", texts[-1][1])
    delimiter = next((sign for sign in ";\t|," if sign in unquoted), " ")
    lines = [_Line(number, text, delimiter) for number, text in texts]
    if _too_wide(lines[-1]):
        raise ValueError(f"line {lines[-1].number} is past the limit of {MAX_SIZE} columns")
    return lines


def _too_wide(line: _Line) -> bool:
    """Judge the size by one line, since finding the labels takes a pass over all of them."""
    if len(line.text) > MAX_TEXT_BYTES // 100:  # Too long even to split.
        return True
    numbers = list(filter(_NUMBER.fullmatch, line.cells()))
    return len(numbers) > MAX_SIZE and len(numbers) > MAX_SIZE + numbers[0].isdigit()  # An index?


def _drop_labels(lines: list[_Line]) -> tuple[list[_Line], int]:
    """Find the lines of the matrix, and the column where it starts."""
    top = next((i for i, line in enumerate(lines) if _has_number(line.cells())), None)
    if top is None:
        raise lines[-1].error(
            lines[-1].text.strip(), "holds no plain number; separate the numbers by commas"
        )
    titles, lines = lines[:top], lines[top:]
    # A table in a spreadsheet need not start in the first column.
    margin = min(next(i for i, cell in enumerate([*line.cells(), "end"]) if cell) for line in lines)
    header = titles[-1].cells()[margin:] if titles else []
    row = lines[0].cells()[margin:]
    column = ["".join(line.cells()[margin : margin + 1]) for line in lines]
    height, width = len(lines), len(lines[-1].cells()) - margin

    has_header = _numbers_both_axes(row, column[1:], width)
    if has_header:
        has_index = True
    else:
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
        if not (has_header or has_index) and height == width > 2:
            _check_unlabelled(lines, row, column, margin)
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
    return cells[:1] in (["0"], ["1"]) and all(
        cell == str(number) for number, cell in enumerate(cells, int(cells[0]))
    )


def _check_unlabelled(lines: list[_Line], row: list[str], column: list[str], margin: int) -> None:
    """Refuse a square table that may be a labelled one that is not square."""
    if row[0] != "0" or not (_counts(row) or _counts(column)):
        return
    rest = (cell for line in lines[1:] for cell in line.cells()[margin + 1 :])
    if not any(cell.lstrip("-").isdigit() for cell in rest):
        raise lines[0].error(
            "0",
            "starts a count 0, 1, 2, ... that may be labels of a table that is not square; "
            "remove the labels, or write 0.0 if they are entries",
        )


def _convert(line: _Line, cells: list[str]) -> np.ndarray:
    try:
        row = np.array([cell.replace(",", ".") for cell in cells], np.float64)
        if np.isfinite(row).all() and "_" not in "".join(cells):  # Python reads 1_0 as 10.
            return row
    except ValueError:
        pass
    if len(cells) > 1:  # Find the cell to blame.
        for cell in cells:
            _convert(line, [cell])
    if not cells[0]:
        raise line.error(
            line.text.strip(), "has an empty cell; fill it in, or remove the line if it is a header"
        )
    raise line.error(
        cells[0],
        "is not a finite number; write every entry in full, as in 0 or -1234.5, "
        "with no units or thousands separators",
    )


class _DecimalMarks:
    """The evidence on whether points and commas in a file are decimal marks."""

    def __init__(self) -> None:
        self.first: dict[str, tuple[_Line, str]] = {}
        self.certain = False

    def note(self, line: _Line, cells: list[str]) -> None:
        for mark in ".,":
            marked = [cell for cell in cells if mark in cell]
            if marked:
                self.first.setdefault(mark, (line, marked[0]))
                # Spreadsheets write semicolons where the decimal mark is a comma.
                usual = mark == ("," if line.delimiter == ";" else ".")
                self.certain |= usual or not all(map(_THOUSANDS.fullmatch, marked))

    def check(self) -> None:
        if len(self.first) == 2:
            (line, value), (other_line, other) = self.first[","], self.first["."]
            raise line.error(
                value,
                f"has a comma, but {other!r} on line {other_line.number} has a point; "
                "use one decimal mark and no thousands separators",
            )
        if self.first and not self.certain:
            [(line, value)] = self.first.values()
            raise line.error(
                value,
                f"may be a decimal or a whole number of thousands; write {value}0 for the "
                "decimal, or remove the thousands separators",
            )
