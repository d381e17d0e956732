"""Connections, migrations and the change counter, for SQLite and PostgreSQL alike."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from sightrank.errors import Conflict, Unavailable
from sightrank.parallel import batched
from sightrank.storage import schema
from sightrank.storage.engine import STUCK_SECONDS, create_engine

Topic = Literal["ads", "users", "setup"]

REVISION = "2"
_MIGRATION_LOCK = 0x51687472
_DELETE_STEP, _DELETE_PAUSE_SECONDS = 5_000, 0.02
_migrating = Lock()  # Alembic keeps its connection in a global

abandoned: ContextVar[Callable[[], bool]] = ContextVar("abandoned", default=lambda: False)
"""Whether the caller has been told that this work failed. If so it must not commit over a newer write."""


class Head(NamedTuple):
    change: int
    mark: str


def rows_in(
    connection: sa.Connection, query: Any, column: sa.Column[Any], values: Iterable[str | int]
) -> list[Any]:
    """The query's rows whose column has one of the values, of which there may be any number."""
    if connection.engine.name == "postgresql":
        among = column == sa.any_(sa.bindparam("values", type_=postgresql.ARRAY(column.type)))
    else:
        among = column.in_(sa.bindparam("values", expanding=True))
    query, rows = query.where(among), list[Any]()
    for batch in batched(sorted(set(values))):
        rows += connection.execute(query, {"values": batch}).all()
    return rows


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Database:
    def __init__(self, url: str, on_change: Callable[[], None]) -> None:
        self.engine = create_engine(url)
        self._on_change = on_change
        self._upsert = cache(self._compile_upsert)
        self._migrate()

    @contextmanager
    def connect(self) -> Iterator[sa.Connection]:
        """A transaction that takes no change number, so scorers do not hear of it."""
        try:
            with self.engine.begin() as connection:
                yield connection
        except (sa.exc.IntegrityError, sa.exc.DataError):
            raise
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise Unavailable(f"the database is unavailable: {cause}") from error

    @contextmanager
    def numbered(self, counter: sa.Column[int]) -> Iterator[tuple[sa.Connection, int]]:
        """A transaction that locks a one-row table by advancing its counter, and the number that it took."""
        with self.connect() as connection:
            if self.engine.name == "postgresql":
                # A host that vanishes while it holds the lock would otherwise stop every writer for hours.
                connection.exec_driver_sql(
                    f"SET LOCAL idle_in_transaction_session_timeout = '{STUCK_SECONDS}s'"
                )
            advance = counter.table.update().values({counter: counter + 1}).returning(counter)
            yield connection, connection.execute(advance).scalar_one()

    @contextmanager
    def change(self, topic: Topic = "setup") -> Iterator[tuple[sa.Connection, int]]:
        """A transaction that holds the writers' lock, and its change number."""
        with self.numbered(schema.state.c.change) as (connection, number):
            row = {"change": number, "mark": secrets.token_hex(8), "topic": topic, "time": time.time()}
            connection.execute(schema.changes.insert(), row)
            yield connection, number
            if abandoned.get()():
                raise Unavailable("the write took too long, and was dropped")
        self._on_change()

    def rows(self, query: sa.Executable) -> Sequence[Any]:
        with self.connect() as connection:
            return connection.execute(query).all()

    def column(self, query: sa.Executable) -> list[Any]:
        return [row[0] for row in self.rows(query)]

    def since(self, seen: Head | None) -> tuple[Head, set[Topic] | None]:
        """The newest change, and the topics changed since `seen`, or None if that is not in this history."""
        table = schema.changes
        newest = sa.select(schema.state.c.change).scalar_subquery()
        query = sa.select(table.c.change, table.c.mark, table.c.topic).order_by(table.c.change)
        if seen and (rows := self.rows(query.where(table.c.change >= seen.change))) and rows[0][:2] == seen:
            return Head(*rows[-1][:2]), {row.topic for row in rows[1:]}
        return Head(*self.rows(query.where(table.c.change == newest))[0][:2]), None

    def upsert(self, table: sa.Table) -> sqlite.Insert | postgresql.Insert:
        return sqlite.insert(table) if self.engine.name == "sqlite" else postgresql.insert(table)

    def replace(self, connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        """Inserts rows of distinct keys, overwriting the given columns of any that exist."""
        self._write(connection, table, rows, "{column} = excluded.{column}")

    def add(self, connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]]) -> None:
        """Inserts rows of distinct keys, adding to the given columns of any that exist."""
        self._write(connection, table, rows, "{column} = {table}.{column} + excluded.{column}")

    def _write(
        self, connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]], change: str
    ) -> None:
        """The driver gets the rows as they are, since SQLAlchemy would take longer than the database."""
        if not rows:
            return
        statement = self._upsert(table, columns := tuple(rows[0]), change)
        if self.engine.name == "sqlite":
            connection.exec_driver_sql(statement, list(rows))
        else:
            connection.exec_driver_sql(statement, {name: [row[name] for row in rows] for name in columns})

    def _compile_upsert(self, table: sa.Table, columns: tuple[str, ...], change: str) -> str:
        """SQLite takes a row at a time, and PostgreSQL an array for each column, in binary."""
        dialect, keys = self.engine.dialect, [column.name for column in table.primary_key]
        quote = dialect.identifier_preparer.quote
        if self.engine.name == "sqlite":
            rows = f"VALUES ({', '.join(f':{name}' for name in columns)})"
        else:
            arrays = (f"%({name})b::{sa.ARRAY(table.c[name].type).compile(dialect)}" for name in columns)
            rows = f"SELECT * FROM unnest({', '.join(arrays)})"
        values = (quote(name) for name in columns if name not in keys)
        changes = ", ".join(change.format(table=table.name, column=name) for name in values)
        insert = f"INSERT INTO {table.name} ({', '.join(map(quote, columns))}) {rows}"
        return f"{insert} ON CONFLICT ({', '.join(keys)}) DO UPDATE SET {changes}"

    def delete_in_steps(self, key: sa.Column[Any], condition: sa.ColumnElement[bool]) -> int:
        """Deletes some rows at a time, so that other writers get a turn and the journal stays small."""
        deleted, rest = 0, condition
        while keys := self.column(sa.select(key).where(rest).order_by(key).limit(_DELETE_STEP)):
            with self.connect() as connection:
                deleted += connection.execute(key.table.delete().where(rest, key <= keys[-1])).rowcount
            rest = condition & (key > keys[-1])
            time.sleep(_DELETE_PAUSE_SECONDS * (len(keys) == _DELETE_STEP))
        return deleted

    def _migrate(self) -> None:
        with self.connect() as connection:
            versioned = sa.inspect(connection).has_table("alembic_version")
            revision = sa.text("SELECT version_num FROM alembic_version")
            if versioned and connection.scalar(revision) == REVISION:
                return
        # Alembic is slow to import, and nearly every start finds the schema current.
        from alembic import command, config, util

        settings = config.Config()
        settings.set_main_option("script_location", str(Path(__file__).parent / "migrations"))
        with _migrating, self.connect() as connection:
            sqlite_lock, postgres_lock = "BEGIN IMMEDIATE", f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})"
            connection.exec_driver_sql(sqlite_lock if self.engine.name == "sqlite" else postgres_lock)
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise Conflict("the database was written by a newer Sightrank; upgrade this one") from None
