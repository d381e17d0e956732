"""How each model did in real traffic, by hour, and for new and old ads."""

from collections.abc import Sequence
from typing import NamedTuple

import sqlalchemy as sa

from sightrank.clock import HOUR
from sightrank.storage import schema
from sightrank.storage.database import Database

_table = schema.outcomes


class Outcome(NamedTuple):
    model: str
    new_ad: bool
    impressions: int
    clicks: int
    predicted: float
    charge: float


class Outcomes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, connection: sa.Connection, outcomes: Sequence[tuple[int, Outcome]]) -> None:
        """Adds to the figures of hours, which are given in epoch seconds."""
        rows = [outcome._asdict() | {"hour": hour} for hour, outcome in outcomes]
        self._database.add(connection, _table, rows)

    def totals(self, latest_hours: int | None = None) -> list[Outcome]:
        """Over all time, or over the latest hours that have any."""
        groups = (_table.c.model, _table.c.new_ad)
        query = sa.select(*groups, *map(sa.func.sum, _table.c[Outcome._fields[2:]])).group_by(*groups)
        if latest_hours:
            newest = sa.select(sa.func.max(_table.c.hour)).correlate(None).scalar_subquery()
            query = query.where(_table.c.hour > newest - HOUR * latest_hours)
        rows = self._database.rows(query)
        return [Outcome(m, new, int(shown), int(clicks), *sums) for m, new, shown, clicks, *sums in rows]
