"""Each ad's impressions and clicks over its whole life, whichever model served it."""

from collections.abc import Iterable, Sequence

import numpy as np
import sqlalchemy as sa

from sightrank.arrays import Array
from sightrank.storage import schema
from sightrank.storage.database import Database, as_json, rows_in

_table = schema.ad_counts
# Both databases take all the rows as one JSON array, since a statement for each row would slow the joiner.
_ROWS = {
    "sqlite": "SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]') "
    "FROM json_each(:rows) WHERE true",
    "postgresql": "SELECT value ->> 0, CAST(value ->> 1 AS bigint), CAST(value ->> 2 AS bigint) "
    "FROM jsonb_array_elements(CAST(:rows AS jsonb))",
}
_ADD = (
    "INSERT INTO ad_counts (ad_id, impressions, clicks) {rows} ON CONFLICT (ad_id) DO UPDATE SET "
    "impressions = ad_counts.impressions + excluded.impressions, clicks = ad_counts.clicks + excluded.clicks"
)


class AdCounts:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._add = sa.text(_ADD.format(rows=_ROWS[database.engine.name]))

    def add(
        self, connection: sa.Connection, ad_ids: Sequence[str], impressions: Array, clicks: Array
    ) -> None:
        """Adds to the counts. The three columns have one length, and an ad may repeat in them."""
        numbers = {ad_id: number for number, ad_id in enumerate(sorted(set(ad_ids)))}
        groups = np.fromiter(map(numbers.__getitem__, ad_ids), np.int64, len(ad_ids))
        sums = (np.bincount(groups, each).round().astype(np.int64).tolist() for each in (impressions, clicks))
        # PostgreSQL's text cannot hold a NUL, so no ad in the catalogue has one.
        rows = [row for row in zip(numbers, *sums, strict=True) if "\0" not in row[0]]
        connection.execute(self._add, {"rows": as_json(rows)})

    def find(self, ad_ids: Iterable[str]) -> dict[str, tuple[int, int]]:
        """The impressions and clicks of those ads that have any."""
        with self._database.connect() as connection:
            rows = rows_in(connection, _table.select(), _table.c.ad_id, ad_ids)
        return {ad_id: (impressions, clicks) for ad_id, impressions, clicks in rows}
