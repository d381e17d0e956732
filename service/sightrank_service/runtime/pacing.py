"""Keeps background work from starving requests of the CPU and the interpreter lock."""

import os
import sys
import threading
import time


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
