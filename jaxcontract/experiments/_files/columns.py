"""Named columns, in delimited text or a MAT-file."""

import array
import csv
import difflib
import io
import itertools
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import scipy.sparse

from .atomic import atomic_write
from .matlab import MatFile
from .reading import TEXT_DELIMITERS, as_text, check_real, is_mat, opened
from .table import Row, Table, has_number

MAX_ROWS, MAX_TEXT_BYTES = 2 * 10**7, 2**31
_TITLE_LINES, _LISTED = 200, 20
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "<na>"}
_NO_CLASS = _MISSING - {"none"}  # which is often a class
_INDEX = re.compile(r"(Unnamed: \d+)?")  # as pandas writes and reads the name of its index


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
        return _from_table(*_header(_table(stream), names), names, rows, may_lack, optional)


def read_examples(
    path: Path,
    features: Sequence[str] | None = None,
    *,
    label: str | None = None,
    ignore: Sequence[str] = (),
) -> tuple[tuple[str, ...], np.ndarray, list[str]]:
    """The names and values of the features, by default all other columns, and the labels."""
    labels = [] if label is None else [label]
    with opened(path, (), "save the table as .csv") as (stream, _, _):
        header, table = _header(_table(stream), [*(features or ()), *labels, *ignore])
        header = _spelt_like(header, [*labels, *ignore])
        if features is None:
            others = present([*labels, *ignore], header, (), "column")
            features = [
                cell for cell in header if cell not in others and not _INDEX.fullmatch(cell)
            ]
        if not features:
            raise ValueError("has no column of features")
        classes: dict[str, int] = {}
        names = [*features, *labels]
        columns = _from_table(header, table, names, classes=dict.fromkeys(labels, classes))
    texts = list(classes)
    found = [texts[int(number)] for name in labels for number in columns[name]]
    return tuple(features), np.stack([columns[name] for name in features], axis=1), found


def _table(stream: BinaryIO) -> Table:
    with as_text(stream, MAX_TEXT_BYTES) as text:
        table = Table.read(text, MAX_ROWS)
    if len(table.lines) > MAX_ROWS:
        raise ValueError(f"is past the limit of {MAX_ROWS:,} rows")
    return table


def present(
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


def _spelt_like(header: list[str], names: Sequence[str]) -> list[str]:
    """Case counts only where it tells two columns apart."""
    spelt, exact = {name.casefold(): name for name in set(names).difference(header)}, set(names)
    return [cell if cell in exact else spelt.get(cell.casefold(), cell) for cell in header]


def _from_table(
    header: list[str],
    table: Table,
    names: Sequence[str],
    rows: slice = slice(None),
    may_lack: Collection[str] = (),
    optional: Collection[str] = (),
    classes: Mapping[str, dict[str, int]] | None = None,
) -> dict[str, np.ndarray]:
    """The last columns may hold text. `classes` then receives the number that stands for each."""
    header, classes = _spelt_like(header, names), classes or {}
    names = present(names, header, optional, "column")
    if twice := [name for name in names if header.count(name) > 1]:
        raise ValueError(f"has several columns {twice[0]!r}; rename all but one")
    places = [header.index(name) for name in names]
    pick: Callable = lambda cells: [cells[i] if i < len(cells) else "" for i in places]

    def value(row: Row, name: str, cell: str) -> float:
        if name in classes:
            if cell.lower() in _NO_CLASS:
                raise row.error(f"has no class in column {name!r}; fill it in, or remove the line")
            return classes[name].setdefault(cell, len(classes[name]))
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
        table.check_decimal_mark(lambda cells: pick(cells)[: len(names) - len(classes)])
    return dict(zip(names, np.reshape(values, (-1, len(names))).T, strict=True))


def _from_mat(
    stream: BinaryIO, names: Sequence[str], rows: slice, optional: Collection[str]
) -> dict[str, np.ndarray]:
    file = MatFile(stream)
    found: dict[str, np.ndarray] = {}
    variable = lambda name: re.sub(r"\[\d+\]$", "", name)
    spare = set(map(variable, optional))
    for name in present(list(map(variable, names)), list(file.shapes), spare, "variable"):
        if len(shape := file.shapes[name]) != 2 or not 0 < math.prod(shape) <= 4 * MAX_ROWS:
            raise ValueError(f"{name} has shape {shape}, and not that of a record")
        check_real((matrix := file.read(name)).dtype)
        matrix = matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
        channels = np.asarray(matrix if shape[0] < shape[1] else matrix.T, np.float64)
        found |= {f"{name}[{i}]" if len(channels) > 1 else name: x for i, x in enumerate(channels)}
    expanded = lambda name: [key for key in found if name in (key, variable(key))] or [name]
    keys = present(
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


def _as_cell(value: Any) -> Any:
    """An apostrophe keeps a spreadsheet from running a text as a formula."""
    is_formula = isinstance(value, str) and value.startswith(tuple("=+-@\t\r"))
    return "'" + value if is_formula and not re.fullmatch(r"[-+]\d+(\.\d+)?", value) else value


def write_columns(path: str | os.PathLike[str], names: Sequence[str], rows: Any) -> None:
    """`rows` is an array of numbers, or a list of rows that may hold text."""
    texts = [] if isinstance(rows, np.ndarray) else rows
    with atomic_write(path) as stream:
        # The mark tells a spreadsheet that it is UTF-8, and would only puzzle tools if it is ASCII.
        is_ascii = all(str(cell).isascii() for row in (names, *texts) for cell in row)
        encoding = "utf-8" if is_ascii else "utf-8-sig"
        text = io.TextIOWrapper(stream, encoding, "backslashreplace", newline="")
        writer = csv.writer(text, delimiter=TEXT_DELIMITERS[Path(path).suffix.lower()])
        writer.writerow(map(_as_cell, names))
        writer.writerows((map(_as_cell, row) for row in texts) if texts else rows)
        text.detach()
