"""Redis, as a cache and to announce changes. Without it, or while it fails, every read is a miss."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from threading import Event
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from sightrank.errors import Invalid

_CHANNEL = "sightrank:changes"
_TIMEOUT_SECONDS = 0.2
_REST_SECONDS = 2.0

log = logging.getLogger(__name__)


class Cache:
    def __init__(self, url: str | None) -> None:
        self._url = url
        self._client = self._connect() if url else None
        self._resting_until = 0.0
        self.failing = False

    def _connect(self) -> redis.Redis:
        try:
            client = redis.Redis.from_url(
                str(self._url),
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),
                max_connections=256,
            )
            pool = client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # rejects unknown options, without connecting
            return client
        except (ValueError, TypeError):
            raise Invalid("SIGHTRANK_REDIS_URL must look like redis://host:port/0 or rediss://...") from None

    def _attempt(self, command: Callable[[redis.Redis], Any]) -> Any:
        """Runs a command. After a failure it skips Redis for a while, so a hung server costs one timeout."""
        if self._client is None or time.monotonic() < self._resting_until:
            return None
        try:
            result = command(self._client)
        except redis.RedisError as error:
            self._resting_until = time.monotonic() + _REST_SECONDS
            if not self.failing:
                log.warning("Redis is failing (%s); continuing without it", type(error).__name__)
            self.failing = True
            return None
        self.failing = False
        return result

    def get_many(self, keys: Sequence[str]) -> list[bytes | None]:
        found = self._attempt(lambda client: client.mget([f"sightrank:{key}" for key in keys]))
        return found or [None] * len(keys)

    def put(self, entries: Mapping[str, bytes], seconds: int) -> None:
        def write(client: redis.Redis) -> None:
            with client.pipeline(transaction=False) as pipeline:
                for key, value in entries.items():
                    pipeline.set(f"sightrank:{key}", value, ex=seconds)
                pipeline.execute()

        self._attempt(write)

    def delete(self, key: str) -> None:
        self._attempt(lambda client: client.delete(f"sightrank:{key}"))

    def notify(self) -> None:
        """Tells every scorer that the database may have changed."""
        self._attempt(lambda client: client.publish(_CHANNEL, b""))

    def listen(self, on_change: Callable[[], None], stop: Event) -> None:
        """Blocks until `stop`, on a connection of its own. It also keeps `failing` current."""
        while self._url and not stop.is_set():
            with suppress(redis.RedisError), self._connect() as client, client.pubsub() as channel:
                channel.subscribe(_CHANNEL)
                while not stop.is_set():
                    if channel.get_message(timeout=1):
                        on_change()
                    else:
                        self._attempt(redis.Redis.ping)
            self._attempt(redis.Redis.ping)
            stop.wait(_REST_SECONDS)
