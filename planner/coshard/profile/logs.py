"""A click log as a stream of columns: Parquet, or delimited text, which may be compressed."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from coshard.errors import InputError
from coshard.files.schema import canonical, suggest
from coshard.profile.delimited import DelimitedText

_PARQUET_ROWS, _PARQUET_BUFFER_BYTES = 32_768, 4 * 1024**2
_MAGIC = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd"}
# A heading may state its column's type, as RecBole's data sets do: `rating:float`, `genres:token_seq`.
_TYPED_HEADING = re.compile(r"(.+?)\s*:\s*(token|token_seq|float|float_seq)", re.IGNORECASE)


class Log:
    """`columns` are the names; a column without one is called by its position, as `#3`.

    `types` has the type of each column whose heading states one.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._parquet_read = path, 0.0
        self.text: DelimitedText | None = None
        with self._reporting(), path.open("rb") as file:
            magic = file.read(4)
            if magic == b"PAR1":
                self._headings = pyarrow.parquet.read_schema(path).names
            else:
                compression = next((name for mark, name in _MAGIC.items() if magic.startswith(mark)), None)
                self.text = DelimitedText(path, compression)
                self._headings = self.text.names
        self.columns: list[str] = []
        self.types: dict[str, str] = {}
        self._positions: dict[str, int] = {}
        for position, heading in enumerate(each.strip() for each in self._headings):
            typed = _TYPED_HEADING.fullmatch(heading)
            self.columns.append(name := typed[1] if typed else heading or f"#{position + 1}")
            self.types |= {name: typed[2].lower()} if typed else {}
            self._positions |= {canonical(heading): position, canonical(name): position}
        if twice := [name for name, count in Counter(map(canonical, self.columns)).items() if count > 1]:
            raise InputError(f"{path}: two columns are called {twice[0]!r}; rename one")
        # What the commas in a column's numbers stand for, once that has been looked at.
        self.commas: dict[str, str] = {}

    @property
    def fraction_read(self) -> float:
        return self.text.fraction_read if self.text else self._parquet_read

    def find(self, name: str) -> str:
        """The column of that name, in any letter case, and with or without its type."""
        return self.columns[self._position(name)]

    def heading(self, name: str) -> str:
        return str(self._headings[self._position(name)])

    def batches(self, names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
        """The named columns. Those of a text file are strings."""
        positions = [self._position(name) for name in names]
        with self._reporting():
            for columns in self.text.batches(positions) if self.text else self._parquet_batches(positions):
                yield dict(zip(names, columns, strict=True))

    def _position(self, name: str) -> int:
        if canonical(name) not in self._positions:
            raise InputError(f"{self.path}: there is no column {name!r}; {suggest(name, self.columns)}")
        return self._positions[canonical(name)]

    def _parquet_batches(self, positions: list[int]) -> Iterator[list[pa.Array]]:
        own, rows = [self._headings[position] for position in positions], 0
        with pyarrow.parquet.ParquetFile(
            self.path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False
        ) as file:
            for batch in file.iter_batches(_PARQUET_ROWS, columns=own):
                rows += batch.num_rows
                self._parquet_read = rows / file.metadata.num_rows
                yield batch.select(own).columns

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or str(error).splitlines()[0][:200]
            raise InputError(f"{self.path}: cannot read it: {reason}; mend or replace the file") from None
