"""Keeps background work from starving requests of the CPU and the interpreter lock."""

import os
import sys
import threading
import time
from collections.abc import Callable


def defer_to_scoring() -> None:
    """Lowers this thread's CPU priority. Only Linux gives threads priorities of their own."""
    if sys.platform == "linux":
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


class Pacer:
    """Background work calls `pause` between small steps. It sleeps only while requests are arriving."""

    def __init__(self) -> None:
        self.last_request = float("-inf")
        self._resumed = 0.0

    @property
    def busy(self) -> bool:
        return time.perf_counter() - self.last_request < 0.1

    @property
    def step(self) -> int:
        """How many ads to handle between pauses."""
        return 64 if self.busy else 512

    def pause(self) -> None:
        if self.busy:
            time.sleep(min(2 * (time.perf_counter() - self._resumed), 0.003))
        self._resumed = time.perf_counter()


class Throttle:
    """Lets repeated work take a share of a core, but never makes it rest for longer than a limit."""

    def __init__(self, share: float, longest_rest_seconds: float) -> None:
        self._share, self._longest_rest_seconds, self._rests_until = share, longest_rest_seconds, 0.0

    def run(self, work: Callable[[], None]) -> None:
        """Does nothing during a rest."""
        if time.monotonic() >= self._rests_until:
            started = time.thread_time()
            work()
            rest = (time.thread_time() - started) / self._share
            self._rests_until = time.monotonic() + min(rest, self._longest_rest_seconds)
