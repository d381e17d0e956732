"""Feeding an encoder: inputs prepared in parallel, in batches of the sizes that it is warmed for."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from sightrank.arrays import Array
from sightrank.errors import SightrankError, Unavailable
from sightrank.graphs import usable_cores
from sightrank.progress import progress
from sightrank.storage.database import batched

T = TypeVar("T")
R = TypeVar("R")

_MAX_WORKERS = 16
# An interrupted run loses at most this many results.
_STORE_EVERY = 128


def ahead(function: Callable[[T], R], items: Iterable[T], depth: int) -> Iterator[R]:
    """`map`, on threads that stay at most `depth` items ahead of the reader."""
    waiting: deque[Future[R]] = deque()
    pool = ThreadPoolExecutor(min(usable_cores(), _MAX_WORKERS))
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > depth:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def padded(rows: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Stacks rows, repeating the last up to the smallest of `sizes` that holds them."""
    size = min((size for size in sizes if size >= len(rows)), default=len(rows))
    return np.stack([*rows, *[rows[-1]] * (size - len(rows))])


def encode_all(
    title: str,
    contents: Mapping[str, Callable[[], T]],
    prepare: Callable[[T], Array],
    encode: Callable[[Sequence[Array]], Iterable[R]],
    store: Callable[[dict[str, R]], None],
) -> dict[str, SightrankError]:
    """Loads, prepares, encodes and stores a little at a time. Returns what was wrong with the rest."""
    failures: dict[str, SightrankError] = {}

    def load(key: str) -> tuple[str, Array | None]:
        try:
            return key, prepare(contents[key]())
        except Unavailable:
            raise  # an outage says nothing about this content
        except SightrankError as error:
            # A copy, because the original's traceback keeps the file's bytes alive.
            failures[key] = type(error)(str(error), error.field)
            return key, None

    with progress(title, len(contents)) as advance:
        for chunk in batched(ahead(load, contents, _STORE_EVERY), _STORE_EVERY):
            if ready := {key: prepared for key, prepared in chunk if prepared is not None}:
                store(dict(zip(ready, encode(list(ready.values())), strict=True)))
            advance(len(chunk))
    return failures
