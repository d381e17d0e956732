"""Runs blocking work off the event loop, with a bound on how much waits and for how long."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

from sightrank.errors import Unavailable
from sightrank.storage.database import abandoned

T = TypeVar("T")

_CHECK_SECONDS = 0.25


class ThreadPool:
    """Unlike the standard executor's, these threads never hold up an exit by hanging on a dead store."""

    def __init__(
        self, name: str, threads: int, max_waiting: int, healthy: Callable[[], bool] = lambda: True
    ) -> None:
        self._name = name
        self._max_waiting = max_waiting
        self._healthy = healthy
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        for _ in range(threads):
            Thread(target=self._work, name=name, daemon=True).start()

    def _work(self) -> None:
        while True:
            future, job = self._jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)
            del future, job

    async def run(self, job: Callable[[], T], timeout_seconds: float) -> T:
        if not self._healthy():
            raise Unavailable("the database is not answering")
        if self._jobs.qsize() >= self._max_waiting:
            raise Unavailable(f"too much {self._name} work is waiting")
        future: Future[T] = Future()
        waited, deadline = asyncio.wrap_future(future), time.monotonic() + timeout_seconds
        context = Context()
        context.run(abandoned.set, waited.cancelled)
        self._jobs.put((future, partial(context.run, job)))
        try:
            while (left := deadline - time.monotonic()) > 0:
                await asyncio.wait([waited], timeout=min(left, _CHECK_SECONDS))
                if waited.done():
                    return waited.result()
                if not self._healthy():
                    raise Unavailable("the database is not answering")
            raise Unavailable(f"{self._name} did not finish within {timeout_seconds:g} s")
        finally:
            waited.cancel()
