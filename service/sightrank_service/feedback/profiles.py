"""Reads stored profiles for scoring, through Redis, without ever trusting a stale copy."""

import time
from typing import Any

import numpy as np

from sightrank.storage.encodings import content_hash
from sightrank.storage.users import Users

_BUCKET_DIGITS = 4


class Profiles:
    """For each bucket of users it keeps when one last changed; a copy read before then is passed over."""

    def __init__(self, users: Users) -> None:
        self._users = users
        self._changed = np.zeros(16**_BUCKET_DIGITS)
        self.in_use = False

    def reset(self) -> None:
        self.in_use = self._users.any_profile()
        self._changed[:] = time.time()

    def notice(self, after: int) -> None:
        buckets = [_bucket(sha256) for sha256 in self._users.changed(after)]
        self._changed[buckets] = time.time()
        self.in_use = self._users.any_profile()

    def read(self, user_id: str) -> dict[str, Any] | None:
        return self._users.get_cached(user_id, read_after=self._changed[_bucket(content_hash(user_id))])


def _bucket(sha256: str) -> int:
    return int(sha256[:_BUCKET_DIGITS], 16)
