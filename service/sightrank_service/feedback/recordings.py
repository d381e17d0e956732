"""Recorded requests: short files of what was scored, which request IDs point into."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, Generic, TypeVar

import msgspec
import structlog

from sightrank.errors import NotFound
from sightrank.parallel import overlapped
from sightrank.storage.files import Files
from sightrank_service.feedback.request_ids import HOUR_DIGITS

Features = TypeVar("Features")
"""A scorer writes dictionaries. A joiner reads them as `Raw`, and passes them on undecoded."""

FOLDER = "requests"

_HEADER = b"sightrank requests 2\n"
_READABLE = (b"sightrank requests 1\n", _HEADER)
_CACHED_SEGMENTS = 96
_encode = msgspec.msgpack.Encoder().encode


class Recording(msgspec.Struct, Generic[Features], array_like=True, gc=False):
    """A request as it was served. It has only the ranked ads, in order, since no other can be shown.

    `model_pctr` and `bids` are doubles. `factors` are the live corrections, as floats, if there were any.
    """

    time: float
    model: str
    catalogue_version: int
    user_id: str | None
    features: Features
    ad_ids: list[str]
    model_pctr: bytes
    bids: bytes
    cpm_ranks: list[int]
    candidate_features: list[Features] | None
    factors: bytes = b""


def segment_key(segment: str) -> str:
    return f"{FOLDER}/{segment[:HOUR_DIGITS]}/{segment}"


def encode_recording(recording: Recording[Any]) -> bytes:
    try:
        return _encode(recording)
    except OverflowError:
        return _encode(_with_long_numbers_as_text(msgspec.structs.astuple(recording)))


def _with_long_numbers_as_text(value: Any) -> Any:
    """Turns integers that MessagePack cannot hold into text, which gives the same token."""
    if isinstance(value, dict):
        return {name: _with_long_numbers_as_text(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_with_long_numbers_as_text, value)]
    return str(value) if isinstance(value, int) and value.bit_length() > 63 else value


def pack(records: Sequence[bytes]) -> bytes:
    """Makes a segment's content: the header, and the encoded recordings as one MessagePack array."""
    return b"".join([_HEADER, b"\xdd", len(records).to_bytes(4), *records])


class RecordingReader:
    """Reads segments several at a time, and keeps the latest, since a page's impressions arrive apart."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._read = lru_cache(_CACHED_SEGMENTS)(self._read_uncached)

    def find(self, request_ids: Collection[str]) -> Iterator[tuple[str, Recording[msgspec.Raw] | None]]:
        """Each request's record, or None if its segment lacks it. It skips segments that are missing."""
        places: dict[str, list[str]] = {}
        for request_id in request_ids:
            segment, _, place = request_id.partition("-")
            places.setdefault(segment, []).append(place)
        for (segment, wanted), records in zip(places.items(), overlapped(self._records, places), strict=True):
            if records is not None:
                for place in wanted:
                    yield (
                        f"{segment}-{place}",
                        _decode(records[int(place)]) if int(place) < len(records) else None,
                    )

    def _records(self, segment: str) -> list[msgspec.Raw] | None:
        with suppress(NotFound):
            return self._read(segment_key(segment))
        return None

    def _read_uncached(self, key: str) -> list[msgspec.Raw]:
        """A file that cannot be read counts as missing, so that it does not hold up every other event."""
        if (content := self._files.read(key)).startswith(_READABLE):
            with suppress(msgspec.DecodeError):
                return msgspec.msgpack.decode(memoryview(content)[len(_HEADER) :], type=list[msgspec.Raw])
        structlog.get_logger().error("recorded requests are damaged, or from a newer Sightrank", file=key)
        raise NotFound(key)


_decode = msgspec.msgpack.Decoder(Recording[msgspec.Raw]).decode
