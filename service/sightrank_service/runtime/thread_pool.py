"""Runs blocking work off the event loop, with a bound on how much waits and for how long."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Semaphore
from typing import Any, TypeVar

from sightrank.errors import Unavailable
from sightrank.storage.database import abandoned

T = TypeVar("T")

_CHECK_SECONDS = 0.25


class ThreadPool:
    def __init__(
        self, name: str, threads: int, max_waiting: int, healthy: Callable[[], bool] = lambda: True
    ) -> None:
        self._name, self._healthy = name, healthy
        self._executor, self._room = ThreadPoolExecutor(threads, name), Semaphore(max_waiting)

    async def run(self, job: Callable[[], T], timeout_seconds: float) -> T:
        """Once this gives up, a job that has not started is skipped, and one that has cannot commit."""
        if not self._healthy():
            raise Unavailable("the database is not answering")
        if not self._room.acquire(blocking=False):
            raise Unavailable(f"too much {self._name} work is waiting")
        given_up, deadline = False, time.monotonic() + timeout_seconds

        def work() -> Any:
            self._room.release()
            abandoned.set(lambda: given_up)
            return None if given_up else job()

        # The shield keeps a job that is given up in the queue, where it must still release its room.
        result: asyncio.Future[T] = asyncio.shield(asyncio.wrap_future(self._executor.submit(work)))
        try:
            while (left := deadline - time.monotonic()) > 0:
                await asyncio.wait([result], timeout=min(left, _CHECK_SECONDS))
                if result.done():
                    return result.result()
                if not self._healthy():
                    raise Unavailable("the database is not answering")
            raise Unavailable(f"{self._name} did not finish within {timeout_seconds:g} s")
        finally:
            given_up = True
            result.cancel()
