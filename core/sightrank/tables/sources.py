"""One file of a table, and the SQL that reads its cells as text."""

import csv
import gzip
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TextIO
from zlib import error as GzipError

import duckdb
import pyarrow as pa
import pyarrow.parquet

from sightrank.errors import Invalid
from sightrank.tables import sql
from sightrank.tables.built_logs import built_metadata

THOUSANDS = " *[+-]?[1-9][0-9]{0,2}[MARK][0-9]{3} *"
"""A number in which the mark could part either thousands or decimals."""

_HEAD_BYTES = 1 << 20
_HEAD_RECORDS = 1_000


def spelling(column: str) -> str:
    """`User ID`, ` user_id` and `user-id` name one column."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError, EOFError, GzipError, csv.Error) as error:
        raise Invalid(f"{path} cannot be read: {sql.cause(error)}") from None


def is_zipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def open_text(path: Path) -> TextIO:
    """Opens a file as text, with uniform line ends, keeping any bytes that are not UTF-8."""
    csv.field_size_limit(1 << 30)
    if is_zipped(path):
        return gzip.open(path, "rt", encoding="utf-8-sig", errors="surrogateescape")
    return path.open(encoding="utf-8-sig", errors="surrogateescape")


@dataclass(frozen=True)
class Source:
    """`reader` is the DuckDB function that reads it, with `options`."""

    path: Path
    reader: str
    options: str
    types: dict[str, str]
    delimiter: str | None = None
    title_lines: int = 0

    def find(self, column: str) -> str | None:
        if column in self.types:
            return column
        matches = [found for found in self.types if spelling(found) == spelling(column)]
        if len(matches) > 1:
            raise Invalid(f"{self.path}: the columns {matches} could each be {column!r}; rename one")
        return matches[0] if matches else None

    def batches(
        self, connection: duckdb.DuckDBPyConnection, query: Callable[[str], str], size: int
    ) -> Iterator[pa.RecordBatch]:
        """Runs the SQL that `query` makes from this file's table expression."""

        def run(path: Path) -> pa.RecordBatchReader:
            rows = f"{self.reader}({sql.file(path)}, {self.options})"
            return connection.sql(query(rows)).to_arrow_reader(size)

        done = 0
        with reading(self.path):
            try:
                for batch in run(self.path):
                    done += len(batch)
                    yield batch
                return
            except (duckdb.Error, pa.ArrowException, OSError) as error:
                if "reached an invalid state" not in str(error):
                    raise
            # DuckDB takes mixed line ends only in a mode that also drops surplus cells silently.
            with tempfile.TemporaryDirectory() as folder, open_text(self.path) as text:
                with (copy := Path(folder, "copy")).open("w", encoding="utf-8", errors=text.errors) as file:
                    shutil.copyfileobj(text, file)
                for batch in run(copy):
                    yield batch.slice(min(done, len(batch)))
                    done = max(done - len(batch), 0)

    def text(self, column: str) -> str:
        cell, kind = sql.name(column), self.types[column]
        if self.delimiter:
            return cell
        if kind.endswith("[]"):
            return f"array_to_string({self.items(column)}, '|')"
        if kind == "JSON":
            joined = f"array_to_string({self.items(column)}, '|')"
            return f"CASE WHEN json_type({cell}) = 'ARRAY' THEN {joined} ELSE {_json_text(cell)} END"
        return _number_text(cell) if kind.startswith(("DOUBLE", "FLOAT", "DECIMAL")) else f"{cell}::VARCHAR"

    def items(self, column: str) -> str | None:
        """The SQL for a column that holds real lists."""
        cell, kind = sql.name(column), self.types[column]
        if kind == "JSON":
            listed = f"list_transform(json_extract({cell}, '$[*]'), lambda item: {_json_text('item')})"
            split = f"split({_json_text(cell)}, '|')"
            return f"CASE WHEN json_type({cell}) = 'ARRAY' THEN {listed} ELSE {split} END"
        if kind in ("DOUBLE[]", "FLOAT[]"):
            return f"list_transform({cell}, lambda item: {_number_text('item')})"
        return f"{cell}::VARCHAR[]" if kind.endswith("[]") else None

    @property
    def is_blank(self) -> str:
        """The SQL for a row with nothing in it."""
        return " AND ".join(f"coalesce(trim({self.text(column)}), '') = ''" for column in self.types)

    def decimal_marks(self, column: str) -> str:
        """The decimal marks that the column's first cells clearly use, or else the delimiter's usual one."""
        cells = self._head.get(column, ())

        def is_decimal(cell: str, mark: str) -> bool:
            could_be_thousands = re.fullmatch(THOUSANDS.replace("MARK", mark), cell)
            return bool(re.fullmatch(rf" *[+-]?\d*[{mark}]\d+ *", cell)) and not could_be_thousands

        used = "".join(mark for mark in ".," if any(is_decimal(cell, mark) for cell in cells if mark in cell))
        return used or ("," if self.delimiter == ";" else ".")

    @cached_property
    def _head(self) -> dict[str, set[str]]:
        """Each column's first cells that have a point or a comma."""
        with reading(self.path):
            head = [*islice(self.records(), _HEAD_RECORDS)] if self.delimiter else []
        rows = [record for _, record in head if len(record) == len(self.types)]
        return {
            name: {cell for cell in cells if len(cell) < 30 and ("." in cell or "," in cell)}
            for name, cells in zip(self.types, zip(*rows, strict=True), strict=False)
        }

    def expected_rows(self) -> int:
        """The number of rows: exact for Parquet and small files, and else estimated from the first MiB."""
        with reading(self.path):
            if self.reader == "read_parquet":
                return int(pyarrow.parquet.read_metadata(self.path).num_rows)
            with self.path.open("rb") as stored:
                head = (gzip.GzipFile(fileobj=stored) if is_zipped(self.path) else stored).read(_HEAD_BYTES)
                if len(head) == _HEAD_BYTES:
                    return head.count(b"\n") * self.path.stat().st_size // stored.tell()
        with sql.connect() as connection:
            counts = self.batches(
                connection, lambda rows: f"SELECT count(*) FROM {rows} WHERE NOT ({self.is_blank})", 1
            )
            return sum(batch[0][0].as_py() for batch in counts)

    @cached_property
    def is_built(self) -> bool:
        """Whether `sightrank events build` wrote it: then it holds every non-click, and positions."""
        return built_metadata(self.path) is not None

    @property
    def is_json_lines(self) -> bool:
        return self.reader == "read_ndjson"

    def records(self) -> Iterator[tuple[int, list[str]]]:
        """The first line and the cells of each record below the header. A JSON line is one cell."""
        with open_text(self.path) as file:
            if not self.delimiter:
                yield from ((line, text.split(maxsplit=0)) for line, text in enumerate(file, start=1))
                return
            reader = csv.reader(islice(file, self.title_lines, None), delimiter=self.delimiter)
            next(reader, None)
            read = reader.line_num
            for record in reader:
                yield self.title_lines + read + 1, record
                read = reader.line_num


def _number_text(cell: str) -> str:
    """Writes `7.0` as `7`, because tools store a column of integer IDs with a blank as floats."""
    whole = f"WHEN {cell} = trunc({cell}) AND abs({cell}) < 1e30 THEN {cell}::HUGEINT::VARCHAR"
    return f"CASE WHEN isnan({cell}::DOUBLE) THEN NULL {whole} ELSE {cell}::VARCHAR END"


def _json_text(cell: str) -> str:
    whole = f"regexp_replace({cell} ->> '$', '[.]0$', '')"
    return f"CASE WHEN json_type({cell}) = 'DOUBLE' THEN {whole} ELSE ({cell} ->> '$') END"
