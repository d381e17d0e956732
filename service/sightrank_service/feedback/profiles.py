"""Reads stored profiles for scoring, from memory, Redis or the database, and never trusts a stale copy."""

import asyncio
import time
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from sightrank.errors import Unavailable
from sightrank.registry.model_card import ModelCard
from sightrank.storage.encodings import content_hash
from sightrank.storage.users import BUCKET_DIGITS, CachedProfile
from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.change_feed import ChangeFeed, Changes
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.runtime.thread_pool import ThreadPool

_GENERATION_BYTES, _GENERATION_SECONDS = 48 << 20, 300
_ENTRY_BYTES = 300


class _Copy(NamedTuple):
    """A profile as one model reads it, as JSON, which takes a tenth of the room."""

    bucket: int
    read_at: float
    model: str
    features: bytes | None


class Profiles:
    """Keeps when each bucket of users last changed, and ignores any copy that is older than that.

    Memory holds two generations of copies. The older is dropped whole when the newer is full or old.
    """

    def __init__(self, workspace: Workspace, feed: ChangeFeed, metrics: ServiceMetrics) -> None:
        self._users, self._feed, self._metrics = workspace.users, feed, metrics
        self._deadline_seconds = workspace.settings.profile_deadline_ms / 1000
        self._threads = ThreadPool("the profile", 4, 256, feed.database_answers)
        self._changed = np.full(16**BUCKET_DIGITS, time.time())
        self._newer: dict[str, _Copy] = {}
        self._older: dict[str, _Copy] = {}
        self._newer_bytes, self._newer_since = 0, time.monotonic()
        self._wanted: dict[str, float] = {}
        self._next_read: asyncio.Task[dict[str, CachedProfile]] | None = None
        self.in_use = self._users.any_profile()
        feed.subscribers.append(self._apply)

    def _apply(self, changes: Changes) -> None:
        if time.monotonic() > self._newer_since + _GENERATION_SECONDS:
            self._turn_over()
        if changes.topics is None:
            self._changed[:] = time.time()
        elif "users" in changes.topics:
            buckets = [*map(_bucket, self._users.changed(changes.after))]
            self._changed[buckets] = time.time()
        else:
            return
        self.in_use = self._users.any_profile()

    def _turn_over(self) -> None:
        self._older, self._newer = self._newer, {}
        self._newer_bytes, self._newer_since = 0, time.monotonic()

    def remembered(self, user_id: str, card: ModelCard) -> dict[str, Any] | None:
        """The stored features, which may be none, or None unless memory has a copy that is surely current."""
        copy = self._newer.get(user_id) or self._older.get(user_id)
        if not copy or copy.model != card.id or copy.read_at <= self._changed[copy.bucket]:
            return None
        return self._features(copy) if self._feed.database_answers() else None

    async def read(self, user_id: str, card: ModelCard) -> dict[str, Any] | None:
        """The stored features, or None if they were not read in time. A turn's requests share one read."""
        bucket = _bucket(sha256 := content_hash(user_id))
        self._wanted[sha256] = self._changed[bucket]
        self._next_read = self._next_read or asyncio.create_task(self._read_wanted())
        if not (profile := (await asyncio.shield(self._next_read)).get(sha256)):
            return None
        packed, declared = None, card.schema.features
        if (stored := profile.features) is not None:
            parsed = {n: declared[n].kind.parse_stored(v) if n in declared else v for n, v in stored.items()}
            packed = msgspec.json.encode(parsed)
        copy = self._newer[user_id] = _Copy(bucket, profile.read_at, card.id, packed)
        self._newer_bytes += _ENTRY_BYTES + len(packed or b"")
        if self._newer_bytes > _GENERATION_BYTES:
            self._turn_over()
        return self._features(copy)

    async def _read_wanted(self) -> dict[str, CachedProfile]:
        wanted, self._wanted, self._next_read = self._wanted, {}, None
        try:
            return await self._threads.run(partial(self._users.get_cached, wanted), self._deadline_seconds)
        except Unavailable:
            return {}

    def _features(self, copy: _Copy) -> dict[str, Any]:
        self._metrics.profiles("absent" if copy.features is None else "found").inc()
        return msgspec.json.decode(copy.features) if copy.features else {}


def _bucket(sha256: str) -> int:
    return int(sha256[:BUCKET_DIGITS], 16)
