"""Splitting work into batches, and running it ahead on threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 16


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def batched(items: Iterable[T], size: int = 2_000) -> Iterator[list[T]]:
    """Splits work into lists that fit one statement's parameters."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def in_runs(items: Iterable[T], size_of: Callable[[T], int], size: int) -> Iterator[list[T]]:
    """Splits work into lists, each of which ends with the item that brings it up to `size`."""
    run, total = [], 0
    for item in items:
        run.append(item)
        if (total := total + size_of(item)) >= size:
            yield run
            run, total = [], 0
    if run:
        yield run


def prefetch(function: Callable[[T], R], items: Iterable[T], depth: int, threads: int = 0) -> Iterator[R]:
    """`map`, on threads that stay at most `depth` items ahead of the reader. By default one a core."""
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(threads or min(usable_cores(), _MAX_THREADS))
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def overlapped(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map`, for calls that mostly wait on the file store, and so need no core each."""
    return prefetch(function, items, _MAX_THREADS, _MAX_THREADS)
