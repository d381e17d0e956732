"""Finds a table's files, and each one's format and header."""

import csv
import glob
import re
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from statistics import mode

import duckdb

from sightrank.errors import Invalid
from sightrank.tables import sql
from sightrank.tables.sources import Source, open_text, reading, spelling

_SUFFIXES = re.compile(r"\.(csv|tsv|txt|jsonl|ndjson|json|parquet)(\.gz)?$", re.IGNORECASE)
_MAX_TITLE_LINES = 12
_PLAIN = "hive_partitioning = false"
_CSV = f"header = true, quote = '\"', escape = '\"', comment = '', {_PLAIN}"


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


def open_source(connection: duckdb.DuckDBPyConnection, path: Path, required: Collection[str]) -> Source:
    """`required` are the columns by which to find the header."""
    name = path.name.lower().removesuffix(".gz")
    if name.endswith((".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".zst")):
        raise Invalid(f"{path} is not a format that can be read; save it as CSV or Parquet")
    if not path.stat().st_size:
        raise Invalid(f"{path} is empty")
    with reading(path):
        if name.endswith(".parquet"):
            columns = connection.execute(f"DESCRIBE FROM read_parquet({sql.file(path)}, {_PLAIN})").fetchall()
            source = Source(path, "read_parquet", _PLAIN, {row[0]: row[1] for row in columns})
        elif name.endswith((".jsonl", ".ndjson", ".json")):
            source = _json(connection, path, in_lines=not name.endswith(".json"))
        else:
            source = _delimited(connection, path, required)
    return source


def missing_column(source: Source, column: str, required: Collection[str]) -> Invalid:
    close = get_close_matches(column, source.types, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"its columns are {list(source.types)[:30]}"
    if source.delimiter and (len(source.types) == 1 or not any(map(source.find, required))):
        hint += ". If the header does name it, look for a quote that is not closed"
    return Invalid(f"{source.path} has no column {column!r}; {hint}")


def _columns(names: Collection[str], kind: str) -> str:
    return "columns = {" + ", ".join(f"{sql.literal(name)}: '{kind}'" for name in names) + "}"


def _refuse_repeats(path: Path, names: Iterable[str], needed: Iterable[str]) -> None:
    """Refuses repeated column names. DuckDB ignores case, and would silently read only the first."""
    folded = [name.strip().casefold() for name in names]
    repeated = {spelling(name) for name in folded if folded.count(name) > 1}
    for name in needed:
        if spelling(name) in repeated:
            raise Invalid(f"{path} has two columns named {name!r}; rename one")


def _json(connection: duckdb.DuckDBPyConnection, path: Path, in_lines: bool) -> Source:
    """Values stay JSON, since guessing their types would rewrite IDs that look like dates.

    A broken line arrives as a row of nulls, which `Table` counts as bad.
    """
    reader = "read_ndjson" if in_lines else "read_json"
    options = f"{_PLAIN}, ignore_errors = true" if in_lines else _PLAIN
    objects = f"{reader}_objects({sql.file(path)}, {options})"
    keys = f"SELECT DISTINCT unnest(json_keys(json)) FROM {objects} ORDER BY 1"
    if not (names := [row[0] for row in connection.execute(keys).fetchall()]):
        raise Invalid(f"{path} has no rows; each should be a JSON object")
    _refuse_repeats(path, names, names)
    return Source(path, reader, f"{options}, {_columns(names, 'JSON')}", dict.fromkeys(names, "JSON"))


def _delimited(connection: duckdb.DuckDBPyConnection, path: Path, required: Collection[str]) -> Source:
    """The sniffer finds the dialect; the header is the first line that names the expected columns.

    Left to choose where the header is, the sniffer takes a title row for it, or skips good rows.
    """
    with open_text(path) as file:
        lines = [*islice(file, 3 * _MAX_TITLE_LINES)]
    if not (starts := [skip for skip, line in enumerate(lines[:_MAX_TITLE_LINES]) if line.strip()]):
        raise Invalid(f"{path} is empty")
    if re.search("[\0\udc80-\udcff]", lines[starts[0]]):
        raise Invalid(
            f"{path} is not UTF-8 text; save it as UTF-8, or end its name in .gz or .parquet if it is one"
        )
    tried: list[tuple[int, Source]] = []
    for skip in starts:
        lenient = f"skip = {skip}, all_varchar = true, ignore_errors = true, strict_mode = false, {_CSV}"
        sniff = f"SELECT Delimiter, Columns FROM sniff_csv({sql.file(path)}, {lenient})"
        try:
            [(delimiter, columns)] = connection.execute(sniff).fetchall()
        except duckdb.InvalidInputException:
            if not tried and skip == starts[-1]:
                raise
            continue
        names = [column["name"] for column in columns]
        layout = f"delim = {sql.literal(delimiter)}, skip = {skip}, {_columns(names, 'VARCHAR')}"
        options = f"auto_detect = false, store_rejects = true, {layout}, {_CSV}"
        source = Source(path, "read_csv", options, dict.fromkeys(names, "VARCHAR"), delimiter, skip)
        records = [record for record in csv.reader(lines[skip:], delimiter=delimiter) if record]
        found = sum(source.find(column) is not None for column in required)
        if found == len(required) if required else _is_header(records):
            _refuse_repeats(path, records[0], required)
            return source
        tried.append((found, source))
    return max(tried, key=lambda attempt: attempt[0])[1]


def _is_header(records: list[list[str]]) -> bool:
    """Tells a header from a title, which is narrower than the rows below it or mostly blank."""
    header = records[0]
    named = sum(bool(name.strip()) for name in header)
    return len(header) >= mode(map(len, reversed(records))) and named > max(1, len(header) / 2)
