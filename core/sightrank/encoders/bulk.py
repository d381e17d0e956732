"""Feeding an encoder: inputs prepared in parallel, in batches of the sizes that it is warmed for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from sightrank.arrays import Array
from sightrank.encoders.runtime import TextEncoder, open_encoder
from sightrank.errors import SightrankError, Unavailable
from sightrank.parallel import batched, prefetch
from sightrank.progress import progress
from sightrank.storage.workspace import Workspace

T = TypeVar("T")
R = TypeVar("R")

# An interrupted run loses at most this many results.
_STORE_EVERY = 128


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
        for chunk in batched(prefetch(load, contents, _STORE_EVERY), _STORE_EVERY):
            if ready := {key: prepared for key, prepared in chunk if prepared is not None}:
                store(dict(zip(ready, encode(list(ready.values())), strict=True)))
            advance(len(chunk))
    return failures


def encode_missing(
    workspace: Workspace, bundle_id: str, contents: Mapping[str, Callable[[], bytes | str]]
) -> dict[str, SightrankError]:
    """Stores an encoding for each content hash that lacks one. Returns the failures, by hash."""
    missing: dict[str, Callable[[], bytes | str]] = {}
    for hashes in batched(contents):
        stored = workspace.encodings.find(bundle_id, hashes)
        missing |= {sha256: contents[sha256] for sha256 in hashes if sha256 not in stored}
    if not missing:
        return {}
    encoder = open_encoder(workspace, bundle_id)
    title = f"Encoding {'texts' if isinstance(encoder, TextEncoder) else 'pictures'} ({encoder.device})"
    store = partial(workspace.encodings.put, bundle_id)
    return encode_all(title, missing, encoder.prepare, encoder.encode, store)
