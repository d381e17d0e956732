"""A DuckDB connection that stays on this machine, and quoting for what is put in its queries."""

import tempfile
from pathlib import Path

import duckdb

from sightrank.parallel import usable_cores


def connect() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "threads": usable_cores(),
            "temp_directory": str(Path(tempfile.gettempdir(), "sightrank-spill")),
        }
    )
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def name(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def literal(value: object) -> str:
    return "'" + str(value).replace("'", "''") + "'"


def file(path: Path) -> str:
    """A path that DuckDB will not take for a pattern."""
    return literal("".join(f"[{character}]" if character in "*?[" else character for character in str(path)))


def cause(error: Exception) -> str:
    return " ".join(str(error).partition("\n\n")[0].split())[:300]
