"""What joiners share: their lock, their totals, and the requests whose click windows are open."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

import sqlalchemy as sa

from sightrank.storage import schema
from sightrank.storage.database import Database, rows_in

_joins, _open, _closed = schema.joins, schema.open_requests, schema.closed_requests


class JoinTotals(NamedTuple):
    """The counts are of impressions. Events on requests before `closed_before` miss the live figures."""

    batch: int
    closed_before: str
    joined: int
    unrecorded: int
    dropped: int


class Joins:
    def __init__(self, database: Database) -> None:
        self._database = database

    def locked(self) -> AbstractContextManager[tuple[sa.Connection, int]]:
        """A transaction that holds the joiners' lock, and its batch number."""
        return self._database.numbered(_joins.c.batch)

    def totals(self, connection: sa.Connection) -> JoinTotals:
        return JoinTotals(*connection.execute(_joins.select()).one())

    def count(self, connection: sa.Connection, **impressions: int) -> None:
        connection.execute(_joins.update().values({n: _joins.c[n] + more for n, more in impressions.items()}))

    def open_requests(self, connection: sa.Connection, request_ids: Iterable[str]) -> dict[str, bytes]:
        query = sa.select(_open.c.request_id, _open.c.state)
        return dict(rows_in(connection, query, _open.c.request_id, request_ids))

    def keep_open(self, connection: sa.Connection, states: Mapping[str, bytes], now: float) -> None:
        rows = [{"request_id": key, "touched": now, "state": state} for key, state in states.items()]
        self._database.replace(connection, _open, rows)

    def closed_among(self, connection: sa.Connection, request_ids: Iterable[str]) -> set[str]:
        """Which of these requests, which are not open, have been closed."""
        parts, before = [each.partition("-") for each in request_ids], self.totals(connection).closed_before
        bits = self._closed_places(connection, {segment for segment, _, _ in parts})
        return {
            f"{segment}-{place}"
            for segment, _, place in parts
            if segment < before or (segment in bits and bits[segment] >> int(place) & 1)
        }

    def _closed_places(self, connection: sa.Connection, segments: Iterable[str]) -> dict[str, int]:
        """For each segment, a number whose bits say which of its requests have been closed."""
        rows = rows_in(connection, _closed.select(), _closed.c.segment, segments)
        return {segment: int.from_bytes(places) for segment, places in rows}

    def close(self, id_before: str, touched_before: float, limit: int) -> int:
        """Closes up to `limit` requests, leaving a bit for each, and returns how many."""
        is_over = (_open.c.request_id < id_before) & (_open.c.touched < touched_before)
        page = sa.select(_open.c.request_id).where(is_over).order_by(_open.c.request_id).limit(limit)
        if not (request_ids := self._database.column(page)):
            return 0
        with self.locked() as (connection, _):
            delete = _open.delete().where(is_over, _open.c.request_id <= request_ids[-1])
            closed = [
                each.partition("-") for each in connection.scalars(delete.returning(_open.c.request_id))
            ]
            bits = self._closed_places(connection, (segment for segment, _, _ in closed))
            for segment, _, place in closed:
                bits[segment] = bits.get(segment, 0) | 1 << int(place)
            rows = [
                {"segment": key, "places": n.to_bytes(n.bit_length() // 8 + 1)} for key, n in bits.items()
            ]
            self._database.replace(connection, _closed, rows)
        return len(request_ids)

    def close_all_before(self, segment: str) -> None:
        """Counts every earlier request as closed, so that their bits can go."""
        with self.locked() as (connection, _):
            connection.execute(
                _joins.update().where(_joins.c.closed_before < segment).values(closed_before=segment)
            )
        self._database.delete_in_steps(_closed.c.segment, _closed.c.segment < segment)
