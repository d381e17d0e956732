"""A bounded sample of a table, with each column read in every way that training could read it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property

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
    {"text": "string", "number": "double", "odd": "bool", "time": "double", "label": "double"}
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

    def is_fixed_by(self, key: "Column") -> bool:
        """Whether rows with the same key have the same value here, more often than chance would give."""
        order = np.argsort(key.codes, kind="stable")
        keys, codes = key.codes[order], self.codes[order]
        pairs = (keys[1:] == keys[:-1]) & (keys[1:] >= 0)
        by_chance = pairs.sum() * (1 - ((np.bincount(codes + 1) / len(codes)) ** 2).sum())
        return bool(by_chance >= 20 and (codes[1:] != codes[:-1])[pairs].sum() <= 0.005 * by_chance)


def sample(table: Table) -> list[Column]:
    """Samples rows evenly from the first two million, and from across a folder's files."""
    sources = table.sources[:: math.ceil(len(table.sources) / _MAX_FILES)]
    scanned = _SCANNED_ROWS // len(sources)
    stride = round(sum(min(source.expected_rows(), scanned) for source in sources) / _SAMPLE_ROWS) or 1
    batches = [batch for source in sources for batch in _read(table, source, scanned, stride)]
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


def _readings(source: Source, column: str | None) -> str:
    if column is None:
        return "NULL"
    number = cell(source, column, "number")
    return (
        f"{{text: nullif(trim({cell(source, column, 'text').value}), ''), number: {number.value}, "
        f"odd: {number.is_bad}, time: {cell(source, column, 'time').value}, "
        f"label: ({cell(source, column, 'label').value})::DOUBLE}}"
    )


def _column(name: str, readings: pa.StructArray, holds_lists: bool) -> Column:
    text, numbers, odd, times, labels = readings.flatten()
    encoded = pc.dictionary_encode(text)
    arrays = (encoded.indices.fill_null(-1), numbers, odd.fill_null(False), times, labels)
    codes, numbers, odd, times, labels = (array.to_numpy(zero_copy_only=False) for array in arrays)
    return Column(name, encoded.dictionary.to_pylist(), codes, numbers, odd, times, labels, holds_lists)
