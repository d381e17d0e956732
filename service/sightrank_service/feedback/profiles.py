"""Reads stored profiles for scoring, through Redis, without ever trusting a stale copy."""

import time
from functools import partial
from typing import Any

import numpy as np

from sightrank.errors import Unavailable
from sightrank.storage.encodings import content_hash
from sightrank.storage.users import BUCKET_DIGITS
from sightrank.storage.workspace import Workspace
from sightrank_service.runtime.change_feed import ChangeFeed, Changes
from sightrank_service.runtime.metrics import ServiceMetrics
from sightrank_service.runtime.thread_pool import ThreadPool


class Profiles:
    """Keeps when each bucket of users last changed, and ignores a copy in Redis that is older than that."""

    def __init__(self, workspace: Workspace, feed: ChangeFeed, metrics: ServiceMetrics) -> None:
        self._users, self._metrics = workspace.users, metrics
        self._deadline_seconds = workspace.settings.profile_deadline_ms / 1000
        self._threads = ThreadPool("the profile", 4, 256, feed.database_answers)
        self._changed = np.full(16**BUCKET_DIGITS, time.time())
        self.in_use = self._users.any_profile()
        feed.subscribers.append(self._apply)

    def _apply(self, changes: Changes) -> None:
        if changes.topics is None:
            self._changed[:] = time.time()
        elif "users" in changes.topics:
            buckets = [*map(_bucket, self._users.changed(changes.after))]
            self._changed[buckets] = time.time()
        else:
            return
        self.in_use = self._users.any_profile()

    async def read(self, user_id: str) -> dict[str, Any] | None:
        """The stored features, which may be none, or None if they could not be read in time."""
        read = partial(self._users.get_cached, user_id, self._changed[_bucket(content_hash(user_id))])
        try:
            profile = await self._threads.run(read, self._deadline_seconds)
        except Unavailable:
            self._metrics.profiles("unavailable").inc()
            return None
        self._metrics.profiles("absent" if profile is None else "found").inc()
        return profile or {}


def _bucket(sha256: str) -> int:
    return int(sha256[:BUCKET_DIGITS], 16)
