"""Named columns of numbers, in delimited text or a MAT-file."""

import array
import csv
import difflib
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import scipy.sparse

from .atomic import atomic_write
from .matlab import MatFile
from .reading import TEXT_DELIMITERS, as_text, check_real, is_mat, opened
from .table import Row, Table, has_number

MAX_ROWS, MAX_TEXT_BYTES = 2 * 10**7, 2**31
_TITLE_LINES, _LISTED = 200, 20
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "<na>"}


def read_columns(
    path: str | os.PathLike[str],
    names: Sequence[str],
    rows: slice = slice(None),
    *,
    may_lack: Collection[str] = (),
    optional: Collection[str] = (),
) -> dict[str, np.ndarray]:
    """Vectors of one length, by name. A MATLAB matrix `u` gives `u[0]`, `u[1]` and so on.

    Args:
        path: The file, gzipped or not.
        names: As the header has them. In a table without one, the columns' numbers from 1.
        rows: The rows of data to take, counted from 0. The others may hold anything.
        may_lack: The names whose missing values become NaN, and not an error.
        optional: The names that are left out if the file does not have them.
    """
    with opened(path, (".mat",), "save the table as .csv or .mat") as (stream, suffix, head):
        if is_mat(suffix, head):
            return _from_mat(stream, names, rows, optional)
        with as_text(stream, MAX_TEXT_BYTES) as text:
            table = Table.read(text, MAX_ROWS)
        if len(table.lines) > MAX_ROWS:
            raise ValueError(f"is past the limit of {MAX_ROWS:,} rows")
        return _from_table(table, names, rows, may_lack, optional)


def _present(
    names: Sequence[str], have: Sequence[str], optional: Collection[str], kind: str
) -> list[str]:
    for name in names:
        if name not in have and name not in optional:
            listed = ", ".join(map(repr, have[:_LISTED])) + ", ..." * (len(have) > _LISTED)
            near = difflib.get_close_matches(name, have, 1) if len(have) > _LISTED else []
            hint = "".join(f" Did you mean {other!r}?" for other in near)
            raise ValueError(f"has no {kind} {name!r}; it has {listed or 'none'}.{hint}")
    return [name for name in names if name in have]


def _check_rows(rows: slice, count: int) -> None:
    if max(rows.start or 0, rows.stop or 0) > count or not range(count)[rows]:
        asked = f"{rows.start or 0}:{rows.stop or ''}"
        raise ValueError(f"has {count:,} rows of data, so it has no rows {asked}")


def _header(table: Table, names: Sequence[str]) -> tuple[list[str], Table]:
    """The columns' names, and the lines of data."""
    top = list(itertools.islice(table.rows(), _TITLE_LINES))
    wanted = {name.casefold() for name in names if not name.isdigit()}
    named = lambda row: len(wanted.intersection(map(str.casefold, row.cells)))
    first = next((i for i, row in enumerate(top) if has_number(row.cells)), len(top))
    # A title may hold a number, and a line of units may lie under the names.
    index = max(range(len(top)), key=lambda i: (named(top[i]), i < first and len(top[i].cells), i))
    if first == 0 and not named(top[index]):
        comment = Table([(0, table.comment)], table.delimiter).row(0)
        numbers = [str(i + 1) for i in range(max(len(row.cells) for row in top))]
        return comment.cells if named(comment) else numbers, table
    header, below = top[index].cells, top[index + 1 :]
    if below and not has_number(below[0].cells) and set(map(str.lower, below[0].cells)) - _MISSING:
        below = below[1:]
    if not below:
        raise ValueError("has no rows of numbers under its header")
    return header, table.after(table.lines.index(below[0][:2]))


def _from_table(
    table: Table,
    names: Sequence[str],
    rows: slice,
    may_lack: Collection[str],
    optional: Collection[str],
) -> dict[str, np.ndarray]:
    header, table = _header(table, names)
    # Case counts only where it tells two columns apart.
    spelt = {name.casefold(): name for name in names if name not in header}
    header = [cell if cell in names else spelt.get(cell.casefold(), cell) for cell in header]
    names = _present(names, header, optional, "column")
    if twice := [name for name in names if header.count(name) > 1]:
        raise ValueError(f"has several columns {twice[0]!r}; rename all but one")
    places = [header.index(name) for name in names]
    pick: Callable = lambda cells: [cells[i] if i < len(cells) else "" for i in places]

    def value(row: Row, name: str, cell: str) -> float:
        if name in may_lack and cell.lower() in _MISSING:
            return math.nan
        return row.value(cell, f" in column {name!r}")

    values, count = array.array("d"), 0
    wanted = range(rows.start or 0, MAX_ROWS if rows.stop is None else rows.stop)
    for count, row in enumerate(itertools.islice(table.rows(), wanted.stop), 1):
        if count - 1 in wanted:
            # Under spaces, a cell that is left out shifts those after it.
            is_short = table.delimiter == " " and len(row.cells) < len(header)
            if is_short or len(row.cells) > len(header):
                raise row.error(
                    f"has {len(row.cells)} cells, but there are {len(header)} names; give each "
                    "column one, and put quotes round a cell that holds the delimiter"
                )
            values.extend(map(value, itertools.repeat(row), names, pick(row.cells)))
    _check_rows(rows, count)
    if table.delimiter != "," or any('"' in text for _, text in table.lines):
        table.check_decimal_mark(pick)
    return dict(zip(names, np.reshape(values, (-1, len(names))).T, strict=True))


def _from_mat(
    stream: BinaryIO, names: Sequence[str], rows: slice, optional: Collection[str]
) -> dict[str, np.ndarray]:
    file = MatFile(stream)
    found: dict[str, np.ndarray] = {}
    variable = lambda name: re.sub(r"\[\d+\]$", "", name)
    spare = set(map(variable, optional))
    for name in _present(list(map(variable, names)), list(file.shapes), spare, "variable"):
        if len(shape := file.shapes[name]) != 2 or not 0 < math.prod(shape) <= 4 * MAX_ROWS:
            raise ValueError(f"{name} has shape {shape}, and not that of a record")
        check_real((matrix := file.read(name)).dtype)
        matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
        channels = np.asarray(matrix if shape[0] < shape[1] else matrix.T, np.float64)
        found |= {f"{name}[{i}]" if len(channels) > 1 else name: x for i, x in enumerate(channels)}
    expanded = lambda name: [key for key in found if name in (key, variable(key))] or [name]
    keys = _present(
        [key for name in names for key in expanded(name)], list(found), optional, "signal"
    )
    if len({len(found[key]) for key in keys}) > 1:
        lengths = ", ".join(f"{key} {len(found[key]):,}" for key in keys)
        raise ValueError(f"its signals have different numbers of samples: {lengths}")
    _check_rows(rows, len(found[keys[0]]))
    return {key: found[key][rows] for key in keys}


def check_table_name(path: str | os.PathLike[str]) -> None:
    if Path(path).suffix.lower() not in TEXT_DELIMITERS:
        raise ValueError(f"{path}: the name must end in one of {', '.join(TEXT_DELIMITERS)}")


def write_columns(path: str | os.PathLike[str], names: Sequence[str], values: np.ndarray) -> None:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    with atomic_write(path) as stream:
        # The mark tells a spreadsheet that it is UTF-8, and would only puzzle tools if it is ASCII.
        encoding = "utf-8" if "".join(names).isascii() else "utf-8-sig"
        text = io.TextIOWrapper(stream, encoding, newline="")
        writer = csv.writer(text, delimiter=TEXT_DELIMITERS[Path(path).suffix.lower()])
        writer.writerow("'" * name.startswith(tuple("=+-@\t\r")) + name for name in names)
        writer.writerows(values)
        text.detach()
