"""Sends requests on a fixed schedule, whether or not the earlier ones have been answered."""

import os
import re
import select
import socket
import time
from collections import Counter
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from benchmarks.harness import DRIVER_CORE, pinned

_LENGTH = re.compile(rb"content-length: (\d+)")


class Arrivals(NamedTuple):
    """Milliseconds from each request's scheduled send to the end of its answer, and its status."""

    latencies: np.ndarray
    statuses: np.ndarray

    def p99(self, status=200):
        return float(np.percentile(self.latencies[self.statuses == status], 99))

    @property
    def counts(self):
        return dict(Counter(self.statuses.tolist()))


@contextmanager
def _punctual():
    """As root, goes ahead of whatever shares this core, whose turns would otherwise count as latency."""
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def at_rate(port, requests, per_second, seconds, connections=256, until=lambda: False):
    total = int(per_second * seconds)
    latencies, statuses = np.zeros(total), np.zeros(total, int)
    sockets = {}
    for _ in range(connections):
        connection = socket.create_connection(("127.0.0.1", port))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sockets[connection.fileno()] = connection
    with pinned(DRIVER_CORE), _punctual(), select.epoll() as poll:
        for number in sockets:
            poll.register(number, select.EPOLLIN)
        idle, waiting, missing, sent = list(sockets), {}, {}, 0
        started = time.perf_counter() + 0.2
        while sent < total or waiting:
            now = time.perf_counter()
            assert now < started + seconds + 30, "the server stopped answering"
            total = sent if until() else total
            while sent < total and idle and started + sent / per_second <= now:
                waiting[number := idle.pop()] = sent
                sockets[number].sendall(requests[sent % len(requests)])
                sent += 1
            # epoll's timeout is in whole milliseconds, and select's is not.
            select.select(
                [poll], [], [], max(started + sent / per_second - now, 0) if idle and sent < total else 0.01
            )
            for number, _ in poll.poll(0):
                chunk, request = sockets[number].recv(1 << 18), waiting[number]
                if number not in missing:
                    statuses[request] = int(chunk[9:12])
                    missing[number] = chunk.index(b"\r\n\r\n") + 4 + int(_LENGTH.search(chunk)[1])
                missing[number] -= len(chunk)
                if not missing[number]:
                    latencies[request] = 1e3 * (time.perf_counter() - started - request / per_second)
                    del missing[number], waiting[number]
                    idle.append(number)
    for connection in sockets.values():
        connection.close()
    return Arrivals(latencies[:total], statuses[:total])
