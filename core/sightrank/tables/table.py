"""Streams a table as typed batches, and accounts for every row that it could not read."""

from collections.abc import Collection, Iterator, Mapping
from itertools import count

import duckdb
import numpy as np
import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.progress import note
from sightrank.tables import sql
from sightrank.tables.cells import TYPES, Kind, cell
from sightrank.tables.sources import Source, find_files, open_source, spelling

PLACE = "\0place"
"""A column that says where each row came from, for `Table.reject`."""
RAW = "\0raw:"

_FILE_SHIFT = 40
_MAX_EXAMPLES = 1_000
_EMPTY = -1


class Table:
    def __init__(self, location: str, required: Collection[str] = ()) -> None:
        self.location = location
        with sql.connect() as connection:
            self._sources = [open_source(connection, path, required) for path in find_files(location)]
        names = [name for source in self._sources for name in source.types]
        first = self._sources[0]
        extra = {spelling(name): name for name in names if first.find(name) is None}
        self.columns = [*first.types, *extra.values()]
        self.bad_rows = 0
        self._bad_values: dict[int, str] = {}
        self._bad_records: dict[int, dict[int, str]] = {}

    def has(self, column: str) -> bool:
        return any(source.find(column) for source in self._sources)

    @property
    def is_built(self) -> bool:
        return any(source.is_built for source in self._sources)

    def source_of(self, place: int) -> Source:
        return self._sources[place >> _FILE_SHIFT]

    def expected_rows(self) -> int:
        """Roughly how many rows there are, for a progress bar."""
        return sum(source.expected_rows() for source in self._sources)

    def read(
        self, kinds: Mapping[str, Kind], raw: bool = False, size: int = 131_072
    ) -> Iterator[pa.RecordBatch]:
        """Yields the good rows in order. With `raw`, every column also comes as typed, under `RAW + name`."""
        names = [*kinds, *(RAW + column for column in self.columns if raw)]
        for index, source in enumerate(self._sources):
            try:
                with sql.connect() as connection:
                    place = index << _FILE_SHIFT
                    for batch in connection.sql(self._query(source, kinds, raw)).to_arrow_reader(size):
                        places = np.arange(place, place + len(batch))
                        place += len(batch)
                        good = pa.record_batch([*batch.columns[2:], places], [*names, PLACE])
                        if batch.column(0).null_count < len(batch):
                            self._reject_values(source, kinds, batch, places)
                            good = good.filter(batch.column(0).is_null())
                        if len(good):
                            yield good
                    if source.delimiter:
                        self._reject_records(connection, index)
            except (duckdb.Error, OSError, pa.ArrowException) as error:
                raise Invalid(f"{source.path} cannot be read: {sql.cause(error)}") from None

    def _query(self, source: Source, kinds: Mapping[str, Kind], raw: bool) -> str:
        values, faults, shown = [], [], []
        for index, (name, kind) in enumerate(kinds.items()):
            if (column := source.find(name)) is None:
                values.append(f"NULL::{TYPES[kind]}")
                continue
            value, is_bad, expected = cell(source, column, kind)
            values.append(value)
            if expected:
                faults.append(f"WHEN {is_bad} THEN {index}")
                shown.append(f"WHEN {index} THEN {source.text(column)}")
        found = [source.find(column) for column in self.columns if raw]
        values += [source.text(column) if column else "NULL::VARCHAR" for column in found]
        blank = " AND ".join(f"coalesce(trim({source.text(column)}), '') = ''" for column in source.types)
        fault = f"CASE {' '.join(faults)} END" if faults else "0"
        shown_value = f"CASE __fault {' '.join(shown)} END" if shown else "NULL"
        verdict = "__fault" if faults else "NULL"
        return (
            f"SELECT CASE WHEN __fault IS NULL THEN NULL WHEN {blank} THEN {_EMPTY} ELSE {verdict} END, "
            f"{shown_value}, {', '.join(values)} FROM (SELECT *, {fault} AS __fault FROM {source.query})"
        )

    def _reject_values(
        self, source: Source, kinds: Mapping[str, Kind], batch: pa.RecordBatch, places: np.ndarray
    ) -> None:
        faults, names = batch.column(0).fill_null(_EMPTY).to_numpy(), list(kinds)
        rows = np.flatnonzero(faults != _EMPTY)
        self.bad_rows += len(rows[_MAX_EXAMPLES:])
        for row in rows[:_MAX_EXAMPLES]:
            name, value = names[faults[row]], batch.column(1)[row].as_py()
            expected = cell(source, str(source.find(name)), kinds[name]).expected
            self.reject(
                int(places[row]), f"{name} is {repr(value[:40]) if value else 'empty'}, not {expected}"
            )

    def _reject_records(self, connection: duckdb.DuckDBPyConnection, index: int) -> None:
        query = "SELECT line, last(error_message ORDER BY error_message) FROM reject_errors GROUP BY line"
        self._bad_records[index] = dict(connection.execute(query).fetchall())
        self.bad_rows += len(self._bad_records[index])

    def reject(self, place: int, reason: str) -> None:
        self.bad_rows += 1
        if len(self._bad_values) < _MAX_EXAMPLES:
            self._bad_values[place] = reason

    def faults(self) -> list[str]:
        """The first bad rows, each with its file and line."""
        found = []
        for index, source in enumerate(self._sources):
            mine = {
                p - (index << _FILE_SHIFT): r
                for p, r in self._bad_values.items()
                if p >> _FILE_SHIFT == index
            }
            if source.delimiter:
                found += _by_line(source, mine, dict(self._bad_records.get(index, {})))
            else:
                found += [f"{source.path} row {row + 1}: {reason}" for row, reason in sorted(mine.items())]
        return found[:_MAX_EXAMPLES]

    def settle(
        self, skip_bad_rows: bool, remedy: str = "Fix them, or set data.skip_bad_rows = true."
    ) -> None:
        """Refuses a table that had bad rows or, if they may be skipped, says which were."""
        if self.bad_rows:
            summary = f"{self.bad_rows} bad row{'s' * (self.bad_rows > 1)}: {'; '.join(self.faults()[:5])}."
            if not skip_bad_rows:
                raise Invalid(f"{summary} {remedy}")
            note(f"Skipped {summary}")


def _by_line(source: Source, values: dict[int, str], records: dict[int, str]) -> list[str]:
    """DuckDB counts records, which differ from lines once a cell holds a line break."""
    found, rows, header_seen = [], count(), False
    for record, (line, blank) in enumerate(source.records() if values or records else (), start=1):
        if record in records:
            found.append(f"{source.path} line {line}: {records.pop(record).rstrip('.')}")
        elif record > source.title_lines and not blank:
            if header_seen and (reason := values.pop(next(rows), None)):
                found.append(f"{source.path} line {line}: {reason}")
            header_seen = True
        if not (values or records) or len(found) == _MAX_EXAMPLES:
            break
    return found + [f"{source.path}: {reason}" for reason in (*values.values(), *records.values())]
