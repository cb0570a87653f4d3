"""A click log in delimited text: its format, and its rows, with every line accounted for."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv

from coshard.errors import InputError
from coshard.files.sheet import Row, commonest, parse_sheet, read_rows, split_lines
from coshard.files.text import decode
from coshard.limits import MAX_LINE_BYTES, MAX_LINES_IN_A_ROW

CRITEO_LABEL = "label"
CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
CRITEO_IDS = [f"C{number}" for number in range(1, 27)]
_CRITEO = [CRITEO_LABEL, *CRITEO_DENSE, *CRITEO_IDS]

_HEAD_LINES = 200
# Each column of a block has a fixed cost, so a wide log needs larger blocks to keep as many rows in each.
_BLOCK_BYTES_PER_COLUMN, _LARGEST_BLOCK = 32 * 1024, 128 * 1024**2
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?")
_NOTHING = " \t,;|\x1a"


class DelimitedText:
    """`other_lines` counts, by reason, the lines that have been read and that start no row of data."""

    def __init__(self, path: Path, compression: str | None) -> None:
        self._path, self._compression, self.fraction_read = path, compression, 0.0
        self.other_lines: Counter[str] = Counter()
        text, self._encoding = self._head()
        if (sheet := parse_sheet(text, _find_header)) is None:
            raise InputError(f"{path}: the file is empty")
        self.delimiter, header = sheet.delimiter, sheet.header
        self.is_criteo = _is_criteo(header)
        self.names = _CRITEO if self.is_criteo else header.cells
        self._lines_before_data = header.line - 1 + (0 if self.is_criteo else header.lines)
        if not self.is_criteo and any(map(_NUMBER.fullmatch, header.cells)):
            raise InputError(
                f"{path}:{header.line}: this row has numbers, so it is no header; add a row of column names"
            )

    def batches(self, positions: Sequence[int]) -> Iterator[list[pa.Array]]:
        """The columns at these positions, as strings."""
        self.other_lines = Counter({"of the header and above it": self._lines_before_data})
        line, held_back = self._lines_before_data + 1, b""
        for block, is_last in self._blocks():
            block = held_back + block
            columns, held_back = self._parsed_at_once(block, positions), b""
            if columns is None:
                columns, held_back = self._parsed_by_line(block, positions, line, is_last)
            line += _count_lines(block) - _count_lines(held_back)
            yield columns

    def _head(self) -> tuple[str, str]:
        """The first lines, and the encoding."""
        with pa.input_stream(str(self._path), compression=self._compression) as stream:
            head = stream.read(most := 2 * MAX_LINE_BYTES)
        end = len(head)
        # A cut after four bytes of ASCII is between two characters in every encoding.
        while len(head) == most and end and not head[end - 4 : end].isascii():
            end -= 4
        text, encoding = decode(head[:end], self._path)
        if "\0" in text:
            raise InputError(f"{self._path}: not a click log; give CSV, TSV or Parquet, plain or gzipped")
        lines = split_lines(text)[: -1 if len(head) == most else None]
        if text and not lines:
            raise self._too_long(1)
        return "".join(lines[:_HEAD_LINES]), encoding

    def _blocks(self) -> Iterator[tuple[bytes, bool]]:
        """Whole lines of data in UTF-8, and whether they are the last."""
        size = min(max(MAX_LINE_BYTES, len(self.names) * _BLOCK_BYTES_PER_COLUMN), _LARGEST_BLOCK)
        with pa.OSFile(str(self._path)) as raw:
            stream = pa.CompressedInputStream(raw, self._compression) if self._compression else raw
            stream = pa.transcoding_input_stream(stream, self._encoding, "utf8")
            rest, skip, lines = b"", self._lines_before_data, 0
            while True:
                text = rest + (fresh := stream.read(size))
                self.fraction_read = raw.tell() / self._path.stat().st_size
                # A last \r may be half of a \r\n, so it ends no block.
                end = max(text.rfind(b"\n"), text.rfind(b"\r", 0, -1)) + 1 if fresh else len(text)
                block, rest = text[:end], text[end:]
                lines += _count_lines(block)
                if len(rest) > MAX_LINE_BYTES:
                    raise self._too_long(lines + 1)
                if skip:
                    each = block.splitlines(keepends=True)
                    block, skip = b"".join(each[skip:]), max(skip - len(each), 0)
                yield block, not fresh
                if not fresh:
                    return

    def _parsed_at_once(self, block: bytes, positions: Sequence[int]) -> list[pa.Array] | None:
        """None unless each line is one row, or is empty. Nearly all blocks are like that."""
        names = [str(position) for position in range(len(self.names))]
        try:
            table: Any = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[position] for position in positions],
                ),
            )
        except pa.ArrowInvalid:
            return None
        missing = _count_lines(block) - table.num_rows
        if b'"' in block and (missing or block.rstrip().rpartition(b"\n")[2].count(b'"') % 2):
            return None
        self.other_lines["empty"] += missing
        return [column.combine_chunks() for column in table.columns]

    def _parsed_by_line(
        self, block: bytes, positions: Sequence[int], first_line: int, is_last: bool
    ) -> tuple[list[pa.Array], bytes]:
        """The columns, and the lines at the block's end whose quoted cell may go on in the next block."""
        try:
            lines = split_lines(block.decode())
        except UnicodeDecodeError as error:
            line = first_line + _count_lines(block[: error.start + 1]) - 1
            raise InputError(
                f"{self._path}:{line}: this line is not UTF-8, as the first ones are; "
                "save the whole file as UTF-8"
            ) from None
        width, kept, held_back = len(self.names), [], ""
        for row in read_rows(lines, self.delimiter, width):
            at = row.line - 1
            is_open = row.lines == 1 and lines[at].count('"') % 2
            if is_open and not is_last and len(lines) - at <= MAX_LINES_IN_A_ROW and at:
                held_back = "".join(lines[at:])
                break
            if len(row.cells) == width:
                kept.append(row.cells)
                self.other_lines["inside a quoted cell"] += row.lines - 1
            elif "".join(row.cells).strip(_NOTHING):
                raise InputError(
                    f"{self._path}:{first_line + at}: Expected {width} columns, and this line has "
                    f"{len(row.cells)}; mend or remove it, and quote a cell that holds {self.delimiter!r}"
                )
            else:
                self.other_lines["empty"] += row.lines
        return [pa.array([cells[at] for cells in kept], pa.string()) for at in positions], held_back.encode()

    def _too_long(self, line: int) -> InputError:
        return InputError(
            f"{self._path}:{line}: the line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB; "
            "shorten it, or save the log as Parquet"
        )


def _count_lines(block: bytes) -> int:
    ends = block.count(b"\n") + (block.count(b"\r") - block.count(b"\r\n") if b"\r" in block else 0)
    return ends + (block[-1:] not in (b"", b"\n", b"\r"))


def _is_criteo(row: Row) -> bool:
    return len(row.cells) == len(_CRITEO) and row.cells[0] in ("0", "1")


def _find_header(rows: list[Row]) -> int:
    """A title row is padded with empty cells, if at all, and a header leaves at most its first one empty."""
    if _is_criteo(rows[0]):
        return 0
    width = commonest([len(row.cells) for row in rows])
    filled = {at: sum(map(bool, row.cells)) for at, row in enumerate(rows) if len(row.cells) == width}
    fullest = max(filled.values())
    return next(at for at, count in filled.items() if count >= min(fullest, max(fullest - 1, 2)))
