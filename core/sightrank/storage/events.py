"""Impressions and clicks, merged into one row for each ad shown, so that order and repeats do not matter."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

import sqlalchemy as sa

from sightrank.storage import schema
from sightrank.storage.database import Database, rows_in
from sightrank.storage.users import AddClick, Users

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
        self, impressions: Sequence[Impression], clickers: Mapping[tuple[str, str], str], add_click: AddClick
    ) -> None:
        """Stores events. `clickers` gives the user of each click that should change a profile, once."""
        received = time.time()
        with ExitStack() as stack:
            if clickers:
                connection, change = stack.enter_context(self._database.change("users"))
                counted = _already_clicked(connection, list(clickers))
                clicks = [(user_id, key[1]) for key, user_id in clickers.items() if key not in counted]
                self._users.add_clicks(connection, change, clicks, add_click)
            else:
                connection = stack.enter_context(self._database.connect())
            # All writers take rows in the same order, so that two batches cannot deadlock.
            ordered = sorted(impressions, key=lambda impression: impression[:2])
            connection.execute(self._merge, [each._asdict() | {"received": received} for each in ordered])

    @cached_property
    def _merge(self) -> sa.Executable:
        insert = self._database.upsert(_table)
        old, new = _table.c, insert.excluded
        merged: dict[str, Any] = {n: sa.func.coalesce(old[n], new[n]) for n in Impression._fields[2:]}
        for name in ("shown", "clicked"):
            merged[name] = sa.case((new[name] < old[name], new[name]), else_=merged[name])
        merged["received"] = new.received
        return insert.on_conflict_do_update(index_elements=_table.primary_key, set_=merged)

    def hours(self) -> list[HourSummary]:
        hour = sa.func.substr(_table.c.request_id, 1, sa.literal_column(str(HOUR_DIGITS))).label("hour")
        query = sa.select(hour, sa.func.count(), sa.func.max(_table.c.received)).group_by("hour")
        return [HourSummary(*row) for row in self._database.rows(query.order_by("hour"))]

    def of_hour(self, hour: str, page: int = 20_000) -> Iterator[list[Impression]]:
        query = sa.select(*_table.c[Impression._fields]).order_by(*_KEY.clauses).limit(page)
        query = query.where(_table.c.request_id < str(int(hour) + 1))
        last = (hour, "")
        while rows := self._database.rows(query.where(last < _KEY)):
            yield [Impression(*row) for row in rows]
            last = rows[-1][:2]


def _already_clicked(connection: sa.Connection, keys: list[tuple[str, str]]) -> set[tuple[str, str]]:
    query = sa.select(_table.c.request_id, _table.c.ad_id).where(_table.c.clicked.is_not(None))
    rows = rows_in(connection, query, _table.c.request_id, (request_id for request_id, _ in keys))
    return {(row.request_id, row.ad_id) for row in rows}
