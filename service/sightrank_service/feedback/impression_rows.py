"""Joined rows, and the Parquet files that keep them.

Files are only added to, so an impression has a row for each time that something new was heard of it. One row
has how it was served, unless its record had gone. `merged` gives each impression once.
"""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sightrank.arrays import Array
from sightrank.errors import Conflict, NotFound
from sightrank.features.types import distinct
from sightrank.parallel import in_runs, overlapped
from sightrank.storage.impressions import FOLDER, ImpressionFile, StagedRows
from sightrank.storage.users import Erasures
from sightrank.storage.workspace import Workspace
from sightrank.tables import sql
from sightrank_service.feedback.events import Reported
from sightrank_service.feedback.served import Key, Served

Row = tuple[Any, ...]
"""The values of `SCHEMA`'s columns."""

REPORTED, SERVED = Reported.__struct_fields__, Served.__struct_fields__
_FORMAT = {b"sightrank_impressions_format": b"1"}
_TYPES = dict.fromkeys(
    ("request_id", "ad_id", "model", "user_id", "image_sha256", "ad_features"), pa.string()
)
_TYPES |= dict.fromkeys(("request_features", "candidate_features"), pa.binary())
_TYPES |= dict.fromkeys(("is_cpm", "new_ad", "is_erased"), pa.bool_())
_TYPES |= dict.fromkeys(("batch", "position", "user_ad"), pa.int64())
_COLUMNS = ("request_id", "ad_id", "batch", "is_erased", *REPORTED, *SERVED)
SCHEMA = pa.schema({name: _TYPES.get(name, pa.float64()) for name in _COLUMNS}, _FORMAT)

_NOT_SERVED = (None,) * len(SERVED)
_FILE_BYTES, _FILE_SECONDS = 12 << 20, 600
_values = msgspec.structs.astuple


def row_of(key: Key, batch: int, reported: Reported, served: Served | None) -> Row:
    return (*key, batch, False, *_values(reported), *(_values(served) if served else _NOT_SERVED))


def packed(rows: Sequence[Row]) -> bytes:
    """Rows as they are staged: their length, and then their MessagePack, compressed."""
    content = msgspec.msgpack.encode(rows)
    return len(content).to_bytes(8) + bytes(pa.compress(content, "lz4"))


def unpacked(staged: bytes) -> pa.Table:
    return table_of(msgspec.msgpack.decode(pa.decompress(staged[8:], int.from_bytes(staged[:8]), "lz4")))


def table_of(rows: Sequence[Row]) -> pa.Table:
    return pa.table([*zip(*rows, strict=True)], schema=SCHEMA)


def merged(paths: Sequence[Path], condition: str = "true") -> str:
    """The SQL for these files' impressions, once each. It merges as `Reported` does, and adds `time`."""
    rows = (
        f"FROM read_parquet([{', '.join(map(sql.file, paths))}], hive_partitioning = false) WHERE {condition}"
    )
    least = ", ".join(f"min({name}) AS {name}" for name in REPORTED)
    # Repeats of how an ad was served are equal, but for an ad's version that has been pruned meanwhile.
    first = ", ".join(f"arg_min_null({name}, if(model IS NULL, NULL, batch)) AS {name}" for name in SERVED)
    impressions = (
        f"SELECT request_id, ad_id, bool_or(is_erased) AS is_erased, {least}, {first} {rows} GROUP BY ALL"
    )
    return f"SELECT *, coalesce(shown, least(scored, clicked)) AS time FROM ({impressions})"


@contextmanager
def fetched(workspace: Workspace, files: Sequence[ImpressionFile]) -> Iterator[dict[str, Path]]:
    """Paths on this machine, by key, for those of the files that are still there."""

    def fetch(file: ImpressionFile) -> dict[str, Path]:
        try:
            path = workspace.files.fetch(file.key, scratch)
        except NotFound:
            return {}
        if not _FORMAT.items() <= pq.read_metadata(path).metadata.items():
            raise Conflict(f"{file.key} is from a newer Sightrank; upgrade this one")
        return {file.key: path}

    if not files:
        yield {}
        return
    with workspace.scratch() as scratch:
        yield {key: path for found in overlapped(fetch, files) for key, path in found.items()}


def write_files(workspace: Workspace, however_few: bool = False) -> None:
    """Moves staged rows to files: each hour's, once they are many or have waited ten minutes."""
    while runs := [*_runs(workspace.impressions.staged(), however_few)]:
        erasures = workspace.users.erasures()
        if all([_write_file(workspace, run, erasures) for run in runs]):  # noqa: C419
            return


def _runs(staged: list[StagedRows], however_few: bool) -> Iterator[list[StagedRows]]:
    for _, of_hour in groupby(sorted(staged, key=lambda each: each.hour), lambda each: each.hour):
        batches = list(of_hour)
        for run in in_runs(batches, lambda each: each.size, _FILE_BYTES):
            if however_few or run[-1] is not batches[-1] or run[0].staged < time.time() - _FILE_SECONDS:
                yield run


def _write_file(workspace: Workspace, run: list[StagedRows], erasures: Erasures) -> bool:
    """Returns False if another joiner took some of the rows first."""
    if len(contents := workspace.impressions.read_staged(run)) != len(run):
        return False
    table = pa.concat_tables(map(unpacked, contents))
    key = f"{FOLDER}/{run[0].hour}-{run[0].batch}-{secrets.token_hex(4)}.parquet"
    size, impressions = (
        store(workspace, key, blanked(table, erasures)),
        len(table) - table["model"].null_count,
    )
    file = ImpressionFile(key, run[0].hour, time.time(), size, impressions, False, erasures.last_change)
    if not (is_listed := workspace.impressions.file_instead(run, file)):
        workspace.files.delete(key)
    return is_listed


def store(workspace: Workspace, key: str, table: pa.Table) -> int:
    """Writes a file of rows, and returns its size."""
    pq.write_table(table, buffer := pa.BufferOutputStream(), compression="zstd")
    workspace.files.write(key, content := buffer.getvalue().to_pybytes())
    return len(content)


def are_erased(rows: pa.Table, erasures: Erasures) -> Array:
    """Which rows are deleted users'. The table's two columns are the user and the time."""
    user_ids, times = rows.columns
    if not erasures.times:
        return np.zeros(len(times), bool)
    users, indices = distinct(user_ids.combine_chunks())
    until = np.array([erasures.until(user_id or "") for user_id in users])
    is_erased: Array = times.to_numpy() <= until[indices]
    return is_erased


def blanked(table: pa.Table, erasures: Erasures) -> pa.Table:
    """Takes how they were served out of deleted users' rows, which stay so that they do not count as lost."""
    if not (is_erased := are_erased(table.select(["user_id", "scored"]), erasures)).any():
        return table
    blanks = {name: pc.if_else(is_erased, None, table[name]) for name in (*SERVED, "user_ad")}
    blanks["is_erased"] = pc.or_(is_erased, table["is_erased"])
    return pa.table([blanks.get(name, table[name]) for name in SCHEMA.names], schema=SCHEMA)
