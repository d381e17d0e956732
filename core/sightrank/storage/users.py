"""Users' stored request features, and the tombstones of users who were deleted."""

import math
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from sightrank.storage import schema
from sightrank.storage.cache import Cache
from sightrank.storage.database import Database, as_json, rows_in
from sightrank.storage.encodings import content_hash

BUCKET_DIGITS = 4
"""Scorers track changes to profiles by this many digits of a user's hash."""

_table, _erased = schema.users, schema.erased_users
_HAS_PROFILE = _table.c.features.is_not(None)
_PROFILES = sa.select(_table.c.sha256, _table.c.features).where(_HAS_PROFILE)
# All in one row, since a driver gives up the GIL at each row, and a busy scorer is slow to hand it back.
_PROFILE_LINES = sa.select(sa.func.aggregate_strings(_table.c.sha256 + " " + _table.c.features, "\n"))
_CACHE_SECONDS = 600


class StoredProfile(msgspec.Struct):
    """`clicks` has a key and a time for the latest clicks. The last `placed` came after the features did.

    `erased` is when its user was last deleted, or 0.
    """

    features: dict[str, Any]
    clicks: list[tuple[str, float]]
    placed: int
    erased: float = 0.0


class Erasures(NamedTuple):
    """By salted hash, the time up to which a deleted user's rows go: for ever, unless they return."""

    salt: str
    times: dict[str, float]
    last_change: int

    def until(self, user_id: str) -> float:
        return self.times.get(_salted(self.salt, content_hash(user_id)), -math.inf)


class CachedProfile(msgspec.Struct, array_like=True):
    read_at: float
    features: dict[str, Any] | None


class Users:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    @cached_property
    def salt(self) -> str:
        return str(self._database.column(sa.select(schema.state.c.salt))[0])

    def get(self, user_id: str) -> dict[str, Any] | None:
        rows = self._database.rows(_PROFILES.where(_table.c.sha256 == content_hash(user_id)))
        return msgspec.json.decode(rows[0].features, type=dict) if rows else None

    def get_cached(self, read_after: Mapping[str, float]) -> dict[str, CachedProfile]:
        """Profiles by user hash. Redis's copy counts only if the database gave it after the given time."""
        found = {}
        for sha256, copy in zip(
            read_after, self._cache.get_many([*map(_cache_key, read_after)]), strict=True
        ):
            with suppress(msgspec.DecodeError):
                if (
                    copy
                    and (entry := msgspec.json.decode(copy, type=CachedProfile)).read_at > read_after[sha256]
                ):
                    found[sha256] = entry
        if missing := read_after.keys() - found.keys():
            now = time.time()
            with self._database.connect() as connection:
                texts = [
                    text for (text,) in rows_in(connection, _PROFILE_LINES, _table.c.sha256, missing) if text
                ]
            stored = dict(line.split(" ", 1) for text in texts for line in text.split("\n"))
            fresh = {
                sha256: CachedProfile(now, msgspec.json.decode(stored.get(sha256, "null")))
                for sha256 in missing
            }
            self._cache.put(
                {_cache_key(key): msgspec.json.encode(each) for key, each in fresh.items()}, _CACHE_SECONDS
            )
            found |= fresh
        return found

    def put(self, user_id: str, features: Mapping[str, Any]) -> None:
        sha256 = content_hash(user_id)
        has_returned = _erased.update().where(_erased.c.sha256 == _salted(self.salt, sha256))
        with self._database.change("users") as (connection, change):
            row = {"sha256": sha256, "features": as_json(features), "placed": 0, "change": change}
            self._database.replace(connection, _table, [row])
            connection.execute(has_returned.values(returned=True))
        self._cache.delete(_cache_key(sha256))

    def erase(self, user_id: str) -> None:
        sha256 = content_hash(user_id)
        tombstone = {"sha256": _salted(self.salt, sha256), "erased": time.time(), "returned": False}
        with self._database.change("users") as (connection, change):
            connection.execute(_table.delete().where(_table.c.sha256 == sha256))
            self._database.replace(connection, _erased, [tombstone | {"change": change}])
            # A row for the user's whole bucket tells scorers of the change without naming anyone.
            self._database.replace(connection, _table, [{"sha256": sha256[:BUCKET_DIGITS], "change": change}])
        self._cache.delete(_cache_key(sha256))

    def edit(self, hashes: Collection[str], edit: Callable[[str, StoredProfile], None]) -> bool:
        """Lets `edit` change the profiles of those of these users who have one. Returns whether any has."""
        query = sa.select(_table.c.sha256, _table.c.features, _table.c.clicks, _table.c.placed).where(
            _HAS_PROFILE
        )
        salt = self.salt
        with self._database.connect() as connection:
            found = [row.sha256 for row in rows_in(connection, _PROFILES, _table.c.sha256, hashes)]
            tombstones = rows_in(
                connection, _erased.select(), _erased.c.sha256, (_salted(salt, each) for each in found)
            )
        if not found:
            return False
        erased = {row.sha256: row.erased for row in tombstones}
        with self._database.change("users") as (connection, change):
            rows = []
            for sha256, features, clicks, placed in rows_in(connection, query, _table.c.sha256, found):
                profile = StoredProfile(
                    msgspec.json.decode(features), msgspec.json.decode(clicks or "[]"), placed or 0
                )
                profile.erased = erased.get(_salted(salt, sha256), 0.0)
                edit(sha256, profile)
                edited = {"features": as_json(profile.features), "clicks": as_json(profile.clicks)}
                rows.append(edited | {"sha256": sha256, "placed": profile.placed, "change": change})
            self._database.replace(connection, _table, rows)
        return True

    def any_profile(self) -> bool:
        return bool(self._database.rows(_PROFILES.limit(1)))

    def changed(self, after: int) -> list[str]:
        return self._database.column(sa.select(_table.c.sha256).where(_table.c.change > after))

    def erasures(self, after: int = -1) -> Erasures:
        """The users who were deleted after that change."""
        self.adopt_released()
        rows = self._database.rows(_erased.select().where(_erased.c.change > after))
        times = {row.sha256: row.erased if row.returned else math.inf for row in rows}
        return Erasures(self.salt, times, max((row.change for row in rows), default=after))

    def adopt_released(self) -> None:
        """Salts the tombstones that 0.1.0 wrote."""
        is_erased, salt = _table.c.erased.is_not(None), self.salt
        if not self._database.rows(sa.select(_table.c.sha256).where(is_erased).limit(1)):
            return
        with self._database.change("users") as (connection, change):
            tombstones = [
                {"sha256": _salted(salt, row.sha256), "erased": row.erased, "change": change}
                | {"returned": row.features is not None}
                for row in connection.execute(_table.select().where(is_erased))
            ]
            self._database.replace(connection, _erased, tombstones)
            connection.execute(_table.delete().where(is_erased, ~_HAS_PROFILE))
            connection.execute(_table.update().where(is_erased).values(erased=None))


def _salted(salt: str, sha256: str) -> str:
    return content_hash(salt + sha256)


def _cache_key(sha256: str) -> str:
    return f"profile:1:{sha256}"
