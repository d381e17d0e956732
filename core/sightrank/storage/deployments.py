"""Which model is live, which came before it, and which is the canary."""

import time
from collections.abc import Callable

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

    @property
    def models(self) -> list[str]:
        """Every model that uploads must be encoded for, the live one first."""
        return [*dict.fromkeys(filter(None, (self.live, self.canary, self.previous, self.staged)))]


_promotions = schema.promotions
_STANDING = (
    sa.select(_promotions.c.model)
    .where(~_promotions.c.rolled_back)
    .group_by(_promotions.c.model)
    .order_by(sa.func.max(_promotions.c.change).desc())
    .limit(2)
)
_STATE = sa.select(schema.state.c.canary, schema.state.c.canary_share, schema.state.c.staged)


def read_deployment(connection: sa.Connection) -> Deployment:
    live, previous, *_ = [*connection.scalars(_STANDING), None, None]
    canary, share, staged = connection.execute(_STATE).one()
    return Deployment(live, previous, canary, share or 0.0, staged)


class Deployments:
    """Only records the state. `registry.promotion` backfills the catalogue first."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def current(self) -> Deployment:
        with self._database.connect() as connection:
            return read_deployment(connection)

    def canary_since(self) -> float:
        """When the canary got its present share. It is 0 for one that 0.1.0 started."""
        return float(self._database.column(sa.select(schema.state.c.canary_since))[0] or 0)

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
            elif (model, share) != (before.canary, before.canary_share):
                connection.execute(schema.state.update().values(canary_since=time.time()))
            canary = {"canary": model if share < 1 else None, "canary_share": share % 1}
            connection.execute(schema.state.update().values(staged=None, **({} if keep_canary else canary)))

    def end_canary(self) -> None:
        with self._database.change() as (connection, _):
            connection.execute(schema.state.update().values(canary=None, canary_share=None))
