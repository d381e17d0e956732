"""The live correction's evidence: cohorts of clicks for each corrected model, and each user's share."""

import secrets
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from sightrank.storage import schema
from sightrank.storage.database import Database, rows_in

_cohorts, _contents = schema.cohorts, schema.cohort_contents
_models, _pairs = schema.corrected_models, schema.user_clicks
_CLAIM_SECONDS = 5


class CohortEntry(NamedTuple):
    """An ad's evidence is the sum of its cohorts' clicks, and of their expected clicks, times these weights.

    `shift` is how the clicks of all ads compared with the expected ones at the cohort's time.
    """

    id: str
    model: str
    batch: int
    last: float
    click_weight: float = 0.0
    expected_weight: float = 0.0
    shift: float = 1.0

    @classmethod
    def new(cls, model: str, batch: int, last: float) -> "CohortEntry":
        return cls(secrets.token_hex(12), model, batch, last)


class CorrectedModel(NamedTuple):
    model: str
    after_batch: int
    replayed: bool = False
    claimed: float = 0.0


class UserClicks(NamedTuple):
    clicks: float
    expected: float
    since: float


class Evidence:
    def __init__(self, database: Database) -> None:
        self._database = database

    def entries(self) -> list[CohortEntry]:
        """Every model's cohorts, oldest first."""
        query = _cohorts.select().order_by(_cohorts.c.last, _cohorts.c.id)
        return [CohortEntry(*row) for row in self._database.rows(query)]

    def contents(self, ids: Collection[str]) -> dict[str, bytes]:
        """A cohort that has just been merged into another is left out."""
        if not ids:
            return {}
        with self._database.connect() as connection:
            return dict(rows_in(connection, _contents.select(), _contents.c.id, ids))

    def put(
        self, connection: sa.Connection, entries: Sequence[CohortEntry], new: Mapping[str, bytes]
    ) -> None:
        self._database.replace(connection, _cohorts, [entry._asdict() for entry in entries])
        self._database.replace(
            connection, _contents, [{"id": id, "content": each} for id, each in new.items()]
        )

    def ids(self, connection: sa.Connection) -> set[str]:
        return set(connection.scalars(sa.select(_cohorts.c.id)))

    def remove(self, connection: sa.Connection, ids: Collection[str]) -> None:
        for table in (_cohorts, _contents) if ids else ():
            connection.execute(table.delete().where(table.c.id.in_(ids)))

    def models(self, connection: sa.Connection) -> dict[str, CorrectedModel]:
        return {row.model: CorrectedModel(*row) for row in connection.execute(_models.select())}

    def set_models(self, connection: sa.Connection, models: Iterable[CorrectedModel]) -> None:
        connection.execute(_models.delete())
        self._database.replace(connection, _models, [model._asdict() for model in models])

    def claim_replay(self, model: str, renewing: bool = False) -> bool:
        """Tells other joiners that this one is replaying for a model. A claim lapses unless it is renewed."""
        is_free = sa.true() if renewing else _models.c.claimed < time.time() - _CLAIM_SECONDS
        claim = _models.update().where(_models.c.model == model, ~_models.c.replayed, is_free)
        return bool(self._database.rows(claim.values(claimed=time.time()).returning(_models.c.model)))

    def user_clicks(self, connection: sa.Connection, pairs: Iterable[int]) -> dict[int, UserClicks]:
        rows = rows_in(connection, _pairs.select(), _pairs.c.pair, pairs)
        return {pair: UserClicks(*rest) for pair, *rest in rows}

    def put_user_clicks(self, connection: sa.Connection, pairs: Mapping[int, UserClicks]) -> None:
        self._database.replace(connection, _pairs, [n._asdict() | {"pair": key} for key, n in pairs.items()])

    def forget_user_clicks(self, before: float) -> None:
        self._database.delete_in_steps(_pairs.c.since, _pairs.c.since < before)
