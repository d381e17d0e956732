"""One file of a table: its format, its header, and the SQL that reads its cells as text."""

import csv
import glob
import gzip
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import duckdb
import pyarrow.parquet

from sightrank.errors import Invalid
from sightrank.tables import sql

BUILT_MARK = "sightrank_log_format"

_SUFFIXES = re.compile(r"\.(csv|tsv|txt|jsonl|ndjson|json|parquet)(\.gz)?$", re.IGNORECASE)
_MAX_TITLE_LINES = 12


def find_files(location: str) -> list[Path]:
    """The file, the tables in the folder, or the matches of the pattern."""
    path = Path(location)
    if path.is_dir():
        inside = [found.relative_to(path) for found in path.rglob("*") if _SUFFIXES.search(found.name)]
        paths = [path / found for found in inside if not any(part[0] in "._" for part in found.parts)]
    else:
        paths = [path] if path.exists() else [*map(Path, glob.glob(location, recursive=True))]  # noqa: PTH207
    if not (paths := sorted(found for found in paths if found.is_file())):
        raise Invalid(f"{location}: no such file, and no CSV, TSV, JSON Lines or Parquet files there")
    return paths


def spelling(column: str) -> str:
    """`User ID`, ` user_id` and `user-id` name one column."""
    return re.sub(r"[\s_-]+", "_", column.strip().casefold())


@dataclass(frozen=True)
class Source:
    path: Path
    query: str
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
            return (
                f"CASE WHEN json_type({cell}) = 'ARRAY' THEN {listed} ELSE split({_json_text(cell)}, '|') END"
            )
        if kind in ("DOUBLE[]", "FLOAT[]"):
            return f"list_transform({cell}, lambda item: {_number_text('item')})"
        return f"{cell}::VARCHAR[]" if kind.endswith("[]") else None

    def expected_rows(self) -> int:
        if self.path.suffix.lower() == ".parquet":
            return int(pyarrow.parquet.read_metadata(self.path).num_rows)
        with self.path.open("rb") as stored:
            lines = (gzip.open(stored) if self._zipped else stored).read(1 << 20).count(b"\n")  # noqa: SIM115
            return lines * self.path.stat().st_size // max(stored.tell(), 1)

    @cached_property
    def is_built(self) -> bool:
        """Whether `sightrank events build` wrote it: then it holds every non-click, and positions."""
        parquet = self.path.suffix == ".parquet"
        return parquet and BUILT_MARK.encode() in (pyarrow.parquet.read_metadata(self.path).metadata or {})

    @property
    def _zipped(self) -> bool:
        return self.path.suffix.lower() == ".gz"

    def records(self) -> Iterator[tuple[int, bool]]:
        """Each record's first line and whether it is blank. Only messages about bad rows need this."""
        opener = gzip.open if self._zipped else open
        csv.field_size_limit(1 << 30)
        with opener(self.path, "rt", encoding="utf-8", errors="replace", newline="") as file:
            reader, line = csv.reader(file, delimiter=self.delimiter or ","), 1
            for record in reader:
                yield line, not record
                line = reader.line_num + 1


def _number_text(cell: str) -> str:
    """Tools store an integer column that has a blank as floats; `7.0` is still the ID `7`."""
    whole = f"WHEN {cell} = trunc({cell}) AND abs({cell}) < 1e30 THEN {cell}::HUGEINT::VARCHAR"
    return f"CASE WHEN isnan({cell}::DOUBLE) THEN NULL {whole} ELSE {cell}::VARCHAR END"


def _json_text(cell: str) -> str:
    whole = f"regexp_replace({cell} ->> '$', '[.]0$', '')"
    return f"CASE WHEN json_type({cell}) = 'DOUBLE' THEN {whole} ELSE ({cell} ->> '$') END"


def open_source(connection: duckdb.DuckDBPyConnection, path: Path, required: Collection[str]) -> Source:
    name = path.name.lower().removesuffix(".gz")
    if name.endswith((".xlsx", ".xls", ".ods", ".zip")):
        raise Invalid(f"{path} is not a format that can be read; save it as CSV or Parquet")
    if not path.stat().st_size:
        raise Invalid(f"{path} is empty")
    try:
        if name.endswith(".parquet"):
            source = _described(
                connection, path, f"read_parquet({sql.file(path)}, hive_partitioning = false)"
            )
        elif name.endswith((".jsonl", ".ndjson", ".json")):
            source = _json(connection, path)
        else:
            source = _delimited(connection, path, required)
    except duckdb.Error as error:
        raise Invalid(f"{path} cannot be read as a UTF-8 table: {sql.cause(error)}") from None
    for column in required:
        if source.find(column) is None:
            close = get_close_matches(column, source.types, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"its columns are {list(source.types)[:30]}"
            if len(source.types) == 1 or any("\0" in found for found in source.types):
                hint = "no header was recognised: save it as UTF-8, and check that its quotes are closed"
            raise Invalid(f"{path} has no column {column!r}; {hint}")
    return source


def _described(connection: duckdb.DuckDBPyConnection, path: Path, query: str) -> Source:
    return Source(
        path, query, {row[0]: row[1] for row in connection.execute(f"DESCRIBE FROM {query}").fetchall()}
    )


def _columns(names: Collection[str], kind: str) -> str:
    return "{" + ", ".join(f"{sql.literal(name)}: '{kind}'" for name in names) + "}"


def _json(connection: duckdb.DuckDBPyConnection, path: Path) -> Source:
    """Values stay JSON, since guessing their types would rewrite IDs that look like dates."""
    keys = f"SELECT DISTINCT unnest(json_keys(json)) FROM read_json_objects({sql.file(path)}) ORDER BY 1"
    if not (names := [row[0] for row in connection.execute(keys).fetchall()]):
        raise Invalid(f"{path} has no rows")
    query = f"read_json({sql.file(path)}, columns = {_columns(names, 'JSON')}, hive_partitioning = false)"
    return Source(path, query, dict.fromkeys(names, "JSON"))


def _delimited(connection: duckdb.DuckDBPyConnection, path: Path, required: Collection[str]) -> Source:
    """The sniffer finds the dialect; the header is the first line that names the expected columns.

    Left to choose where the header is, the sniffer takes a title row for it, or skips good rows.
    """
    fixed = "header = true, quote = '\"', escape = '\"', comment = '', hive_partitioning = false"
    tried: list[tuple[int, Source]] = []
    for skip in range(_MAX_TITLE_LINES):
        sniff = (
            f"sniff_csv({sql.file(path)}, skip = {skip}, all_varchar = true, ignore_errors = true, {fixed})"
        )
        try:
            [(delimiter, columns)] = connection.execute(f"SELECT Delimiter, Columns FROM {sniff}").fetchall()
        except duckdb.Error:
            if not tried and skip == _MAX_TITLE_LINES - 1:
                raise
            continue
        names = [column["name"] for column in columns]
        options = f"delim = {sql.literal(delimiter)}, skip = {skip}, columns = {_columns(names, 'VARCHAR')}"
        query = f"read_csv({sql.file(path)}, auto_detect = false, store_rejects = true, {options}, {fixed})"
        source = Source(path, query, dict.fromkeys(names, "VARCHAR"), delimiter, skip)
        named = sum(not re.fullmatch(r"column\d+", name) for name in names)
        found = sum(source.find(column) is not None for column in required)
        if found == len(required) if required else named > max(1, len(names) / 2):
            return source
        tried.append((found, source))
    return max(tried, key=lambda attempt: attempt[0])[1]
