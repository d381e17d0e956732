"""A bounded sample of a table, with each column read in every way that training could read it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sightrank.arrays import Array
from sightrank.errors import Invalid
from sightrank.tables import sql
from sightrank.tables.cells import cell
from sightrank.tables.sources import Source
from sightrank.tables.table import Table

MOSTLY = 0.95
"""The share of cells that decides what a column is; the rest are taken for bad rows."""

_SAMPLE_ROWS, _SCANNED_ROWS, _MAX_FILES = 50_000, 2_000_000, 24
_READINGS = pa.struct(
    {"text": "string", "number": "double", "odd": "bool"}
    | dict.fromkeys(("time", "label", "count"), "double")
)


@dataclass(frozen=True, eq=False)
class Column:
    """A sampled column. `codes` are indices into `values`, or -1 for a blank. A failed reading is NaN."""

    name: str
    values: list[str]
    codes: Array
    numbers: Array
    not_numbers: Array
    times: Array
    labels: Array
    counts: Array
    holds_lists: bool

    @cached_property
    def filled(self) -> Array:
        filled: Array = self.codes >= 0
        return filled

    @cached_property
    def name_words(self) -> list[str]:
        """The name's words in lower case. `userID`, `User ID` and `user_id` give the same ones."""
        return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).lower())

    def is_called(self, pattern: str) -> bool:
        return bool(re.fullmatch(pattern, "".join(self.name_words)))

    def mentions(self, pattern: str) -> bool:
        return any(re.fullmatch(pattern, word) for word in self.name_words)

    def share(self, chosen: Array) -> float:
        """The share of the cells that are chosen, among those that are not blank."""
        return float(chosen[self.filled].mean()) if self.values else 0.0

    def share_matching(self, pattern: str) -> float:
        matches = [*map(bool, map(re.compile(pattern).search, self.values)), False]
        return self.share(np.array(matches)[self.codes])

    @cached_property
    def is_numeric(self) -> bool:
        return bool(np.isfinite(self.numbers).any()) and self.share(self.not_numbers) <= 1 - MOSTLY

    @property
    def is_whole(self) -> bool:
        return self.is_numeric and not (self.numbers % 1 > 0).any()

    @property
    def is_unique(self) -> bool:
        return len(self.values) >= MOSTLY * int(self.filled.sum())

    @property
    def is_binary(self) -> bool:
        return bool(np.isfinite(self.labels).mean() >= MOSTLY)

    @property
    def is_serial(self) -> bool:
        """Whether the numbers only name the rows, by counting them or by being huge."""
        if not (self.is_whole and self.is_unique):
            return False
        return bool((np.diff(self.numbers) > 0).mean() >= MOSTLY or np.nanmax(self.numbers) > 1e9)

    def rows_of(self, values: Sequence[str]) -> Array:
        """A row that holds each of the values, or -1."""
        rows = {self.values[code]: row for row, code in enumerate(self.codes.tolist()) if code >= 0}
        return np.array([rows.get(value, -1) for value in values], int)

    @cached_property
    def _pairs(self) -> tuple[Array, Array]:
        """Each row whose value comes again, and the row where it next does."""
        order = np.argsort(self.codes, kind="stable")
        same = (self.codes[order[1:]] == self.codes[order[:-1]]) & self.filled[order[1:]]
        return order[:-1][same], order[1:][same]

    @cached_property
    def _chance_to_differ(self) -> float:
        return float(1 - ((np.bincount(self.codes + 1) / len(self.codes)) ** 2).sum())

    def is_fixed_by(self, key: "Column") -> bool:
        """Whether rows with the same key have the same value here, more often than chance would give."""
        first, second = key._pairs
        by_chance = len(first) * self._chance_to_differ
        return bool(by_chance >= 20 and (self.codes[first] != self.codes[second]).sum() <= 0.005 * by_chance)


def named(columns: Sequence[Column], patterns: Sequence[str]) -> Column | None:
    """The first column with a name that fits, trying the patterns in order."""
    return next((column for pattern in patterns for column in columns if column.is_called(pattern)), None)


class Scan(NamedTuple):
    """The rows that are read: the share `coverage` of a table. One in `stride` of them is sampled."""

    sources: list[Source]
    rows_per_file: int
    stride: int
    coverage: float

    @classmethod
    def of(cls, table: Table) -> "Scan":
        """Takes the first two million rows, from across a folder's files."""
        sources = table.sources[:: math.ceil(len(table.sources) / _MAX_FILES)]
        most, sizes = _SCANNED_ROWS // len(sources), [source.expected_rows() for source in sources]
        scanned = sum(min(size, most) for size in sizes)
        coverage = scanned / (sum(sizes) or 1) * len(sources) / len(table.sources)
        return cls(sources, most, round(scanned / _SAMPLE_ROWS) or 1, coverage)


def sample(table: Table, scan: Scan) -> list[Column]:
    """Samples the scanned rows evenly."""
    sources = scan.sources
    batches = [batch for source in sources for batch in _read(table, source, scan.rows_per_file, scan.stride)]
    if not any(map(len, batches)):
        raise Invalid(f"{table.location} has no rows")
    rows = pa.Table.from_batches(batches)
    return [
        _column(name, readings.combine_chunks(), any(s.types.get(name, "").endswith("[]") for s in sources))
        for name, readings in zip(table.columns, rows.columns, strict=True)
    ]


def _read(table: Table, source: Source, scanned: int, stride: int) -> list[pa.RecordBatch]:
    readings = ", ".join(_readings(source, source.find(name)) for name in table.columns)

    def query(rows: str) -> str:
        # Rows are chosen by hash, since every nth row could always be the first position.
        some = f"FROM (FROM {rows} LIMIT {scanned}) QUALIFY hash(row_number() OVER ()) % {stride} = 0"
        return f"SELECT {readings} FROM ({some}) WHERE NOT ({source.is_blank})"

    with sql.connect() as connection:
        return [
            pa.record_batch([column.cast(_READINGS) for column in batch.columns], table.columns)
            for batch in source.batches(connection, query, _SAMPLE_ROWS)
        ]


def text_of(source: Source, column: str) -> str:
    """The SQL that reads a cell as one of `Column.values`."""
    return f"nullif(trim({cell(source, column, 'text').value}), '')"


def _readings(source: Source, column: str | None) -> str:
    if column is None:
        return "NULL"
    number, count = cell(source, column, "number"), cell(source, column, "count")
    return (
        f"{{text: {text_of(source, column)}, number: {number.value}, "
        f"odd: {number.is_bad}, time: {cell(source, column, 'time').value}, "
        f"label: ({cell(source, column, 'label').value})::DOUBLE, "
        f"count: CASE WHEN NOT ({count.is_bad}) THEN {count.value} END}}"
    )


def _column(name: str, readings: pa.StructArray, holds_lists: bool) -> Column:
    text, numbers, odd, *others = readings.flatten()
    encoded = pc.dictionary_encode(text)
    arrays = (encoded.indices.fill_null(-1), numbers, odd.fill_null(False), *others)
    codes, numbers, odd, times, labels, counts = (array.to_numpy(zero_copy_only=False) for array in arrays)
    values = encoded.dictionary.to_pylist()
    return Column(name, values, codes, numbers, odd, times, labels, counts, holds_lists)
