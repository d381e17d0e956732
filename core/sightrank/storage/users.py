"""Users' stored request features, and the tombstones of users who were deleted."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from sightrank.features.feature_map import lenient
from sightrank.parallel import batched
from sightrank.storage import schema
from sightrank.storage.cache import Cache
from sightrank.storage.database import Database
from sightrank.storage.encodings import content_hash

_table = schema.users
_CACHE_SECONDS = 600


class _Cached(msgspec.Struct, array_like=True):
    read_at: float
    features: dict[str, Any] | None


class Users:
    def __init__(self, database: Database, cache: Cache) -> None:
        self._database = database
        self._cache = cache

    def get(self, user_id: str) -> dict[str, Any] | None:
        rows = self._database.rows(
            sa.select(_table.c.features).where(_table.c.sha256 == content_hash(user_id))
        )
        return msgspec.json.decode(rows[0].features, type=dict) if rows and rows[0].features else None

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
        self._store(user_id, {"features": msgspec.json.encode(features).decode()})

    def erase(self, user_id: str) -> None:
        self._store(user_id, {"features": None, "erased": time.time()})

    def _store(self, user_id: str, values: dict[str, Any]) -> None:
        sha256 = content_hash(user_id)
        with self._database.change("users") as (connection, change):
            self._database.replace(connection, _table, [values | {"sha256": sha256, "change": change}])
        self._cache.delete(_cache_key(sha256))

    def append_clicks(
        self,
        connection: sa.Connection,
        change: int,
        clicks: Sequence[tuple[str, str]],
        lengths: Mapping[str, int],
    ) -> None:
        """Adds `(user, ad)` clicks to the named histories of the users who have a profile."""
        hashed = [(content_hash(user_id), ad_id) for user_id, ad_id in clicks]
        query = sa.select(_table.c.sha256, _table.c.features).where(_table.c.features.is_not(None))
        profiles = {
            sha256: msgspec.json.decode(features)
            for batch in batched({sha256 for sha256, _ in hashed})
            for sha256, features in connection.execute(query.where(_table.c.sha256.in_(batch)))
        }
        for sha256, ad_id in hashed:
            for name, length in lengths.items() if sha256 in profiles else ():
                history = lenient("ads", profiles[sha256].get(name))
                profiles[sha256][name] = [*(history if isinstance(history, list) else []), ad_id][-length:]
        rows = [
            {"sha256": sha256, "features": msgspec.json.encode(features).decode(), "change": change}
            for sha256, features in profiles.items()
        ]
        self._database.replace(connection, _table, rows)

    def any_profile(self) -> bool:
        return bool(
            self._database.rows(sa.select(_table.c.sha256).where(_table.c.features.is_not(None)).limit(1))
        )

    def changed(self, after: int) -> list[str]:
        return [
            row.sha256
            for row in self._database.rows(sa.select(_table.c.sha256).where(_table.c.change > after))
        ]

    def erased(self) -> dict[str, float]:
        """Until when each deleted user's rows are barred, by hash: for good, unless they return."""
        rows = self._database.rows(_table.select().where(_table.c.erased.is_not(None)))
        return {row.sha256: math.inf if row.features is None else row.erased for row in rows}


def _cache_key(sha256: str) -> str:
    return f"profile:1:{sha256}"
