"""Users' stored request features, and the tombstones of users who were deleted."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from sightrank.storage import schema
from sightrank.storage.cache import Cache
from sightrank.storage.database import Database, as_json, rows_in
from sightrank.storage.encodings import content_hash

_table = schema.users
_PROFILES = sa.select(_table.c.sha256, _table.c.features).where(_table.c.features.is_not(None))
_CACHE_SECONDS = 600

AddClick = Callable[[dict[str, Any], str], None]
"""Changes a profile in place, for a click on the given ad."""


class _Cached(msgspec.Struct, array_like=True):
    read_at: float
    features: dict[str, Any] | None


class Users:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    def get(self, user_id: str) -> dict[str, Any] | None:
        rows = self._database.rows(_PROFILES.where(_table.c.sha256 == content_hash(user_id)))
        return msgspec.json.decode(rows[0].features, type=dict) if rows else None

    def get_cached(self, user_id: str, read_after: float) -> dict[str, Any] | None:
        """Takes Redis's copy only if it was read from the database after the given time."""
        key = _cache_key(content_hash(user_id))
        try:
            if (entry := msgspec.json.decode(self._cache.get(key) or b"", type=_Cached)).read_at > read_after:
                return entry.features
        except msgspec.DecodeError:
            pass
        entry = _Cached(time.time(), self.get(user_id))
        self._cache.put({key: msgspec.json.encode(entry)}, _CACHE_SECONDS)
        return entry.features

    def put(self, user_id: str, features: Mapping[str, Any]) -> None:
        self._store(user_id, {"features": as_json(features)})

    def erase(self, user_id: str) -> None:
        self._store(user_id, {"features": None, "erased": time.time()})

    def _store(self, user_id: str, values: dict[str, Any]) -> None:
        sha256 = content_hash(user_id)
        with self._database.change("users") as (connection, change):
            self._database.replace(connection, _table, [values | {"sha256": sha256, "change": change}])
        self._cache.delete(_cache_key(sha256))

    def add_clicks(
        self, connection: sa.Connection, change: int, clicks: Sequence[tuple[str, str]], add_click: AddClick
    ) -> None:
        """Applies `(user, ad)` clicks to the profiles of the users who have one."""
        hashed = [(content_hash(user_id), ad_id) for user_id, ad_id in clicks]
        stored = rows_in(connection, _PROFILES, _table.c.sha256, (sha256 for sha256, _ in hashed))
        profiles = {sha256: msgspec.json.decode(features) for sha256, features in stored}
        for sha256, ad_id in hashed:
            if sha256 in profiles:
                add_click(profiles[sha256], ad_id)
        rows = [{"sha256": key, "features": as_json(p), "change": change} for key, p in profiles.items()]
        self._database.replace(connection, _table, rows)

    def any_profile(self) -> bool:
        return bool(self._database.rows(_PROFILES.limit(1)))

    def changed(self, after: int) -> list[str]:
        return self._database.column(sa.select(_table.c.sha256).where(_table.c.change > after))

    def erased(self) -> dict[str, float]:
        """By hash, the time up to which a deleted user's rows are left out: for ever, unless they return."""
        rows = self._database.rows(_table.select().where(_table.c.erased.is_not(None)))
        return {row.sha256: math.inf if row.features is None else row.erased for row in rows}


def _cache_key(sha256: str) -> str:
    return f"profile:1:{sha256}"
