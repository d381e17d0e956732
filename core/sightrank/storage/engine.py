"""Opens SQLite or PostgreSQL from a URL, with timeouts and durable commits."""

import sqlite3
import time
from typing import Any

import sqlalchemy as sa

from sightrank.errors import Invalid

STUCK_SECONDS = 30


def create_engine(text: str) -> sa.Engine:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        raise Invalid("SIGHTRANK_DATABASE_URL is not a URL, such as postgresql://user@host/name") from None
    options: dict[str, Any] = {"hide_parameters": True, "pool_timeout": 5, "max_overflow": 20}
    if url.get_backend_name() == "sqlite":
        engine = sa.create_engine(url, connect_args={"timeout": STUCK_SECONDS}, **options)
        sa.event.listen(engine, "connect", _make_durable)
        return engine
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise Invalid("SIGHTRANK_DATABASE_URL must be a sqlite:// or postgresql:// URL")
    timeouts = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 10}
    try:
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg"), connect_args=timeouts, pool_pre_ping=True, **options
        )
    except ImportError:
        raise Invalid('PostgreSQL needs the "postgres" extra: pip install ".[postgres]"') from None


def _make_durable(connection: Any, _: object) -> None:
    connection.execute("PRAGMA synchronous=FULL")
    deadline = time.monotonic() + STUCK_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            # When several processes open a new file, SQLite refuses this without its usual wait.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
