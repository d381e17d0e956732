"""Counts each arm's requests while a canary runs, since those that show no ad leave no joined row."""

import time
from collections import Counter
from contextlib import suppress
from threading import Event, Lock

from sightrank.errors import Unavailable
from sightrank.storage.deployments import ArmKey, Deployments

_FLUSH_SECONDS = 0.25


class ArmCounter:
    def __init__(self, deployments: Deployments) -> None:
        self._deployments, self._lock = deployments, Lock()
        self._counts: Counter[ArmKey] = Counter()
        self._test, self._began = -1.0, 0.0

    def count(self, canary_since: float, is_canary: bool) -> None:
        if canary_since != self._test:
            self._test, self._began = canary_since, time.time()
        with self._lock:
            self._counts[ArmKey(canary_since, self._began, is_canary)] += 1

    def run(self, stop: Event) -> None:
        while not stop.wait(_FLUSH_SECONDS):
            self.flush()
        self.flush()

    def flush(self) -> None:
        """Counts that the database does not take wait for the next time."""
        with self._lock:
            counts = self._counts.copy()
        with suppress(Unavailable):
            if counts:
                self._deployments.count_requests(counts)
            with self._lock:
                self._counts -= counts
