"""Streams a table as typed batches, and accounts for every row that it could not read."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa

from sightrank.errors import Invalid
from sightrank.progress import note
from sightrank.tables import sql
from sightrank.tables.cells import PLAUSIBLE_TIMES, SQL_TYPES, Kind, cell, finished
from sightrank.tables.formats import find_files, missing_column, open_source
from sightrank.tables.sources import Source, spelling

PLACE = "\0place"
"""A column that says where each row came from, for `Table.reject`."""
RAW = "\0raw:"

_FILE_SHIFT = 40
_MAX_EXAMPLES = 1_000
_EMPTY, _MALFORMED = -1, -2
_REJECTED_RECORDS = """
    SELECT line, first(CASE
        WHEN NOT regexp_matches(csv_line, '[^\\s,;|]') THEN ''
        WHEN error_type = 'MISSING COLUMNS' THEN 'it has fewer cells than the header'
        WHEN error_type = 'TOO MANY COLUMNS' THEN 'it has more cells than the header'
        WHEN error_type = 'UNQUOTED VALUE' THEN 'a quote is not closed, or not doubled in a quoted cell'
        WHEN error_type = 'INVALID ENCODING' THEN 'it is not UTF-8; save the file as UTF-8'
        ELSE rtrim(error_message, '.') END ORDER BY error_type DESC)
    FROM reject_errors GROUP BY line
"""
"""Gives each rejected line with its reason, which is empty for a blank line."""


class Table:
    def __init__(
        self,
        location: str,
        required: Collection[str] = (),
        wanted: Collection[str] = (),
        paths: list[Path] | None = None,
    ) -> None:
        """A file may lack the `wanted` columns. `paths` are the location's files to read, if not all."""
        self.location = location
        with sql.connect() as connection:
            self.sources = [
                open_source(connection, path, [*required, *wanted]) for path in paths or find_files(location)
            ]
        for source in self.sources:
            for column in required:
                if source.find(column) is None:
                    raise missing_column(source, column, required)
        names = [name for source in self.sources for name in source.types]
        first = self.sources[0]
        extra = {spelling(name): name for name in names if first.find(name) is None}
        self.columns = [*first.types, *extra.values()]
        self.bad_rows = 0
        self._bad_values: dict[int, str] = {}
        self._bad_records: dict[int, dict[int, str]] = {}

    def has(self, column: str) -> bool:
        return any(source.find(column) for source in self.sources)

    @property
    def is_built(self) -> bool:
        return any(source.is_built for source in self.sources)

    def source_of(self, place: int) -> Source:
        return self.sources[place >> _FILE_SHIFT]

    def expected_rows(self) -> int:
        """For a progress bar: an estimate, if there is a large text file."""
        return sum(source.expected_rows() for source in self.sources)

    def read(
        self, kinds: Mapping[str, Kind], raw: Sequence[str] = (), size: int = 131_072
    ) -> Iterator[pa.RecordBatch]:
        """Yields the good rows in order. The `raw` columns also come as typed, under `RAW + name`."""
        names = [*kinds, *(RAW + column for column in raw)]
        times = [name for name, kind in kinds.items() if kind == "time"]
        for index, source in enumerate(self.sources):
            with sql.connect() as connection:
                place = index << _FILE_SHIFT
                values = self._values(source, kinds, raw)
                # A text column is the same typed and raw, and is fetched once.
                selected = list(dict.fromkeys(values))
                for batch in source.batches(connection, partial(_query, source, kinds, selected), size):
                    places = np.arange(place, place + len(batch))
                    place += len(batch)
                    columns = [batch.column(2 + selected.index(value)) for value in values]
                    columns[: len(kinds)] = map(partial(finished, source), columns, kinds.values())
                    good = pa.record_batch([*columns, places], [*names, PLACE])
                    if batch.column(0).null_count < len(batch):
                        self._reject_values(source, kinds, batch, places)
                        good = good.filter(batch.column(0).is_null())
                    if len(good):
                        while times:
                            _doubt_time(source, name := times.pop(), good[name][0].as_py())
                        yield good
                if source.delimiter:
                    self._bad_records[index] = dict(connection.execute(_REJECTED_RECORDS).fetchall())
                    self.bad_rows += sum(map(bool, self._bad_records[index].values()))

    def _values(self, source: Source, kinds: Mapping[str, Kind], raw: Sequence[str]) -> list[str]:
        typed = [
            cell(source, column, kind).value if (column := source.find(name)) else f"NULL::{SQL_TYPES[kind]}"
            for name, kind in kinds.items()
        ]
        found = [source.find(column) for column in raw]
        return typed + [source.text(column) if column else "NULL::VARCHAR" for column in found]

    def _reject_values(
        self, source: Source, kinds: Mapping[str, Kind], batch: pa.RecordBatch, places: np.ndarray
    ) -> None:
        faults, names = batch.column(0).fill_null(_EMPTY).to_numpy(), list(kinds)
        rows = np.flatnonzero(faults != _EMPTY)
        self.bad_rows += len(rows[_MAX_EXAMPLES:])
        for row in rows[:_MAX_EXAMPLES]:
            if faults[row] == _MALFORMED:
                self.reject(int(places[row]), "it is not valid JSON, or has no values")
                continue
            name, value = names[faults[row]], batch.column(1)[row].as_py()
            expected = cell(source, str(source.find(name)), kinds[name]).expected
            shown = repr(value[:40]) if value else "empty"
            self.reject(int(places[row]), f"{name} is {shown}, not {expected}")

    def reject(self, place: int, reason: str) -> None:
        self.bad_rows += 1
        if len(self._bad_values) < _MAX_EXAMPLES:
            self._bad_values[place] = reason

    def faults(self) -> list[str]:
        """The first bad rows, each with its file and line."""
        found = []
        for index, source in enumerate(self.sources):
            first = index << _FILE_SHIFT
            mine = {p - first: reason for p, reason in self._bad_values.items() if p >> _FILE_SHIFT == index}
            if source.delimiter or source.is_json_lines:
                found += _by_line(source, mine, self._bad_records.get(index, {}))
            else:
                found += [f"{source.path} row {row + 1}: {reason}" for row, reason in sorted(mine.items())]
        return found[:_MAX_EXAMPLES]

    def check_bad_rows(
        self, skip_bad_rows: bool, remedy: str = "Fix them, or set data.skip_bad_rows = true."
    ) -> None:
        """Refuses a table that had bad rows or, if they may be skipped, says which were."""
        if self.bad_rows:
            summary = f"{self.bad_rows} bad row{'s' * (self.bad_rows > 1)}: {'; '.join(self.faults()[:5])}."
            if not skip_bad_rows:
                raise Invalid(f"{summary} {remedy}")
            note(f"Skipped {summary}")


def _query(source: Source, kinds: Mapping[str, Kind], values: list[str], rows: str) -> str:
    """Selects each row's fault, if it has one, the cell at fault, and then the values."""
    faults, shown = [], []
    for index, (name, kind) in enumerate(kinds.items()):
        if (column := source.find(name)) and (reading := cell(source, column, kind)).expected:
            faults.append(f"WHEN {reading.is_bad} THEN {index}")
            shown.append(f"WHEN {index} THEN {source.text(column)}")
    blank = f"{source.is_blank} THEN {_MALFORMED if source.is_json_lines else _EMPTY}"
    fault = f"CASE {' '.join(faults)} END" if faults else "0"
    shown_value = f"CASE __fault {' '.join(shown)} END" if shown else "NULL"
    verdict = "__fault" if faults else "NULL"
    return (
        f"SELECT CASE WHEN __fault IS NULL THEN NULL WHEN {blank} ELSE {verdict} END, "
        f"{shown_value}, {', '.join(values)} FROM (SELECT *, {fault} AS __fault FROM {rows})"
    )


def _doubt_time(source: Source, name: str, seconds: float) -> None:
    """Warns of a time that is not plausible. It is still accepted, since a day number orders the rows."""
    if not PLAUSIBLE_TIMES[0] < seconds < PLAUSIBLE_TIMES[1]:
        note(
            f"{source.path}: {name} is read as {seconds:g} seconds after 1970. That orders the rows; "
            "for daily retraining, use ISO or epoch times."
        )


def _by_line(source: Source, values: dict[int, str], records: dict[int, str]) -> list[str]:
    """Finds each bad row's line. DuckDB counts records, which differ once a cell holds a line break."""
    found, rows = [], count()
    left = {record: reason for record, reason in records.items() if reason}
    below_header = source.records() if values or left else ()
    for record, (line, cells) in enumerate(below_header, start=source.title_lines + 2):
        is_row = cells and record not in records
        if reason := values.pop(next(rows), None) if is_row else left.pop(record, None):
            found.append(f"{source.path} line {line}: {reason}")
        if not (values or left) or len(found) == _MAX_EXAMPLES:
            break
    return found + [f"{source.path}: {reason}" for reason in (*values.values(), *left.values())]
