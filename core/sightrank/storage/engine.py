"""Opens SQLite or PostgreSQL from a URL, with timeouts and durable commits."""

import re
import sqlite3
import time
from typing import Any

import sqlalchemy as sa

from sightrank.errors import Invalid

STUCK_SECONDS = 30

_POOL: dict[str, Any] = {"hide_parameters": True, "pool_timeout": 5, "max_overflow": 20}
_POSTGRES_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "10000", "keepalives_idle": "10"}
_SEVERAL_HOSTS = re.compile(r"postgres(?:ql)?(?:\+\w+)?://((?:[^@]*@)?[^@/?]*,[^@/?]*(?:[/?][^@]*)?)")
_NOT_A_URL = "SIGHTRANK_DATABASE_URL is not a URL, such as postgresql://user@host/name"


def create_engine(text: str) -> sa.Engine:
    try:
        url = _parsed(text)
        if url.get_backend_name() in ("postgresql", "postgres"):
            return _postgres(url)
    except (sa.exc.ArgumentError, ValueError):
        raise Invalid(_NOT_A_URL) from None
    except ImportError:
        raise Invalid('PostgreSQL needs the "postgres" extra: pip install ".[postgres]"') from None
    if url.get_backend_name() != "sqlite":
        raise Invalid("SIGHTRANK_DATABASE_URL must be a sqlite:// or postgresql:// URL")
    engine = sa.create_engine(url, connect_args={"timeout": STUCK_SECONDS}, **_POOL)
    sa.event.listen(engine, "connect", _make_durable)
    return engine


def _parsed(text: str) -> sa.URL:
    """SQLAlchemy cannot read `host:port,host:port`, so libpq reads such a URL."""
    if not (several := _SEVERAL_HOSTS.fullmatch(text)):
        return sa.make_url(text)
    import psycopg

    try:
        options = psycopg.conninfo.conninfo_to_dict(f"postgresql://{several[1]}")
    except psycopg.Error:  # its message may quote the password
        raise Invalid(_NOT_A_URL) from None
    password = str(options.pop("password", "")) or None
    query = {"target_session_attrs": "read-write"} | {name: str(value) for name, value in options.items()}
    return sa.URL.create("postgresql", password=password, query=query)


def _postgres(url: sa.URL) -> sa.Engine:
    """What the URL says wins. No statement is prepared, since a pooler may send it to another session."""
    url = url.set(drivername="postgresql+psycopg", query=_POSTGRES_DEFAULTS | dict(url.query))
    return sa.create_engine(url, connect_args={"prepare_threshold": None}, pool_pre_ping=True, **_POOL)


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
