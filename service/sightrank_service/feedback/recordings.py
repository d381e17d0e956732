"""Recorded requests: short files of what was scored, which request IDs point into.

A request ID is `YYYYMMDDHHMMSS`, a random tag, a dash and a number. All before the dash names the
file, and the number is the request's place in it, so any host can find it without an index.
"""

import re
import secrets
import time
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from sightrank.errors import Conflict, NotFound
from sightrank.storage.events import HOUR_DIGITS
from sightrank.storage.files import Files

FOLDER = "requests"
HOUR_FORMAT = "%Y%m%d%H"

_HEADER = b"sightrank requests 1\n"
_encode = msgspec.msgpack.Encoder().encode
_REQUEST_ID = re.compile(r"([0-9]{14}[0-9a-f]{12})-([0-9]{1,7})")


class Recording(msgspec.Struct, array_like=True, gc=False):
    """A request as it was served. It has only the ranked ads, in order, since no other can be shown."""

    time: float
    model: str
    catalogue_version: int
    user_id: str | None
    features: dict[str, Any]
    ad_ids: list[str]
    pctr: bytes
    bids: bytes
    cpm_ranks: list[int]
    candidate_features: list[dict[str, Any] | None] | None


def new_segment() -> str:
    return time.strftime(f"{HOUR_FORMAT}%M%S", time.gmtime()) + secrets.token_hex(6)


def segment_key(segment: str) -> str:
    return f"{FOLDER}/{segment[:HOUR_DIGITS]}/{segment}"


def encode_recording(recording: Recording) -> bytes:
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
    """Finds recorded requests by ID. It keeps two segments open, so sort the IDs first."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._segment = lru_cache(maxsize=2)(self._read)

    def find(self, request_id: str) -> Recording | None:
        if not (match := _REQUEST_ID.fullmatch(request_id)):
            return None
        records, place = self._segment(match[1]), int(match[2])
        return msgspec.msgpack.decode(records[place], type=Recording) if place < len(records) else None

    def _read(self, segment: str) -> list[msgspec.Raw]:
        try:
            content = self._files.read(segment_key(segment))
        except NotFound:
            return []
        if not content.startswith(_HEADER):
            raise Conflict(f"{segment_key(segment)} is damaged, or from a newer Sightrank")
        return msgspec.msgpack.decode(memoryview(content)[len(_HEADER) :], type=list[msgspec.Raw])
