"""Delimited text, for matrices and for named columns.

`csv` splits the lines and `float` converts the numbers. This module decides what they cannot: the
delimiter, the decimal mark, and which lines are comments.
"""

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TextIO

# A comment has a space after its sign, so a row that starts with "#N/A" is not lost.
_SKIPPED = re.compile(r'\s*[#%](\s|$)|[\s,;|"]*$')
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|nan|inf)", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Row(NamedTuple):
    number: int  # of its line
    text: str
    cells: list[str]  # without the empty ones at its end

    def error(self, problem: str, cell: str = "") -> ValueError:
        return ValueError(f"line {self.number}: {(cell or self.text.strip())[:40]!r} {problem}")

    def value(self, cell: str, place: str = "") -> float:
        """One of its cells, as a finite number."""
        try:
            value = float(cell.replace(",", "."))
            if math.isfinite(value) and "_" not in cell:  # Python reads 1_0 as 10.
                return value
        except ValueError:
            pass
        if not cell:
            fix = "fill it in, or remove the line if it is a header"
            raise self.error(f"has an empty cell{place}; {fix}")
        if place and not any(map(str.isdigit, cell)):
            raise self.error(f"is not a finite number{place}; write one, or omit the column", cell)
        fix = "write every entry in full, as in 0 or -1234.5, with no units or thousands separators"
        raise self.error(f"is not a finite number{place}; {fix}", cell)


class Table(NamedTuple):
    """Lines are split on demand: all cells at once take several times the size of the file."""

    lines: list[tuple[int, str]]
    delimiter: str
    comment: str = ""  # the last one above the first line, where NumPy writes the names

    @classmethod
    def read(cls, stream: TextIO, most_lines: int) -> "Table":
        """It stops one line past the limit."""
        comment, lines = "", list[tuple[int, str]]()
        for number, text in enumerate(stream, 1):
            if not _SKIPPED.match(text):
                lines.append((number, text))
            elif not lines and text.lstrip().startswith(("#", "%")):
                comment = text.lstrip()[1:]
            if len(lines) > most_lines:
                break
        if not lines:
            raise ValueError("the file is empty")
        # The last lines hold data, where the first may be a title. Commas may be decimal marks,
        # so they come last.
        unquoted = re.sub('"[^"]*"', "", "".join(text for _, text in lines[1:][-3:] or lines))
        return cls(lines, next((sign for sign in ";\t|," if sign in unquoted), " "), comment)

    def after(self, count: int) -> "Table":
        return Table(self.lines[count:], self.delimiter)

    def rows(self) -> Iterator[Row]:
        """A quoted cell may run over several lines."""
        texts = (text.replace("\N{MINUS SIGN}", "-") for _, text in self.lines)
        reader, start = csv.reader(texts, delimiter=self.delimiter, skipinitialspace=True), 0
        for found in reader:
            cells = [cell.strip() for cell in found]
            while cells and not cells[-1]:
                cells.pop()
            yield Row(*self.lines[start], cells)
            start = reader.line_num

    def row(self, index: int) -> Row:
        return next(Table([self.lines[index]], self.delimiter).rows())

    def check_decimal_mark(self, pick: Callable[[list[str]], Iterable[str]]) -> None:
        """Refuse numbers whose points or commas may separate thousands."""

        def having(mark: str) -> Iterator[tuple[Row, str]]:
            lines = Table([line for line in self.lines if mark in line[1]], self.delimiter)
            return ((row, cell) for row in lines.rows() for cell in pick(row.cells) if mark in cell)

        # Spreadsheets write semicolons where the decimal mark is a comma.
        usual, unusual = ",." if self.delimiter == ";" else ".,"
        if not (first := next(having(unusual), None)):
            return
        row, value = first
        if other := next(having(usual), None):
            raise row.error(
                f"has {unusual!r}, but {other[1]!r} on line {other[0].number} has {usual!r}; "
                "use one decimal mark and no thousands separators",
                value,
            )
        if all(_THOUSANDS.fullmatch(cell) for _, cell in having(unusual)):
            raise row.error(
                f"may be a decimal or a whole number of thousands; write {value}0 for the "
                "decimal, or remove the thousands separators",
                value,
            )


def has_number(cells: list[str]) -> bool:
    return any(map(_NUMBER.fullmatch, cells))
