"""Each ad's impressions and clicks over its whole life, whichever model served it."""

from collections.abc import Iterable, Sequence

import numpy as np
import sqlalchemy as sa

from sightrank.arrays import Array
from sightrank.storage import schema
from sightrank.storage.database import Database, rows_in

_table = schema.ad_counts


class AdCounts:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(
        self, connection: sa.Connection, ad_ids: Sequence[str], impressions: Array, clicks: Array
    ) -> None:
        """Adds to the counts. The three columns have one length, and an ad may repeat in them."""
        numbers = {ad_id: number for number, ad_id in enumerate(sorted(set(ad_ids)))}
        groups = np.fromiter(map(numbers.__getitem__, ad_ids), np.int64, len(ad_ids))
        sums = (np.bincount(groups, each).round().astype(np.int64).tolist() for each in (impressions, clicks))
        rows = [
            {"ad_id": ad_id, "impressions": shown, "clicks": clicked}
            for ad_id, shown, clicked in zip(numbers, *sums, strict=True)
            if "\0" not in ad_id  # PostgreSQL's text cannot hold a NUL, so no ad in the catalogue has one
        ]
        self._database.add(connection, _table, rows)

    def find(self, ad_ids: Iterable[str]) -> dict[str, tuple[int, int]]:
        """The impressions and clicks of those ads that have any."""
        with self._database.connect() as connection:
            rows = rows_in(connection, _table.select(), _table.c.ad_id, ad_ids)
        return {ad_id: (impressions, clicks) for ad_id, impressions, clicks in rows}
