"""Impressions and clicks, merged into one row for each ad shown, so that order and repeats do not matter."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from sightrank.parallel import batched
from sightrank.storage import schema
from sightrank.storage.database import Database
from sightrank.storage.users import Users

_table = schema.events
_KEY = sa.tuple_(_table.c.request_id, _table.c.ad_id)
HOUR_DIGITS = 10
"""A request ID starts with its UTC hour, as YYYYMMDDHH."""


class Impression(NamedTuple):
    request_id: str
    ad_id: str
    shown: float | None
    clicked: float | None
    position: int | None
    impression_charge: float | None
    click_charge: float | None


class HourSummary(NamedTuple):
    hour: str
    impressions: int
    last_received: float


class Events:
    def __init__(self, database: Database, users: Users) -> None:
        self._database = database
        self._users = users

    def add(
        self,
        impressions: Sequence[Impression],
        clickers: Mapping[tuple[str, str], str],
        histories: Mapping[str, int],
    ) -> None:
        """Stores events. `clickers` gives the user of each click whose `histories` should gain the ad."""
        received = time.time()
        with ExitStack() as stack:
            if clickers:
                connection, change = stack.enter_context(self._database.change("users"))
                counted = _already_clicked(connection, list(clickers))
                clicks = [(user_id, key[1]) for key, user_id in clickers.items() if key not in counted]
                self._users.append_clicks(connection, change, clicks, histories)
            else:
                connection = stack.enter_context(self._database.connect())
            # One order for all writers, so that two batches cannot deadlock.
            ordered = sorted(impressions, key=lambda impression: impression[:2])
            connection.execute(
                self._merge, [impression._asdict() | {"received": received} for impression in ordered]
            )

    @cached_property
    def _merge(self) -> sa.Executable:
        insert = self._database.upsert(_table)
        old, new = _table.c, insert.excluded
        merged: dict[str, Any] = {
            name: sa.func.coalesce(old[name], new[name]) for name in Impression._fields[2:]
        }
        for name in ("shown", "clicked"):
            merged[name] = sa.case((new[name] < old[name], new[name]), else_=merged[name])
        return insert.on_conflict_do_update(
            index_elements=_table.primary_key, set_=merged | {"received": new.received}
        )

    def hours(self) -> list[HourSummary]:
        hour = sa.func.substr(_table.c.request_id, 1, sa.literal_column(str(HOUR_DIGITS))).label("hour")
        query = (
            sa.select(hour, sa.func.count(), sa.func.max(_table.c.received)).group_by("hour").order_by("hour")
        )
        return [HourSummary(*row) for row in self._database.rows(query)]

    def of_hour(self, hour: str, page: int = 20_000) -> Iterator[list[Impression]]:
        query = (
            sa.select(*(_table.c[name] for name in Impression._fields)).order_by(*_KEY.clauses).limit(page)
        )
        query = query.where(_table.c.request_id < str(int(hour) + 1))
        last = (hour, "")
        while rows := self._database.rows(query.where(last < _KEY)):
            yield [Impression(*row) for row in rows]
            last = rows[-1][:2]


def _already_clicked(connection: sa.Connection, keys: list[tuple[str, str]]) -> set[tuple[str, str]]:
    query = sa.select(_table.c.request_id, _table.c.ad_id).where(_table.c.clicked.is_not(None))
    return {
        (row.request_id, row.ad_id)
        for batch in batched({request_id for request_id, _ in keys})
        for row in connection.execute(query.where(_table.c.request_id.in_(batch)))
    }
