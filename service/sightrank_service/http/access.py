"""Who may do what. It is all decided from the headers, before a body is read."""

import asyncio
import time

from sightrank.errors import Forbidden, RateLimited, Unauthorized
from sightrank.storage.encodings import content_hash
from sightrank.storage.keys import Key, Scope
from sightrank_service.runtime.change_feed import ChangeFeed

_FRESH_KEY_SECONDS = 0.5
_BURST_SECONDS = 2


class Access:
    def __init__(self, feed: ChangeFeed, uploads_per_second: float) -> None:
        self._feed = feed
        self._rate = uploads_per_second
        self._due: dict[str, float] = {}

    def known_key(self, authorization: bytes) -> Key | None:
        scheme, _, secret = authorization.partition(b" ")
        return (
            self._feed.config.keys.get(content_hash(secret.strip())) if scheme.lower() == b"bearer" else None
        )

    async def fresh_key(self, authorization: bytes) -> Key | None:
        """Waits for one sync with the database, since an unknown key may have been made a moment ago."""
        asked = time.monotonic()
        if b" sr_" in authorization and self._feed.database_answers():
            self._feed.wake.set()
            while self._feed.synced_at < asked and time.monotonic() < asked + _FRESH_KEY_SECONDS:
                await asyncio.sleep(0.005)
        return self.known_key(authorization)

    def count_upload(self, key: Key) -> None:
        now = time.monotonic()
        due = max(self._due.get(key.id, now), now)
        if due - now >= _BURST_SECONDS:
            raise RateLimited(f"this key may upload {self._rate:g} ads a second")
        self._due[key.id] = due + 1 / self._rate


def permit(key: Key | None, needed: Scope | None) -> Key:
    if key is None or key.revoked:
        raise Unauthorized("send a valid key, as `Authorization: Bearer KEY`", "Authorization")
    if needed and key.scope != needed and key.scope != "admin":
        raise Forbidden(f"this key has scope {key.scope}, and this route needs {needed}", "Authorization")
    return key
