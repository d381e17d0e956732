"""Thumbnails. Each is drawn once, when it is first asked for, and stored beside its picture."""

import asyncio
from contextlib import suppress
from functools import partial

from sightrank.encoders import pictures
from sightrank.errors import NotFound, Unavailable
from sightrank.storage.creatives import Creatives
from sightrank_service.runtime.thread_pool import ThreadPool

_SIZE = 320
_DRAW_SECONDS = 60


class Thumbnails:
    """They have threads of their own, so that a large picture never delays a write."""

    def __init__(self, creatives: Creatives) -> None:
        self._creatives = creatives
        self._threads = ThreadPool("thumbnail", 4, 256)
        self._under_way: dict[str, asyncio.Task[bytes]] = {}

    async def of(self, sha256: str) -> bytes:
        """A picture's small JPEG. Those who ask at the same time share the work."""
        if not (task := self._under_way.get(sha256)):
            work = self._threads.run(partial(self._read_or_draw, sha256), _DRAW_SECONDS)
            task = self._under_way[sha256] = asyncio.create_task(work)
            task.add_done_callback(lambda _: self._under_way.pop(sha256))
        return await asyncio.shield(task)

    def _read_or_draw(self, sha256: str) -> bytes:
        with suppress(NotFound):
            return self._creatives.read_thumbnail(sha256)
        jpeg = pictures.thumbnail(self._creatives.read(sha256), _SIZE)
        with suppress(Unavailable):  # a full or read-only store only costs another drawing
            self._creatives.put_thumbnail(sha256, jpeg)
        return jpeg
