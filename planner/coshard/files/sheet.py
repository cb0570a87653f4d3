"""Delimited text as spreadsheets and scripts save it: any separator, title rows, and stray quotes.

Workload sheets and click logs are both read by these rules.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from coshard.limits import MAX_FILE_BYTES, MAX_LINES_IN_A_ROW

DELIMITERS = (",", ";", "\t", "|")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
THOUSANDS = r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"


class Row(NamedTuple):
    """`line` is where it starts, counted from 1. A quoted cell can make it take several `lines`."""

    line: int
    lines: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """It has no empty rows, and its cells are trimmed."""

    delimiter: str
    above: list[Row]
    header: Row
    rows: list[Row]


def split_lines(text: str) -> list[str]:
    """With their ends. `str.splitlines` would also cut at characters that a cell may hold."""
    return _LINE.findall(text)


def parse_sheet(text: str, find_header: Callable[[list[Row]], int | None]) -> Sheet | None:
    """Of the separators under which a header is found, takes the one that gives the most even rows."""
    lines, sheets = split_lines(text), []
    for delimiter in DELIMITERS:
        width = commonest([line.count(delimiter) + 1 for line in lines if line.strip()])
        trimmed = (
            row._replace(cells=[cell.strip() for cell in row.cells])
            for row in read_rows(lines, delimiter, width, skipinitialspace=True)
        )
        rows = [row for row in trimmed if any(row.cells)]
        if rows and (at := find_header(rows)) is not None:
            widths = [len(row.cells) for row in rows]
            evenness = commonest(widths) > 1, widths.count(commonest(widths)), commonest(widths)
            sheets.append((evenness, Sheet(delimiter, rows[:at], rows[at], rows[at + 1 :])))
    return max(sheets, key=lambda pair: pair[0])[1] if sheets else None


def commonest(numbers: Collection[int]) -> int:
    return Counter(numbers).most_common(1)[0][0] if numbers else 0


def read_rows(
    lines: Sequence[str], delimiter: str, width: int, skipinitialspace: bool = False
) -> Iterator[Row]:
    """Every line is in exactly one row. `width` is the number of cells that a row is expected to have.

    A quote that is never closed is taken as text, and so is one that would swallow whole rows. The `csv`
    module alone would silently make those rows part of one cell.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))

    def reader(text: Iterable[str], strict: bool) -> Iterator[list[str]]:
        return csv.reader(text, delimiter=delimiter, skipinitialspace=skipinitialspace, strict=strict)

    at = 0
    while at < len(lines):
        bare = lines[at].rstrip("\r\n")
        row = Row(at + 1, 1, next(reader([bare + "\n"], strict=False)))
        # A cell keeps the line's end only if its quote is still open there.
        if row.cells and row.cells[-1].endswith("\n"):
            row = Row(at + 1, 1, bare.split(delimiter))
            following = iter(ahead := lines[at : at + MAX_LINES_IN_A_ROW])
            try:
                cells = next(reader(following, strict=True))
                taken = ahead[: len(ahead) - len(list(following))]
                row = row if _are_rows(taken, delimiter, width) else Row(at + 1, len(taken), cells)
            except csv.Error:
                pass
        elif len(row.cells) < width == bare.count(delimiter) + 1 and delimiter == "\t":
            # Two stray quotes on one line. Files with tabs are mostly written with no quoting at all.
            row = Row(at + 1, 1, bare.split(delimiter))
        yield row
        at += row.lines


def meaning_of_commas(numbers: Collection[str], delimiter: str) -> Literal["decimal", "thousands"] | None:
    """What the commas in one column's numbers stand for, or None if that cannot be told.

    >>> [meaning_of_commas(each, "\\t") for each in (["1,234", "0,5"], ["1,234", "87"], ["1,234"])]
    ['decimal', 'thousands', None]
    """
    # Sheets are saved with semicolons exactly where the comma is the decimal mark.
    if delimiter == ";":
        return "decimal"
    if delimiter == ",":
        return "thousands"
    with_commas = [each for each in numbers if "," in each]
    if not all(re.fullmatch(THOUSANDS, each) for each in with_commas):
        return "decimal"
    could_be_decimals = all(each.count(",") == 1 and "." not in each for each in numbers)
    return None if with_commas and could_be_decimals else "thousands"


def _are_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether most of the lines that a quoted cell would span are whole rows by themselves.

    Prose is full of commas, so outside a file with tabs, two such lines can be chance.
    """
    whole = [line.count(delimiter) + 1 == width for line in lines if line.strip()]
    return 2 * sum(whole) > len(whole) and (delimiter == "\t" or sum(whole) > 2)
