"""The inbox: batches of events, from their acknowledgement until a joiner has committed them."""

import secrets
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from sightrank.parallel import in_runs
from sightrank.storage import schema
from sightrank.storage.database import Database

State = Literal["new", "waiting", "lost"]
"""Events are `waiting` for a record that is about to be written, or `lost` unless theirs turns up late."""

_table = schema.inbox
_MAX_BATCHES = 2_000
_CLAIM_SECONDS = 3
_RELEASED_PAGE = 5_000


class Batch(NamedTuple):
    received: float
    size: int
    events: bytes
    state: State = "new"
    due: float = 0.0


class Inbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, batch: Batch) -> None:
        with self._database.connect() as connection:
            self.put(connection, [batch])

    def put(self, connection: sa.Connection, batches: Sequence[Batch]) -> None:
        if batches:
            connection.execute(
                _table.insert(), [each._asdict() | {"id": secrets.token_hex(12)} for each in batches]
            )

    def remove(self, connection: sa.Connection, ids: Collection[str]) -> bool:
        """Returns whether any of these batches was still there."""
        return bool(connection.execute(_table.delete().where(_table.c.id.in_(ids))).rowcount)

    def claim(self, events: int) -> dict[str, bytes]:
        """The oldest batches that are due, up to about that many events.

        Other joiners pass over them for a few seconds. That only saves work: joining twice does no harm.
        """
        is_due = _table.c.due <= (now := time.time())
        if not (ids := next(iter(self._groups(is_due, events, _MAX_BATCHES)), None)):
            return {}
        free = sa.select(_table.c.id).where(_table.c.id.in_(ids), is_due).with_for_update(skip_locked=True)
        claim = _table.update().where(_table.c.id.in_(free)).values(due=now + _CLAIM_SECONDS)
        return dict(self._database.rows(claim.returning(_table.c.id, _table.c.events)))

    def backlog(self, until: float, states: Sequence[State], events: int) -> list[list[str]]:
        """The IDs of the batches received by then, claimed or not, in groups of about that many events."""
        return self._groups((_table.c.received <= until) & _table.c.state.in_(states), events, None)

    def _groups(self, condition: sa.ColumnElement[bool], events: int, limit: int | None) -> list[list[str]]:
        query = sa.select(_table.c.id, _table.c.size).where(condition).order_by(_table.c.received)
        rows, least = self._database.rows(query.limit(limit)), events // _MAX_BATCHES
        return [[row.id for row in run] for run in in_runs(rows, lambda row: max(row.size, least), events)]

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        return dict(self._database.rows(sa.select(_table.c.id, _table.c.events).where(_table.c.id.in_(ids))))

    def joined_until(self) -> float:
        """The time before which every event has been joined, or has been counted as lost."""
        oldest = sa.select(_table.c.received).where(_table.c.state != "lost").order_by(_table.c.received)
        return float(min([time.time(), *self._database.column(oldest.limit(1))]))

    def adopt_released(self, convert: Callable[[Sequence[Any]], Batch]) -> bool:
        """Moves a page of the events that 0.1.0 stored into the inbox. Returns whether there were any."""
        old = schema.events
        page = sa.select(old.c.request_id).order_by(old.c.request_id).limit(_RELEASED_PAGE)
        if not (request_ids := self._database.column(page)):
            return False
        with self._database.connect() as connection:
            rows = connection.execute(old.delete().where(old.c.request_id <= request_ids[-1]).returning(old))
            self.put(connection, [convert(rows.all())])
        return True
