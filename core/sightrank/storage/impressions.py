"""Where joined rows are: staged in the database at first, and then in files that the database lists."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from sightrank.parallel import batched
from sightrank.storage import schema
from sightrank.storage.database import Database

FOLDER = "impressions"

_staged, _files = schema.staged_impressions, schema.impression_files


class StagedRows(NamedTuple):
    """One batch's rows for one hour of requests."""

    batch: int
    hour: str
    staged: float
    size: int


class ImpressionFile(NamedTuple):
    """`erased_through` is the last change whose deleted users are out of the file."""

    key: str
    hour: str
    written: float
    size: int
    impressions: int
    built: bool
    erased_through: int

    @property
    def is_dropped(self) -> bool:
        return not self.size


class Impressions:
    def __init__(self, database: Database) -> None:
        self._database = database

    def stage(self, connection: sa.Connection, batch: int, by_hour: Mapping[str, bytes]) -> None:
        rows = [
            StagedRows(batch, hour, time.time(), len(content))._asdict() | {"content": content}
            for hour, content in by_hour.items()
        ]
        if rows:
            connection.execute(_staged.insert(), rows)

    def staged(self) -> list[StagedRows]:
        query = sa.select(*_staged.c[StagedRows._fields]).order_by(_staged.c.batch)
        return [StagedRows(*row) for row in self._database.rows(query)]

    def read_staged(self, run: Sequence[StagedRows]) -> list[bytes]:
        """The contents of consecutive batches of one hour."""
        return self._database.column(
            sa.select(_staged.c.content).where(_among(run)).order_by(_staged.c.batch)
        )

    def file_instead(self, run: Sequence[StagedRows], file: ImpressionFile) -> bool:
        """Lists a file in place of the staged rows that it holds, unless another joiner was quicker."""
        with self._database.connect() as connection:
            if connection.execute(_staged.delete().where(_among(run))).rowcount != len(run):
                connection.rollback()
                return False
            connection.execute(_files.insert(), file._asdict())
        return True

    def files(self) -> list[ImpressionFile]:
        """Oldest first."""
        query = _files.select().order_by(_files.c.hour, _files.c.written)
        return [ImpressionFile(*row) for row in self._database.rows(query)]

    def update(self, keys: Collection[str], **values: int) -> int:
        """Sets columns of the files that are not dropped, and returns how many impressions those hold."""
        changed = 0
        for some in batched(keys):
            update = _files.update().where(_files.c.key.in_(some), _files.c.size > 0).values(values)
            changed += sum(self._database.column(update.returning(_files.c.impressions)))
        return changed

    def mark_built(self, keys: Collection[str]) -> None:
        for some in batched(keys):
            with self._database.connect() as connection:
                connection.execute(_files.update().where(_files.c.key.in_(some)).values(built=True))

    def unlist(self, keys: Collection[str]) -> None:
        for some in batched(keys):
            with self._database.connect() as connection:
                connection.execute(_files.delete().where(_files.c.key.in_(some)))


def _among(run: Sequence[StagedRows]) -> sa.ColumnElement[bool]:
    return (_staged.c.hour == run[0].hour) & _staged.c.batch.between(run[0].batch, run[-1].batch)
