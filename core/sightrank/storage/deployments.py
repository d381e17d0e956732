"""Which model is live, which came before it, and which is the canary."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from sightrank.errors import Conflict
from sightrank.storage import schema
from sightrank.storage.database import Database


class Deployment(msgspec.Struct, frozen=True):
    live: str | None = None
    previous: str | None = None
    canary: str | None = None
    canary_share: float = 0.0
    staged: str | None = None
    """A model about to go live: uploads already encode for it."""
    canary_since: float = 0.0
    """When the canary got its present share. It is 0 for one that 0.1.0 started."""

    @property
    def models(self) -> list[str]:
        """Every model that uploads must be encoded for, the live one first."""
        return [*dict.fromkeys(filter(None, (self.live, self.canary, self.previous, self.staged)))]


class ArmKey(NamedTuple):
    """One arm of the test that started at `canary_since`, as counted by a worker from when it `began` to."""

    canary_since: float
    began: float
    is_canary: bool


_promotions, _arms = schema.promotions, schema.arm_requests
_STANDING = (
    sa.select(_promotions.c.model)
    .where(~_promotions.c.rolled_back)
    .group_by(_promotions.c.model)
    .order_by(sa.func.max(_promotions.c.change).desc())
    .limit(2)
)
_STATE = sa.select(*schema.state.c["canary", "canary_share", "staged", "canary_since"])


def read_deployment(connection: sa.Connection) -> Deployment:
    live, previous, *_ = [*connection.scalars(_STANDING), None, None]
    canary, share, staged, since = connection.execute(_STATE).one()
    return Deployment(live, previous, canary, share or 0.0, staged, since or 0.0)


class Deployments:
    """Only records the state. `registry.promotion` backfills the catalogue first."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def current(self) -> Deployment:
        with self._database.connect() as connection:
            return read_deployment(connection)

    def count_requests(self, counts: Mapping[ArmKey, int]) -> None:
        with self._database.connect() as connection:
            self._database.add(connection, _arms, [k._asdict() | {"requests": n} for k, n in counts.items()])

    def counted_requests(self, canary_since: float) -> dict[ArmKey, int]:
        rows = self._database.rows(_arms.select().where(_arms.c.canary_since == canary_since))
        return {ArmKey(*key): requests for *key, requests in rows}

    def rolled_back(self) -> set[str]:
        return set(self._database.column(sa.select(_promotions.c.model).where(_promotions.c.rolled_back)))

    def stage(self, model: str) -> None:
        with self._database.change() as (connection, _):
            connection.execute(schema.state.update().values(staged=model))

    def switch(
        self,
        model: str,
        share: float,
        rolling_back: str | None = None,
        keep_canary: bool = False,
        along: Callable[[sa.Connection, int], None] | None = None,
    ) -> None:
        """Makes the staged model live or, with a share under 1, the canary.

        `along` is given the connection and the change's number, for writes that must commit with the switch.
        """
        with self._database.change() as (connection, change):
            if (before := read_deployment(connection)).staged != model:
                raise Conflict("another promotion started meanwhile; see `sightrank models list`")
            if along:
                along(connection, change)
            if rolling_back:
                connection.execute(
                    _promotions.update().where(_promotions.c.model == rolling_back).values(rolled_back=True)
                )
            if share == 1:
                connection.execute(_promotions.insert().values(change=change, model=model, rolled_back=False))
            connection.execute(schema.state.update().values(staged=None))
            if not keep_canary and (model, share) != (before.canary, before.canary_share):
                canary, since = (model, time.time()) if share < 1 else (None, None)
                state = schema.state.update().values(
                    canary=canary, canary_share=share % 1, canary_since=since
                )
                connection.execute(state)
                connection.execute(_arms.delete())

    def end_canary(self) -> None:
        with self._database.change() as (connection, _):
            connection.execute(
                schema.state.update().values(canary=None, canary_share=None, canary_since=None)
            )
