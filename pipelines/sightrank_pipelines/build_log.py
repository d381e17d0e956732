"""`events build`: writes the training log, as one Parquet file for each hour of requests."""

import calendar
import json
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from sightrank.progress import progress
from sightrank.storage.encodings import content_hash
from sightrank.storage.events import HOUR_DIGITS, HourSummary
from sightrank.storage.files import replacing
from sightrank.storage.outcomes import Outcome
from sightrank.storage.workspace import Workspace
from sightrank.tables import sql
from sightrank.tables.sources import BUILT_MARK
from sightrank_service.feedback.recordings import HOUR_FORMAT
from sightrank_service.feedback.served_rows import ServedRows

_FORMAT = "1"
_STATE = "sightrank_state"
_COUNTS = ("rows", "clicks", "open", "late_clicks", "unrecorded", "deleted_users_rows")
_RECORDS_SETTLE_SECONDS = 600


def build_log(workspace: Workspace, out: Path, window_seconds: float) -> dict[str, int]:
    """Brings a folder up to date, and returns its counts.

    A row that is already there stays, even once its events or its recorded request have expired,
    unless its user is deleted. An hour that nothing has changed in is passed over.
    """
    builder = _Builder(workspace, out, window_seconds)
    totals = Counter(dict.fromkeys(_COUNTS, 0))
    hours = {path.stem: HourSummary(path.stem, 0, 0.0) for path in out.glob("*.parquet") if _start(path.stem)}
    for summary in workspace.events.hours():
        if _start(summary.hour):
            hours[summary.hour] = summary
        else:
            totals["unrecorded"] += summary.impressions
    out.mkdir(parents=True, exist_ok=True)
    with progress("Joining events", sum(summary.impressions for summary in hours.values())) as advance:
        for summary in sorted(hours.values()):
            totals.update(builder.build(summary))
            advance(summary.impressions)
    return dict(totals)


def _start(hour: str) -> int | None:
    with suppress(ValueError):
        if len(hour) == HOUR_DIGITS and hour.isdigit():
            return calendar.timegm(time.strptime(hour, HOUR_FORMAT))
    return None


class _Builder:
    def __init__(self, workspace: Workspace, out: Path, window_seconds: float) -> None:
        self._workspace = workspace
        self._out = out
        self._now = time.time()
        self._rows = ServedRows(workspace, window_seconds, self._now)
        self._names = {fact: sql.name(column) for fact, column in self._rows.columns.items()}
        erased = workspace.users.erased()
        self._erased = pa.table(
            [pa.array(erased, pa.string()), pa.array(erased.values(), pa.float64())], ["user_hash", "until"]
        )
        self._settings = content_hash(repr((window_seconds, sorted(erased.items()), self._rows.schema.names)))

    def build(self, summary: HourSummary) -> dict[str, int]:
        path = self._out / f"{summary.hour}.parquet"
        fingerprint = [self._settings, summary.impressions, summary.last_received]
        before = json.loads(pq.read_metadata(path).metadata[_STATE.encode()]) if path.exists() else {}
        if before.get("fingerprint") == fingerprint:
            return dict(before["counts"])
        counts = Counter[str]()
        with (
            tempfile.TemporaryDirectory(prefix=".partial-", dir=self._out) as folder,
            sql.connect() as connection,
        ):
            with pq.ParquetWriter(fresh := Path(folder, "fresh"), self._rows.schema) as writer:
                for impressions in self._workspace.events.of_hour(summary.hour):
                    writer.write_batch(self._rows.join(impressions, counts))
            self._merge(connection, fresh, path if before else None)
            outcomes = self._outcomes(connection)
            [(merged,)] = connection.execute("SELECT count(*) FROM merged").fetchall()
            counts["rows"] = sum(outcome.impressions for outcome in outcomes)
            counts["clicks"] = sum(outcome.clicks for outcome in outcomes)
            counts["deleted_users_rows"] = merged - counts["rows"]
            if outcomes or before:
                self._workspace.outcomes.put(_start(summary.hour) or 0, outcomes)
                awaited = counts["unrecorded"] and self._now - summary.last_received < _RECORDS_SETTLE_SECONDS
                state = {"fingerprint": None if counts["open"] or awaited else fingerprint, "counts": counts}
                self._write(connection, path, json.dumps(state))
        return counts

    def _merge(self, connection: duckdb.DuckDBPyConnection, fresh: Path, old: Path | None) -> None:
        """Makes the view `merged`, and `kept`, which lacks the deleted users."""
        names, rows = self._names, f"FROM read_parquet({sql.file(fresh)})"
        if old:
            key = f"{names['request_id']}, {names['ad_id']}"
            rows += f" UNION ALL BY NAME FROM read_parquet({sql.file(old)}) ANTI JOIN ({rows}) USING ({key})"
        connection.register("erased", self._erased)
        connection.execute(f"CREATE VIEW merged AS {rows}")
        user, moment = names["user_id"], names["time"]
        barred = f"sha256(merged.{user}) = erased.user_hash AND merged.{moment} <= erased.until"
        connection.execute(f"CREATE VIEW kept AS SELECT merged.* FROM merged ANTI JOIN erased ON {barred}")

    def _outcomes(self, connection: duckdb.DuckDBPyConnection) -> list[Outcome]:
        names = self._names
        predicted = f"coalesce({names['served_pctr_at_position']}, {names['served_pctr']})"
        sums = f"sum({names['label']}), sum({predicted}), sum({names['charge']})"
        groups = f"{names['model']}, {names['new_ad']}"
        query = f"SELECT {groups}, count(*), {sums} FROM kept GROUP BY ALL"
        return [Outcome(*row) for row in connection.execute(query).fetchall()]

    def _write(self, connection: duckdb.DuckDBPyConnection, path: Path, state: str) -> None:
        order = ", ".join(self._names[fact] for fact in ("time", "request_id", "ad_id"))
        metadata = f"{{{BUILT_MARK}: '{_FORMAT}', {_STATE}: {sql.literal(state)}}}"
        with replacing(path) as scratch:
            options = f"FORMAT parquet, COMPRESSION zstd, KV_METADATA {metadata}"
            connection.execute(f"COPY (FROM kept ORDER BY {order}) TO {sql.literal(scratch)} ({options})")
