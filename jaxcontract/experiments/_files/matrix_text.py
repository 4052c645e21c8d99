"""Which cells of a table are a square matrix, and which are its labels."""

from typing import TextIO

import numpy as np

from .table import Table, has_number


def read_square(stream: TextIO, max_size: int) -> np.ndarray:
    """Read a square table of numbers, without its titles, header row and index column."""
    limit = max_size + 100  # Room for titles and labels.
    table = Table.read(stream, limit)
    number, text = table.lines[-1]  # It is split only if its length is plausible.
    if len(table.lines) > limit or len(text) > 1000 * limit or len(table.row(-1).cells) > limit:
        raise ValueError(f"line {number} is past the limit of {max_size} rows and columns")
    table, start = _drop_labels(table)
    first, rows = table.row(0), []
    for row in table.rows():
        if len(row.cells) != len(first.cells):
            raise row.error(
                f"has {len(row.cells)} cells, but line {first.number} has {len(first.cells)}; "
                "complete the shorter row, or remove what is not part of the matrix"
            )
        rows.append(np.array([row.value(cell) for cell in row.cells[start:]]))
    table.check_decimal_mark(lambda cells: cells[start:])
    return np.array(rows)


def _drop_labels(whole: Table) -> tuple[Table, int]:
    """Find the lines of the matrix, and the column where it starts."""
    count = len(whole.lines)
    top = next((i for i in range(count) if has_number(whole.row(i).cells)), None)
    if top is None:
        raise whole.row(-1).error("holds no plain number; separate the numbers by commas")
    table = whole.after(top)
    first, last = table.row(0), table.row(-1)
    # A table in a spreadsheet need not start in the first column.
    indent = lambda cells: next(i for i, cell in enumerate([*cells, "end"]) if cell)
    margin = min(indent(line.cells) for line in table.rows())
    header = whole.row(top - 1).cells[margin:] if top else []
    row = first.cells[margin:]
    column = ["".join(line.cells[margin : margin + 1]) for line in table.rows()]
    height, width = len(column), len(last.cells) - margin

    has_header = has_index = _numbers_both_axes(row, column[1:], width)
    if not has_header:
        # With no corner cell to show that they are labels, only counts from 0 pass for them,
        # as pandas writes them, and only where they make the table square.
        has_header = height == width + 1 and row[0] == "0" and _counts(row)
        named = len(header) == width
        has_index = (
            (named and header[0] in ("", "Unnamed: 0"))
            or (len(header) == width - 1 > 1 and _counts(column))  # R leaves out the corner.
            or not has_number(column)
            or (width == height + 1 and (named or row[0] == "0") and _counts(column))
        )
    index, names = column[has_header:], (row if has_header else header)[has_header - height :]
    if has_index and index != names and sorted(index) == sorted(names):
        raise first.error("starts rows labelled in another order than the columns; sort them")
    counted = min(height, width) > 2 and (_counts(row) or _counts(column))
    if counted and not (has_header or has_index):
        # Integer entries may count by chance. Beside decimals, or in quotes, labels are likely.
        cells = (cell for line in table.rows() for cell in line.cells[margin:])
        quoted = first.text.count('"') > last.text.count('"')
        if quoted or not all(cell.lstrip("+-").isdigit() for cell in cells):
            fix = f"remove them, or write {row[0]}.0 if they are entries"
            raise first.error(f"starts a count that may be labels; {fix}", row[0])
    return table.after(has_header), margin + has_index


def _numbers_both_axes(row: list[str], index: list[str], width: int) -> bool:
    """Whether `row` numbers the columns, after a corner that is blank, a name or left out."""
    if index and row[:2] == ["", "0"]:  # pandas' default, whatever the index holds.
        return _counts(row[1:])
    if not index or not (_counts(index) or (all(index) and not has_number(index))):
        return False
    if len(row) == width - 1:
        return row[0] == "0" and _counts(row)
    return not has_number(row[:1]) and _counts(row[1:])


def _counts(cells: list[str]) -> bool:
    """Whether the cells are 0, 1, 2, ... or 1, 2, 3, ..., written as integers."""
    numbers = [str(number) for number in range(len(cells) + 1)]
    return bool(cells) and cells in (numbers[:-1], numbers[1:])
