"""One hour's file of a built log: made from joined rows, and merged with the rows that it already has."""

import tempfile
import time
from collections import Counter
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from sightrank.registry.model_card import model_card, model_cards
from sightrank.storage.files import replacing
from sightrank.storage.workspace import Workspace
from sightrank.tables import sql
from sightrank.tables.built_logs import BUILT_MARK
from sightrank_pipelines.demo_data import is_demo
from sightrank_service.feedback.impression_rows import are_erased, merged
from sightrank_service.feedback.log_rows import LogRows
from sightrank_service.feedback.request_ids import HOUR_DIGITS, start_of

COUNTS = ("rows", "clicks", "open", "late_clicks", "unrecorded", "dropped", "deleted_users_rows")

_FORMAT = "1"
_BATCH_ROWS = 65_536


def is_hour(name: str) -> bool:
    return len(name) == HOUR_DIGITS and start_of(name) is not None


class HourBuilder:
    def __init__(self, workspace: Workspace, out: Path, window_seconds: float) -> None:
        self._out, self._window, self._rows = out, window_seconds, LogRows(workspace)
        self._names = {fact: sql.name(column) for fact, column in self._rows.columns.items()}
        self._key = f"{self._names['request_id']}, {self._names['ad_id']}"
        # Once a real model is live, what the demo's models served is no traffic to learn from.
        is_real = not is_demo(workspace, model_card(workspace).schema)
        self._demo_models = [c.id for c in model_cards(workspace) if is_real and is_demo(workspace, c.schema)]
        self.erasures = workspace.users.erasures()
        self.settings = repr((window_seconds, sorted(self._rows.schema.names)))
        """All that decides an hour's rows, but for the events and the deleted users."""

    def _path(self, hour: str) -> Path:
        return self._out / f"{hour}.parquet"

    def build(self, hour: str, joined: list[Path], is_whole: bool) -> dict[str, int]:
        """Unless `is_whole`, some joined rows have gone since the last build, whose rows then know best."""
        path, counts = self._path(hour), Counter(dict.fromkeys(COUNTS, 0))
        if not joined:
            return dict(counts) | self.counts_in(hour)
        with (
            tempfile.TemporaryDirectory(prefix=".partial-", dir=self._out) as folder,
            sql.connect() as connection,
        ):
            fresh = Path(folder, "fresh")
            counts.update(self._write_fresh(connection, joined, fresh, path if path.exists() else None))
            rows = f"FROM read_parquet({sql.file(fresh)})"
            if path.exists():
                old = f"FROM read_parquet({sql.file(path)})"
                erased = "SELECT request_id, ad_id FROM impressions WHERE is_erased"
                old = (
                    f"FROM ({old} WHERE ({self._key}) NOT IN ({erased}))"
                    if counts["deleted_users_rows"]
                    else old
                )
                winners, others = (rows, old) if is_whole else (old, rows)
                rows = f"{winners} UNION ALL BY NAME {others} ANTI JOIN ({winners}) USING ({self._key})"
            if path.exists() or pq.read_metadata(fresh).num_rows:
                self._write(connection, f"FROM ({rows}) ORDER BY {self._names['time']}, {self._key}", path)
        return dict(counts) | self.counts_in(hour)

    def _write_fresh(
        self, connection: duckdb.DuckDBPyConnection, joined: list[Path], fresh: Path, old: Path | None
    ) -> dict[str, int]:
        """Writes the impressions whose click window has closed, and returns the counts of the others."""
        label = f"coalesce(clicked - time <= {self._window!r}, false)::TINYINT AS label"
        kind = f"""CASE WHEN is_erased THEN 'deleted_users_rows' WHEN model IS NULL THEN 'unrecorded'
            WHEN time + {self._window!r} > {time.time()!r} THEN 'open' ELSE 'rows' END AS kind"""
        connection.execute(f"CREATE TABLE impressions AS SELECT *, {label}, {kind} FROM ({merged(joined)})")
        connection.execute(
            "DELETE FROM impressions WHERE list_contains(?::TEXT[], model)", [self._demo_models]
        )
        if old:
            built = f"SELECT {self._key} FROM read_parquet({sql.file(old)})"
            connection.execute(
                f"DELETE FROM impressions WHERE kind = 'unrecorded' AND (request_id, ad_id) IN ({built})"
            )
        counts = dict(connection.execute("SELECT kind, count(*) FROM impressions GROUP BY ALL").fetchall())
        late = "SELECT count(clicked) FROM impressions WHERE kind = 'rows' AND label = 0"
        [(counts["late_clicks"],)] = connection.execute(late).fetchall()
        with pq.ParquetWriter(fresh, self._rows.schema, compression="lz4") as writer:
            for batch in connection.sql("FROM impressions WHERE kind = 'rows'").to_arrow_reader(_BATCH_ROWS):
                writer.write_batch(self._rows.of(batch))
        return counts

    def erase_users(self, hour: str) -> int:
        """Rewrites the hour's file if it has rows of deleted users, and returns how many."""
        path, columns = self._path(hour), [self._rows.columns[fact] for fact in ("user_id", "time")]
        if not (self.erasures.times and path.exists()) or not {*columns} <= {*pq.read_schema(path).names}:
            return 0
        if (is_erased := are_erased(pq.read_table(path, columns=columns), self.erasures)).any():
            with sql.connect() as connection:
                connection.register("marks", pa.table({"__is_erased": is_erased}))
                rows = f"FROM read_parquet({sql.file(path)}) POSITIONAL JOIN marks WHERE NOT __is_erased"
                self._write(connection, f"SELECT * EXCLUDE __is_erased {rows}", path)
        return int(is_erased.sum())

    def counts_in(self, hour: str) -> dict[str, int]:
        if not (path := self._path(hour)).exists():
            return {"rows": 0, "clicks": 0}
        labels = (file := pq.ParquetFile(path)).read([self._rows.columns["label"]])
        return {
            "rows": file.metadata.num_rows,
            "clicks": sum(int(c.to_numpy().sum()) for c in labels.columns),
        }

    def _write(self, connection: duckdb.DuckDBPyConnection, rows: str, path: Path) -> None:
        with replacing(path) as scratch:
            options = f"FORMAT parquet, COMPRESSION zstd, KV_METADATA {{{BUILT_MARK}: '{_FORMAT}'}}"
            connection.execute(f"COPY ({rows}) TO {sql.literal(scratch)} ({options})")
